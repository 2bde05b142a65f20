"""The gateway's queue: retries first, then by priority, then in fair shares of tokens between tenants."""

from bisect import bisect_left, insort
from collections.abc import Iterator
from itertools import count

from gateway.routing.job import Job

Rank = tuple[bool, int, float, int]


class Waiting:
    """Start-time fair queueing: a tenant's jobs are spaced out by their size on a clock that only service moves."""

    def __init__(self) -> None:
        self.ranks: dict[Job, Rank] = {}  # oldest first
        self._line: list[Job] = []
        self._clock = 0.0
        self._next_start: dict[str, float] = {}
        self._arrivals = count()

    def __iter__(self) -> Iterator[Job]:
        return iter(self._line.copy())

    @property
    def last(self) -> Job:
        return self._line[-1]

    def add(self, job: Job) -> None:
        start = max(self._clock, self._next_start.get(job.tenant, 0.0))
        self._next_start[job.tenant] = start + _size(job)
        self.ranks[job] = (not job.admitted, -job.priority, start, next(self._arrivals))
        insort(self._line, job, key=self.ranks.__getitem__)

    def ahead_of(self, job: Job) -> list[Job]:
        return self._line[: self._place(job)]

    def remove(self, job: Job, served: bool = False) -> None:
        del self._line[self._place(job)]
        start = self.ranks.pop(job)[2]
        if served:
            self._clock = max(self._clock, start)
        else:
            self._next_start[job.tenant] -= _size(job)  # a tenant pays only for what it gets
        if not self.ranks:
            self._next_start.clear()

    def _place(self, job: Job) -> int:
        return bisect_left(self._line, self.ranks[job], key=self.ranks.__getitem__)


def _size(job: Job) -> float:
    return 1 + job._tokens + job._output
