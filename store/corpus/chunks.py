"""A corpus's address, a document, and its chunks. Those do not overlap, so joined they are the document."""

import re
from typing import NamedTuple

from gatelab.store.content import digest

# The best place to cut first.
_BREAKS = tuple(map(re.compile, (r"\n\s*\n", r"[.!?]\s+|[。\n]", r"\s+")))


class Address(NamedTuple):
    file: str | None = None
    variable: str | None = None
    table: str = "corpus"

    def __str__(self) -> str:
        return self.file or f"the Postgres of {self.variable}"


class Document(NamedTuple):
    url: str
    title: str
    text: str

    @property
    def id(self) -> str:
        return digest(self.url)

    @property
    def hash(self) -> str:
        return digest(self.title, self.text)


def chunks_of(text: str, size: int) -> list[str]:
    chunks, start = [], 0
    while len(text) - start > size:
        ends = ([match.end() for match in mark.finditer(text, start + size // 4, start + size)] for mark in _BREAKS)
        end = next(filter(None, ends), [start + size])[-1]
        chunks.append(text[start:end])
        start = end
    return [*chunks, text[start:]]
