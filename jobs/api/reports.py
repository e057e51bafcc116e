"""What a run found."""

from dataclasses import dataclass, replace

from gatelab.jobs.api.workspace import Workspace
from gatelab.jobs.families.family import FamilyReport
from gatelab.jobs.plan.experiment import Experiment
from gatelab.jobs.scoring.calibration import calibration
from gatelab.jobs.scoring.card import CalibrationCard, Scorecard
from gatelab.jobs.scoring.contest import Contest, contest
from gatelab.jobs.scoring.locks import changes, require_unchanged
from gatelab.jobs.scoring.scorecard import scorecard
from gatelab.jobs.steps.benches import BenchReport, bench_report
from gatelab.jobs.steps.ledger_report import LedgerReport, ledger_report
from gatelab.jobs.steps.refresh import CorpusReport
from gatelab.jobs.steps.training_report import TrainingReport
from gatelab.store.db.runs import Run, latest_run
from gatelab.store.errors import LabError
from gatelab.store.lab.references import require_name
from gatelab.store.lockfile import read_lock


@dataclass
class RunReport:
    corpora: dict[str, CorpusReport]
    labels: dict[str, LedgerReport]
    families: dict[str, FamilyReport]
    train: dict[str, TrainingReport]
    calibrations: dict[str, CalibrationCard]
    benches: dict[str, BenchReport]
    gates: dict[str, Scorecard]


def run_report(workspace: Workspace, run: Run) -> RunReport:
    experiment, lock = workspace.experiment(run), read_lock(workspace.folder)
    lab = experiment.lab
    for gate in lab.gates:  # rows that a model writes are known only now
        require_unchanged(contest(experiment, gate), lock)
    return RunReport(
        {name: experiment.corpus(name).report() for name in run.goals if name in lab.corpora},
        {name: ledger_report(experiment.ledger(name)) for name in run.goals if name in lab.labels},
        {name: experiment.family(name).report() for name in run.goals if name in lab.families},
        {name: training_report(experiment, name) for name in run.goals if name in lab.train},
        {name: calibration(experiment, name).card() for name in run.goals if name in lab.calibrations},
        {
            name: bench_report(name, lab.benches[name], experiment.bench(name))
            for name in run.goals
            if name in lab.benches
        },
        {name: scorecard(contest(experiment, name), lock, run) for name in run.goals if name in lab.gates},
    )


def training_report(experiment: Experiment, name: str) -> TrainingReport:
    first, *others = (fit.report() for fit in experiment.fits(name))
    return replace(first, other_seeds=others, failed_fit=any(report.failed_fit for report in (first, *others)))


def latest_contest(workspace: Workspace, gate: str) -> tuple[Contest, Run]:
    """Of the gate's last run, as it was frozen."""
    workspace.close_finished_runs()
    lock = read_lock(workspace.folder)
    run = latest_run(workspace.db, gate)
    if not run or gate not in workspace.experiment(run).lab.gates:
        require_name(gate, "gate", workspace.lab.gates)
        raise LabError(f"The gate {gate!r} has not run here yet. Run it with `gatelab gate {gate}`.")
    held = contest(workspace.experiment(run), gate)
    if gate in lock.gates and changes(held, lock.gates[gate]):
        raise LabError(f"The gate {gate!r} was amended after its last run. Run it again with `gatelab gate {gate}`.")
    return held, run


def gates_with_runs(workspace: Workspace) -> list[str]:
    return [gate for gate in read_lock(workspace.folder).gates if latest_run(workspace.db, gate)]
