"""Runs the workers of a gateway as processes, and replaces any that dies."""

import asyncio
import logging
import multiprocessing
import os
import socket
import threading
from multiprocessing.managers import BaseManager
from multiprocessing.process import BaseProcess
from typing import Any

import uvloop

from gateway.errors import SetupError
from gateway.host.host import Desk
from gateway.host.signals import Stop
from gateway.observe.logs import logging_to_stderr
from gateway.state.hub import Hub

QUICK_DEATH_S = 5.0
MAX_QUICK_DEATHS = 5

log = logging.getLogger(__name__)


class _Office(BaseManager):
    """Serves the desk and the hub on a private socket, to processes that hold this process's key."""


async def run_workers(desk: Desk, sockets: list[socket.socket], stop: Stop, log_level: str) -> None:
    hub = Hub()
    _Office.register("desk", lambda: desk)
    _Office.register("hub", lambda: hub)
    office = _Office().get_server()
    threading.Thread(target=office.serve_forever, daemon=True).start()
    try:
        async with asyncio.TaskGroup() as group:
            for listener in sockets:
                group.create_task(_keep_worker((office.address, listener, log_level), listener, stop))
    except* SetupError as failures:
        raise failures.exceptions[0] from None


async def _keep_worker(arguments: tuple[Any, ...], listener: socket.socket, stop: Stop) -> None:
    loop, quick_deaths = asyncio.get_running_loop(), 0
    while not stop.gently.is_set():
        process = multiprocessing.get_context("spawn").Process(target=_work, args=arguments, daemon=True)
        process.start()
        started_at = loop.time()
        ended = asyncio.create_task(_ended(process))
        try:
            for event in stop.gently, stop.now:
                asked = asyncio.create_task(event.wait())
                await asyncio.wait([ended, asked], return_when=asyncio.FIRST_COMPLETED)
                asked.cancel()
                if stop.gently.is_set():
                    listener.close()  # or the kernel would keep accepting connections that nobody serves
                    process.terminate()
            await ended
        finally:
            process.kill()
        if not stop.gently.is_set():
            quick_deaths = quick_deaths + 1 if loop.time() - started_at < QUICK_DEATH_S else 0
            if quick_deaths > MAX_QUICK_DEATHS:
                raise SetupError("a worker keeps dying as it starts")
            log.error(f"a worker ended with status {process.exitcode}; starting another")


async def _ended(process: BaseProcess) -> None:
    loop, gone = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(process.sentinel, gone.set)
    try:
        await gone.wait()
    finally:
        loop.remove_reader(process.sentinel)
    await asyncio.to_thread(process.join)


def _work(address: str, listener: socket.socket, log_level: str) -> None:
    from gateway.worker import Worker

    os.setpgrp()  # Ctrl-C is for the host, which passes it on once
    for name in "desk", "hub":
        _Office.register(name)
    office: Any = _Office(address)
    office.connect()

    async def work() -> None:
        stop = Stop()
        if parent := multiprocessing.parent_process():
            asyncio.get_running_loop().add_reader(parent.sentinel, os._exit, 1)  # its engines have gone with it
        await (await Worker.create(office.desk(), office.hub())).serve(listener, stop)

    with logging_to_stderr(log_level):
        uvloop.run(work())
