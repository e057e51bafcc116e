"""Finds texts that repeat, or nearly repeat, others."""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import chain

from sqlite_utils import Database

from gatelab.store.content import bare_words, digest
from gatelab.store.db.connection import remember

NEARLY_THE_SAME = 0.8
_GRAM = 5


def grams(text: str) -> frozenset[str]:
    words = bare_words(text)
    return frozenset(words[start : start + _GRAM] for start in range(max(len(words) - _GRAM + 1, 1)))


def resembling(texts: Sequence[str], others: Sequence[str]) -> list[int]:
    """Return the indices of the texts whose character 5-grams have a Jaccard index of 0.8 or more with another's.

    Two such sets must share one of their rarest grams, so only those are indexed and looked up.
    """
    exact = set(others)
    indexed = list({grams(other) for other in exact})
    frequency = Counter(chain.from_iterable(indexed))

    def rarest(members: frozenset[str]) -> list[str]:
        count = len(members) - math.ceil(NEARLY_THE_SAME * len(members) - 1e-9) + 1
        return sorted(sorted(members), key=frequency.__getitem__)[:count]

    holders: dict[str, list[int]] = {}
    for number, members in enumerate(indexed):
        for gram in rarest(members):
            holders.setdefault(gram, []).append(number)

    def resembles(members: frozenset[str]) -> bool:
        suspects = (indexed[number] for number in {n for gram in rarest(members) for n in holders.get(gram, ())})
        return any(_nearly_the_same(members, suspect) for suspect in suspects)

    return [index for index, text in enumerate(texts) if text in exact or resembles(grams(text))]


def _nearly_the_same(one: frozenset[str], other: frozenset[str]) -> bool:
    if min(len(one), len(other)) < NEARLY_THE_SAME * max(len(one), len(other)) - 1e-9:
        return False
    shared = len(one & other)
    return shared >= NEARLY_THE_SAME * (len(one) + len(other) - shared) - 1e-9


def remembered_resembling(db: Database, texts: list[str], others: list[str]) -> list[int]:
    if not texts or not others:
        return []
    return remember(db, digest("resembling", texts, others), lambda: resembling(texts, others))
