"""Runs an exported candidate inside your own program, with no queue and nothing written."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from gatelab.backends.protocol import Backend
from gatelab.jobs.plan.book import NOTHING, Book, Work
from gatelab.jobs.plan.experiment import Experiment
from gatelab.jobs.plan.freeze import freeze
from gatelab.jobs.plan.goals import errand_answers
from gatelab.jobs.plan.snapshot import Errand
from gatelab.store.data.datasets import Datasets
from gatelab.store.data.rows import Row
from gatelab.store.data.tables import cell_text
from gatelab.store.db.answers import store_reply
from gatelab.store.db.connection import in_memory
from gatelab.store.db.runs import Window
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
        self._folder = LabFolder(Path(folder).resolve())
        lab = load_lab(self._folder.root)
        used = {reference.name for table in lab.tables().values() for reference in table.references()}
        names = [name for name in (*lab.candidates, *lab.models) if name not in used]
        if len(names) != 1 or lab.train or lab.labels or len(lab.choices) > 1:
            raise LabError(f"{folder} is a whole lab. Make a folder for one candidate with `gatelab export NAME DIR`.")
        self._errand = Errand(candidate=names[0], choice=next(iter(lab.choices), None))
        self._db = in_memory()
        datasets = Datasets(self._folder.root, lab, LockFile())
        self._snapshot = freeze(self._folder.root, lab, datasets, self._db, lab.tables())
        self._backends: dict[str, Backend] = {}

    def ask(self, texts: Sequence[str]) -> list[Result]:
        if isinstance(texts, str):
            raise TypeError("ask takes a list of texts.")
        errand = self._errand.model_copy(update={"rows": [Row(str(n), cell_text(t)) for n, t in enumerate(texts)]})
        self._db.execute("delete from answers")
        while True:
            book = Book(self._db, Window(since=0))
            answers = errand_answers(Experiment(self._snapshot, self._folder, book), errand)
            if not book.missing:
                return [Result(answer.value, answer.probabilities, answer.cause) for answer in answers]
            for need, work in book.missing.items():
                if need.after == NOTHING:
                    self._do(work)

    def _do(self, work: Work) -> None:
        assert work.model
        if work.model.key not in self._backends:
            self._backends[work.model.key] = work.model.open()
        keys = list(work.requests)
        self._backends[work.model.key].ask(
            list(work.requests.values()), lambda index, reply: store_reply(self._db, keys[index], reply)
        )
