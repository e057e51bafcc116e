"""Tables whose rows name their own columns: JSON, JSON Lines and Parquet."""

import json
from collections import Counter
from itertools import chain
from pathlib import Path
from typing import Any

from gatelab.store.content import fold
from gatelab.store.data.tables import Sheet
from gatelab.store.errors import LabError
from gatelab.store.limits import too_deep
from gatelab.store.text import read_row_text, read_text


def read_json_lines(path: Path) -> Sheet:
    lines = enumerate(read_row_text(path).split("\n"), 1)
    return _sheet(path, {number: _parsed(path, line, number) for number, line in lines if line.strip()}, "line")


def read_json(path: Path) -> Sheet:
    document = _parsed(path, read_text(path))
    if isinstance(document, dict):
        lists = [value for value in document.values() if isinstance(value, list)]
        if len(lists) == 1:
            document = lists[0]
        elif all(isinstance(value, dict) for value in document.values()):
            document = [{"id": key} | value for key, value in document.items()]
    if not isinstance(document, list):
        raise LabError(f"{path.name} must hold one list of objects, or an object of objects by id.")
    return _sheet(path, dict(enumerate(document, 1)), "record")


def read_parquet(path: Path) -> Sheet:
    import pyarrow
    import pyarrow.parquet

    try:
        table = pyarrow.parquet.ParquetFile(path).read()
    except (pyarrow.ArrowException, OSError) as error:
        raise LabError(f"{path.name} is not a Parquet file ({error}). Save it again.") from None
    return Sheet(path, table.column_names, "record", range(1, len(table) + 1), lambda index: table[index].to_pylist())


def _with_keys_once(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Otherwise the last would win, and a row by id be lost."""
    if len(record := dict(pairs)) < len(pairs):
        raise ValueError(f"the key {Counter(key for key, _ in pairs).most_common(1)[0][0]!r} is given twice")
    return record


_DECODER = json.JSONDecoder(object_pairs_hook=_with_keys_once)


def _parsed(path: Path, text: str, line: int = 0) -> Any:
    try:
        return _DECODER.decode(text)
    except (ValueError, RecursionError) as error:
        line = line or getattr(error, "lineno", 0)
        place = f"{path.name}, line {line}" if line else path.name
        if isinstance(error, RecursionError):
            raise too_deep(place) from None
        raise LabError(f"{place}: not valid JSON ({getattr(error, 'msg', error)}). Mend it.") from None


def _sheet(path: Path, by_position: dict[int, Any], unit: str) -> Sheet:
    for number in (number for number, record in by_position.items() if type(record) is not dict):
        raise LabError(f'{path.name}, {unit} {number}: not an object. Write each row as {{"column": ...}}.')
    records = list(filter(None, by_position.values()))
    spellings: dict[str, list[str]] = {}
    for key in dict.fromkeys(chain.from_iterable(records)):
        spellings.setdefault(fold(key), []).append(key)
    # Records may spell one column in several ways; a record that uses two of them has two columns.
    columns = [
        column
        for keys in spellings.values()
        for column in ([[key] for key in keys] if _share_a_record(keys, records) else [keys])
    ]

    def values(index: int) -> list[Any]:
        found = [""] * len(records)
        for key in columns[index]:
            found = list(map(dict.get, records, [key] * len(records), found))
        return found

    return Sheet(path, [keys[0] for keys in columns], unit, [n for n, record in by_position.items() if record], values)


def _share_a_record(keys: list[str], records: list[dict[str, Any]]) -> bool:
    return len(keys) > 1 and any(sum(key in record for key in keys) > 1 for record in records)
