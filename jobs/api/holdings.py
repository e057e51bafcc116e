"""The lab's ledgers and families, its judges' calibrations, and what waits for a person."""

from dataclasses import dataclass, field

from gatelab.jobs.api.reviewing import items_to_review
from gatelab.jobs.api.workspace import Workspace
from gatelab.jobs.families.family import FamilyReport
from gatelab.jobs.scoring.calibration import calibration
from gatelab.jobs.scoring.card import CalibrationCard
from gatelab.jobs.steps.ledger_report import LedgerReport, ledger_report
from gatelab.store.errors import LabError
from gatelab.store.lab.candidates import Person
from gatelab.store.lab.written import WrittenSuite

BLIND_READ = "blind read"


@dataclass
class Holding:
    name: str
    kind: str
    report: LedgerReport | FamilyReport | CalibrationCard | None = None
    to_review: int | None = None
    """None if it cannot be reviewed, or not yet."""
    people: list[str] = field(default_factory=list)
    problem: str = ""


def holdings(workspace: Workspace) -> list[Holding]:
    lab = workspace.lab
    read = [n for n, gate in lab.gates.items() if any(isinstance(lab.suites[s], WrittenSuite) for s in gate.suites)]
    kinds = {"ledger": [*lab.labels], "family": [*lab.families], "calibration": [*lab.calibrations], BLIND_READ: read}
    found = [Holding(name, kind) for kind, names in kinds.items() for name in names]
    for holding in found:
        try:
            _fill_in(workspace, holding)
        except LabError as error:
            holding.problem = str(error)
    return found


def _fill_in(workspace: Workspace, holding: Holding) -> None:
    lab, name = workspace.lab, holding.name
    if holding.kind == "ledger":
        holding.people = [each for each in lab.labels[name].sources if isinstance(lab.candidates.get(each), Person)]
    if holding.kind != "calibration":
        holding.to_review = len(items_to_review(workspace, name, None, None))
    if holding.kind == BLIND_READ:
        return
    experiment = workspace.draft(workspace.freeze([name]))
    if holding.kind == "ledger":
        holding.report = ledger_report(experiment.ledger(name))
    elif holding.kind == "family":
        holding.report = experiment.family(name).report()
    elif calibration(experiment, name).waits:
        holding.problem = f"The calibration {name!r} is not up to date. Run `gatelab run {name}` first."
    else:
        holding.report = calibration(experiment, name).card()
