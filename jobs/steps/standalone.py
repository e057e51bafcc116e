"""Runs a frozen candidate in this process, with no queue and no stored answers."""

from collections.abc import Sequence
from functools import partial

from sqlite_utils import Database

from gatelab.backends.models import Model, OnThisMachine, Server
from gatelab.backends.protocol import Backend
from gatelab.jobs.plan.book import Answer, Book, Work
from gatelab.jobs.plan.experiment import Experiment
from gatelab.jobs.plan.goals import errand_answers
from gatelab.jobs.plan.snapshot import Errand, Snapshot
from gatelab.jobs.serving.kept import require_unchanged
from gatelab.store.data.rows import Row
from gatelab.store.data.tables import cell_text
from gatelab.store.db.answers import store_reply
from gatelab.store.db.connection import in_memory, remember
from gatelab.store.db.runs import Window
from gatelab.store.folder import LabFolder


class Standalone:
    def __init__(self, snapshot: Snapshot, folder: LabFolder, errand: Errand, hashes: Database) -> None:
        """`hashes` remembers those of the weights' files, which take minutes to work out."""
        self.backends: dict[str, Backend] = {}
        self._snapshot, self._folder, self._errand, self._hashes = snapshot, folder, errand, hashes
        self._db = in_memory()
        self.candidate = self._experiment().candidate(errand.candidate)

    def _experiment(self) -> Experiment:
        return Experiment(self._snapshot, self._folder, Book(self._db, Window(since=0)))

    @property
    def models(self) -> list[Model]:
        return self.candidate.models()

    def backend(self, model: Model) -> Backend:
        if model.setup not in self.backends:
            self._make_weights(model)
            opened = model.open(beside=self._sizes_beside(model)) if isinstance(model, Server) else model.open()
            self.backends[model.setup] = opened
        return self.backends[model.setup]

    def _make_weights(self, model: Model) -> None:
        complaint = f"has changed since {self.candidate.name} was frozen. Put the earlier files back, or start it anew"
        require_unchanged(model, self._hashes, f"{complaint} with `gatelab serve` or `Exported`.")
        for conversion in model.prepared.unmade if isinstance(model, OnThisMachine) else ():
            from gatelab.backends.conversion.making import make

            make(conversion, lambda *_: None, partial(remember, self._hashes))

    def _sizes_beside(self, server: Server) -> list[int]:
        """Return the bytes of the candidate's other language models, which need room on the same card."""
        from gatelab.backends.machine.facts import facts_of

        others = {m.setup: m for m in self.models if isinstance(m, OnThisMachine) and m.setup != server.setup}
        for other in others.values():
            self._make_weights(other)
        return [facts_of(other.weights.fetch()).disk_bytes for other in others.values()]

    def answers(self, texts: Sequence[str]) -> list[Answer]:
        errand = self._errand.model_copy(update={"rows": [Row(str(n), cell_text(t)) for n, t in enumerate(texts)]})
        self._db.execute("delete from answers")
        while True:
            experiment = self._experiment()
            answers = errand_answers(experiment, errand)
            if not (missing := experiment.book.missing):
                return answers
            for need, work in missing.items():
                if work.model and all(missing[earlier].conversion for earlier in need.after):
                    self._ask(work.model, work)

    def _ask(self, model: Model, work: Work) -> None:
        keys = list(work.requests)
        self.backend(model).ask(list(work.requests.values()), lambda at, reply: store_reply(self._db, keys[at], reply))
