"""An open lab: its file, its data, its database and its runs."""

from collections.abc import Iterable
from functools import cached_property, partial
from pathlib import Path

from gatelab.backends.machine.artifacts import made_artifact, require_intact
from gatelab.jobs.plan.book import Book
from gatelab.jobs.plan.experiment import Experiment
from gatelab.jobs.plan.freeze import freeze, surroundings
from gatelab.jobs.plan.frozen_rows import with_rows
from gatelab.jobs.plan.snapshot import Incumbent, Snapshot
from gatelab.jobs.queue.client import resume
from gatelab.jobs.scoring.contest import contest
from gatelab.jobs.scoring.locks import changes, lock_gate
from gatelab.jobs.scoring.scorecard import record_results, scorecard
from gatelab.jobs.serving.kept import load_kept
from gatelab.jobs.serving.reconcile import reconcile
from gatelab.jobs.steps.export import Exporter
from gatelab.store.data.datasets import Datasets
from gatelab.store.db.answers import last_answer_id
from gatelab.store.db.connection import connect, remember
from gatelab.store.db.runs import Run, Window, close_run, pin_answers, runs_to_close
from gatelab.store.errors import WorkError
from gatelab.store.faults import FAULTS
from gatelab.store.folder import LabFolder
from gatelab.store.lab.load import load_lab
from gatelab.store.lab.schema import Lab
from gatelab.store.lockfile import LockFile, editing_lock, read_lock


def service_key(content: str) -> str:
    return f"service-{content}"


class Workspace:
    def __init__(self, start: Path) -> None:
        """Open the lab that holds `start`, and resume any work that a crash left."""
        self.folder = LabFolder.find(start)
        self.db = connect(self.folder)
        self._snapshots: dict[str, Snapshot] = {}
        self._finished: dict[int, Experiment] = {}
        self.problems: list[str] = []
        """What could not be put right on the machine."""
        stuck = []
        try:
            with self.folder.explaining_a_move():
                resume(self.folder, self.db)
        except WorkError as error:  # looking, cancelling and freeing space must still work
            stuck.append(str(error))
        self.tidy()
        self.problems += stuck

    def tidy(self) -> None:
        self.problems = reconcile()

    @cached_property
    def lab(self) -> Lab:
        return load_lab(self.folder.root)

    @cached_property
    def datasets(self) -> Datasets:
        return Datasets(self.folder.root, self.lab, read_lock(self.folder))

    def freeze(self, names: Iterable[str]) -> Snapshot:
        return with_rows(self.surroundings(names), self.folder.root, self.lab, self.datasets, self.db)

    def surroundings(self, names: Iterable[str]) -> Snapshot:
        snapshot = surroundings(self.folder.root, self.lab, lambda: self.datasets.seals, self.db, names)
        for gate in (lock := read_lock(self.folder)).gates:
            if gate in snapshot.lab.gates and (promoted := lock.promoted_at(gate)):
                kept = self.kept_in_service(promoted.content)
                snapshot.incumbents[gate] = Incumbent(
                    candidate=promoted.candidate, content=promoted.content, snapshot=kept
                )
        return snapshot

    def kept_in_service(self, content: str) -> Snapshot | None:
        key = service_key(content)
        return load_kept(self.folder, self.db, key) if self.folder.snapshot(key).exists() else None

    def export_within(self, experiment: Experiment, name: str, choice: str | None, key: str) -> Snapshot:
        """Freeze a candidate so that it needs no data and no training, whatever becomes of its table."""
        folder, memo = self.folder.artifact(key), partial(remember, self.db)
        require_intact(folder, memo)
        with made_artifact(folder, memo) as staging:
            if staging:
                Exporter(experiment, staging, choice, for_service=True).write(name)
        lab = load_lab(folder)
        kept = freeze(folder, lab, Datasets(folder, lab, LockFile()), self.db, lab.tables())
        kept.base = str(folder.relative_to(self.folder.root))
        return kept

    def draft(self, snapshot: Snapshot, fresh: bool = False) -> Experiment:
        """Read a snapshot as a run that began now would."""
        return Experiment(snapshot, self.folder, Book(self.db, Window(last_answer_id(self.db), fresh=fresh)))

    def remember(self, run: Run, experiment: Experiment) -> None:
        """Save working out again what planning has just worked out."""
        self._snapshots[run.snapshot] = experiment.snapshot
        if not experiment.book.missing:
            self._finished[run.id] = experiment

    def experiment(self, run: Run) -> Experiment:
        if run.id in self._finished:
            return self._finished[run.id]
        if run.snapshot not in self._snapshots:
            self._snapshots[run.snapshot] = Snapshot.load(self.folder, run.snapshot)
        experiment = Experiment(self._snapshots[run.snapshot], self.folder, Book(self.db, run.window))
        if run.window.upto is not None:
            self._finished[run.id] = experiment
        return experiment

    def close_finished_runs(self) -> None:
        """Pin the answers that each finished run used, and put its results on the record."""
        self.folder.require_in_place()
        for run in runs_to_close(self.db):
            try:
                self._record(pin_answers(self.db, run))
            except Exception as error:
                # After a kill or a fault of the disk the next command tries again. Anything else would recur.
                if not isinstance(error, FAULTS):
                    close_run(self.db, run)
                raise
            close_run(self.db, run)

    def _record(self, run: Run) -> None:
        if not self.folder.snapshot(run.snapshot).exists():
            return
        experiment = self.experiment(run)
        for gate in experiment.lab.gates:
            held = contest(experiment, gate)
            with editing_lock(self.folder) as lock:
                if held.complete and gate in lock.gates and not changes(held, lock.gates[gate]):
                    lock_gate(held, lock)
                    record_results(held, scorecard(held, lock, run), lock)
