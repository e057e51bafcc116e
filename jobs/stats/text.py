"""Repetition within a text, and resemblance between texts."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from itertools import chain

from gatelab.store.content import bare_words

NEARLY_THE_SAME = 0.8
_GRAM = 5
# Thai, kana and Han are written without spaces.
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0003134f"
_TOKEN = re.compile(rf"[{_UNSPACED}]|[^\s{_UNSPACED}]+")


def repetition(text: str) -> float:
    """The share of a text's 5-grams of tokens that repeat an earlier one."""
    tokens = _TOKEN.findall(text)
    grams = list(zip(*(tokens[start:] for start in range(_GRAM)), strict=False))
    return 1 - len(set(grams)) / len(grams) if grams else 0.0


def grams(text: str) -> frozenset[str]:
    words = bare_words(text)
    return frozenset(words[start : start + _GRAM] for start in range(max(len(words) - _GRAM + 1, 1)))


def resembling(texts: Sequence[str], others: Sequence[str]) -> list[int]:
    """Return the indices of the texts whose character 5-grams have a Jaccard index of 0.8 or more with another's.

    Two such sets must share one of their rarest grams, so only those are indexed and looked up.
    """
    if not others:
        return []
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
