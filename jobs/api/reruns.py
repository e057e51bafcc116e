"""Keeps the report of a finished run, so that asking again reads neither its rows nor its answers.

A report follows from the snapshot, the database, the lock, the artifacts and this program. It is given again only
if all of those are as they were.
"""

from collections.abc import Iterable
from pathlib import Path

from pydantic import TypeAdapter
from pydantic_core import to_json

from gatelab import backends, jobs, store
from gatelab.backends.machine.hashing import mark_of
from gatelab.backends.machine.weights import files_of
from gatelab.jobs.api.reports import RunReport, latest_contest, run_report
from gatelab.jobs.api.workspace import Workspace
from gatelab.jobs.plan.frozen_rows import FROM_ROWS, row_files
from gatelab.jobs.plan.snapshot import Snapshot
from gatelab.jobs.scoring.card import Scorecard
from gatelab.jobs.scoring.provenance import of_the_run
from gatelab.jobs.scoring.scorecard import scorecard
from gatelab.store.content import digest
from gatelab.store.db.answers import last_answer_id
from gatelab.store.db.reports import KeptReport, activity, keep_report, kept_report
from gatelab.store.db.runs import Run, Window, add_run, close_run, latest_run
from gatelab.store.lockfile import read_lock


class Rerun:
    """Make it before the lab's rows are read, so that an edit during the run counts as a change."""

    def __init__(self, workspace: Workspace, goals: list[str], fail_fast: bool) -> None:
        self._workspace, self._goals = workspace, goals
        opened = [seal for seal in read_lock(workspace.folder).seals if seal.opened_at]
        files = _marks(row_files(workspace.folder.root, workspace.lab).values())
        self._before = digest(workspace.lab, files, opened, fail_fast)

    def _inputs(self, snapshot: Snapshot) -> str:
        return digest(self._before, snapshot.model_dump_json(exclude={*FROM_ROWS, "fail_fast"}))

    def as_before(self) -> RunReport | None:
        """If nothing has changed, put a run on the record, and return its report."""
        workspace, db = self._workspace, self._workspace.db
        workspace.close_finished_runs()
        kept, upto = kept_report(db, self._goals), last_answer_id(db)
        if not kept or kept.standing != _standing(workspace, kept.snapshot, upto):
            return None
        if kept.inputs != self._inputs(workspace.surroundings(self._goals)):
            return None
        close_run(db, run := add_run(db, kept.snapshot, self._goals, Window(upto)), upto)
        return _as_of(kept, run)

    def report(self, run: Run) -> RunReport:
        """Work out a finished run's report, and keep it."""
        workspace, experiment = self._workspace, self._workspace.experiment(run)
        standing = _standing(workspace, run.snapshot, experiment.book.upto)
        report = run_report(workspace, run)
        # Where a fresh run stopped asking, a rerun would find the older answers.
        if experiment.book.holds_for_a_rerun and not (run.window.fresh and experiment.snapshot.fail_fast):
            written = to_json(report, inf_nan_mode="constants").decode()
            kept = KeptReport(run.snapshot, self._inputs(experiment.snapshot), standing, written)
            keep_report(workspace.db, self._goals, kept)
        return report


def latest_scorecard(workspace: Workspace, gate: str) -> Scorecard:
    """It is provisional while the run is unfinished."""
    workspace.close_finished_runs()
    run = latest_run(workspace.db, gate)
    kept = run and kept_report(workspace.db, run.goals)
    current = run and kept and kept.standing == _standing(workspace, run.snapshot, run.window.upto)
    if run and kept and current and (card := _as_of(kept, run).gates.get(gate)):
        return card
    held, run = latest_contest(workspace, gate)
    return scorecard(held, read_lock(workspace.folder), run)


def _as_of(kept: KeptReport, run: Run) -> RunReport:
    report = TypeAdapter(RunReport).validate_json(kept.report)
    for card in report.gates.values():
        card.provenance |= of_the_run(run)
    return report


def _standing(workspace: Workspace, snapshot: str, upto: int | None) -> str:
    folder = workspace.folder
    # In a checkout, the program changes without its version.
    program = [file for part in (backends, jobs, store) for file in sorted(Path(part.__path__[0]).rglob("*.py"))]
    files = [folder.snapshot(snapshot), *files_of(folder.artifact("")), *program]
    return digest(upto, activity(workspace.db), read_lock(folder), _marks(files))


def _marks(files: Iterable[Path]) -> list[object]:
    return [(str(file), file.exists() and mark_of(file)) for file in files]
