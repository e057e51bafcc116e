"""Repetition within a text."""

import re
from functools import lru_cache

_GRAM = 5
# Thai, kana and Han are written without spaces.
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0003134f"
_TOKEN = re.compile(rf"[{_UNSPACED}]|[^\s{_UNSPACED}]+")


@lru_cache(maxsize=1 << 16)  # an answer is screened for each of its marks and metrics
def repetition(text: str) -> float:
    """The share of a text's 5-grams of tokens that repeat an earlier one."""
    tokens = _TOKEN.findall(text)
    grams = list(zip(*(tokens[start:] for start in range(_GRAM)), strict=False))
    return 1 - len(set(grams)) / len(grams) if grams else 0.0
