"""Work that locks nothing: using a candidate, and exporting one."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from gatelab.jobs.api.running import Watcher, finish, submit, submit_snapshot
from gatelab.jobs.api.workspace import Workspace
from gatelab.jobs.plan.experiment import Experiment
from gatelab.jobs.plan.goals import errand_answers
from gatelab.jobs.plan.snapshot import ERRAND, Errand, Snapshot
from gatelab.jobs.serving.kept import require_as_promoted
from gatelab.jobs.steps.export import Exporter
from gatelab.store.data.rows import Row
from gatelab.store.data.tables import cell_text
from gatelab.store.db.runs import Run
from gatelab.store.errors import LabError, listing
from gatelab.store.files import staged_folder
from gatelab.store.lab.candidates import Person
from gatelab.store.lab.references import closure, names_for, require_name
from gatelab.store.lab.rows import OverRows
from gatelab.store.lab.schema import Lab
from gatelab.store.lockfile import read_lock


@dataclass
class Said:
    id: str
    input: str
    answer: str | None
    probabilities: dict[str, float] | None
    unscored: str | None


def require_candidate(lab: Lab, name: str) -> str:
    valid = [other for other in names_for(lab, "candidate") if not isinstance(lab.candidates.get(other), Person)]
    return require_name(name, "candidate", valid)


def run_errand(workspace: Workspace, snapshot: Snapshot, errand: Errand) -> Run:
    # Ahead of long work, since someone is waiting for it.
    return submit_snapshot(workspace, snapshot.model_copy(update={"errand": errand}), [ERRAND], priority=1)


def choice_for(lab: Lab, candidate: str, named: str | None) -> str | None:
    """Return the choice that a candidate is used for, or None if it writes its answers."""
    if named:
        return require_name(named, "choice", lab.choices)
    if candidate in lab.train and (lab.train[candidate].choice or not lab.is_model(candidate)):
        return lab.train[candidate].choice
    uses: list[object] = [spec for spec in lab.labels.values() if candidate in spec.sources]
    for gate in lab.gates.values():
        uses += [lab.suites[suite] for suite in gate.suites if candidate in closure(lab, gate.entrants)]
    choices = {use.choice if isinstance(use, OverRows) else None for use in uses} or set(lab.choices) or {None}
    if len(choices) > 1:
        known = listing(sorted(filter(None, choices)))
        raise LabError(
            f"{candidate!r} answers more than one kind of question. Say which with --choice ({known}) or --write."
        )
    return choices.pop()


class InUse(NamedTuple):
    lab: Lab
    candidate: str
    kept: Snapshot | None
    """The copy of a promoted candidate."""


def in_use(workspace: Workspace, name: str) -> InUse:
    """Find a candidate, or by a gate's name whatever is in service there."""
    lab, kept = workspace.lab, None
    if name in lab.gates:
        promoted = read_lock(workspace.folder).promoted_at(name)
        if promoted and not (kept := workspace.kept_in_service(promoted.content)):
            raise LabError(f"The copy of {promoted.candidate!r} that was promoted is gone. Ask a candidate by name.")
        if not (in_service := promoted.candidate if promoted else lab.gates[name].control):
            raise LabError(f"Nothing is in service at the gate {name!r}. Ask a candidate by name.")
        if kept:
            require_as_promoted(workspace.draft(kept).candidate(in_service).models(), workspace.db, name)
        name, lab = in_service, kept.lab if kept else lab
    return InUse(lab, require_candidate(lab, name), kept)


def ask(
    workspace: Workspace, name: str, rows: list[Row], choice: str | None, write: bool, watch: Watcher
) -> list[Said]:
    lab, name, kept = in_use(workspace, name)
    choice = None if write else choice_for(lab, name, choice)
    errand = Errand(candidate=name, choice=choice, rows=rows)
    snapshot = kept or workspace.freeze([name, *filter(None, [choice])])
    answers = errand_answers(
        workspace.experiment(finish(workspace, run_errand(workspace, snapshot, errand), watch)), errand
    )
    return [Said(row.id, row.input, a.value, a.probabilities, a.cause) for row, a in zip(rows, answers, strict=True)]


def rows_from_texts(workspace: Workspace, texts: list[str]) -> list[Row]:
    rows = [Row(str(number), cell_text(text), place="the text that was given") for number, text in enumerate(texts, 1)]
    if not all(row.input for row in rows):
        raise LabError("A text is empty. Give something to ask about.")
    if any(row.input in workspace.datasets.seals for row in rows):
        raise LabError("That text is a sealed row, which no model may read until `gatelab unseal`.")
    return rows


def rows_from_table(workspace: Workspace, path: Path, columns: list[str]) -> tuple[list[Row], int]:
    """Without columns, use those that the lab's own data has as input. Sealed rows are only counted."""
    declared = [spec.input for spec in workspace.lab.data.values()]
    return workspace.datasets.read_table(path, columns, [*declared, ["input"], ["text"]])


def brought_up_to_date(workspace: Workspace, name: str, watch: Watcher) -> Experiment:
    return workspace.experiment(finish(workspace, submit(workspace, [name]), watch))


def export_candidate(
    workspace: Workspace, name: str, folder: Path, choice: str | None, write: bool, watch: Watcher
) -> None:
    lab = workspace.lab
    require_candidate(lab, name)
    choice = None if write else choice_for(lab, name, choice)
    experiment = made_whole(workspace, name, choice, watch)
    with staged_folder(folder) as staging:
        Exporter(experiment, staging, choice).write(name)


def made_whole(workspace: Workspace, name: str, choice: str | None, watch: Watcher) -> Experiment:
    """Asking about no rows still trains, calibrates and converts whatever it rests on."""
    snapshot, errand = (
        workspace.freeze([name, *filter(None, [choice])]),
        Errand(candidate=name, choice=choice, whole=True),
    )
    return workspace.experiment(finish(workspace, run_errand(workspace, snapshot, errand), watch))
