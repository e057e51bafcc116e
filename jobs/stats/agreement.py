"""How far label sources agree."""

from collections import Counter
from collections.abc import Hashable, Sequence
from itertools import combinations


def cohen_kappa(first: Sequence[Hashable], second: Sequence[Hashable]) -> float | None:
    """None where it is undefined: no rows, or one and the same label throughout."""
    n, by_chance = len(first), _pairs_alike(first, second)
    if by_chance == n * n:
        return None
    agreed = sum(one == other for one, other in zip(first, second, strict=True))
    return (agreed * n - by_chance) / (n * n - by_chance)


def _pairs_alike(first: Sequence[Hashable], second: Sequence[Hashable]) -> int:
    counts = Counter(second)
    return sum(count * counts[label] for label, count in Counter(first).items())


def kappa_floor(first: Sequence[Hashable], second: Sequence[Hashable], least_agreement: float) -> float | None:
    """Kappa at the lower end of the agreement's interval. The textbook interval has no width at full agreement."""
    chance = _pairs_alike(first, second) / len(first) ** 2
    return (least_agreement - chance) / (1 - chance) if chance < 1 else None


def mean_kappa(sources: Sequence[Sequence[Hashable]]) -> float | None:
    """Cohen's kappa for two sources, and for more its mean over the pairs."""
    kappas = [kappa for pair in combinations(sources, 2) if (kappa := cohen_kappa(*pair)) is not None]
    return sum(kappas) / len(kappas) if kappas else None
