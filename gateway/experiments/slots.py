"""Sessions hash to slots, and arms own slots. A new split hands over as few as it can, so few sessions move."""

from collections import Counter
from collections.abc import Mapping
from itertools import groupby

SLOTS = 10_000

Runs = list[tuple[str, int]]  # an arm, and how many slots in a row it owns; empty when there is no split


def owners(runs: Runs) -> list[str]:
    return [arm for arm, length in runs for _ in range(length)]


def percents(runs: Runs) -> dict[str, float]:
    counts: Counter[str] = Counter()
    for arm, length in runs:
        counts[arm] += length
    return {arm: 100 * count / SLOTS for arm, count in sorted(counts.items())}


def rebalance(runs: Runs, weights: Mapping[str, float]) -> Runs:
    """Two arms always end up in the same order, so gateways that share no state still agree on them."""
    slots = owners(runs) or [""] * SLOTS
    surplus = Counter(slots)
    surplus.subtract(_quotas(weights))
    takers = [arm for arm in sorted(surplus) for _ in range(-surplus[arm])]
    first, freed = min({*weights, *slots}), []
    for arm, count in surplus.items():
        if count > 0:
            held = [slot for slot, owner in enumerate(slots) if owner == arm]
            freed += held[-count:] if arm == first else held[:count]
    for slot, arm in zip(sorted(freed), takers, strict=True):
        slots[slot] = arm
    return [(arm, len(list(run))) for arm, run in groupby(slots)]


def _quotas(weights: Mapping[str, float]) -> dict[str, int]:
    """By largest remainder."""
    total = sum(weights.values())
    exact = {arm: weight / total * SLOTS for arm, weight in sorted(weights.items())}
    quotas = {arm: int(share) for arm, share in exact.items()}
    for arm in sorted(exact, key=lambda arm: quotas[arm] - exact[arm])[: SLOTS - sum(quotas.values())]:
        quotas[arm] += 1
    return quotas
