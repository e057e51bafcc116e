"""Macro F1, its uncertainty across groups, and a paired test of it."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from gatelab.jobs.stats.intervals import Groups

_PERMUTATIONS = 4000
_AT_ONCE = 500
Counts = NDArray[np.float64]


def f1_counts(targets: Sequence[str], answers: Sequence[str | None], groups: Groups) -> Counts:
    """Count [group, hits or mentions, class]. The classes are those that have rows."""
    classes = {name: index for index, name in enumerate(sorted(set(targets)))}
    numbers = {group: index for index, group in enumerate(dict.fromkeys(groups or range(len(targets))))}
    owner = np.array([numbers[group] for group in groups or range(len(targets))])
    wanted = np.array([classes[target] for target in targets])
    given = np.array([classes.get(answer or "", -1) for answer in answers])
    counts = np.zeros((len(numbers), 2, len(classes)))
    np.add.at(counts[:, 0], (owner[wanted == given], wanted[wanted == given]), 2)
    np.add.at(counts[:, 1], (owner, wanted), 1)
    np.add.at(counts[:, 1], (owner[given >= 0], given[given >= 0]), 1)
    return counts


def with_worst_answers(targets: Sequence[str], answers: Sequence[str | None], unknown: list[int]) -> list[str | None]:
    """Give each unknown row the wrong answer that lowers the macro F1 most."""
    filled, classes = list(answers), sorted(set(targets))
    hits = Counter(target for target, answer in zip(targets, answers, strict=True) if target == answer)
    mentions: Counter[str | None] = Counter([*targets, *answers])
    for index in unknown:
        wrong = (name for name in classes if name != targets[index])
        filled[index] = max(wrong, key=lambda name: hits[name] / (mentions[name] * (mentions[name] + 1)), default=None)
        mentions[filled[index]] += 1
    return filled


def _score(totals: Counts) -> Counts:
    hits, mentions = totals[..., 0, :], totals[..., 1, :]
    scores: Counts = (hits / np.maximum(mentions, 1)).sum(-1) / np.maximum((mentions > 0).sum(-1), 1)
    return scores


def macro_f1(counts: Counts) -> float:
    return float(_score(counts.sum(0)))


def jackknife_variance(counts: Counts, minus: Counts | None = None) -> float:
    """Of the macro F1, or of its difference from another's, leaving out one group at a time."""
    without = _score(counts.sum(0) - counts)
    if minus is not None:
        without = without - _score(minus.sum(0) - minus)
    return float((len(counts) - 1) * without.var())


def permutation_p(first: Counts, second: Counts) -> float:
    """Two-sided, from seeded swaps of the two candidates' answers within each group."""
    change = (second - first)[(first != second).any((1, 2))]
    observed, totals = abs(macro_f1(first) - macro_f1(second)), (first.sum(0), second.sum(0))
    generator, as_large = np.random.default_rng(0), 0
    for _ in range(_PERMUTATIONS // _AT_ONCE):
        swapped = np.tensordot(generator.integers(0, 2, (_AT_ONCE, len(change))).astype(float), change, 1)
        as_large += int((abs(_score(totals[0] + swapped) - _score(totals[1] - swapped)) >= observed - 1e-12).sum())
    return (as_large + 1) / (_PERMUTATIONS + 1)
