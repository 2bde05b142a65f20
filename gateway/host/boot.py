"""Loads the serving code, which is most of a start, in the processes that serve."""

import gc
from typing import TYPE_CHECKING

from engines.open_files import allow_many_files
from gateway.host.host import Desk
from gateway.state.hub import Hub

if TYPE_CHECKING:
    from gateway.worker import Worker


async def create_worker(desk: Desk, hub: Hub | None) -> "Worker":
    allow_many_files()
    gc.disable()  # nearly all that is made now lasts, so collections would only take time
    try:
        from gateway.worker import Worker

        return await Worker.create(desk, hub)
    finally:
        gc.freeze()
        gc.enable()
