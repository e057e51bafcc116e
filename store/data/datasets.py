"""Turns the lab's data tables into rows, leaving out all that is sealed."""

from collections.abc import Iterable, Sequence
from functools import cache
from itertools import repeat
from pathlib import Path

from sqlite_utils import Database

from gatelab.store.content import digest, fold, fold_visible
from gatelab.store.data.chats import is_chat, read_chats
from gatelab.store.data.formats import read_sheet
from gatelab.store.data.resemblance import remembered_resembling
from gatelab.store.data.rows import Dataset, Row
from gatelab.store.data.seals import Seals, text_digest
from gatelab.store.data.splits import draw_at_random, draw_by_date, sortable_date
from gatelab.store.data.tables import Sheet
from gatelab.store.errors import LabError, suggest
from gatelab.store.lab.references import refusal
from gatelab.store.lab.rows import Data
from gatelab.store.lab.schema import Lab
from gatelab.store.lockfile import LockFile, Seal
from gatelab.store.text import users_path


class Datasets:
    """Every data table of a lab. All are read, since a text that is sealed in one is sealed in all."""

    def __init__(self, root: Path, lab: Lab, lock: LockFile) -> None:
        self._root = root
        self._columns = list(dict.fromkeys(column for table in lab.tables().values() for column in table.columns()))
        whole = {name: self._read(name, spec, lock) for name, spec in lab.data.items()}
        declared = (text for dataset in whole.values() for texts in dataset.sealed.values() for text in texts)
        recorded = (text for seal in lock.seals if not seal.opened_at for text in seal.texts.split())
        self.seals = Seals([*declared, *recorded])
        self.open = {}
        self._sealed_texts: list[str] = []
        self._sealed_places: set[tuple[Path, str]] = set()
        for name, dataset in whole.items():
            sealed = list(filter(self.seals.hold, dataset.rows)) if self.seals.digests else []
            places = {row.place for row in sealed}
            self.open[name] = dataset._replace(
                rows=[r for r in dataset.rows if r.place not in places], sealed_rows=len(sealed)
            )
            self._sealed_texts += [row.input for row in sealed if row.input in self.seals]
            self._sealed_places |= {(self._path(lab.data[name]).resolve(), place) for place in places}

    def _path(self, spec: Data) -> Path:
        return users_path(self._root, spec.path)

    def nearly_sealed(self, db: Database, texts: list[str]) -> list[str]:
        """Return the digests of those texts that nearly repeat a sealed one."""
        return sorted({text_digest(texts[index]) for index in remembered_resembling(db, texts, self._sealed_texts)})

    def read_table(self, path: Path, inputs: list[str], likely: list[list[str]]) -> tuple[list[Row], int]:
        """Return the open rows of any file, and how many are sealed. Without `inputs`, try each `likely` list."""
        sheet = read_sheet(path, inputs[0] if inputs else "")
        inputs = inputs or next((columns for columns in likely if all(map(sheet.has, columns))), [])
        if not inputs:
            raise LabError(
                f"Name the column of {path.name} that holds the text, with --input. {suggest('', sheet.headers)}"
            )
        rows = _rows(sheet, Data(path=str(path), input=inputs), self._columns)
        # Other columns of a sealed row are another text, so it is also known by its place and its split.
        file, splits = path.resolve(), {split for dataset in self.open.values() for split in dataset.sealed}
        kept = [
            r for r in rows if not (self.seals.hold(r) or r.split in splits or (file, r.place) in self._sealed_places)
        ]
        return kept, len(rows) - len(kept)

    def _read(self, name: str, spec: Data, lock: LockFile) -> Dataset:
        sheet = read_sheet(self._path(spec), spec.input[0], spec.sheet)
        try:
            rows = _rows(sheet, spec, self._columns)
        except LabError as error:
            raise LabError(f"{error} (in [data.{name}])") from None
        cuts: list[str] = []
        named_sealed = set(map(fold, ["sealed"] if spec.sealed is None else spec.sealed))
        as_written = rows
        if spec.draw and spec.date:
            cells = sheet.column(spec.date)
            dates = [sortable_date(cell, spec.date_format, row.place) for cell, row in zip(cells, rows, strict=True)]
            rows, cuts = draw_by_date(rows, dates, spec.draw, lock.date_cuts.get(cuts_key(name, spec)))
        elif spec.draw:
            rows = draw_at_random(rows, spec.draw, spec.seed)
        elif spec.held_out_groups:
            rows = _with_groups_held_out(name, rows, spec.held_out_groups)
        # A draw replaces the file's own splits, but never a seal.
        sealed_names = lock.still_sealed(name, spec.path, named_sealed) | named_sealed
        rows = [own if own.split in sealed_names else row for own, row in zip(as_written, rows, strict=True)]

        for seal in lock.seals_on(name, spec.path):
            rows = _sealed_under_earlier_inputs(rows, sheet, spec, seal)

        splits = sorted({row.split for row in rows} - {""} | set(map(fold, spec.draw or ())))
        _require_splits(f"[data.{name}] sealed", spec.sealed, splits)
        _require_splits(f"[data.{name}] held_out", spec.held_out, splits)
        declared = named_sealed & set(splits)
        sealed = {
            split: sorted({text_digest(row.input) for row in rows if row.split == split})
            for split in sorted(lock.still_sealed(name, spec.path, declared))
        }
        unnamed = next((row for row in rows if splits and not row.split), None)
        if unnamed:
            raise LabError(f"{unnamed.place} (id {unnamed.id}): the split is empty. Choose from: {', '.join(splits)}.")
        held_out = [split for split in splits if split != "train"] if spec.held_out is None else spec.held_out
        held_out = sorted({*map(fold, held_out), *declared})
        drawn_out = {
            group_key(spec, row)
            for row in rows
            if (spec.draw or spec.held_out_groups) and row.group and row.split in held_out
        }
        return Dataset(rows, held_out, sealed, 0, sorted(drawn_out), cuts)


