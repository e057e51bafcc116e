"""Reads all that some goals need into a snapshot. Most bad input is refused here."""

from collections import Counter
from collections.abc import Iterable
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from sqlite_utils import Database

from gatelab.backends.local.decisions.manifest import Manifest
from gatelab.backends.machine.cards import best_dtype, cpu, gpus, usable_cards
from gatelab.backends.machine.weights import local_weights, resolve_weights
from gatelab.backends.protocol import NO_MATCH
from gatelab.jobs.plan.corpora import document_rows, freeze_corpus
from gatelab.jobs.plan.own_models import freeze_model
from gatelab.jobs.plan.snapshot import Snapshot
from gatelab.store.content import fold
from gatelab.store.data.datasets import Datasets
from gatelab.store.data.rows import pick_split
from gatelab.store.data.seals import Seals
from gatelab.store.data.sidecars import read_operations, read_options, read_recorded
from gatelab.store.db.connection import remember
from gatelab.store.errors import LabError, suggest
from gatelab.store.files import read_text, users_path
from gatelab.store.lab import schema
from gatelab.store.lab.fields import Table, split_source
from gatelab.store.lab.generative import Corpus, Judges, Lora, Written
from gatelab.store.lab.models import OwnModel, Place
from gatelab.store.lab.references import closure, refusal, underlying_data
from gatelab.store.records import Option


def freeze(root: Path, lab: schema.Lab, datasets: Datasets, db: Database, names: Iterable[str]) -> Snapshot:
    # All data, since whatever is fitted is checked against every held-out row.
    needed = closure(lab, names) | lab.data.keys() | lab.evict.keys() | lab.templates().keys()
    suites = [suite for gate in lab.gates.values() for suite in gate.suites]
    suites += [spec.choosing(name)[0].name for name, spec in lab.train.items() if spec.select]
    scored = {underlying_data(lab, lab.suites[suite].data) for suite in suites if not lab.suites[suite].in_sample}
    data = datasets.open
    snapshot = Snapshot(
        lab=lab.only(needed),
        data=data,
        test_only=[name for name in data if name in scored and not any(row.split for row in data[name].rows)],
        sealed=sorted(datasets.seals.digests),
        versions={"gatelab": version("gatelab")},
    )
    freezer = _Freezer(root, lab, snapshot, db)
    for section, name, table in snapshot.lab.entries():
        try:
            freezer.attach(name, table)
        except LabError as error:
            raise refusal(f"[{section}.{name}]", error) from None
    fitted = [*snapshot.lab.train.values(), *snapshot.lab.candidates.values()]
    if snapshot.sealed and any(reference.role == "rows" for table in fitted for reference in table.references()):
        texts = [text for dataset in data.values() for row in dataset.rows for text in row.exposes]
        texts += [row.input for rows in snapshot.documents.values() for row in rows]
        texts += [text for table in snapshot.operations.values() for operation in table for text in operation.examples]
        snapshot.nearly_sealed = datasets.nearly_sealed(db, texts)
    if any(map(lab.cluster_for, snapshot.lab.train.values())) and not find_spec("ray"):
        raise refusal("[ray]", "a cluster needs an extra. In gatelab's folder, run `pip install '.[ray]'`.")
    if snapshot.weights:
        snapshot.dtype = best_dtype()
        snapshot.hardware = "; ".join(card.name for card in usable_cards(own_torch=not snapshot.runtimes))
        snapshot.versions |= {package: version(package) for package in ("torch", "transformers")}
    if snapshot.lab.benches:
        snapshot.machine = "; ".join(card.name for card in (*gpus(), cpu()))
    return snapshot


class _Freezer:
    def __init__(self, root: Path, lab: schema.Lab, snapshot: Snapshot, db: Database) -> None:
        self._root = root
        self._names = lab.tables()
        self._snapshot = snapshot
        self._db = db
        self._remember = partial(remember, db)

    def attach(self, name: str, table: Table) -> None:
        snapshot = self._snapshot
        if isinstance(table, schema.Rule | schema.Learns) and table.table:
            seals = Seals(snapshot.sealed)
            snapshot.operations[name] = [
                operation._replace(examples=tuple(text for text in operation.examples if text not in seals))
                for operation in read_operations(self._path(table.table))
            ]
        if isinstance(table, Place) and (table.image or table.python):
            from gatelab.backends.elsewhere.steps import require_place

            require_place(table, self._root)
        match table:
            case schema.Choice():
                snapshot.options[name] = _checked(self._options(table))
            case OwnModel() | Lora():
                freeze_model(snapshot, name, self._root, self._remember)
            case Corpus():
                self._weights(table.embedder)
                corpus = freeze_corpus(
                    self._root, name, table, snapshot.weights[table.embedder], Seals(snapshot.sealed), self._db
                )
                snapshot.corpora[name] = corpus
                if any(split_source(family.data)[0] == name for family in snapshot.lab.families.values()):
                    snapshot.documents[name] = document_rows(corpus, table)
            case Judges(rubric=str(file)) | Written(brief=str(file)):
                snapshot.texts[file] = read_text(self._path(file)).strip()
                if not snapshot.texts[file]:
                    raise LabError(f"{file} is empty. Write it, or leave it out for the built-in one.")
            case schema.Encoder(base=str(base)) | schema.TwoStage(base=str(base)):
                self._weights(base)
            case schema.Prompted():
                snapshot.texts |= {block: read_text(self._path(block)).strip() for block in table.system}
            case schema.Python():
                snapshot.texts[table.file] = _defining(self._path(table.file), table.function.rpartition(":")[2])
            case schema.Recorded(path=str(path)):
                open_ids = {row.id for dataset in snapshot.data.values() for row in dataset.rows}
                snapshot.recorded[name] = {
                    order: {row_id: answer for row_id, answer in answers.items() if row_id in open_ids}
                    for order, answers in read_recorded(self._path(path)).items()
                }
            case schema.Rule() if table.stem not in self._names:
                self._weights(table.stem)
            case schema.Decision():
                snapshot.manifests[name] = Manifest.read(self._path(table.path))
                snapshot.weights[table.path] = local_weights(self._path(table.path), self._remember)

    def _path(self, written: str) -> Path:
        return users_path(self._root, written)

    def _weights(self, written: str) -> None:
        self._snapshot.weights[written] = resolve_weights(self._root, written, self._remember)

    def _options(self, choice: schema.Choice) -> list[Option]:
        if isinstance(choice.options, dict):
            return [Option(name.strip(), description.strip()) for name, description in choice.options.items()]
        name, split = split_source(choice.options)
        if name not in self._snapshot.data:
            return read_options(self._path(choice.options))
        dataset = self._snapshot.data[name]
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


def _defining(path: Path, function: str) -> str:
    """Return a file's source if it binds the name. It is not run here."""
    import symtable

    source = read_text(path)
    try:
        names = symtable.symtable(source, path.name, "exec").get_identifiers()
    except SyntaxError as error:
        raise LabError(f"{path.name}, line {error.lineno}: {error.msg}. Mend the file.") from None
    if function not in names and "import *" not in source:
        raise LabError(f"{path.name} defines no {function!r}. {suggest(function, names)}")
    return source
