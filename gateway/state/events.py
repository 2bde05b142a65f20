"""A record of what happened and who did it, for the status command and the dashboard."""

import asyncio
import logging
import time
from collections import deque

import msgspec

from gateway.state.gossip import Gossip
from gateway.state.sqlite import SqliteStore

log = logging.getLogger(__name__)


class Event(msgspec.Struct):
    time: float  # Unix seconds
    kind: str
    message: str
    model: str | None = None
    who: str | None = None


class Events:
    def __init__(self, store: SqliteStore, gossip: Gossip) -> None:
        self._store = store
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
        """Newest first."""
        await self.save()
        stored = await asyncio.to_thread(self._store.recent_events, count)
        return [msgspec.json.decode(event, type=Event) for event in stored]

    def _tell(self, now: float) -> bytes:
        news = b"\n".join(self._untold)
        self._untold.clear()
        return news

    def _hear(self, member: str, news: bytes | None, now: float) -> None:
        self._unsaved += news.split(b"\n") if news else ()
