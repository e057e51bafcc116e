"""The part of a snapshot that comes from tables of rows."""

from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path

from sqlite_utils import Database

from gatelab.backends.protocol import NO_MATCH
from gatelab.jobs.plan.corpora import document_rows
from gatelab.jobs.plan.snapshot import Snapshot
from gatelab.store.content import fold
from gatelab.store.data.datasets import Datasets
from gatelab.store.data.rows import pick_split
from gatelab.store.data.sidecars import read_operations, read_options, read_recorded
from gatelab.store.errors import LabError
from gatelab.store.lab.candidates import Recorded, Rule
from gatelab.store.lab.families import Corpus
from gatelab.store.lab.fields import Table, split_source
from gatelab.store.lab.references import refusal, underlying_data
from gatelab.store.lab.rows import Choice, Data
from gatelab.store.lab.schema import Lab
from gatelab.store.lab.training import Learns
from gatelab.store.records import Option
from gatelab.store.text import users_path

FROM_ROWS = {"data", "test_only", "sealed", "nearly_sealed", "documents", "options", "operations", "recorded"}
"""The fields that `with_rows` fills. They follow from the lab, its lock, its corpora and its `row_files`."""


def for_each_table(lab: Lab, attach: Callable[[str, Table], None]) -> None:
    for section, name, table in lab.entries():
        try:
            attach(name, table)
        except LabError as error:
            raise refusal(f"[{section}.{name}]", error) from None


def row_files(root: Path, lab: Lab) -> dict[str, Path]:
    """By the name of the table that reads each."""

    def file_of(table: Table) -> str | None:
        match table:
            case Data() | Recorded():
                return table.path
            case Rule() | Learns():
                return table.table
            case Choice(options=str(source)) if split_source(source)[0] not in lab.data:
                return source
        return None

    return {name: users_path(root, file) for name, table in lab.tables().items() if (file := file_of(table))}


def with_rows(snapshot: Snapshot, root: Path, lab: Lab, datasets: Datasets, db: Database) -> Snapshot:
    suites = [suite for gate in lab.gates.values() for suite in gate.suites]
    suites += [spec.choosing(name)[0].name for name, spec in lab.train.items() if spec.select]
    scored = {underlying_data(lab, lab.suites[suite].data) for suite in suites if not lab.suites[suite].in_sample}
    snapshot.data = data = datasets.open
    snapshot.test_only = [name for name in data if name in scored and not any(row.split for row in data[name].rows)]
    snapshot.sealed = sorted(datasets.seals.digests)
    files = row_files(root, snapshot.lab)

    def attach(name: str, table: Table) -> None:
        match table:
            case Rule() | Learns() if name in files:
                snapshot.operations[name] = [
                    each._replace(examples=tuple(text for text in each.examples if text not in datasets.seals))
                    for each in read_operations(files[name])
                ]
            case Choice():
                options = read_options(files[name]) if name in files else _options(table, snapshot)
                snapshot.options[name] = _checked(options)
            case Recorded() if name in files:
                open_ids = {row.id for dataset in data.values() for row in dataset.rows}
                snapshot.recorded[name] = {
                    order: {row_id: answer for row_id, answer in answers.items() if row_id in open_ids}
                    for order, answers in read_recorded(files[name]).items()
                }
            case Corpus() if any(split_source(family.data)[0] == name for family in snapshot.lab.families.values()):
                snapshot.documents[name] = document_rows(snapshot.corpora[name], table)

    for_each_table(snapshot.lab, attach)
    fitted = [*snapshot.lab.train.values(), *snapshot.lab.candidates.values()]
    if snapshot.sealed and any(reference.role == "rows" for table in fitted for reference in table.references()):
        texts = [text for dataset in data.values() for row in dataset.rows for text in row.exposes]
        texts += [row.input for rows in snapshot.documents.values() for row in rows]
        texts += [text for table in snapshot.operations.values() for operation in table for text in operation.examples]
        snapshot.nearly_sealed = datasets.nearly_sealed(db, texts)
    return snapshot


def _options(choice: Choice, snapshot: Snapshot) -> list[Option]:
    if isinstance(choice.options, dict):
        return [Option(name.strip(), description.strip()) for name, description in choice.options.items()]
    name, split = split_source(choice.options)
    dataset = snapshot.data[name]
    return options_among(row.target for row in pick_split(name, dataset.rows, split, dataset.sealed))


def options_among(targets: Iterable[str]) -> list[Option]:
    """Return each distinct target once, in its commonest spelling."""
    spellings: dict[str, str] = {}
    for target, _ in Counter(filter(None, targets)).most_common():
        spellings.setdefault(fold(target), target)
    return [Option(spellings[key]) for key in sorted(spellings)]


def _checked(options: list[Option]) -> list[Option]:
    counts = Counter(fold(option.name) for option in options)
    if len(options) < 2:
        raise LabError("a choice needs at least two options. Add some.")
    if bad := next((name for name, count in counts.items() if count > 1 or name in ("", NO_MATCH)), None):
        raise LabError(f"the option {bad!r} is listed twice, or is reserved. Rename it.")
    if "" in counts:
        raise LabError("an option has no name. Give it one.")
    return options
