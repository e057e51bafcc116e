"""Finds texts that repeat, or nearly repeat, others."""

from collections.abc import Sequence

from sqlite_utils import Database

from gatelab.store.content import bare_words, digest
from gatelab.store.db.connection import remember

NEARLY_THE_SAME = 0.8


def resembling(texts: Sequence[str], others: Sequence[str]) -> list[int]:
    """Return the indices of the texts whose character 5-grams have a Jaccard index of 0.8 or more with another's."""
    from gatelab.store.data.gram_sets import GramIndex

    if not texts or not others:
        return []
    index = GramIndex(list({bare_words(other) for other in set(others)}), NEARLY_THE_SAME)
    distinct = list(dict.fromkeys(texts))
    alike = dict(zip(distinct, index.alike(list(map(bare_words, distinct))), strict=True))
    return [at for at, text in enumerate(texts) if alike[text]]


def remembered_resembling(db: Database, texts: list[str], others: list[str]) -> list[int]:
    if not texts or not others:
        return []
    return remember(db, digest("resembling", texts, others), lambda: resembling(texts, others))
