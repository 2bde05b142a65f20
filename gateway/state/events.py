"""A record of what happened and who did it, for the status command and the dashboard."""

import asyncio
import logging
import math
import time
from collections import deque

import msgspec

from gateway.state.gossip import Gossip
from gateway.state.sqlite import SqliteStore

SAME_NEWS_S = 3.0

log = logging.getLogger(__name__)


class Event(msgspec.Struct):
    time: float  # Unix seconds
    kind: str
    message: str
    model: str | None = None
    who: str | None = None


class Events:
    def __init__(self, store: SqliteStore, gossip: Gossip) -> None:
        self._store, self._gossip = store, gossip
        self._unsaved: deque[bytes] = deque(maxlen=1000)
        self._untold: deque[bytes] = deque(maxlen=1000)
        gossip.join("events", self._tell, self._hear)

    def record(self, kind: str, message: str, *, model: str | None = None, who: str | None = None) -> None:
        log.info(message, extra={"kind": kind, "model": model, "who": who})
        event = msgspec.json.encode(Event(time.time(), kind, message, model, who))
        self._unsaved.append(event)
        self._untold.append(event)

    async def save(self) -> None:
        if events := list(self._unsaved):
            self._unsaved.clear()
            await asyncio.to_thread(self._store.add_events, events)

    async def recent(self, count: int = 50) -> list[Event]:
        """Newest first. What every process noticed for itself, such as an engine's fall, is told once."""
        await self.save()
        return await asyncio.to_thread(self._distinct, count, copies=1 + len(self._gossip.peers))

    def _distinct(self, count: int, copies: int) -> list[Event]:
        events = [msgspec.json.decode(event, type=Event) for event in self._store.recent_events(count * copies)]
        kept: list[Event] = []
        told_at: dict[tuple[str, str | None], float] = {}
        for event in sorted(events, key=lambda event: -event.time):
            news = (event.message, event.model)
            if event.who or copies == 1 or told_at.get(news, math.inf) - event.time > SAME_NEWS_S:
                told_at[news] = event.time
                kept.append(event)
        return kept[:count]

    def _tell(self, now: float) -> bytes:
        news = b"\n".join(self._untold)
        self._untold.clear()
        return news

    def _hear(self, member: str, news: bytes | None, now: float) -> None:
        self._unsaved += news.split(b"\n") if news else ()
