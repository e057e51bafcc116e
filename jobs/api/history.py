"""A gate's scorecards, run by run."""

from dataclasses import dataclass, field

from gatelab.jobs.api.reports import latest_contest
from gatelab.jobs.api.workspace import Workspace
from gatelab.jobs.plan.book import Book
from gatelab.jobs.plan.differences import differences
from gatelab.jobs.plan.experiment import Experiment
from gatelab.jobs.plan.snapshot import Snapshot
from gatelab.jobs.scoring.card import Figure, Scorecard, Verdict
from gatelab.jobs.scoring.contest import Contest, contest
from gatelab.jobs.scoring.scorecard import scorecard
from gatelab.store.db.runs import Run, get_run
from gatelab.store.errors import LabError
from gatelab.store.lab.references import closure, require_name
from gatelab.store.lockfile import read_lock

MOST_RUNS = 20


@dataclass
class Scored:
    run: int
    card: Scorecard
    held: Contest
    """It reads from the database, so only the thread that made it may use it."""


@dataclass
class PastRun:
    run: int
    at: float
    provisional: bool
    verdicts: dict[str, Verdict]
    metric: str
    figures: dict[str, Figure]
    changed: list[str] = field(default_factory=list)
    """Since the run before."""


def _run_ids(workspace: Workspace, gate: str) -> list[int]:
    """Newest first. Of the runs that saw the same lab and the same answers, the last stands for all."""
    found = workspace.db.execute(
        "select max(id) from runs where exists (select 1 from json_each(goals) where value = ?) "
        "group by snapshot, coalesce(upto, -id) order by 1 desc",
        [gate],
    )
    return [run_id for (run_id,) in found]


def scored(workspace: Workspace, gate: str, run_id: int | None = None) -> Scored:
    """Of one run, or else of the last."""
    if run_id is None:
        held, run = latest_contest(workspace, gate)
    else:
        run = _find_run(workspace, gate, run_id)
        # Not through the workspace, which would keep every run's answers in memory.
        snapshot = Snapshot.load(workspace.folder, run.snapshot)
        held = contest(Experiment(snapshot, workspace.folder, Book(workspace.db, run.window)), gate)
    return Scored(run.id, scorecard(held, read_lock(workspace.folder), run), held)


def _find_run(workspace: Workspace, gate: str, run_id: int) -> Run:
    exists = workspace.db.execute("select 1 from runs where id = ?", [run_id]).fetchone()
    if not exists or gate not in (run := get_run(workspace.db, run_id)).goals:
        raise LabError(f"The gate {gate!r} has no run {run_id}. `gatelab history {gate}` lists its runs.")
    return run


def history(workspace: Workspace, gate: str, metric: str | None = None) -> list[PastRun]:
    """Return the last runs that differ, newest first, each with its figures on one metric or else its primary."""
    workspace.close_finished_runs()
    if not (ids := _run_ids(workspace, gate)[:MOST_RUNS]):
        latest_contest(workspace, gate)  # says why there is none
    found: list[PastRun] = []
    before: Snapshot | None = None
    known = set[str]()
    for run in (get_run(workspace.db, run_id) for run_id in reversed(ids)):
        try:
            then = scored(workspace, gate, run.id)
        except LabError as error:
            found.append(PastRun(run.id, run.at, True, {}, metric or "", {}, [f"it cannot be read: {error}"]))
            continue
        cards, snapshot = then.card.candidates, then.held.experiment.snapshot
        known.update(name for card in cards.values() for name in card.metrics)
        shown = metric or then.card.primary or min(known)
        figures = {name: card.metrics[shown] for name, card in cards.items() if shown in card.metrics}
        verdicts = {name: card.verdict for name, card in cards.items()}
        snapshot = snapshot.model_copy(update={"lab": snapshot.lab.only(closure(snapshot.lab, [gate]))})
        changed = differences(before, snapshot) if before else []
        found.append(PastRun(run.id, run.at, then.card.provisional, verdicts, shown, figures, changed))
        before = snapshot
    if metric:
        require_name(metric, f"metric of {gate}", sorted(known))
    return found[::-1]
