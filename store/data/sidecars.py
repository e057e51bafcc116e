"""The small tables beside the data: options, a rule's operations, and recorded answers."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from gatelab.store.content import fold
from gatelab.store.data.formats import read_sheet
from gatelab.store.errors import LabError
from gatelab.store.records import Option
from gatelab.store.text import read_text


class Operation(NamedTuple):
    name: str
    option: str
    description: str
    examples: tuple[str, ...]
    place: str

    def as_option(self) -> Option:
        return Option(self.name, self.description, self.examples)


RecordedAnswers = dict[str, dict[str, str]]
"""By order (empty for any order), then by row id."""


def read_options(path: Path) -> list[Option]:
    if path.suffix.lower() == ".txt":
        return [Option(line.strip()) for line in read_text(path).splitlines() if line.strip()]
    sheet = read_sheet(path, "option")
    return [Option(*cells) for cells in zip(sheet.column("option"), sheet.optional_column("description"), strict=True)]


def read_operations(path: Path) -> list[Operation]:
    sheet = read_sheet(path, "operation")
    columns = [sheet.column("operation"), sheet.column("option")]
    columns += [sheet.optional_column("description"), sheet.optional_column("examples")]
    operations: dict[str, Operation] = {}
    for index, (name, option, description, examples) in enumerate(zip(*columns, strict=True)):
        place = sheet.place(index)
        if not name or not option:
            raise LabError(f"{place}: needs both an operation and its option. Fill them in.")
        if fold(name) in operations:
            raise LabError(f"{place}: the operation {name!r} is listed twice. Keep one row.")
        listed = tuple(filter(None, map(str.strip, re.split(r"[|\n]", examples))))
        operations[fold(name)] = Operation(name, option, description, listed, place)
    return list(operations.values())


def order_key(names: Iterable[str]) -> str:
    return fold(re.sub(r"[,|>]", " ", " ".join(names)))


def read_recorded(path: Path) -> RecordedAnswers:
    sheet = read_sheet(path, "answer")
    answers: RecordedAnswers = {}
    columns = zip(sheet.column("id"), sheet.optional_column("order"), sheet.column("answer"), strict=True)
    for index, (row_id, order, answer) in enumerate(columns):
        in_order = answers.setdefault(order_key([order]), {})
        if row_id in in_order:
            raise LabError(f"{sheet.place(index)}: a second answer for id {row_id!r}. Keep one for each id and order.")
        in_order[row_id] = answer
    return answers
