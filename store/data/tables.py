"""A table of any format, as text cells under loosely spelt headers."""

import datetime
import json
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gatelab.store.content import fold_visible, storable
from gatelab.store.errors import LabError, suggest
from gatelab.store.limits import MAX_CELL_CHARACTERS, require_shallow

# Spaces, and the marks of no width that come along with what is copied from a web page or a chat.
_UNSEEN = "".join(filter(str.isspace, map(chr, range(0x3001)))) + "\xad\u200b\u200e\u200f\u202a\u202b\u202c\u2060\ufeff"


@dataclass(frozen=True)
class Sheet:
    path: Path
    headers: list[str]
    unit: str
    """What a position is called in this format: a line, a row or a record."""
    positions: Sequence[int]
    values: Callable[[int], list[Any]]
    """Those under the header of this index. A column that nothing reads is never converted."""

    def __len__(self) -> int:
        return len(self.positions)

    def has(self, column: str) -> bool:
        return fold_visible(column) in map(fold_visible, self.headers)

    def column(self, name: str) -> list[str]:
        found = [index for index, header in enumerate(self.headers) if fold_visible(header) == fold_visible(name)]
        if not found:
            raise LabError(f"{self.path.name} has no column {name!r}. {suggest(name, filter(None, self.headers))}")
        if len(found) > 1:
            raise LabError(f"{self.path.name} has two columns named {name!r}. Rename one.")
        values = self.values(found[0])
        if set(map(type, values)) != {str}:
            require_shallow(values, f"{self.path.name}, column {name!r},")
        cells = list(map(cell_text, values))
        if len(longest := max(cells, key=len)) > MAX_CELL_CHARACTERS:
            place = self.place(cells.index(longest))
            raise LabError(f"{place}: {name} is over {MAX_CELL_CHARACTERS:,} characters. Shorten it.")
        return cells

    def optional_column(self, name: str) -> list[str]:
        return self.column(name) if self.has(name) else [""] * len(self)

    def place(self, index: int) -> str:
        return f"{self.path.name}, {self.unit} {self.positions[index]}"

    def places(self) -> list[str]:
        lead = f"{self.path.name}, {self.unit}"
        return [f"{lead} {position}" for position in self.positions]


def cell_text(value: Any) -> str:
    """Spell a cell as a CSV file would, so that every format gives the same rows."""
    if isinstance(value, str):
        if "\r" in value or "\xa0" in value or "\0" in value:
            value = value.replace("\r\n", "\n").replace("\xa0", " ").replace("\0", "")
        text: str = value.strip()
        return text if text.isascii() else unicodedata.normalize("NFC", storable(text)).strip(_UNSEEN)
    match value:
        case None:
            return ""
        case bool():
            return str(value).lower()
        case float():
            return "" if value != value else str(int(value) if value.is_integer() else value)
        case bytes():  # Parquet from Impala and Hive
            return cell_text(value.decode(errors="replace"))
        case datetime.date():
            return value.isoformat()
        case list() | dict():
            return cell_text(json.dumps(value, ensure_ascii=False, default=str))
    return str(value)
