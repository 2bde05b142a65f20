"""Asks one backend what it serves and whether it is well, and reads its load."""

from contextlib import suppress
from time import monotonic

import msgspec

from engines.client import CONNECT_TIMEOUT_S, STALE_CLOSE_S
from engines.errors import EngineError, EngineUnreachable, ReplyBroken, RequestRefused
from engines.launch.errors import LaunchError
from engines.launch.probe import gives_output
from engines.load import parse_load
from engines.protocol import ModelCard, ModelList
from gateway.fleet.backend import Backend
from gateway.fleet.model import Model

TIMEOUT_S = CONNECT_TIMEOUT_S + 1  # or a host that has vanished would pass for a slow one
FIRST_TOKEN_S = 60.0
DESCRIBE_EVERY_S = 30.0  # an engine can be replaced between two health checks


class _Version(msgspec.Struct):
    version: str


class Health:
    def __init__(self, backend: Backend, model: Model) -> None:
        self._backend, self._model = backend, model
        self._describe_at = 0.0
        self._answered_at = monotonic()
        self._has_metrics = True

    async def check(self) -> None:
        backend, breaker = self._backend, self._backend.breaker
        was_down = breaker.cause is not None
        try:
            await self._ask_health()
            if was_down or backend.starting or monotonic() >= self._describe_at:
                await self._describe()
        except (EngineUnreachable, RequestRefused, LaunchError) as error:
            if not (backend.starting and backend.config.engine):
                backend.went_down(str(error))
            return
        except ReplyBroken as error:  # a busy engine is slow to answer, so one with work is the watchdog's to judge
            silent_s = monotonic() - self._answered_at
            if backend.starting:
                backend.starting = str(error)
                backend.changed()
            elif not (was_down or backend.work) and silent_s > backend.config.stall_timeout_s + TIMEOUT_S:
                backend.hung = True
                backend.went_down("it has stopped answering")
            return
        if was_down and not backend.hung and breaker.has_rested(monotonic()):
            breaker.close(monotonic())
            backend.changed()

    async def read_load(self) -> None:
        backend = self._backend
        if backend.problem or not self._has_metrics:
            backend.load = None
            return
        try:
            reply = await backend.client.fetch("GET", "/metrics", headers=b"", timeout_s=TIMEOUT_S)
            load = parse_load(reply.body)
        except (EngineError, ValueError):
            backend.load = None
            return
        self._has_metrics = load.running is not None
        before, backend.load = backend.load, load if self._has_metrics else None
        if before and backend.load:
            # During a long prefill no token counts yet, but the KV cache fills chunk by chunk.
            signs = ("generated_tokens", "prompt_tokens", "kv_usage")
            backend.progressed |= any(getattr(load, sign) != getattr(before, sign) for sign in signs)
        if backend.load and not backend.retired:
            self._model.scheduler.observe(backend, load, monotonic())

    async def _ask_health(self) -> None:
        asked_at = monotonic()
        try:
            reply = await self._backend.client.fetch("GET", "/health", headers=b"", timeout_s=TIMEOUT_S)
        except ReplyBroken as error:
            if monotonic() - asked_at < STALE_CLOSE_S:  # not slow but cut, as by a port forward with nothing behind it
                raise EngineUnreachable(str(error)) from None
            raise
        self._answered_at = monotonic()
        if reply.status >= 500:
            raise RequestRefused(reply.status, "its health check fails")

    async def _describe(self) -> None:
        backend = self._backend
        try:
            cards = (await backend.client.call("/v1/models", ModelList, timeout_s=TIMEOUT_S)).data
        except RequestRefused as refusal:
            if refusal.status in (401, 403):
                raise RequestRefused(refusal.status, "the engine refuses our key; check `api_key_env`") from None
            if refusal.status == 429:
                raise ReplyBroken("it is too busy to list its models") from None
            if refusal.status not in (404, 405):
                raise
            cards = []
        card = self._choose(cards)
        is_new = backend.config.engine and (backend.starting or backend.breaker.certain)  # launched, or restarted
        if is_new and not await gives_output(backend.client, card.id, FIRST_TOKEN_S):
            raise ReplyBroken("it has not made a token yet")
        with suppress(EngineError):
            backend.version = (await backend.client.call("/version", _Version, timeout_s=TIMEOUT_S)).version
        self._describe_at, self._has_metrics = monotonic() + DESCRIBE_EVERY_S, True
        if backend.starting or card != backend.card:
            backend.describe(card)
            backend.starting = None
            backend.changed()

    def _choose(self, cards: list[ModelCard]) -> ModelCard:
        place, model = self._backend.place, self._model
        names = [place.served_name] if place.served_name else [model.name, *model.config.aliases]
        by_name = {card.root: card for card in reversed(cards)} | {card.id: card for card in cards}
        declared = [] if place.served_name else [self._backend.config.model]
        if card := next((by_name[name] for name in (*names, *declared) if name and name in by_name), None):
            return card
        if not cards:
            return ModelCard(id=names[0])
        if not place.served_name and len({card.root or card.id for card in cards}) == 1:
            return cards[0]
        listed = ", ".join(card.id for card in cards[:10])
        raise RequestRefused(404, f"it serves {listed}, and not {names[0]}; set `served_name` to one of them")
