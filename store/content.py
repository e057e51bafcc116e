"""When two things count as the same: digests of content, and loose spellings of a name."""

import hashlib
import re
import unicodedata
from collections.abc import Hashable, Sequence
from itertools import takewhile

from pydantic_core import to_json

_WORD = re.compile(r"\w+")


def digest(*parts: object) -> str:
    """Hash JSON-like values, dataclasses and pydantic models. A dictionary's order counts."""
    return hashlib.sha256(to_json(parts)).hexdigest()[:32]


def draw(*parts: object) -> float:
    """Return a number in [0, 1) that looks random but depends only on the parts."""
    return int(digest(*parts)[:12], 16) / 16**12


def shared_length(*sequences: Sequence[Hashable]) -> int:
    """Return how far they begin alike."""
    return sum(1 for _ in takewhile(lambda at: len(set(at)) == 1, zip(*sequences, strict=False)))


def storable(text: str) -> str:
    """JSON can hold half of a surrogate pair, which no file, database or tokenizer takes."""
    return text.encode(errors="replace").decode()


def fold(name: str) -> str:
    """Ignore letter case and stray spaces in a header, a label or a split."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def fold_visible(name: str) -> str:
    """A mark that nobody can see, such as a zero-width space, must not open a sealed row."""
    return fold("".join(mark for mark in name if unicodedata.category(mark) != "Cf"))


def bare_words(text: str) -> str:
    """Ignore punctuation too, unless the text has nothing else."""
    folded = fold(text)
    return " ".join(_WORD.findall(folded)) or folded
