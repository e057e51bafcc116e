"""Which texts are sealed. They are known by digest, so that `gates.lock` and snapshots can hold them."""

from collections.abc import Iterable

from gatelab.store.content import digest, fold
from gatelab.store.data.rows import Row


def text_digest(text: str) -> str:
    return digest(fold(text))[:16]


class Seals:
    def __init__(self, digests: Iterable[str]) -> None:
        self.digests = set(digests)

    def hold(self, row: Row) -> bool:
        if not (row.earlier or row.gist or row.origin):  # most rows, at half the cost
            return row.input in self
        return any(text in self for text in row.exposes)

    def __contains__(self, text: str) -> bool:
        return bool(self.digests) and text_digest(text) in self.digests
