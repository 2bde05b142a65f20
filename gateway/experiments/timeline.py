"""The last few minutes of each arm, for charts and for noticing a sudden failure."""

from collections import defaultdict, deque
from collections.abc import Mapping

import msgspec

from gateway.experiments.figures import LATENCIES, Figures, percentiles_ms

MOMENT_S = 2.0
MOMENTS = 150


class Reading(msgspec.Struct, frozen=True):
    requests: int
    errors: int
    served: int
    tokens: int
    ttft_ms: float | None  # these three are medians
    tpot_ms: float | None
    e2e_ms: float | None


class Moment(msgspec.Struct, frozen=True):
    at: float  # its start, in Unix seconds
    seconds: float
    arms: dict[str, Reading]


class Timeline:
    def __init__(self, now: float) -> None:
        self.moments: deque[Moment] = deque(maxlen=MOMENTS)
        self._opened_at = now
        self._open: defaultdict[str, list[Figures]] = defaultdict(list)

    def add(self, fresh: Mapping[str, Figures]) -> None:
        for arm, figures in fresh.items():
            self._open[arm].append(figures)

    def advance(self, now: float) -> None:
        if not 0 <= (seconds := now - self._opened_at) < MOMENT_S:
            if seconds > 0:  # else the clock was set back
                self.moments.append(Moment(self._opened_at, seconds, {a: _read(f) for a, f in self._open.items()}))
            self._opened_at = now
            self._open.clear()

    def errors_since(self, arm: str, since: float) -> tuple[int, int]:
        """Its errors, and its requests."""
        readings = [moment.arms[arm] for moment in self.moments if moment.at >= since and arm in moment.arms]
        return sum(reading.errors for reading in readings), sum(reading.requests for reading in readings)


def _read(parts: list[Figures]) -> Reading:
    cells = [cell for figures in parts for cell in figures.errors.by_cohort.values()]
    return Reading(
        sum(count for count, _ in cells),
        sum(errors for _, errors in cells),
        sum(figures.served for figures in parts),
        sum(figures.tokens for figures in parts),
        *(percentiles_ms([figures.measure(name) for figures in parts], [0.5])[0] for name in LATENCIES),
    )
