"""A window on a log of any size. It keeps a byte offset, and reads only the lines that it shows."""

import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from rich.cells import chop_cells

from gatelab.console.exports.document import printable

_LONGEST_LINE = 16 << 20
_SHOWN_BYTES = 2000
_BEFORE_A_MATCH = 30
_CHUNK = 1 << 18
Bytes = mmap.mmap | bytes


class Row(NamedTuple):
    start: int
    """Of its line, in bytes."""
    part: int
    text: str


@dataclass
class Window:
    rows: list[str]
    place: str


class Pager:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.width, self.height = 80, 1
        self.sought = ""
        self.stopped = False
        """Set from another thread, this ends a search."""
        self._top: Row | None = None
        """None while it follows the end."""
        self._match: int | None = None

    @contextmanager
    def _opened(self) -> Iterator[Bytes]:
        if not self.path.exists() or not self.path.stat().st_size:
            yield b""
            return
        with self.path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as log:
            yield log

    def window(self) -> Window:
        with self._opened() as log:
            rows = list(islice(self._from(log, self._top), self.height + 1)) if self._top else []
            if self._top and len(rows) > self.height:
                return Window([row.text for row in rows[:-1]], f"{self._top.start * 100 // len(log)}%")
            rows = list(islice(self._before(log, Row(len(log), 0, "")), self.height))
            return Window([row.text for row in reversed(rows)], "end" if self._top else "following")

    def scroll(self, rows: int) -> None:
        with self._opened() as log:
            last_page = list(islice(self._before(log, Row(len(log), 0, "")), self.height))
            self._match = None
            if not last_page or rows > len(log):
                self._top = None
            elif rows < -len(log):
                self._top = Row(0, 0, "")
            else:
                top = min(self._top or last_page[-1], last_page[-1])
                passed = islice(self._before(log, top), -rows) if rows < 0 else islice(self._from(log, top), rows + 1)
                *_, top = chain([top], passed)
                self._top = None if rows > 0 and top >= last_page[-1] else top

    def search(self, backwards: bool = False) -> bool:
        """Go to the next line that holds what is sought, around the end if need be. Say whether any does."""
        with self._opened() as log:
            start = self._top.start if self._top else 0
            if self._match is not None:
                start = _line_start(log, self._match) if backwards else _line_end(log, self._match)
            stretches = [(start, len(log)), (0, start)]
            for low, high in reversed(stretches) if backwards else stretches:
                if (found := self._find(low, high, backwards)) is not None:
                    self._match = found
                    rows = self._rows(log, _line_start(log, found))
                    self._top = next((row for row in rows if self.sought.lower() in row.text.lower()), rows[0])
                    return True
        return False

    def _find(self, low: int, high: int, backwards: bool) -> int | None:
        """Read, not mapped, since the screen's thread can run during a read and not during a page fault."""
        spellings = {each.encode().lower() for each in (self.sought, self.sought.lower(), self.sought.capitalize())}
        starts = range(low, high, _CHUNK)
        if not starts:
            return None
        with self.path.open("rb") as file:
            for start in reversed(starts) if backwards else starts:
                size = min(_CHUNK + max(map(len, spellings)) - 1, high - start)
                chunk = os.pread(file.fileno(), size, start).lower()
                places = [at for each in spellings if (at := chunk.rfind(each) if backwards else chunk.find(each)) >= 0]
                if places:
                    return start + (max(places) if backwards else min(places))
                if self.stopped:
                    break
        return None

    def _from(self, log: Bytes, first: Row) -> Iterator[Row]:
        start, skipped = first.start, first.part
        while start < len(log):
            yield from self._rows(log, start)[skipped:]
            start, skipped = _line_end(log, start), 0

    def _before(self, log: Bytes, first: Row) -> Iterator[Row]:
        start = min(first.start, len(log))
        yield from reversed(self._rows(log, start)[: first.part])
        while start > 0:
            start = _line_start(log, start - 1)
            yield from reversed(self._rows(log, start))

    def _rows(self, log: Bytes, start: int) -> list[Row]:
        end = _line_end(log, start)
        while end > start and log[end - 1] in b"\r\n":
            end -= 1
        # A progress bar redraws its line, and only the last drawing matters, unless a match is in another.
        anchor = self._match if self._match is not None and start <= self._match < end else None
        first = max(log.rfind(b"\r", start, end if anchor is None else anchor) + 1, start)
        shown = anchor - _BEFORE_A_MATCH if anchor and anchor - first > _SHOWN_BYTES // 2 else first
        text = printable(log[shown : min(end, shown + _SHOWN_BYTES)].decode(errors="replace")).expandtabs(4)
        if shown > first:
            text = f"[{shown - first:,} bytes before] {text}"
        if end > shown + _SHOWN_BYTES:
            text += f" [{end - shown - _SHOWN_BYTES:,} more bytes]"
        return [Row(start, part, each) for part, each in enumerate(chop_cells(text, max(self.width, 2)) or [""])]


def _line_start(log: Bytes, inside: int) -> int:
    floor = max(inside - _LONGEST_LINE, 0)
    return max(log.rfind(b"\n", floor, inside) + 1, floor)


def _line_end(log: Bytes, inside: int) -> int:
    ceiling = min(inside + _LONGEST_LINE + 1, len(log))
    return log.find(b"\n", inside, ceiling) + 1 or ceiling
