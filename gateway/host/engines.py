"""The engines that this gateway launches, kept in step with the config."""

import asyncio
import logging
from contextlib import closing, suppress
from dataclasses import dataclass

from engines.client import Client
from engines.errors import EngineError
from engines.launch.errors import LaunchError
from engines.launch.plan import Launch, plan
from engines.launch.spec import EngineSpec
from engines.launch.supervisor import Supervisor
from engines.load import parse_load
from gateway.config import Config
from gateway.errors import SetupError
from gateway.host.plan import EngineAt, EngineState

HANDOVER_S = 1.0  # for every worker to hear that an engine has left the config

log = logging.getLogger(__name__)


@dataclass
class _Group:
    """The replicas of one backend."""

    recipe: tuple[str, dict[str, object]]
    supervisors: list[Supervisor]
    starts: list[asyncio.Task[str | None]]  # each ends with None, or with the cause of its failure


def plan_launches(config: Config, skip: frozenset[str] = frozenset()) -> dict[str, list[Launch]]:
    """By backend. Blocks while it looks at the GPUs."""
    launches = {}
    for name, model in config.models.items():
        for backend in model.backends:
            if backend.engine and backend.name not in skip:
                try:
                    launches[backend.name] = plan(backend.name, backend, name)
                except LaunchError as error:
                    raise SetupError(f"{backend.name}: {error}") from None
    return launches


class Engines:
    def __init__(self) -> None:
        self._groups: dict[str, _Group] = {}
        self._retiring: dict[asyncio.Task[None], Supervisor] = {}

    @property
    def _supervisors(self) -> list[Supervisor]:
        return [supervisor for group in self._groups.values() for supervisor in group.supervisors]

    async def configure(self, config: Config) -> dict[str, list[EngineAt]]:
        """Engines whose options are unchanged keep running. Nothing changes if a new one cannot be planned."""
        recipes = {
            backend.name: (name, backend.model_dump(include=set(EngineSpec.model_fields)))
            for name, model in config.models.items()
            for backend in model.backends
            if backend.engine
        }
        kept = {name: group for name, group in self._groups.items() if recipes.get(name) == group.recipe}
        launches = await asyncio.to_thread(plan_launches, config, frozenset(kept))
        for name, group in self._groups.items():
            for index, supervisor in enumerate(group.supervisors):
                if name not in kept:
                    group.starts[index].cancel()
                    task = asyncio.create_task(_retire(supervisor, config.server.drain_timeout_s))
                    self._retiring[task] = supervisor
                    task.add_done_callback(self._retiring.pop)
                elif supervisor.state == "failed":  # a reload is how an operator says "try again"
                    group.starts[index] = asyncio.create_task(self._start(supervisor))
        for name, replicas in launches.items():
            supervisors = [Supervisor(launch, log.info) for launch in replicas]
            kept[name] = _Group(recipes[name], supervisors, [asyncio.create_task(self._start(s)) for s in supervisors])
        self._groups = kept
        return {name: [_at(supervisor.launch) for supervisor in group.supervisors] for name, group in kept.items()}

    async def until_usable(self, config: Config) -> None:
        """Until every model that has only launched backends has one running."""
        for model in config.models.values():
            if all(backend.engine for backend in model.backends):
                causes = []
                for start in asyncio.as_completed([s for b in model.backends for s in self._groups[b.name].starts]):
                    if not (cause := await start):
                        break
                    causes.append(cause)
                else:
                    raise SetupError("\n".join(causes))

    def states(self) -> dict[str, EngineState]:
        return {s.launch.name: EngineState(s.state, s.crashes) for s in self._supervisors}

    async def restart(self, name: str, reason: str) -> None:
        for supervisor in self._supervisors:
            if supervisor.launch.name == name:
                await supervisor.restart(reason)

    async def stop(self) -> None:
        supervisors = [*self._supervisors, *self._retiring.values()]
        tasks = [*self._retiring, *(start for group in self._groups.values() for start in group.starts)]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, *(supervisor.stop() for supervisor in supervisors), return_exceptions=True)

    async def _start(self, supervisor: Supervisor) -> str | None:
        gpus = set(supervisor.launch.gpus)
        if holders := [task for task, old in self._retiring.items() if gpus & set(old.launch.gpus)]:
            await asyncio.wait(holders)
        try:
            await supervisor.start()
        except LaunchError as error:
            log.error(str(error))
            return str(error)
        return None


def _at(launch: Launch) -> EngineAt:
    return EngineAt(launch.name, launch.url, launch.vendor, launch.gpus)


async def _retire(supervisor: Supervisor, timeout_s: float) -> None:
    """Stop an engine once it has finished what it was given."""
    await asyncio.sleep(HANDOVER_S)
    with suppress(TimeoutError, EngineError, ValueError), closing(Client(supervisor.launch.url)) as client:
        async with asyncio.timeout(timeout_s):
            while (load := parse_load((await client.fetch("GET", "/metrics")).body)).running or load.waiting:
                await asyncio.sleep(0.5)
    await asyncio.sleep(HANDOVER_S)  # for the last chunks to be read
    await supervisor.stop()
