"""Reads a table of any supported format as text cells under loosely spelt headers."""

import csv
import datetime
import io
import json
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from statistics import mode
from typing import Any

from gatelab.store.content import fold
from gatelab.store.errors import LabError, suggest
from gatelab.store.files import read_text, require_file

MAX_CELL_CHARACTERS = 10_000_000
_HEADER_WITHIN = 30
_DELIMITERS = (",", "\t", ";", "|")
_QUOTED = re.compile(r'"(?:[^"]|"")*+"')

Line = tuple[int, Sequence[Any]]
Fit = tuple[bool, float, int]
"""Whether the header names the column; the share of lines of one width; the cells in use."""


@dataclass(frozen=True)
class Sheet:
    path: Path
    headers: list[str]
    lines: list[Line]
    unit: str
    """What a position is called in this format: a line, a row or a record."""

    def has(self, column: str) -> bool:
        return fold(column) in map(fold, self.headers)

    def column(self, name: str) -> list[str]:
        found = [index for index, header in enumerate(self.headers) if fold(header) == fold(name)]
        if not found:
            raise LabError(f"{self.path.name} has no column {name!r}. {suggest(name, filter(None, self.headers))}")
        if len(found) > 1:
            raise LabError(f"{self.path.name} has two columns named {name!r}. Rename one.")
        cells = [cell_text(cells[found[0]]) if found[0] < len(cells) else "" for _, cells in self.lines]
        for index, cell in enumerate(cells):
            if len(cell) > MAX_CELL_CHARACTERS:
                raise LabError(f"{self.place(index)}: {name} is over {MAX_CELL_CHARACTERS:,} characters. Shorten it.")
        return cells

    def optional_column(self, name: str) -> list[str]:
        return self.column(name) if self.has(name) else [""] * len(self.lines)

    def place(self, index: int) -> str:
        return f"{self.path.name}, {self.unit} {self.lines[index][0]}"


def cell_text(value: Any) -> str:
    """Spell a cell as a CSV file would, so that every format gives the same rows."""
    match value:
        case str():
            text = value.replace("\r\n", "\n").replace("\xa0", " ").replace("\0", "").strip()
            # JSON can hold half of a surrogate pair, which nothing can store.
            return text if text.isascii() else unicodedata.normalize("NFC", text.encode(errors="replace").decode())
        case None:
            return ""
        case bool():
            return str(value).lower()
        case float():
            return "" if value != value else str(int(value) if value.is_integer() else value)
        case datetime.date():
            return value.isoformat()
        case list() | dict():
            return cell_text(json.dumps(value, ensure_ascii=False, default=str))
    return str(value)


def read_sheet(path: Path, known_column: str | None = None, sheet: str | None = None) -> Sheet:
    """Read a table. `known_column` tells the header from any title above it."""
    require_file(path)
    readers = {".json": _read_json, ".jsonl": _read_json_lines, ".ndjson": _read_json_lines, ".parquet": _read_parquet}
    suffix = path.suffix.lower()
    if suffix in readers:
        table = _from_records(path, readers[suffix](path), "line" if readers[suffix] is _read_json_lines else "record")
    elif suffix == ".xlsx":
        table = _from_grids(path, _workbook_grids(path, sheet), known_column, "row")
    elif suffix in (".csv", ".tsv", ".txt"):
        text = read_text(path)
        table = _from_grids(path, [_csv_grid(path, text, mark) for mark in _DELIMITERS], known_column, "line")
    else:
        raise LabError(f"{path.name}: unknown format. Use .csv, .tsv, .jsonl, .json, .parquet or .xlsx.")
    if not table.lines:
        raise LabError(f"{path.name} has no rows. Add some under its header.")
    return table


def _filled(cells: Sequence[Any]) -> int:
    return sum(bool(cell_text(cell)) for cell in cells)


def _header_among(lines: list[Sequence[Any]], wanted: str) -> tuple[Fit, int]:
    """Return how well these lines make a table, and its header: the first that names the column, or is no title."""
    filled = [_filled(cells) for cells in lines]
    for index, cells in enumerate(lines):
        if wanted and any(fold(cell_text(cell)) == wanted for cell in cells):
            return (True, 1, filled[index]), index
    widths = [len(cells) for cells, count in zip(lines, filled, strict=True) if count] or [0]
    width, usual = mode(widths), mode([count for count in filled if count] or [0])
    # An index column may have no name.
    possible = (
        index
        for index, (cells, count) in enumerate(zip(lines, filled, strict=True))
        if count and len(cells) >= width and count + (not cell_text(cells[0])) >= usual
    )
    return (False, widths.count(width) / len(widths) if usual > 1 else 0, usual), next(possible, 0)


