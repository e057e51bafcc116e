"""One metric of one candidate in one option order.

Unscored rows make it a range. Each method takes `top`: whether they are counted so as to make the value highest.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from itertools import permutations
from statistics import median
from typing import Self

from gatelab.jobs.stats import f1
from gatelab.jobs.stats.intervals import (
    Groups,
    Interval,
    effective_rows,
    mean_interval,
    median_interval,
    quantile,
    quantile_interval,
    wilson,
    z_score,
)
from gatelab.jobs.stats.paired import difference_interval, gain_interval, sign_flip_p


class Sample(ABC):
    n: int
    unscored: int
    groups: Groups = None

    @abstractmethod
    def value(self, top: bool) -> float: ...

    @abstractmethod
    def interval(self, top: bool, alpha: float) -> Interval: ...

    def interval_over(self, other: Self, top: bool, alpha: float) -> Interval:
        """Of this value minus another candidate's, whose unscored rows count the other way."""
        own, theirs = self.interval(top, alpha), other.interval(not top, alpha)
        return difference_interval(self.value(top), own, other.value(not top), theirs)

    def p_against(self, other: Self, top: bool) -> float | None:
        return None

    def moved(self, other: Self, top: bool) -> list[float] | None:
        """Each row's gain over another candidate, where rows can be compared."""
        return None


class Share(Sample):
    def __init__(self, floor: Sequence[float], ceiling: Sequence[float], groups: Groups, unit: float = 1) -> None:
        """Take each row's least and greatest outcome, as multiples of `unit`."""
        self.n, self.groups, self._unit = len(floor), groups, unit
        self.outcomes = {False: floor, True: ceiling}
        self.unscored = sum(low != high for low, high in zip(floor, ceiling, strict=True))
        self._effective: dict[bool, float] = {}

    @classmethod
    def of(cls, outcomes: Sequence[bool | None], groups: Groups) -> Share:
        return cls([bool(outcome) for outcome in outcomes], [outcome is not False for outcome in outcomes], groups)

    @classmethod
    def mean_of(cls, shares: Sequence[Share]) -> Share:
        floor, ceiling = (
            [sum(row) / len(shares) for row in zip(*(share.outcomes[top] for share in shares), strict=True)]
            for top in (False, True)
        )
        return cls(floor, ceiling, shares[0].groups, 1 / len(shares))

    def value(self, top: bool) -> float:
        return sum(self.outcomes[top]) / self.n

    def effective_rows(self, top: bool) -> float:
        if top not in self._effective:
            self._effective[top] = effective_rows(self.outcomes[top], self.groups)
        return self._effective[top]

    def interval(self, top: bool, alpha: float) -> Interval:
        return wilson(self.value(top), self.effective_rows(top), alpha)

    def gains(self, other: Share, top: bool) -> list[float]:
        return [own - theirs for own, theirs in zip(self.outcomes[top], other.outcomes[not top], strict=True)]

    moved = gains

    def interval_over(self, other: Share, top: bool, alpha: float) -> Interval:
        return gain_interval(self.gains(other, top), self.groups, alpha)

    def p_against(self, other: Share, top: bool) -> float:
        return sign_flip_p(self.gains(other, top), self.groups, min(self._unit, other._unit))


class WinRate(Sample):
    """Against an opponent. It is its own comparison, so `other` can only be `Even`."""

    def __init__(self, nets: Sequence[int | None], groups: Groups) -> None:
        """Take 1 for a win, 0 for a tie and -1 for a loss."""
        self.n, self.unscored, self.groups = len(nets), nets.count(None), groups
        self._nets = {top: [(1 if top else -1) if net is None else net for net in nets] for top in (False, True)}

    def value(self, top: bool) -> float:
        return (1 + sum(self._nets[top]) / self.n) / 2

    def interval(self, top: bool, alpha: float) -> Interval:
        return Interval(*((1 + end) / 2 for end in gain_interval(self._nets[top], self.groups, alpha)))

    def p_against(self, other: Sample, top: bool) -> float:
        return sign_flip_p(self._nets[top], self.groups)

    def moved(self, other: Sample, top: bool) -> list[float]:
        return list(self._nets[top])


class Even(Sample):
    """The opponent's win rate against itself."""

    n, unscored = 1 << 62, 0

    def value(self, top: bool) -> float:
        return 0.5

    def interval(self, top: bool, alpha: float) -> Interval:
        return Interval(0.5, 0.5)


