"""Runs an exported candidate inside your own program, with no queue."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self
from weakref import finalize

from gatelab.backends.protocol import Backend
from gatelab.jobs.plan.freeze import freeze
from gatelab.jobs.plan.snapshot import Errand
from gatelab.jobs.steps.standalone import Standalone
from gatelab.store.data.datasets import Datasets
from gatelab.store.db.connection import in_memory
from gatelab.store.errors import LabError
from gatelab.store.folder import LabFolder
from gatelab.store.lab.load import load_lab
from gatelab.store.lockfile import LockFile


@dataclass(frozen=True)
class Result:
    answer: str | None
    """None if the candidate abstained, or if `unscored` gives a cause."""
    probabilities: dict[str, float] | None
    unscored: str | None


class Exported:
    """Loads each model when it is first needed, and keeps it. One thread at a time may use it."""

    def __init__(self, folder: str | Path) -> None:
        root = Path(folder).resolve()
        lab = load_lab(root)
        used = {link.name for name, table in lab.tables().items() for link in lab.links(name, table)}
        names = [name for name in (*lab.candidates, *lab.models) if name not in used]
        if len(names) != 1 or lab.train or lab.labels or len(lab.choices) > 1:
            raise LabError(f"{folder} is a whole lab. Make a folder for one candidate with `gatelab export NAME DIR`.")
        db = in_memory()
        snapshot = freeze(root, lab, Datasets(root, lab, LockFile()), db, lab.tables())
        if stale := next((name for name, corpus in snapshot.corpora.items() if corpus.stale), None):
            raise LabError(f"The corpus {stale} is not up to date. Run `gatelab run` in {folder}.")
        errand = Errand(candidate=names[0], choice=next(iter(lab.choices), None))
        self._standalone = Standalone(snapshot, LabFolder(root), errand, db)
        finalize(self, _close, self._standalone.backends)

    def ask(self, texts: Sequence[str]) -> list[Result]:
        if isinstance(texts, str):
            raise TypeError("ask takes a list of texts.")
        return [Result(a.value, a.probabilities, a.cause) for a in self._standalone.answers(texts)]

    def close(self) -> None:
        """Stop any server that it started. The end of the program does so too."""
        _close(self._standalone.backends)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _close(backends: dict[str, Backend]) -> None:
    while backends:
        backends.popitem()[1].close()
