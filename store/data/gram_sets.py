"""Compares texts as sets of character 5-grams, without comparing every pair."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

_GRAM = 5
_MIXER = np.uint64(0x9E3779B97F4A7C15)
_SUSPECTS_AT_ONCE = 64


def _grams(text: str) -> np.ndarray:
    """Return the distinct ones, as sorted 64-bit hashes."""
    letters = np.frombuffer(text.ljust(_GRAM, "\0").encode("utf-32-le", "surrogatepass"), np.uint32)
    hashes = np.zeros(len(letters) - _GRAM + 1, np.uint64)
    for offset in range(_GRAM):
        hashes = (hashes + letters[offset : offset + len(hashes)]) * _MIXER
    hashes.sort()
    return hashes.compress(np.append(True, hashes[1:] != hashes[:-1]))


def _must_share(size: int) -> int:
    return size // 20 + 1


class _Lists:
    """Lists of numbers, laid end to end."""

    def __init__(self, items: np.ndarray, sizes: np.ndarray) -> None:
        self.items, self.sizes, self._ends = items, sizes, sizes.cumsum()

    def joined(self, which: np.ndarray) -> np.ndarray:
        sizes = self.sizes[which]
        return np.asarray(self.items[np.arange(sizes.sum()) + (self._ends[which] - sizes.cumsum()).repeat(sizes)])


class GramIndex:
    """Two like sets must share several of their rarest grams, so only those are indexed and looked up.

    One shared gram would do for short texts, but long ones nearly always have one in common.
    """

    def __init__(self, texts: Sequence[str], likeness: float) -> None:
        self._likeness = likeness
        sets = list(map(_grams, texts))
        self._grams, places, counts = np.unique(np.concatenate(sets), return_inverse=True, return_counts=True)
        self._ranks = counts.argsort().argsort()
        self._sets = _Lists(self._ranks[places], np.array(list(map(len, sets))))
        rarest = [self._rarest(own, len(own)) for own in np.split(self._sets.items, self._sets.sizes.cumsum()[:-1])]
        owners, ranks = np.arange(len(sets)).repeat(list(map(len, rarest))), np.concatenate(rarest)
        self._holders = _Lists(owners[ranks.argsort()], np.bincount(ranks, minlength=len(self._grams)))

    def _rarest(self, known: np.ndarray, size: int) -> np.ndarray:
        """Grams that no indexed text has are the rarest of all, and find nothing."""
        beyond = math.ceil(self._likeness * size - 1e-9) - _must_share(size)
        return np.sort(known)[: max(len(known) - beyond, 0)]

    def alike(self, texts: Sequence[str]) -> Iterator[bool]:
        """Say of each text whether its Jaccard index with an indexed one reaches the likeness."""
        held = np.zeros(len(self._grams), np.int32)
        for grams in map(_grams, texts):
            places = np.minimum(self._grams.searchsorted(grams), len(self._grams) - 1)
            known = self._ranks[places[self._grams[places] == grams]]
            held[known] = 1
            yield any(self._has_a_twin(held, len(grams), some) for some in self._suspects(known, len(grams)))
            held[known] = 0

    def _suspects(self, known: np.ndarray, size: int) -> Iterator[np.ndarray]:
        """The likeliest first, since a text needs only one."""
        others, shared = np.unique(self._holders.joined(self._rarest(known, size)), return_counts=True)
        sizes = self._sets.sizes[others]
        suspect = shared >= self._likeness * _must_share(size) - 1
        suspect &= np.minimum(sizes, size) >= self._likeness * np.maximum(sizes, size) - 1e-9
        others = others[suspect][np.argsort(-shared[suspect])]
        return (others[start : start + _SUSPECTS_AT_ONCE] for start in range(0, len(others), _SUSPECTS_AT_ONCE))

    def _has_a_twin(self, held: np.ndarray, size: int, others: np.ndarray) -> bool:
        sizes = self._sets.sizes[others]
        common = np.add.reduceat(held[self._sets.joined(others)], sizes.cumsum() - sizes)
        return bool((common >= self._likeness * (size + sizes - common) - 1e-9).any())