class MacroF1(Sample):
    def __init__(self, targets: list[str], answers: list[str | None], unknown: list[int], accuracy: Share) -> None:
        self.n, self.unscored, self.groups = len(targets), len(unknown), accuracy.groups
        self._targets, self._answers, self._unknown, self._accuracy = targets, answers, unknown, accuracy

    @cached_property
    def _counts(self) -> dict[bool, f1.Counts]:
        worst = f1.f1_counts(
            self._targets, f1.with_worst_answers(self._targets, self._answers, self._unknown), self.groups
        )
        best = list(self._answers)
        for index in self._unknown:
            best[index] = self._targets[index]
        return {False: worst, True: f1.f1_counts(self._targets, best, self.groups) if self._unknown else worst}

    def value(self, top: bool) -> float:
        return f1.macro_f1(self._counts[top])

    def interval(self, top: bool, alpha: float) -> Interval:
        """Wilson's, on as many rows as the jackknife allows, and never more than the accuracy has."""
        value, variance = self.value(top), f1.jackknife_variance(self._counts[top])
        rows = self._accuracy.effective_rows(top)
        return wilson(value, min(rows, value * (1 - value) / variance) if variance > 1e-15 else rows, alpha)

    def interval_over(self, other: MacroF1, top: bool, alpha: float) -> Interval:
        """The jackknife's, and never narrower than the accuracy's, since few differences make it too sure."""
        delta = self.value(top) - other.value(not top)
        half = z_score(alpha) * math.sqrt(f1.jackknife_variance(self._counts[top], other._counts[not top]))
        centre = self._accuracy.value(top) - other._accuracy.value(not top)
        low, high = self._accuracy.interval_over(other._accuracy, top, alpha)
        return Interval(max(delta - max(half, centre - low), -1), min(delta + max(half, high - centre), 1))

    def p_against(self, other: MacroF1, top: bool) -> float:
        return f1.permutation_p(self._counts[top], other._counts[not top])


class OrderRange(Sample):
    def __init__(self, accuracies: list[Share], measured: bool) -> None:
        """It is not measured if a candidate that sees the order was shown only one."""
        self._accuracies, self.groups = accuracies, accuracies[0].groups
        self.n = accuracies[0].n if measured else 0
        self.unscored = Share.mean_of(accuracies).unscored

    def _ends(self, top: bool) -> tuple[Share, Share]:
        pairs = permutations(range(len(self._accuracies)), 2)
        highs, lows = ([share.value(side) for share in self._accuracies] for side in (top, not top))
        best, worst = max(pairs, key=lambda pair: highs[pair[0]] - lows[pair[1]])
        return self._accuracies[best], self._accuracies[worst]

    def value(self, top: bool) -> float:
        if len(self._accuracies) == 1:
            return 0.0
        best, worst = self._ends(top)
        return max(best.value(top) - worst.value(not top), 0.0)

    def interval(self, top: bool, alpha: float) -> Interval:
        if len(self._accuracies) == 1:
            return Interval(0.0, 0.0)
        best, worst = self._ends(top)
        # The widest of many pairs was picked, which flatters the lower end.
        low = best.interval_over(worst, top, alpha / math.comb(len(self._accuracies), 2)).low
        return Interval(max(low, 0.0), max(best.interval_over(worst, top, alpha).high, 0.0))


class Spending(Sample):
    """Seconds or money for each row. Rows without a figure could have cost anything."""

    def __init__(self, amounts: Sequence[float | None], level: float | None) -> None:
        """Take the quantile at `level`, or else the mean."""
        self._known = sorted(amount for amount in amounts if amount is not None)
        self._level = level
        self.n = len(amounts) if self._known else 0
        self.unscored = self.n - len(self._known)

    def _amounts(self, top: bool) -> list[float]:
        return self._known + [math.inf] * self.unscored if top else [0.0] * self.unscored + self._known

    def value(self, top: bool) -> float:
        return quantile(self._amounts(top), self._level) if self._level else sum(self._amounts(top)) / self.n

    def interval(self, top: bool, alpha: float) -> Interval:
        if self._level:
            return quantile_interval(self._amounts(top), self._level, alpha)
        return Interval(0.0, math.inf) if top and self.unscored else mean_interval(self._amounts(top), alpha)


class Repeats(Sample):
    """A bench's figure for each repeat. One that is `exact`, such as a size, needs no repeats."""

    def __init__(self, figures: Sequence[float], exact: bool) -> None:
        self._figures, self._exact = sorted(figures), exact
        self.n, self.unscored = len(figures), 0

    def value(self, top: bool) -> float:
        return median(self._figures)

    def interval(self, top: bool, alpha: float) -> Interval:
        return Interval(self._figures[0], self._figures[-1]) if self._exact else median_interval(self._figures)


def aligned(own: Sequence[Sample], theirs: Sequence[Sample]) -> list[tuple[Sample, Sample]]:
    """Pair them by order. One that cannot see the order has a single sample, which stands for every order."""
    return [(own[at % len(own)], theirs[at % len(theirs)]) for at in range(max(len(own), len(theirs)))]
