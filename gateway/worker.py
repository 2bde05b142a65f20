"""One serving process: builds the parts, hands them each new plan, and runs them."""

import asyncio
import gc
from contextlib import suppress
from functools import partial
from socket import socket
from typing import Self

from gateway.access.guard import Guard
from gateway.access.keyring import Keyring
from gateway.access.secrets import admin_token, secret
from gateway.admin.app import build_app
from gateway.experiments.experiments import Experiments
from gateway.fleet.fleet import Fleet
from gateway.fleet.status import Census
from gateway.host.host import Desk
from gateway.host.plan import Plan
from gateway.host.signals import Stop
from gateway.http.front import Front
from gateway.http.server import serve_http
from gateway.observe.counts import Ledger
from gateway.observe.observers import observing
from gateway.relay.relay import Relay
from gateway.state.hub import Hub
from gateway.state.shared import Shared, when_reachable
from gateway.tasks import every, first_of

FOLLOW_S = 0.25
FLUSH_S = 1.0
FIRST_CHECKS_S = 2.0
COLLECT_AFTER_OBJECTS = 10_000  # requests leave no cycles, so there is little to find


class Worker:
    @classmethod
    async def create(cls, desk: Desk, hub: Hub | None) -> Self:
        """`hub` is given when there are other workers."""
        plan, _ = desk.news(-1)
        assert plan is not None
        redis_url_env = plan.config.server.redis_url_env
        shared = Shared(desk.name(), hub, secret(redis_url_env) if redis_url_env else None)
        await shared.start()
        return cls(desk, plan, shared, Ledger(hub or Hub()))

    def __init__(self, desk: Desk, plan: Plan, shared: Shared, ledger: Ledger) -> None:
        self.desk, self.plan, self.shared, self.ledger = desk, plan, shared, ledger
        self.keyring = Keyring(shared, plan.config)
        self.guard = Guard(self.keyring, admin_token(), plan.config.server)
        self.fleet = Fleet(plan, shared, ledger, lambda name, why: asyncio.to_thread(desk.restart, name, why))
        self.census = Census(self.fleet, shared.gossip)
        self.experiments = Experiments(self.fleet, shared)
        self.relay = Relay(self.guard, self.fleet, self.experiments)
        self.relay.on_settle.append(self.experiments.record)
        self.app = build_app(self)
        self.front = Front(self.guard, self.relay, self.app, ledger.counts())
        self._configure(plan)

    def _configure(self, plan: Plan) -> None:
        self.plan, server = plan, plan.config.server
        self.front.max_body_bytes = server.max_body_mb << 20
        self.relay.silence_timeout_s = server.silence_timeout_s
        self.keyring.configure(plan.config)
        self.guard.configure(server)
        self.fleet.configure(plan)
        self.experiments.configure()

    async def follow_host(self) -> None:
        ask = partial(self.desk.news, self.plan.revision)
        plan, engines = ask() if type(self.desk) is Desk else await asyncio.to_thread(ask)  # only a proxy blocks
        if plan and plan.revision > self.plan.revision:
            self._configure(plan)
            self.shared.events.record("config", "the config was reloaded")
        for backend in self.fleet.backends:
            if backend.config.engine and (engine := engines.get(backend.name)):
                backend.crashes = engine.crashes
                if engine.state == "failed":
                    backend.went_down("its engine failed; the log has the cause, and a reload tries again")

    async def serve(self, listener: socket, stop: Stop) -> None:
        try:
            async with observing(self.relay, self.plan.config.server):
                await first_of(self._run_jobs(), self._serve_clients(listener, stop))
        finally:
            await self._flush()
            await self.shared.events.save()

    async def _run_jobs(self) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(self.shared.run())
            group.create_task(self.fleet.run())
            group.create_task(self.experiments.run())
            group.create_task(every(FOLLOW_S, self.follow_host))
            group.create_task(every(FLUSH_S, self._flush))

    async def _serve_clients(self, listener: socket, stop: Stop) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(FIRST_CHECKS_S):
                await self.fleet.resolve()
                while any(b.state == "starting" and self._is_due(b.name) for b in self.fleet.backends):
                    await asyncio.sleep(0.005)
        gc.freeze()  # what exists now lasts, so collections need not walk it while streams wait
        gc.set_threshold(COLLECT_AFTER_OBJECTS)
        await serve_http(self.front, self.app, listener, lambda: self.plan.config.server, stop)

    def _is_due(self, backend: str) -> bool:
        """Whether it can be expected to answer now. A launched engine may take minutes."""
        engine = self.desk.news(self.plan.revision)[1].get(backend)
        return engine is None or engine.state == "running"

    async def _flush(self) -> None:
        await self.ledger.tally.flush()
        await when_reachable(self.keyring.usage.flush)
