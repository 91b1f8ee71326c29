"""Robust statistics on costs (see `Series`). Plain Python: the samples are small."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

MAD_TO_SIGMA = 1.4826

UNKNOWN_NOISE = 0.04
"""Assumed of a metric until nights have shown better."""
FLEET_WEIGHT = 15
"""The fleet's noise counts as this many nights of a card's own."""

_SMALLEST = 1e-9


def cost(value: float, better: str | None) -> float:
    logarithm = math.log(max(value, _SMALLEST))
    return round(logarithm if better == "lower" else -logarithm, 5)


def value_of(cost: float, better: str | None) -> float:
    value = math.exp(min(cost if better == "lower" else -cost, 700))
    return float(f"{value:.5g}") if value > 2 * _SMALLEST else 0.0


def gap(percent: float) -> float:
    """A percentage as a difference of costs."""
    return math.log1p(percent / 100)


def median(values: Sequence[float]) -> float:
    ordered = sorted(values)
    return (ordered[len(ordered) // 2] + ordered[(len(ordered) - 1) // 2]) / 2


def centre_and_spread(values: Sequence[float]) -> tuple[float, float]:
    """The median, and the standard deviation less wild values and less any trend."""
    centre = median(values)
    distances = sorted([abs(value - centre) for value in values])
    # With few values the median distance is often far too small, so the cut is generous.
    cut = 4.5 * MAD_TO_SIGMA * distances[len(distances) // 2]
    while distances[-1] > cut:
        distances.pop()
    spread = math.hypot(*distances) / math.sqrt(max(len(distances) - 1, 1))
    if len(values) < 8:
        return centre, spread
    # A drift would pass for noise, and hide behind it. It adds little from night to night.
    nightly = math.dist(values[1:], values[:-1]) / math.sqrt(2 * (len(values) - 1))
    return centre, min(spread, 1.15 * nightly)


def fleet_noise(spreads: Sequence[tuple[float, int]]) -> float:
    """A metric's usual noise, from each card's own and how many nights that rests on."""
    known = [(spread, nights - 1) for spread, nights in spreads if nights > 1]
    if not known:
        return UNKNOWN_NOISE
    # The median of few-night estimates is low, by about this much.
    typical = median([spread / (1 - 2 / (9 * freedom)) ** 1.5 for spread, freedom in known])
    weight = sum(freedom for _, freedom in known)
    return math.sqrt((weight * typical**2 + UNKNOWN_NOISE**2) / (weight + 1))


def noise(own: float, nights: int, fleet: float) -> float:
    """How far one more night may lie from the median of `nights`, as a standard deviation."""
    variance = ((nights - 1) * own**2 + FLEET_WEIGHT * fleet**2) / (nights - 1 + FLEET_WEIGHT)
    # A card that is noisier than the fleet by more than chance is believed.
    if nights > 3 and own > fleet * (1 + 2.5 / math.sqrt(nights)):
        variance = own**2
    return math.sqrt(variance * (1 + 1.5 / nights))


@dataclass(frozen=True)
class Onset:
    index: int
    """The first bad night."""
    gradual: bool


def onset(losses: Sequence[float], noise: float, upgrades: set[int]) -> Onset:
    """Whether a step or a slope better explains the losses, and where it starts.

    Each is scored by the log likelihood that it gains. A step on the night of an upgrade gets a
    head start, so that one lucky night after the upgrade does not hide the cause.
    """
    total = weighted = 0.0
    steps, slopes = [], []
    for nights, index in enumerate(reversed(range(len(losses))), 1):
        total += losses[index]
        weighted += total
        squares = nights * (nights + 1) * (2 * nights + 1) / 6
        gain = max(total, 0) ** 2 / nights / (2 * noise**2)
        steps.append((gain + (3 if index in upgrades else 0), index))
        if nights >= 6:
            slopes.append((max(weighted, 0) ** 2 / squares / (2 * noise**2), index))
    step, slope = max(steps), max(slopes, default=(0.0, 0))
    return Onset(slope[1], True) if slope[0] > step[0] else Onset(step[1], False)
