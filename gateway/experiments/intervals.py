"""How much two arms differ, with an interval that stays valid however often it is looked at.

The estimate is the arm's coefficient in a regression with one intercept for each stratum. Its
variance is the sum of two cluster-robust ones, by cohort and by period, which errs on the wide
side. The multiplier is the boundary of a t-test mixed over a normal prior: by Ville's inequality,
the chance that the truth *ever* leaves the interval is about `alpha`.
"""

import math
from collections import defaultdict
from typing import NamedTuple

import msgspec

from gateway.experiments.figures import GROUPS, LATENCIES, PER_E, RATES, Cells, Figures, Measure

ALPHA = 0.05  # for all the measures and arms of one comparison together
PRIOR_REQUESTS = 50  # makes the interval tightest from a few hundred requests to a few thousand
MIN_DEGREES = 4
MAX_MEMORY = 0.7
SWING, SWING_S = 0.12, 40.0  # a short look cannot tell a difference from a passing swing in one arm's latency
UNSEEN_EVENTS = 4  # a rate that has been 0 so far is not known to be 0


class Difference(msgspec.Struct, frozen=True):
    """Above 0, the candidate is worse. For a latency 0.3 means 30% slower; for a rate 0.01 means one point more."""

    measure: str
    estimate: float
    low: float | None  # both are None while there is too little to go on
    high: float | None

    @property
    def is_clear(self) -> bool:
        return self.low is not None and self.high is not None and not self.low <= 0 <= self.high


class _Stratum(NamedTuple):
    share: float  # of its requests that are the candidate's
    mean: float
    weight: float
    gap: float


def differences(
    baseline: Figures,
    candidate: Figures,
    seconds: float = math.inf,
    comparisons: int = 1,
    measures: tuple[str, ...] = (*LATENCIES, *RATES),
) -> list[Difference]:
    """One for each measure that both arms have for requests of like length.

    Give the `seconds` watched where any difference counts. Against a limit, the limit leaves room for swings.
    """
    alpha, swing = ALPHA / len(measures) / comparisons, PER_E * SWING * SWING_S / (SWING_S + seconds)
    found = (_compare(name, baseline.measure(name), candidate.measure(name), alpha, swing) for name in measures)
    return [difference for difference in found if difference]


def _compare(name: str, baseline: Measure, candidate: Measure, alpha: float, swing: float) -> Difference | None:
    strata = _strata(baseline.by_cohort, candidate.by_cohort)
    if not strata:
        return None
    weight = sum(stratum.weight for stratum in strata.values())
    gap = sum(stratum.weight * stratum.gap for stratum in strata.values()) / weight
    cohorts, cohort_degrees = _pulls(baseline.by_cohort, candidate.by_cohort, strata, gap, weight)
    periods, period_degrees = _pulls(baseline.by_period, candidate.by_period, strata, gap, weight)

    def shown(value: float) -> float:
        return min(max(value, -1), 1) if name in RATES else math.expm1(value / PER_E)

    if not (cohorts and periods):
        return Difference(name, shown(gap), None, None)
    memory = _memory(periods)
    by_cohort, by_period = _dot(cohorts, cohorts), _dot(periods, periods) * (1 + memory) / (1 - memory)
    # A twelfth is the variance of rounding.
    unseen = UNSEEN_EVENTS * (baseline.count**-2 + candidate.count**-2) if name in RATES else swing**2 + 1 / 12
    variance = by_cohort + by_period + unseen
    # Satterthwaite's degrees of freedom for a sum of variances.
    doubt = by_cohort**2 / cohort_degrees + by_period**2 / period_degrees * (1 + memory**2) / (1 - memory**2)
    degrees = variance**2 / max(doubt, variance**2 / cohort_degrees)
    margin = _multiplier(weight, degrees, alpha) * math.sqrt(variance)
    if margin > (1 if name in RATES else 3 * PER_E):
        return Difference(name, shown(gap), None, None)
    return Difference(name, shown(gap), shown(gap - margin), shown(gap + margin))


def _strata(baseline: Cells, candidate: Cells) -> dict[int, _Stratum]:
    sums: defaultdict[int, list[int]] = defaultdict(lambda: [0, 0, 0, 0])
    for offset, cells in (0, baseline), (2, candidate):
        for key, (count, total) in cells.items():
            row = sums[key // GROUPS]
            row[offset] += count
            row[offset + 1] += total
    return {
        stratum: _Stratum(m / (n + m), (x + y) / (n + m), n * m / (n + m), y / m - x / n)
        for stratum, (n, x, m, y) in sums.items()
        if n and m
    }


def _pulls(
    baseline: Cells, candidate: Cells, strata: dict[int, _Stratum], gap: float, weight: float
) -> tuple[list[float], float]:
    """How far each group moves the estimate, and the degrees of freedom, which are few when a few groups dominate."""
    pulls, leverages = [0.0] * GROUPS, [0.0] * GROUPS
    for side, cells in enumerate((baseline, candidate)):
        for key, (count, total) in cells.items():
            if stratum := strata.get(key // GROUPS):
                lean = side - stratum.share
                pulls[key % GROUPS] += lean * (total - count * (stratum.mean + lean * gap)) / weight
                leverages[key % GROUPS] += count * lean * lean / weight
    degrees = 1 / _dot(leverages, leverages) - 2
    if degrees < MIN_DEGREES:
        return [], 0.0
    return [
        pull / math.sqrt(1 - leverage) for pull, leverage in zip(pulls, leverages, strict=True) if leverage
    ], degrees


def _memory(pulls: list[float]) -> float:
    """How much each period resembles the one before: a queue can outlast a period."""
    spread = _dot(pulls, pulls)
    return min(max(_dot(pulls, pulls[1:]) / spread + 1 / len(pulls), 0), MAX_MEMORY) if spread else 0.0


def _dot(one: list[float], other: list[float]) -> float:
    return sum(x * y for x, y in zip(one, other, strict=False))


def _multiplier(requests: float, degrees: float, alpha: float) -> float:
    prior = PRIOR_REQUESTS / (PRIOR_REQUESTS + requests)
    root = (alpha * alpha * prior) ** (1 / (degrees + 1))
    return math.sqrt(degrees * (1 - root) / (root - prior)) if root > prior else math.inf
