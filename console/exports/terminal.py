"""A document for the terminal. No text in it is read as markup."""

from collections.abc import Iterator

from rich import box
from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, RenderResult
from rich.table import Table as RichTable
from rich.text import Text

from gatelab.console.exports.document import Bullets, Document, Heading, Paragraph, Table, printable

_STYLES = {
    **dict.fromkeys(("pass", "done"), "green"),
    **dict.fromkeys(("fail", "failed"), "red"),
    **dict.fromkeys(("undecided", "pending", "running"), "yellow"),
}
_GAP = 2


def styled(cell: str) -> Text:
    return Text(printable(cell), style=_STYLES.get(cell.partition(",")[0], ""))


class Rendered:
    def __init__(self, document: Document) -> None:
        self._document = document

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for index, block in enumerate(self._document):
            if index and not isinstance(self._document[index - 1], Heading):
                yield Text()
            match block:
                case Heading(text, level):
                    yield Text(printable(text), style="bold underline" if level == 1 else "bold")
                case Paragraph(text):
                    yield Text(printable(text))
                case Bullets(items):
                    grid = RichTable.grid(padding=(0, 1))
                    grid.add_column()
                    grid.add_column(overflow="fold")
                    for item in items:
                        grid.add_row("-", Text(printable(item)))
                    yield grid
                case Table():
                    yield from _side_by_side_or_stacked(block, options.max_width)


def _side_by_side_or_stacked(table: Table, width: int) -> Iterator[RichTable | Text]:
    """Split a wide table by columns, since a figure that is wrapped or cut cannot be read."""
    widths = [max(map(cell_len, column)) + _GAP for column in zip(table.headers, *table.rows, strict=True)]
    keys = list(range(table.key_columns))
    parts = [list(keys)]
    for column in range(table.key_columns, len(widths)):
        if len(parts[-1]) > len(keys) and sum(widths[index] for index in (*parts[-1], column)) - _GAP > width:
            parts.append(list(keys))
        parts[-1].append(column)
    for number, columns in enumerate(parts):
        if number:
            yield Text()
        part = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0), header_style="")
        for column in columns:
            part.add_column(Text(printable(table.headers[column])), overflow="fold")
        for cells in table.rows:
            part.add_row(*(styled(cells[column]) for column in columns))
        yield part
