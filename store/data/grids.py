"""Tables that have a header, and perhaps a title above it: separated text, and workbooks."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from statistics import mode
from typing import Any

from gatelab.store.content import fold
from gatelab.store.data.tables import Sheet, cell_text
from gatelab.store.errors import LabError, suggest
from gatelab.store.limits import MAX_CELL_CHARACTERS
from gatelab.store.text import read_row_text

_HEADER_WITHIN = 30
_SNIFFED_CHARACTERS = 4000
_SEPARATORS = "\t;,|"
_USUAL_HEADERS = {"id", "input", "text", "prompt", "messages", "label", "target", "category"}
_FENCE = "```"
_QUOTED = re.compile(r'"(?:[^"]|"")*+"')

Line = tuple[int, Sequence[Any]]


def read_separated(path: Path, known: str) -> Sheet:
    text = read_row_text(path)
    if text.startswith(_FENCE):  # as pasted from a chat. The opening one passes for a title
        text = text.rstrip().removesuffix(_FENCE)
    csv.field_size_limit(MAX_CELL_CHARACTERS)
    separator = _separator(text, known)
    plain = _whole_tsv_lines(text) if separator == "\t" and '"' in text else []
    return _below_header(path, iter(plain) if plain else _quoted_lines(path, text, separator), known, "line")


def _separator(text: str, known: str) -> str:
    """Only the header is sniffed, since rows of prose hold every separator."""
    top = [line[:_SNIFFED_CHARACTERS] for line in islice(io.StringIO(text), _HEADER_WITHIN)]
    marks = [_sniffed(line, known) for line in top]
    rows = [next(csv.reader([line], delimiter=m, skipinitialspace=True)) for line, m in zip(top, marks, strict=True)]
    if (header := _naming(rows, known)) is not None:
        return marks[header]
    split = [(mark, row) for mark, row in zip(marks, rows, strict=True) if row[1:]]
    return max(split, key=lambda line: not _USUAL_HEADERS.isdisjoint(map(fold, line[1])), default=",")[0]


def _sniffed(line: str, known: str) -> str:
    sniffer = csv.Sniffer()
    naming = {mark for mark in _SEPARATORS if mark in line and known and known in map(fold, line.split(mark))}
    sniffer.preferred = sorted(_SEPARATORS, key=lambda mark: (mark in naming, line.count(mark)), reverse=True)
    # The comma gives a header of one column something to be found.
    return sniffer.sniff(line.rstrip("\n") + ",", _SEPARATORS).delimiter


def _whole_tsv_lines(text: str) -> list[Line]:
    """Plain TSV has no quoting. If every line has all its tabs, a stray quote is text and joins no lines."""
    lines = [(number, line.split("\t")) for number, line in enumerate(text.split("\n"), 1) if line]
    if len({len(cells) for _, cells in lines}) != 1:
        return []
    return [
        (n, [cell[1:-1].replace('""', '"') if _QUOTED.fullmatch(cell) else cell for cell in cells])
        for n, cells in lines
    ]


def _quoted_lines(path: Path, text: str, separator: str) -> Iterator[Line]:
    # Strict, or an unclosed quote would swallow the rows after it.
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=True)
    start = 1
    try:
        for cells in reader:
            spans_lines = reader.line_num > start
            if spans_lines and separator == "\t" and any("\t" in cell and "\n" in cell for cell in cells):
                raise csv.Error("a quote here joins several rows into one cell")
            yield start, cells
            start = reader.line_num + 1
    except csv.Error as error:
        raise LabError(
            f"{path.name}, line {start}: {error}. A cell that starts with a quote must end with one, quotes inside "
            f"it are doubled, and it may hold {MAX_CELL_CHARACTERS:,} characters."
        ) from None


def read_workbook(path: Path, known: str, sheet: str | None) -> Sheet:
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        workbook = CalamineWorkbook.from_path(path)
        if sheet and sheet not in workbook.sheet_names:
            raise LabError(f"{path.name} has no sheet {sheet!r}. {suggest(sheet, workbook.sheet_names)}")
        grids = {
            name: workbook.get_sheet_by_name(name, load_merged_cells=False).to_python(skip_empty_area=False)
            for name in ([sheet] if sheet else workbook.sheet_names)
        }
    except CalamineError as error:
        raise LabError(f"{path.name} is not an xlsx workbook that can be read ({error}). Save it as CSV.") from None
    tops = {name: grid[:_HEADER_WITHIN] for name, grid in grids.items()}
    tables = [name for name, top in tops.items() if sum(_filled(cells) > 1 for cells in top) > 1]
    if len(tables) > 1:
        raise LabError(f"{path.name} has a table on each of the sheets {', '.join(tables)}. Name one with `sheet`.")
    name = max(tops, key=lambda name: (_naming(tops[name], known) is not None, name in tables, bool(tops[name])))
    return _below_header(path, enumerate(grids[name], 1), known, "row")


def _filled(cells: Sequence[Any]) -> int:
    return sum(bool(cell_text(cell)) for cell in cells)


def _naming(rows: Sequence[Sequence[Any]], known: str) -> int | None:
    """Return the first row that names the column. A narrow one may be a title, and comes last."""
    naming = [n for n, cells in enumerate(rows) if known and known in map(fold, map(cell_text, cells))]
    usual = mode(filter(None, map(_filled, rows))) if naming else 0
    # An index column may have no name.
    narrow = {n for n in naming if _filled(rows[n]) + (not cell_text(rows[n][0])) < usual}
    return min(naming, key=lambda n: (_filled(rows[n]) == 1, n in narrow), default=None)


def _first_full(rows: Sequence[Sequence[Any]]) -> int:
    """Return the first row that is too wide to be a title."""
    used = [(n, cells, count) for n, cells in enumerate(rows) if (count := _filled(cells))]
    width, usual = mode(len(cells) for _, cells, _ in used), mode(count for _, _, count in used)
    # An index column may have no name.
    full = (n for n, cells, count in used if len(cells) >= width and count + (not cell_text(cells[0])) >= usual)
    return next(full, 0)


def _below_header(path: Path, grid: Iterator[Line], known: str, unit: str) -> Sheet:
    top = list(islice(grid, _HEADER_WITHIN))
    rows = [cells for _, cells in top]
    if not any(map(_filled, rows)):
        raise LabError(f"{path.name} is empty. Give it a header and some rows.")
    named = _naming(rows, known)
    header = rows[at := _first_full(rows) if named is None else named]
    width = len(header)
    # Joined exports repeat their header.
    lines = [line for line in chain(top[at + 1 :], grid) if line[1] != header and any(map(cell_text, line[1]))]
    uneven = [line for line in lines if len(line[1]) != width]

    def values(index: int) -> list[Any]:
        """A missing column is told first, since it may be why the rows do not fit."""
        for number, cells in uneven:
            if _filled(cells[width:]):
                raise LabError(
                    f"{path.name}, {unit} {number}: {len(cells)} cells under {width} headers. "
                    "Put quotes around any cell that holds the separator."
                )
        return [cells[index] if not uneven or index < len(cells) else "" for _, cells in lines]

    return Sheet(path, list(map(cell_text, header)), unit, [number for number, _ in lines], values)
