"""Reads all that some goals need into a snapshot. Most bad input is refused here."""

from collections.abc import Callable, Iterable
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from sqlite_utils import Database

from gatelab.backends.local.decisions.manifest import Manifest
from gatelab.backends.machine.cards import best_dtype, cpu, gpus, usable_cards
from gatelab.backends.machine.weights import local_weights, resolve_weights
from gatelab.jobs.plan.corpora import freeze_corpus
from gatelab.jobs.plan.frozen_rows import for_each_table, with_rows
from gatelab.jobs.plan.own_models import freeze_model
from gatelab.jobs.plan.snapshot import Snapshot
from gatelab.store.data.datasets import Datasets
from gatelab.store.data.seals import Seals
from gatelab.store.db.connection import remember
from gatelab.store.errors import LabError, suggest
from gatelab.store.extras import install_command
from gatelab.store.lab.candidates import Decision, Prompted, Python, Rule
from gatelab.store.lab.families import Corpus, Written
from gatelab.store.lab.fields import Table
from gatelab.store.lab.models import OwnModel, Place
from gatelab.store.lab.references import closure, refusal
from gatelab.store.lab.schema import Lab
from gatelab.store.lab.training import Encoder, Lora, TwoStage
from gatelab.store.lab.written import Judges
from gatelab.store.text import read_text, users_path


def freeze(root: Path, lab: Lab, datasets: Datasets, db: Database, names: Iterable[str]) -> Snapshot:
    return with_rows(surroundings(root, lab, lambda: datasets.seals, db, names), root, lab, datasets, db)


def surroundings(root: Path, lab: Lab, seals: Callable[[], Seals], db: Database, names: Iterable[str]) -> Snapshot:
    """Return all but the rows: the part that is quick to read however large the data is."""
    # All data, since whatever is fitted is checked against every held-out row.
    needed = closure(lab, names) | lab.data.keys() | lab.evict.keys() | lab.templates().keys()
    snapshot = Snapshot(lab=lab.only(needed), versions={"gatelab": version("gatelab")})
    for_each_table(snapshot.lab, _Freezer(root, lab, seals, snapshot, db).attach)
    if any(map(lab.cluster_for, snapshot.lab.train.values())) and not find_spec("ray"):
        remedy = f"Install it with `{install_command('ray')}`. Ray has builds for Python 3.14."
        raise refusal("[ray]", f"a cluster needs an extra. {remedy}")
    if snapshot.weights:
        snapshot.dtype = best_dtype()
        snapshot.hardware = "; ".join(card.name for card in usable_cards(own_torch=not snapshot.runtimes))
        snapshot.versions |= {package: version(package) for package in ("torch", "transformers")}
    if snapshot.lab.benches:
        snapshot.machine = "; ".join(card.name for card in (*gpus(), cpu()))
    return snapshot


class _Freezer:
    def __init__(self, root: Path, lab: Lab, seals: Callable[[], Seals], snapshot: Snapshot, db: Database) -> None:
        self._root = root
        self._names = lab.tables()
        self._seals = seals
        self._snapshot = snapshot
        self._db = db
        self._remember = partial(remember, db)

    def attach(self, name: str, table: Table) -> None:
        snapshot = self._snapshot
        if isinstance(table, Place) and (table.image or table.python):
            from gatelab.backends.elsewhere.steps import require_place

            require_place(table, self._root)
        match table:
            case OwnModel() | Lora():
                freeze_model(snapshot, name, self._root, self._remember)
            case Corpus():
                self._weights(table.embedder)
                embedder = snapshot.weights[table.embedder]
                snapshot.corpora[name] = freeze_corpus(self._root, name, table, embedder, self._seals(), self._db)
            case Judges(rubric=str(file)) | Written(brief=str(file)):
                snapshot.texts[file] = read_text(self._path(file)).strip()
                if not snapshot.texts[file]:
                    raise LabError(f"{file} is empty. Write it, or leave it out for the built-in one.")
            case Encoder(base=str(base)) | TwoStage(base=str(base)):
                self._weights(base)
            case Prompted():
                snapshot.texts |= {block: read_text(self._path(block)).strip() for block in table.system}
            case Python():
                snapshot.texts[table.file] = _defining(self._path(table.file), table.function.rpartition(":")[2])
            case Rule() if table.stem not in self._names:
                self._weights(table.stem)
            case Decision():
                snapshot.manifests[name] = Manifest.read(self._path(table.path))
                snapshot.weights[table.path] = local_weights(self._path(table.path), self._remember)

    def _path(self, written: str) -> Path:
        return users_path(self._root, written)

    def _weights(self, written: str) -> None:
        self._snapshot.weights[written] = resolve_weights(self._root, written, self._remember)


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
