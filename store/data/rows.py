"""A row, and the open rows of one data table."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from gatelab.store.content import fold
from gatelab.store.errors import LabError, suggest


class Row(NamedTuple):
    id: str
    input: str
    target: str = ""
    group: str = ""
    split: str = ""
    place: str = ""
    """The file and line, for messages."""
    cells: dict[str, str] | None = None
    """The other columns that the lab reads."""
    generated: bool = False
    earlier: tuple[tuple[str, str], ...] = ()
    """A chat's messages before the input, each a role and its text."""
    gist: str = ""
    """Of a templated input, what was filled in."""
    origin: str = ""
    """The input of the row that a family made it from."""

    @property
    def known_by(self) -> list[str]:
        """The texts that tell it from other rows. A long template would make all its rows look alike."""
        return list(dict.fromkeys(filter(None, [self.gist or self.input, self.origin])))

    @property
    def exposes(self) -> list[str]:
        """The texts of rows that whoever reads this one has seen."""
        return [*self.known_by, *(text for role, text in self.earlier if role == "user")]

    @property
    def whole_prompt(self) -> str:
        return "\n\n".join([*(text for _, text in self.earlier), self.input])

    def cell(self, column: str, reader: str) -> str:
        if column not in (self.cells or ()):
            raise LabError(f"{self.place.partition(',')[0]} has no column {column!r}, which {reader} reads. Add it.")
        return (self.cells or {})[column]

    @property
    def chat(self) -> tuple[str, tuple[tuple[str, str], ...]]:
        """Its own system prompt, and its earlier exchanges."""
        spoken = [text for role, text in self.earlier if role != "system"]
        system = "\n\n".join(text for role, text in self.earlier if role == "system")
        return system, tuple(zip(spoken[::2], spoken[1::2], strict=True))


class Dataset(NamedTuple):
    rows: list[Row]
    held_out: list[str]
    sealed: dict[str, list[str]]
    """The digests of each sealed split's texts."""
    sealed_rows: int
    drawn_out_groups: list[str]
    """Groups that a draw put in a held-out or sealed split, as digests."""
    date_cuts: list[str]


def pick_split(name: str, rows: list[Row], split: str | None, sealed: Iterable[str] = ()) -> list[Row]:
    if split is None:
        return rows
    if fold(split) in sealed:
        raise LabError(f"{name}:{split} is sealed. Only `gatelab unseal {name}:{split} REASON` opens it.")
    picked = [row for row in rows if row.split == fold(split)]
    if not picked:
        splits = sorted({row.split for row in rows} - {""})
        remedy = suggest(split, splits) if splits else "Give the data a `split` column or a `draw`."
        raise LabError(f"{name} has no rows in a split named {split!r}. {remedy}")
    return picked


def with_option_targets(rows: list[Row], options: list[str], choice: str) -> list[Row]:
    """Spell each target as its option is spelt. A row may have none."""
    spelling = {fold(option): option for option in options} | {"": ""}
    spelt = {target: spelling.get(fold(target)) for target in {row.target for row in rows}}
    checked = []
    for row in rows:
        target = spelt[row.target]
        if target is None:
            raise LabError(
                f"{row.place} (id {row.id}): the target {row.target[:60]!r} is no option of {choice}. "
                f"{suggest(row.target, options)}"
            )
        checked.append(row if target == row.target else row._replace(target=target))
    return checked


def groups_of(rows: Sequence[Row]) -> list[str | int] | None:
    """Return each row's group, in which a row without one stands alone; or None if no row has one."""
    return [row.group or index for index, row in enumerate(rows)] if any(row.group for row in rows) else None
