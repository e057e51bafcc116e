"""Finds texts that repeat, or nearly repeat, others."""

import math
from collections import Counter
from collections.abc import Sequence
from functools import cache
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

    Two such sets must share several of their rarest grams, so only those are indexed and looked up. One shared gram
    would do for short texts, but long ones nearly always have one in common.
    """
    exact = set(others)
    indexed = list({grams(other) for other in exact})
    frequency = Counter(chain.from_iterable(indexed))
    rank = {gram: place for place, gram in enumerate(sorted(frequency, key=frequency.__getitem__))}

    def rarest(members: frozenset[str]) -> list[int]:
        """Grams that no other has are the rarest of all, and find nothing."""
        known = sorted(rank[gram] for gram in members if gram in rank)
        beyond = math.ceil(NEARLY_THE_SAME * len(members) - 1e-9) - _must_share(members)
        return known[: max(len(known) - beyond, 0)]

    holders: dict[int, list[int]] = {}
    for number, members in enumerate(indexed):
        for gram in rarest(members):
            holders.setdefault(gram, []).append(number)

    @cache
    def resembles(text: str) -> bool:
        members = grams(text)
        shared, least = (
            Counter(chain.from_iterable(holders.get(gram, ()) for gram in rarest(members))),
            _must_share(members),
        )
        suspects = (number for number, count in shared.items() if count >= NEARLY_THE_SAME * least - 1)
        return any(_nearly_the_same(members, indexed[number]) for number in suspects)

    return [index for index, text in enumerate(texts) if text in exact or resembles(text)]


def _must_share(members: frozenset[str]) -> int:
    return len(members) // 20 + 1


def _nearly_the_same(one: frozenset[str], other: frozenset[str]) -> bool:
    if min(len(one), len(other)) < NEARLY_THE_SAME * max(len(one), len(other)) - 1e-9:
        return False
    shared = len(one & other)
    return shared >= NEARLY_THE_SAME * (len(one) + len(other) - shared) - 1e-9


def remembered_resembling(db: Database, texts: list[str], others: list[str]) -> list[int]:
    if not texts or not others:
        return []
    return remember(db, digest("resembling", texts, others), lambda: resembling(texts, others))
