"""Tables with a cursor. Textual's own measures every row that it is given, which takes seconds for 10,000."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from rich.text import Text

from gatelab.console.tui.widgets.canvas import FAR, Canvas
from gatelab.console.tui.widgets.text import fitted, line

_GAP = "  "
_NARROWEST = 80


class Column(NamedTuple):
    title: str
    most: int = 30
    """It grows to this width, for each 80 of the table's. The last column takes whatever is left."""
    room: int = 0
    """It is left out of a table that is narrower."""


class Listing[T](Canvas):
    def __init__(
        self,
        columns: Sequence[Column],
        cells: Callable[[T], Sequence[str | Text]],
        identity: Callable[[T], Hashable],
        words: Callable[[T], str] = str,
        heading: str = "",
        classes: str = "",
    ) -> None:
        """The cursor stays with an item of the same `identity`, and a filter searches its `words`."""
        super().__init__(heading, classes)
        self.columns = columns
        self.items: Sequence[T] = ()
        self.cursor = 0
        self.most_lines = FAR
        self.sought = ""
        self.when_empty = "Reading..."
        self._cells, self._identity, self._words = cells, identity, words
        self._all: Sequence[T] = ()
        self._widths: dict[Column, int] = {}
        self._awaited: Hashable = None
        self._top = 0

    @property
    def selected(self) -> T | None:
        return self.items[self.cursor] if self.items else None

    def show(self, items: Sequence[T], when_empty: str = "Nothing.") -> None:
        before, self._all, self.when_empty = self.selected, items, when_empty
        self.items = items
        for word in self.sought.casefold().split():
            self.items = [item for item in self.items if word in self._words(item).casefold()]
        self.select(self._awaited or (None if before is None else self._identity(before)))

    def await_item(self, identity: Hashable) -> None:
        self._awaited = identity
        self.seek("")

    def seek(self, words: str) -> None:
        self.sought = words.strip()
        self.show(self._all, self.when_empty)

    def select(self, identity: Hashable) -> None:
        self.cursor = next((index for index, item in enumerate(self.items) if self._identity(item) == identity), 0)
        if self.items and self._identity(self.items[self.cursor]) == self._awaited:
            self._awaited = None
        self.redraw()

    def move(self, lines: int) -> None:
        self._awaited = None
        self.cursor = max(min(self.cursor + lines, len(self.items) - 1), 0)
        self.redraw()

    @property
    def _titled(self) -> bool:
        return any(column.title for column in self.columns)

    def lines_wanted(self, width: int) -> int:
        return min(len(self.items) + self._titled, self.most_lines) if self.items else 1

    def draw(self, width: int, height: int) -> list[Text]:
        count = f"{self.cursor + 1:,}/{len(self.items):,}" if self.items else ""
        self.position = f"/{line(self.sought[:20])} {count}".strip() if self.sought else count
        if not self.items:
            return [Text("  ") + line("Nothing matches. Esc clears the filter." if self.sought else self.when_empty)]
        height = max(height - self._titled, 1)
        self._top = max(min(self._top, self.cursor, len(self.items) - height), self.cursor - height + 1, 0)
        rows = [
            [line(cell) if isinstance(cell, str) else cell for cell in self._cells(item)]
            for item in self.items[self._top : self._top + height]
        ]
        titles = [line(column.title, "bold") for column in self.columns]
        # Widths only grow, so that nothing jumps about while a job counts up.
        for column, *cells in zip(self.columns, titles, *rows, strict=True):
            widest = max(self._widths.get(column, 0), *(cell.cell_len for cell in cells))
            self._widths[column] = min(widest, column.most * max(width // _NARROWEST, 1))
        shown = self._in_view(width)
        lines = [self._row(cells, shown, self._top + y == self.cursor, width) for y, cells in enumerate(rows)]
        return [self._row(titles, shown, False, width), *lines] if self._titled else lines

    def _in_view(self, width: int) -> list[int]:
        return [index for index, column in enumerate(self.columns) if width >= column.room]

    def _width(self, index: int) -> int:
        return self._widths[self.columns[index]]

    def _row(self, cells: list[Text], shown: list[int], selected: bool, width: int) -> Text:
        padded = [*(fitted(cells[index], self._width(index)) for index in shown[:-1]), cells[shown[-1]]]
        row = fitted(Text.assemble("> " if selected else "  ", Text(_GAP).join(padded)), width)
        return Text.assemble((row.plain, "reverse")) if selected else row


class Grid[T](Listing[T]):
    """Its cursor is on one cell. The first column stays in view, and the others scroll sideways."""

    column = 1
    _left = 1

    def shift(self, columns: int) -> None:
        self.column = max(min(self.column + columns, len(self.columns) - 1), 1)
        self.redraw()

    def _in_view(self, width: int) -> list[int]:
        def fits(first: int, last: int) -> bool:
            return sum(self._width(index) + len(_GAP) for index in (0, *range(first, last + 1))) + len(_GAP) <= width

        self._left = min(self._left, self.column)
        while self._left < self.column and not fits(self._left, self.column):
            self._left += 1
        later = [index for index in range(self._left + 1, len(self.columns)) if fits(self._left, index)]
        if len(later) + 2 < len(self.columns):
            self.position = f"h/l {self.column}/{len(self.columns) - 1}"
        elif len(self.items) < self.room:
            self.position = ""
        return [0, self._left, *later]

    def _row(self, cells: list[Text], shown: list[int], selected: bool, width: int) -> Text:
        padded = [fitted(cells[index], self._width(index)) for index in shown]
        if selected:
            place = shown.index(self.column)
            padded[place] = Text.assemble((padded[place].plain, "reverse"))
        return Text.assemble("> " if selected else "  ", Text(_GAP).join(padded))
