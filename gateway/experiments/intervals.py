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
    baseline: Figures, candidate: Figures, comparisons: int = 1, measures: tuple[str, ...] = (*LATENCIES, *RATES)
) -> list[Difference]:
    """One for each measure that both arms have for requests of like length."""
    alpha = ALPHA / len(measures) / comparisons
    found = (_compare(name, baseline.measure(name), candidate.measure(name), alpha) for name in measures)
    return [difference for difference in found if difference]


def _compare(name: str, baseline: Measure, candidate: Measure, alpha: float) -> Difference | None:
    strata = _strata(baseline.by_cohort, candidate.by_cohort)
    if not strata:
        return None
    weight = sum(stratum.weight for stratum in strata.values())
    gap = sum(stratum.weight * stratum.gap for stratum in strata.values()) / weight
    variances, degrees = zip(
        _spread(baseline.by_cohort, candidate.by_cohort, strata, gap, weight),
        _spread(baseline.by_period, candidate.by_period, strata, gap, weight),
        strict=True,
    )
    # Besides, a latency is known only to its step.
    floor = UNSEEN_EVENTS * (baseline.count**-2 + candidate.count**-2) if name in RATES else 1 / 12
    margin = _multiplier(weight, min(degrees), alpha) * math.sqrt(sum(variances) + floor)

    def shown(value: float) -> float:
        return min(max(value, -1), 1) if name in RATES else math.expm1(value / PER_E)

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


def _spread(
    baseline: Cells, candidate: Cells, strata: dict[int, _Stratum], gap: float, weight: float
) -> tuple[float, float]:
    """The variance that the groups imply, and its degrees of freedom, which are few when a few groups dominate."""
    pulls, leverages = [0.0] * GROUPS, [0.0] * GROUPS
    for side, cells in enumerate((baseline, candidate)):
        for key, (count, total) in cells.items():
            if stratum := strata.get(key // GROUPS):
                lean = side - stratum.share
                pulls[key % GROUPS] += lean * (total - count * (stratum.mean + lean * gap)) / weight
                leverages[key % GROUPS] += count * lean * lean / weight
    degrees = 1 / sum(leverage**2 for leverage in leverages) - 2
    if degrees < MIN_DEGREES:
        return math.inf, MIN_DEGREES
    return sum(pull**2 / (1 - leverage) for pull, leverage in zip(pulls, leverages, strict=True)), degrees


def _multiplier(requests: float, degrees: float, alpha: float) -> float:
    prior = PRIOR_REQUESTS / (PRIOR_REQUESTS + requests)
    root = (alpha * alpha * prior) ** (1 / (degrees + 1))
    return math.sqrt(degrees * (1 - root) / (root - prior)) if root > prior else math.inf
