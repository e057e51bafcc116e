"""Each step of the lab: what it needs, and whether it is fresh."""

from collections import Counter
from dataclasses import dataclass, field
from graphlib import TopologicalSorter
from typing import Literal

import tomli_w

from gatelab.jobs.api.workspace import Workspace
from gatelab.jobs.plan.differences import differences
from gatelab.jobs.plan.experiment import Experiment
from gatelab.jobs.plan.goals import pursue
from gatelab.jobs.plan.schedule import PlannedJob, plan_jobs
from gatelab.jobs.plan.snapshot import Snapshot
from gatelab.jobs.scoring import reading
from gatelab.jobs.scoring.contest import contest
from gatelab.jobs.scoring.locks import require_unchanged
from gatelab.jobs.scoring.suites import suite_rows
from gatelab.store.db.answers import latest_replies
from gatelab.store.db.jobs import Job, select_jobs
from gatelab.store.db.runs import Run, latest_run
from gatelab.store.errors import LabError, listing
from gatelab.store.lab.references import closure
from gatelab.store.lab.schema import Lab
from gatelab.store.lab.written import WrittenSuite
from gatelab.store.lockfile import LockFile, read_lock

StepState = Literal["fresh", "stale", "queued", "running", "failed", "invalid"]
_KINDS = {
    **{"corpora": "corpus", "labels": "ledger", "families": "family", "train": "training"},
    **{"calibrations": "calibration", "benches": "bench", "gates": "gate"},
}


@dataclass
class Step:
    name: str
    section: str
    kind: str
    needs: list[str]
    """The steps just before it."""
    uses: list[str]
    """The other tables that it names."""
    definition: str
    """Its table, as TOML."""
    state: StepState = "fresh"
    why: list[str] = field(default_factory=list)
    job: int | None = None
    """The one that its state comes from."""
    in_service: str | None = None
    verdicts: dict[str, str] = field(default_factory=dict)


def steps(workspace: Workspace) -> list[Step]:
    """Return them in an order in which they can run."""
    workspace.close_finished_runs()
    lab, lock = workspace.lab, read_lock(workspace.folder)
    sections = {name: section for section, name, _ in lab.entries()}
    before = {name: closure(lab, [name]).intersection(lab.runnable()) - {name} for name in lab.runnable()}
    last_runs = {name: run for name in before if (run := latest_run(workspace.db, name))}
    found: dict[str, Step] = {}
    for name in TopologicalSorter({name: sorted(needs) for name, needs in before.items()}).static_order():
        nearest = before[name].difference(*(before[other] for other in before[name]))
        needs = [other for other in found if other in nearest]
        named = dict.fromkeys(link.name for link in lab.links(name, lab.tables()[name]))
        uses = [other for other in named if other in sections and other not in before]
        written = {sections[name]: {name: lab.tables()[name].model_dump(mode="json", exclude_defaults=True)}}
        step = Step(name, sections[name], _KINDS[sections[name]], needs, uses, tomli_w.dumps(written).strip())
        runs = [run for goal, run in last_runs.items() if goal == name or name in before[goal]]
        try:
            _assess(workspace, step, [found[other] for other in needs], sorted(runs, key=lambda run: run.id), lock)
        except LabError as error:
            step.state, step.why = "invalid", [str(error)]
        if name in lab.gates:
            _note_service(lab, lock, step)
        found[name] = step
    return list(found.values())


def _note_service(lab: Lab, lock: LockFile, step: Step) -> None:
    gate_lock, promoted = lock.gates.get(step.name), lock.promoted_at(step.name)
    step.in_service = promoted.candidate if promoted else lab.gates[step.name].control
    step.verdicts = gate_lock.verdicts if gate_lock else {}


