"""How far label sources agree."""

from collections import Counter
from collections.abc import Hashable, Sequence
from itertools import combinations


def cohen_kappa(first: Sequence[Hashable], second: Sequence[Hashable]) -> float | None:
    """None where it is undefined: no rows, or one and the same label throughout."""
    n, counts = len(first), Counter(second)
    by_chance = sum(count * counts[label] for label, count in Counter(first).items())
    if by_chance == n * n:
        return None
    agreed = sum(one == other for one, other in zip(first, second, strict=True))
    return (agreed * n - by_chance) / (n * n - by_chance)


def mean_kappa(sources: Sequence[Sequence[Hashable]]) -> float | None:
    """Cohen's kappa for two sources, and for more its mean over the pairs."""
    kappas = [kappa for pair in combinations(sources, 2) if (kappa := cohen_kappa(*pair)) is not None]
    return sum(kappas) / len(kappas) if kappas else None
