"""What each arm did, as sums of bounded size that processes can add together.

Requests are not independent: those of one session are alike, and so are those of one moment.
So each sum is kept twice, by cohort (a fixed set of sessions) and by period, and the spread
between those groups gives the uncertainty. A stratum is a class of requests of like length.
"""

import math
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from itertools import accumulate
from math import log

import msgspec
from msgspec import field

GROUPS = 32  # cohorts, and the most periods
PER_E = 100  # a latency is kept as its logarithm in these steps, so to within 1%
FIRST_PERIOD_S = 0.5
LATENCIES = ("ttft", "tpot", "e2e")
RATES = ("errors", "missed")

Cells = dict[int, list[int]]  # by stratum * GROUPS + group: a count and a sum

# By the number of binary digits in a length. End-to-end latency depends on both lengths, so it has coarser prompts.
_PROMPT = [GROUPS * min(max(digits - 6, 0), 9) for digits in range(65)]
_WIDE_PROMPT = [GROUPS * 8 * min(max(digits - 6, 0) // 2, 4) for digits in range(65)]
_OUTPUT = [GROUPS * min(max(digits - 4, 0), 7) for digits in range(65)]


def _cells() -> Cells:
    return defaultdict([0, 0].copy)


class Measure(msgspec.Struct):
    by_cohort: Cells = field(default_factory=_cells)
    by_period: Cells = field(default_factory=dict)
    histogram: dict[int, int] = field(default_factory=lambda: defaultdict(int))  # of a latency
    count: int = 0  # these two are brought up to date by `absorb`
    total: int = 0

    def time(self, key: int, seconds: float) -> None:
        value = (log(seconds) * PER_E).__round__()  # twice as fast as round()
        self.histogram[value] += 1
        cell = self.by_cohort[key]
        cell[0] += 1
        cell[1] += value

    def absorb(self, fresh: "Measure", period: int) -> None:
        histogram = self.histogram
        for value, count in fresh.histogram.items():
            histogram[value] = histogram.get(value, 0) + count
        for key, (count, total) in fresh.by_cohort.items():
            _add(self.by_cohort, key, count, total)
            _add(self.by_period, key - key % GROUPS + period, count, total)
            self.count += count
            self.total += total

    def halve_periods(self) -> None:
        narrow, self.by_period = self.by_period, {}
        for key, (count, total) in narrow.items():
            _add(self.by_period, key - key % GROUPS + key % GROUPS // 2, count, total)


class Figures(msgspec.Struct):
    """One arm's. `judge` and `time` are for fresh figures, which an `Evidence` then absorbs."""

    ttft: Measure = field(default_factory=Measure)
    tpot: Measure = field(default_factory=Measure)
    e2e: Measure = field(default_factory=Measure)
    errors: Measure = field(default_factory=Measure)  # 1 for a request that the arm failed, and otherwise 0
    missed: Measure = field(default_factory=Measure)  # the same for the SLO, where there is one
    served: int = 0  # answers, whichever arm the request began on
    tokens: int = 0  # in those answers
    rescued: int = 0  # errors that the client did not see
    moved: int = 0  # requests of this arm that were answered outside it

    def judge(self, cohort: int, failed: bool, missed_slo: bool | None) -> None:
        cell = self.errors.by_cohort[cohort]
        cell[0] += 1
        if failed:
            cell[1] += 1
        if missed_slo is not None:
            cell = self.missed.by_cohort[cohort]
            cell[0] += 1
            if missed_slo:
                cell[1] += 1

    def time(
        self, cohort: int, tokens_in: int, tokens_out: int, ttft_s: float | None, tpot_s: float | None, e2e_s: float
    ) -> None:
        if e2e_s <= 0 or (tokens_in | tokens_out) >> 64:  # an engine's counts can be anything
            return
        digits = tokens_in.bit_length()
        self.e2e.time(_WIDE_PROMPT[digits] + _OUTPUT[tokens_out.bit_length()] + cohort, e2e_s)
        if ttft_s:
            key = _PROMPT[digits] + cohort
            self.ttft.time(key, ttft_s)
            if tpot_s:
                self.tpot.time(key, tpot_s)

    def measure(self, name: str) -> Measure:
        measure: Measure = getattr(self, name)
        return measure

    def absorb(self, fresh: "Figures", period: int) -> None:
        for name in *LATENCIES, *RATES:
            self.measure(name).absorb(fresh.measure(name), period)
        self.served += fresh.served
        self.tokens += fresh.tokens
        self.rescued += fresh.rescued
        self.moved += fresh.moved


class Evidence(msgspec.Struct):
    """Everything seen in one epoch."""

    epoch: str
    arms: dict[str, Figures] = {}
    seconds: float = 0.0  # during which a gateway ran
    period_s: float = FIRST_PERIOD_S
    energy: dict[str, tuple[float, float]] = {}  # joules, and the seconds for which an arm's power was known

    @property
    def size(self) -> int:
        return sum(figures.errors.count + figures.served for figures in self.arms.values())

    def of(self, arm: str) -> Figures:
        return self.arms.get(arm) or Figures()

    def absorb(self, fresh: Mapping[str, Figures]) -> None:
        for arm, figures in fresh.items():
            self.arms.setdefault(arm, Figures()).absorb(figures, int(self.seconds / self.period_s))

    def pass_time(self, seconds: float, power_w: Mapping[str, float]) -> None:
        self.seconds += seconds
        for arm, watts in power_w.items():
            joules, known_s = self.energy.get(arm, (0.0, 0.0))
            self.energy[arm] = joules + watts * seconds, known_s + seconds
        while self.seconds >= GROUPS * self.period_s:
            self.period_s *= 2
            for figures in self.arms.values():
                for name in *LATENCIES, *RATES:
                    figures.measure(name).halve_periods()


def percentiles_ms(measures: Iterable[Measure], shares: Iterable[float]) -> list[float | None]:
    """By nearest rank, as the load tester's."""
    counts: Counter[int] = Counter()
    for measure in measures:
        counts.update(measure.histogram)
    values = sorted(counts)
    reach = list(accumulate(counts[value] for value in values))
    return [
        round(1000 * math.exp(values[bisect_left(reach, share * reach[-1] - 1e-9)] / PER_E), 3) if values else None
        for share in shares
    ]


def _add(cells: Cells, key: int, count: int, total: int) -> None:
    if cell := cells.get(key):
        cell[0] += count
        cell[1] += total
    else:
        cells[key] = [count, total]