def _with_groups_held_out(name: str, rows: list[Row], written: list[str]) -> list[Row]:
    groups, held = {row.group for row in rows} - {""}, set(map(fold, written))
    for group in sorted(held - groups):
        remedy = suggest(group, sorted(groups)) if groups else "Name the groups' column with `group`."
        raise refusal(f"[data.{name}] held_out_groups", f"no row is in a group named {group!r}. {remedy}")
    return [row._replace(split="held_out" if row.group in held else "train") for row in rows]


def _sealed_under_earlier_inputs(rows: list[Row], sheet: Sheet, spec: Data, seal: Seal) -> list[Row]:
    """Other input columns give a row another text, and it is still the row that was sealed."""
    for inputs in seal.inputs:
        if seal.texts and inputs != spec.input and all(map(sheet.has, inputs)):
            sealed, cells = Seals(seal.texts.split()), zip(*map(sheet.column, inputs), strict=True)
            rows = [
                row._replace(split=seal.split) if _joined(inputs, parts) in sealed else row
                for row, parts in zip(rows, cells, strict=True)
            ]
    return rows


def _joined(columns: list[str], parts: Sequence[str]) -> str:
    if len(parts) == 1:
        return parts[0]
    return "\n\n".join(f"{column}: {part}" for column, part in zip(columns, parts, strict=True) if part)


def cuts_key(name: str, spec: Data) -> str:
    return f"{name} {digest(spec.draw, fold(spec.date or ''))[:8]}"


def group_key(spec: Data, row: Row) -> str:
    """Name a group across data tables, without giving away a sealed group's name."""
    return digest(fold(spec.group or "group"), row.group)


def _require_splits(place: str, named: Iterable[str] | None, splits: list[str]) -> None:
    for split in named or ():
        if fold(split) not in splits:
            raise refusal(place, f"no row is in a split named {split!r}. {suggest(split, splits)}")


def _rows(sheet: Sheet, spec: Data, recorded_columns: list[str]) -> list[Row]:
    def cells(role: str) -> list[str]:
        named = getattr(spec, role)
        if named == "":
            return [""] * len(sheet)
        return sheet.column(named) if named else sheet.optional_column(role)

    chats = read_chats(sheet) if spec.input == ["input"] and is_chat(sheet) else []
    inputs = [[chat.input for chat in chats]] if chats else [sheet.column(column) for column in spec.input]
    texts = [_joined(spec.input, parts) for parts in zip(*inputs, strict=True)] if inputs[1:] else inputs[0]
    from_chats = chats and spec.target is None and not sheet.has("target")
    targets = [chat.target for chat in chats] if from_chats else cells("target")
    has_ids = spec.id or (spec.id is None and sheet.has("id"))
    ids = cells("id") if has_ids else list(map(str, range(1, len(sheet) + 1)))
    if "" in texts:
        raise LabError(f"{sheet.place(texts.index(''))}: {spec.input[0]} is empty. Fill it in, or delete the row.")
    _require_ids(sheet, ids)
    recorded = {column: sheet.column(column) for column in recorded_columns if sheet.has(column)}
    kept = [dict(zip(recorded, values, strict=True)) for values in zip(*recorded.values(), strict=True)]
    groups, splits = list(map(cache(fold), cells("group"))), list(map(cache(fold_visible), cells("split")))
    rows = list(map(Row, ids, texts, targets, groups, splits, sheet.places(), kept or repeat(None)))
    return [row._replace(earlier=chat.earlier) for row, chat in zip(rows, chats, strict=True)] if chats else rows


def _require_ids(sheet: Sheet, ids: list[str]) -> None:
    first: dict[str, int] = {}
    for index, row_id in enumerate(ids):
        if not row_id:
            raise LabError(f"{sheet.place(index)}: the id is empty. Give every row one.")
        if row_id in first:
            earlier = sheet.place(first[row_id])
            raise LabError(
                f"{sheet.place(index)}: duplicate id {row_id!r}, first seen at {earlier}. Give each row its own."
            )
        first[row_id] = index
