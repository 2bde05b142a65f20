import logging

import pytest
import uvloop

from tests.gateway.core.fake import FakeEngine
from tests.gateway.core.rig import Rig


def pytest_asyncio_loop_factories():
    return {"uvloop": uvloop.new_event_loop}


@pytest.fixture
async def engine():
    """Starts fake engines."""
    started = []

    async def start(name, ssl=None, **options):
        started.append(await FakeEngine(name, **options).start(ssl))
        return started[-1]

    yield start
    for each in started:
        each.stop()


@pytest.fixture
async def a(engine):
    return await engine("a")


@pytest.fixture
async def b(engine):
    return await engine("b")


@pytest.fixture
async def serve(tmp_path, engine, caplog):
    """Starts a gateway for the model `llama`."""
    rigs = []

    async def start(model, **config):
        rigs.append(rig := Rig(tmp_path))
        rig.write(model, **config)
        await rig.start()
        return rig

    yield start
    for rig in rigs:
        await rig.close()
    assert not [r.getMessage() for r in caplog.get_records("call") if r.exc_info and r.levelno >= logging.ERROR]
