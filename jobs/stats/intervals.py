"""Intervals for shares, on rows that may come in groups."""

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from functools import cache
from itertools import accumulate
from statistics import NormalDist, median, stdev
from typing import NamedTuple

ALPHA = 0.05
_STUDENT = {2: 12.706, 3: 4.303, 4: 3.182, 5: 2.776}
Groups = Sequence[Hashable] | None
"""Each row's group, or None where every row stands alone."""


class Interval(NamedTuple):
    low: float
    high: float


@cache
def z_score(alpha: float) -> float:
    return NormalDist().inv_cdf(1 - alpha / 2)


def wilson(share: float, n: float, alpha: float = ALPHA) -> Interval:
    if n <= 0:
        return Interval(0.0, 1.0)
    spread = z_score(alpha) ** 2 / n
    centre = (share + spread / 2) / (1 + spread)
    half = math.sqrt(max(share * (1 - share), 0) * spread + spread**2 / 4) / (1 + spread)
    return Interval(0.0 if share <= 0 else centre - half, 1.0 if share >= 1 else centre + half)


def group_totals(values: Sequence[float], groups: Groups) -> list[float]:
    """Sum the values of each group, in order of first appearance."""
    if groups is None:
        return list(values)
    totals: dict[Hashable, float] = {}
    for value, group in zip(values, groups, strict=True):
        totals[group] = totals.get(group, 0) + value
    return list(totals.values())


def group_sizes(n: int, groups: Groups) -> list[int]:
    return [1] * n if groups is None else list(Counter(groups).values())


def residuals(values: Sequence[float], groups: Groups) -> list[float]:
    share = sum(values) / len(values)
    sizes = group_sizes(len(values), groups)
    return [total - share * size for total, size in zip(group_totals(values, groups), sizes, strict=True)]


def effective_rows(values: Sequence[float], groups: Groups) -> float:
    """Return how many independent rows these are worth.

    Few groups, or rare errors, say little about how alike a group's rows are. So the measured design effect is
    pulled towards the worst case, in which each group counts as one row.
    """
    n = len(values)
    if groups is None or not n:
        return n
    sizes, totals = group_sizes(n, groups), group_totals(values, groups)
    share, count = sum(totals) / n, len(sizes)
    worst = sum(size**2 for size in sizes) / n
    measured = 1.0
    if count > 1 and 0 < share < 1:
        clustered = count / (count - 1) * sum(residual**2 for residual in residuals(values, groups))
        measured = max(1.0, clustered / (n * share * (1 - share)))
    evidence = min(sum(total > 0 for total in totals), sum(t < size for t, size in zip(totals, sizes, strict=True)))
    return n / min(worst, (evidence * measured + 2 * worst) / (evidence + 2))


def share_interval(values: Sequence[float], groups: Groups, alpha: float = ALPHA) -> Interval:
    return wilson(sum(values) / len(values) if values else 0.0, effective_rows(values, groups), alpha)


def rows_to_settle(share: float, threshold: float, alpha: float = ALPHA) -> float:
    """Return the independent rows at which this share's Wilson interval leaves the threshold out."""
    if share == threshold or not 0 < threshold < 1:
        return math.inf
    return z_score(alpha) ** 2 * threshold * (1 - threshold) / (share - threshold) ** 2


def mean_interval(values: Sequence[float], alpha: float = ALPHA) -> Interval:
    """For values that cannot be negative, such as costs."""
    n = len(values)
    if n < 2:
        return Interval(0.0, math.inf)
    mean = sum(values) / n
    half = z_score(alpha) * math.sqrt(sum((value - mean) ** 2 for value in values) / (n - 1) / n)
    return Interval(max(mean - half, 0.0), mean + half)


def quantile(ordered: Sequence[float], level: float) -> float:
    return ordered[max(math.ceil(level * len(ordered)) - 1, 0)]


def quantile_interval(ordered: Sequence[float], level: float, alpha: float = ALPHA) -> Interval:
    """Bound a quantile by order statistics. Too few values give no upper bound."""
    n = len(ordered)
    half = z_score(alpha) * math.sqrt(n * level * (1 - level))
    low, high = math.floor(n * level - half), math.ceil(n * level + half) + 1
    return Interval(ordered[low - 1] if low >= 1 else 0.0, ordered[high - 1] if high <= n else math.inf)


def median_interval(ordered: Sequence[float]) -> Interval:
    """At 95%, by order statistics. Fewer than six values cannot give that, so their range is widened to Student's."""
    n = len(ordered)
    if n < 2:
        return Interval(0.0, math.inf)
    if n in _STUDENT:
        centre, half = median(ordered), _STUDENT[n] * stdev(ordered) / math.sqrt(n)
        return Interval(max(min(centre - half, ordered[0]), 0.0), max(centre + half, ordered[-1]))
    tails = accumulate(math.comb(n, below) for below in range(n))
    left_out = sum(tail / 2**n <= ALPHA / 2 for tail in tails) - 1
    return Interval(ordered[left_out], ordered[-1 - left_out])
