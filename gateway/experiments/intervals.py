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
MANY, REFIT_AFTER = 5000, 0.01  # past so many requests, a fit stands until either arm has had this share more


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


class _Fit(NamedTuple):
    gap: float
    weight: float = 0.0
    variance: float = 0.0
    unseen: float = 0.0  # what a rate adds to it
    doubt: float = 0.0  # the variance squared, over this, is Satterthwaite's degrees of freedom
    most_degrees: float = 0.0  # 0 while there are too few groups for an interval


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
    fits = {name: _recent_fit(baseline.measure(name), candidate.measure(name)) for name in measures}
    return [_bounded(name, fit, alpha, swing) for name, fit in fits.items() if fit]


def _recent_fit(baseline: Measure, candidate: Measure) -> _Fit | None:
    """A fit of weeks of traffic takes milliseconds, for which streams wait, and one more second's would not move it."""
    sizes = [n if n < MANY else MANY + int(math.log(n / MANY) / REFIT_AFTER) for n in (baseline.count, candidate.count)]
    key = id(baseline), *sizes
    if key not in candidate.fits:
        candidate.fits.clear()
        candidate.fits[key] = _fit(baseline, candidate), baseline  # which keeps its id from being used again
    fit: _Fit | None = candidate.fits[key][0]
    return fit


def _fit(baseline: Measure, candidate: Measure) -> _Fit | None:
    strata = _strata(baseline.by_cohort, candidate.by_cohort)
    if not strata:
        return None
    weight = sum(stratum.weight for stratum in strata.values())
    gap = sum(stratum.weight * stratum.gap for stratum in strata.values()) / weight
    cohorts, cohort_degrees = _pulls(baseline.by_cohort, candidate.by_cohort, strata, gap, weight)
    periods, period_degrees = _pulls(baseline.by_period, candidate.by_period, strata, gap, weight)
    if not (cohorts and periods):
        return _Fit(gap)
    memory = _memory(periods)
    by_cohort, by_period = _dot(cohorts, cohorts), _dot(periods, periods) * (1 + memory) / (1 - memory)
    doubt = by_cohort**2 / cohort_degrees + by_period**2 / period_degrees * (1 + memory**2) / (1 - memory**2)
    unseen = UNSEEN_EVENTS * (baseline.count**-2 + candidate.count**-2)
    return _Fit(gap, weight, by_cohort + by_period, unseen, doubt, cohort_degrees)


def _bounded(name: str, fit: _Fit, alpha: float, swing: float) -> Difference:
    def shown(value: float) -> float:
        return min(max(value, -1), 1) if name in RATES else math.expm1(value / PER_E)

    if fit.most_degrees:
        variance = fit.variance + (fit.unseen if name in RATES else swing**2 + 1 / 12)  # a twelfth is rounding's
        degrees = variance**2 / max(fit.doubt, variance**2 / fit.most_degrees)
        margin = _multiplier(fit.weight, degrees, alpha) * math.sqrt(variance)
        if margin <= (1 if name in RATES else 3 * PER_E):
            return Difference(name, shown(fit.gap), shown(fit.gap - margin), shown(fit.gap + margin))
    return Difference(name, shown(fit.gap), None, None)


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
        leans = {index: side - stratum.share for index, stratum in strata.items()}
        terms = {i: (lean / weight, strata[i].mean + lean * gap, lean * lean / weight) for i, lean in leans.items()}
        for key, (count, total) in cells.items():
            if term := terms.get(key // GROUPS):
                (scale, expected, leverage), group = term, key % GROUPS
                pulls[group] += scale * (total - count * expected)
                leverages[group] += count * leverage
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
