"""Totals that several processes add to. Counting is local; amounts reach the store in the background."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Iterable

from gateway.state.store import Counters


class Tally:
    def __init__(self, store: Counters, collect: Callable[[], Iterable[tuple[str, float]]]) -> None:
        """`collect` hands over what was counted since it was last called."""
        self._store = store
        self._collect = collect
        self._unsent: defaultdict[str, float] = defaultdict(int)
        self._lock = asyncio.Lock()

    async def flush(self) -> None:
        async with self._lock:
            for key, amount in self._collect():
                self._unsent[key] += amount
            if self._unsent:
                await asyncio.to_thread(self._store.add, dict(self._unsent))
                self._unsent.clear()

    async def totals(self) -> dict[str, float]:
        await self.flush()
        return await asyncio.to_thread(self._store.totals)