def _assess(workspace: Workspace, step: Step, needs: list[Step], runs: list[Run], lock: LockFile) -> None:
    experiment = workspace.draft(workspace.freeze([step.name]))
    pursue(experiment, [need.name for need in needs])
    not_its_own = set(experiment.book.missing)
    pursue(experiment, [step.name])
    own = {need.subject for need in experiment.book.missing.keys() - not_its_own}
    planned = [job for job in plan_jobs(experiment.book) if job.subject in own]
    if is_gate := step.name in experiment.lab.gates:
        require_unchanged(contest(experiment, step.name), lock)
    # A gate whose answers are all stored has still to be judged as it now stands.
    if not experiment.book.missing and not is_gate:
        return
    changed = _changes(workspace, runs[-1], experiment.snapshot) if runs else ["it has not run yet"]
    if not experiment.book.missing and not changed:
        if _reviewed_since(workspace, runs[-1], experiment, step.name):
            step.state, step.why = "stale", ["a review has rulings that its last run did not count"]
        return
    behind = [need for need in needs if need.state != "fresh"]
    jobs = [job for run in runs for job in select_jobs(workspace.db, "run = ? and state != 'done'", run.id)]
    if job := _telling([job for job in jobs if job.subject in own], None if changed else runs[-1]):
        step.job = job.id
        step.state = "running" if job.state == "running" else "queued" if job.state == "queued" else "failed"
        step.why = [f"{job.label}: {reason}" if (reason := job.error) else job.label]
    elif not planned and behind and all(need.state in ("queued", "running") for need in behind):
        step.state = "queued"
    else:
        step.state = "stale"
        step.why = changed + [f"{job.label} was cancelled" for job in jobs if job.cancel and job.subject in own]
    step.why += [f"it needs {listing(f'{need.name} ({need.state})' for need in behind)}"] if behind else []
    step.why += _to_do(planned) if step.state == "stale" else []


def _reviewed_since(workspace: Workspace, run: Run, now: Experiment, gate: str) -> bool:
    """A ruling changes a gate's figures, though it changes no file and calls for no answer."""
    if run.window.upto in (None, now.book.window.since):
        return False
    lab, held = now.lab, contest(now, gate)
    read = [
        reading.reading_key(row, answer)
        for entrant in held.entrants.values()
        for sitting in entrant.sittings.values()
        if isinstance(sitting.spec, WrittenSuite)
        for row, answer in zip(sitting.rows, sitting.answers[0], strict=True)
    ]
    if any(
        stored.id > run.window.since for stored in latest_replies(now.book.db, read, now.book.window.since).values()
    ):
        return True

    def keys(experiment: Experiment, suite: str) -> list[tuple[str, str]]:
        return [(row.id, row.target) for row in suite_rows(experiment, suite).rows]

    reviewed = [suite for suite in held.spec.suites if closure(lab, [suite]) & {*lab.labels, *lab.families}]
    return any(keys(now, suite) != keys(workspace.experiment(run), suite) for suite in reviewed)


def _telling(jobs: list[Job], unchanged_since: Run | None) -> Job | None:
    """A failure stops counting once the lab has changed, or another run has begun."""
    running, queued = ([job for job in jobs if job.state == state] for state in ("running", "queued"))
    failed = [job for job in jobs if job.state == "failed" and unchanged_since and job.run == unchanged_since.id]
    return next(iter(running + queued + failed), None)


def _changes(workspace: Workspace, run: Run, now: Snapshot) -> list[str]:
    try:
        changed = differences(Snapshot.load(workspace.folder, run.snapshot), now)
    except LabError:
        return ["the record of its last run is gone"]
    return [f"{listing(changed)} changed"] if changed else []


def _to_do(planned: list[PlannedJob]) -> list[str]:
    calls = Counter[str]()
    for job in planned:
        calls[job.work.name] += job.calls
    others = dict.fromkeys(f"{job.work.kind} {job.work.name}" for job in planned if not job.calls)
    asks = [f"{name} has {count:,} to answer" for name, count in calls.items() if count]
    return [*asks, f"to do: {listing(others)}"] if others else asks
