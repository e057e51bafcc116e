"""Compares texts as sets of character 5-grams, without comparing every pair."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from scipy.sparse import csr_array

_GRAM = 5
_MIXER = np.uint64(0x9E3779B97F4A7C15)
_AT_ONCE = 4_000_000
"""Of grams, or of pairs. It bounds the memory."""


def _sets(texts: Sequence[str]) -> tuple[np.ndarray, Any]:
    """Return the distinct grams as sorted 64-bit hashes, and which of them each text has."""
    filled = [text.ljust(_GRAM, "\0") for text in texts]
    letters = np.frombuffer("".join(filled).encode("utf-32-le", "surrogatepass"), np.uint32)
    hashes = np.zeros(len(letters) - _GRAM + 1, np.uint64)
    for offset in range(_GRAM):
        hashes = (hashes + letters[offset : offset + len(hashes)]) * _MIXER
    counts = np.array([len(text) - _GRAM + 1 for text in filled])
    owners = np.repeat(np.arange(len(texts)), counts)
    grams, columns = np.unique(hashes[np.arange(len(owners)) + (_GRAM - 1) * owners], return_inverse=True)
    return grams, csr_array((np.ones(len(owners), bool), (owners, columns)))


def _must_share(sizes: np.ndarray) -> np.ndarray:
    return np.asarray(sizes // 20 + 1)


class GramIndex:
    """Two like sets must share several of their rarest grams, so only those are indexed and looked up.

    One shared gram would do for short texts, but long ones nearly always have one in common.
    """

    def __init__(self, texts: Sequence[str], likeness: float) -> None:
        self._likeness = likeness
        self._grams, sets = _sets(texts)
        self._ranks = np.bincount(sets.indices).argsort().argsort()
        self._sets, self._sizes = self._by_rank(sets, self._ranks), np.diff(sets.indptr)
        self._holders = self._rarest(self._sets, self._sizes).T.tocsr()

    def _by_rank(self, sets: Any, ranks: np.ndarray) -> Any:
        shape = sets.shape[0], len(self._grams)
        return csr_array((sets.data, ranks[sets.indices], sets.indptr), shape).sorted_indices()

    def _rarest(self, known: Any, sizes: np.ndarray) -> Any:
        """Grams that no indexed text has are the rarest of all, and find nothing."""
        beyond = np.ceil(self._likeness * sizes - 1e-9) - _must_share(sizes)
        rarest = known.astype(np.int32)
        rarest.data[np.arange(known.nnz) >= np.repeat(known.indptr[1:] - beyond, np.diff(known.indptr))] = 0
        rarest.eliminate_zeros()
        return rarest

    def alike(self, texts: Sequence[str]) -> Iterator[bool]:
        """Say of each text whether its Jaccard index with an indexed one reaches the likeness."""
        step = max(_AT_ONCE // max(len(self._sizes), *map(len, texts)), 1)
        for start in range(0, len(texts), step):
            yield from self._alike(texts[start : start + step]).tolist()

    def _alike(self, texts: Sequence[str]) -> np.ndarray:
        grams, sets = _sets(texts)
        places = np.searchsorted(self._grams, grams).clip(max=len(self._grams) - 1)
        indexed, sizes = np.flatnonzero(self._grams[places] == grams), np.diff(sets.indptr)
        known = self._by_rank(sets[:, indexed], self._ranks[places[indexed]])
        shared = (self._rarest(known, sizes) @ self._holders).tocoo()
        one, other = sizes[shared.row], self._sizes[shared.col]
        suspect = shared.data >= self._likeness * _must_share(one) - 1
        suspect &= np.minimum(one, other) >= self._likeness * np.maximum(one, other) - 1e-9
        # The likeliest first, since a text needs only one.
        pairs = np.flatnonzero(suspect)[np.argsort(-shared.data[suspect])]
        found, step = np.zeros(len(texts), bool), max(_AT_ONCE // sizes.max(), 1)
        while len(pairs := pairs[~found[shared.row[pairs]]]):
            some, pairs = pairs[:step], pairs[step:]
            common = known[shared.row[some]].multiply(self._sets[shared.col[some]]).sum(1)
            found[shared.row[some][common >= self._likeness * (one[some] + other[some] - common) - 1e-9]] = True
        return found
