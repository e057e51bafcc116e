"""Two candidates on the same rows."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from gatelab.jobs.stats.intervals import ALPHA, Groups, Interval, group_totals, residuals, share_interval


def sign_flip_p(gains: Sequence[float], groups: Groups, unit: float = 1) -> float:
    """The exact two-sided test that each group's net gain, a multiple of `unit`, could as well be a loss.

    Without groups this is McNemar's exact test.
    """
    nets = [round(total / unit) for total in group_totals(gains, groups)]
    chances = np.ones(1)  # of each sum of the sizes that come out positive
    for size, count in Counter(abs(net) for net in nets if net).items():
        spaced = np.zeros(size * count + 1)
        spaced[::size] = _fair_coins(count)
        chances = np.convolve(chances, spaced)
    smaller_side = min(sum(net for net in nets if net > 0), -sum(net for net in nets if net < 0))
    return min(1.0, 2 * float(chances[: smaller_side + 1].sum()))


def _fair_coins(count: int) -> np.ndarray:
    """By ratios from the middle outwards, since differences of log-factorials lose digits."""
    heads = np.arange(count // 2, 0, -1)
    lower = np.append(np.cumprod(heads / (count - heads + 1))[::-1], 1.0)
    weights = np.concatenate([lower, lower[: count - count // 2][::-1]])
    return np.divide(weights, math.fsum(weights))


def difference_interval(
    first: float, of_first: Interval, second: float, of_second: Interval, correlation: float = 0.0
) -> Interval:
    """Join two intervals into one for first - second (MOVER)."""

    def reach(one: float, other: float) -> float:
        shared = 2 * correlation * one * other if correlation else 0.0
        return math.sqrt(max(one**2 + other**2 - shared, 0.0))

    return Interval(
        first - second - reach(first - of_first.low, of_second.high - second),
        first - second + reach(of_first.high - first, second - of_second.low),
    )


def gain_interval(gains: Sequence[float], groups: Groups, alpha: float = ALPHA) -> Interval:
    gained, lost = [max(gain, 0) for gain in gains], [max(-gain, 0) for gain in gains]
    low, high = difference_interval(
        sum(gained) / len(gains),
        share_interval(gained, groups, alpha),
        sum(lost) / len(gains),
        share_interval(lost, groups, alpha),
        correlation(residuals(gained, groups), residuals(lost, groups)),
    )
    return Interval(max(low, -1.0), min(high, 1.0))


def correlation(first: Sequence[float], second: Sequence[float]) -> float:
    """Of two lists of residuals; 0 if either is flat."""
    one, other = np.asarray(first), np.asarray(second)
    scale = math.sqrt((one @ one) * (other @ other))
    return float(one @ other / scale) if scale > 1e-12 else 0.0


def holm(p: float, family: Sequence[float]) -> float:
    """Correct one p-value for the family that it is in."""
    ordered = sorted(family)
    return min(1.0, max((len(ordered) - rank) * other for rank, other in enumerate(ordered) if other <= p))