def _from_grids(path: Path, grids: list[Iterator[Line]], known_column: str | None, unit: str) -> Sheet:
    """Take the reading (a delimiter, or a worksheet) and the line that look most like a header."""
    wanted = fold(known_column or "")
    best: tuple[Fit, Sequence[Any], Iterable[Line]] | None = None
    for grid in grids:
        top: list[Line] = []
        try:
            top.extend(islice(grid, _HEADER_WITHIN))
        except LabError as error:  # it counts only if this reading is the one taken
            grid = _raising(error)
        if top:
            score, index = _header_among([cells for _, cells in top], wanted)
            if best is None or score > best[0]:
                best = (score, top[index][1], chain(top[index + 1 :], grid))
    if best is None:
        raise LabError(f"{path.name} is empty or has a broken first line. Give it a header and some rows.")
    headers = [cell_text(cell) for cell in best[1]]
    lines = [line for line in best[2] if any(map(cell_text, line[1]))]
    for number, cells in lines:
        if best[0][0] and _filled(cells[len(headers) :]):
            raise LabError(
                f"{path.name}, {unit} {number}: {len(cells)} cells under {len(headers)} headers. "
                "Put quotes around any cell that holds the separator."
            )
    # Joined exports repeat their header.
    return Sheet(path, headers, [line for line in lines if line[1] != best[1]], unit)


def _raising(error: LabError) -> Iterator[Line]:
    yield from ()
    raise error


def _whole_tsv_lines(text: str) -> list[Line]:
    """Plain TSV has no quoting. If every line has all its tabs, a stray quote is text and joins no lines."""
    lines = (
        [(number, line.split("\t")) for number, line in enumerate(text.split("\n"), 1) if line] if "\t" in text else []
    )
    if len({len(cells) for _, cells in lines}) != 1:
        return []
    return [
        (n, [cell[1:-1].replace('""', '"') if _QUOTED.fullmatch(cell) else cell for cell in cells])
        for n, cells in lines
    ]


def _csv_grid(path: Path, text: str, delimiter: str) -> Iterator[Line]:
    csv.field_size_limit(MAX_CELL_CHARACTERS)
    if delimiter == "\t" and (lines := _whole_tsv_lines(text)):
        yield from lines
        return
    # Strict, or an unclosed quote would swallow the rows after it.
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    start = 1
    try:
        for cells in reader:
            if delimiter == "\t" and any("\t" in cell and "\n" in cell for cell in cells):
                raise csv.Error("a quote here joins several rows into one cell")
            yield start, cells
            start = reader.line_num + 1
    except csv.Error as error:
        raise LabError(
            f"{path.name}, line {start}: {error}. A cell that starts with a quote must end with one, "
            "and quotes inside it are doubled."
        ) from None


def _workbook_grids(path: Path, sheet: str | None) -> list[Iterator[Line]]:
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
        raise LabError(f"{path.name} is not an xlsx workbook ({error}). Save it again.") from None
    tables = [name for name, grid in grids.items() if sum(_filled(cells) > 1 for cells in grid[:_HEADER_WITHIN]) > 1]
    if len(tables) > 1:
        raise LabError(f"{path.name} has a table on each of the sheets {', '.join(tables)}. Name one with `sheet`.")
    return [enumerate(grid, 1) for grid in grids.values()]


def _from_records(path: Path, records: Iterable[tuple[int, Any]], unit: str) -> Sheet:
    records = list(records)
    spellings: dict[str, None] = {}
    for number, record in records:
        if not isinstance(record, dict):
            raise LabError(f'{path.name}, {unit} {number}: not an object. Write each row as {{"column": ...}}.')
        spellings.update(record)
    columns: dict[str, list[str]] = {}
    for key in spellings:
        columns.setdefault(fold(key), []).append(key)
    # Records may spell one column in several ways; a record that uses two of them has two columns.
    keys = [
        variant
        for variants in columns.values()
        for variant in ([[key] for key in variants] if _share_a_record(variants, records) else [variants])
    ]
    lines: list[Line] = [
        (number, [next((record[key] for key in variants if key in record), None) for variants in keys])
        for number, record in records
        if record
    ]
    return Sheet(path, [variants[0] for variants in keys], lines, unit)


def _share_a_record(keys: list[str], records: list[tuple[int, Any]]) -> bool:
    return len(keys) > 1 and any(sum(key in record for key in keys) > 1 for _, record in records)


def _parse_json(path: Path, text: str, first_line: int = 1) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        line = first_line + getattr(error, "lineno", 1) - 1
        raise LabError(f"{path.name}, line {line}: not valid JSON ({getattr(error, 'msg', error)}). Mend it.") from None


def _read_json_lines(path: Path) -> Iterable[tuple[int, Any]]:
    lines = enumerate(read_text(path).split("\n"), 1)
    return [(number, _parse_json(path, line, number)) for number, line in lines if line.strip()]


def _read_json(path: Path) -> Iterable[tuple[int, Any]]:
    document = _parse_json(path, read_text(path))
    if isinstance(document, dict):
        lists = [value for value in document.values() if isinstance(value, list)]
        if len(lists) == 1:
            document = lists[0]
        elif all(isinstance(value, dict) for value in document.values()):
            document = [{"id": key} | value for key, value in document.items()]
    if not isinstance(document, list):
        raise LabError(f"{path.name} must hold one list of objects, or an object of objects by id.")
    return enumerate(document, 1)


def _read_parquet(path: Path) -> Iterable[tuple[int, Any]]:
    import pyarrow
    import pyarrow.parquet

    try:
        return enumerate(pyarrow.parquet.ParquetFile(path).read().to_pylist(), 1)
    except (pyarrow.ArrowException, OSError) as error:
        raise LabError(f"{path.name} is not a Parquet file ({error}). Save it again.") from None
