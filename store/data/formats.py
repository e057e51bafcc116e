"""Reads a table, in the format that its name gives."""

from pathlib import Path

from gatelab.store.content import fold
from gatelab.store.data.grids import read_separated, read_workbook
from gatelab.store.data.records import read_json, read_json_lines, read_parquet
from gatelab.store.data.tables import Sheet
from gatelab.store.errors import LabError
from gatelab.store.text import require_file

TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".parquet", ".xlsx")


def read_sheet(path: Path, known_column: str = "", sheet: str | None = None) -> Sheet:
    """`known_column` tells the header from any title above it."""
    require_file(path)
    known = fold(known_column)
    match path.suffix.lower():
        case ".csv" | ".tsv" | ".txt":
            table = read_separated(path, known)
        case ".xlsx":
            table = read_workbook(path, known, sheet)
        case ".jsonl" | ".ndjson":
            table = read_json_lines(path)
        case ".json":
            table = read_json(path)
        case ".parquet":
            table = read_parquet(path)
        case _:
            raise LabError(f"{path.name}: unknown format. Use {', '.join(TABLE_SUFFIXES)}.")
    if not table:
        raise LabError(f"{path.name} has no rows. Add some under its header.")
    return table
