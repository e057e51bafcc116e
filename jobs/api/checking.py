"""Validates a lab and says what a run would do, without locking or queueing anything."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from gatelab.jobs.api.running import goals_for, require_price
from gatelab.jobs.api.workspace import Workspace
from gatelab.jobs.plan.goals import pursue
from gatelab.jobs.plan.schedule import plan_jobs
from gatelab.jobs.scoring.contest import Contest, contest
from gatelab.jobs.scoring.locks import family, require_unchanged
from gatelab.jobs.scoring.power import GainReach, Reach, gain_reach, reach
from gatelab.jobs.scoring.suites import suite_rows
from gatelab.store.errors import listing
from gatelab.store.lockfile import LockFile, read_lock


@dataclass
class DataCheck:
    rows: int
    splits: dict[str, int]
    sealed: int


@dataclass
class StaleJob:
    kind: str
    name: str
    calls: int
    cost: float | None
    """None for an endpoint without a price."""
    after: list[str]


@dataclass
class GateCheck:
    locked: bool
    criteria: list[Reach]
    gain: GainReach | None
    warnings: list[str]


@dataclass
class Check:
    data: dict[str, DataCheck]
    stale: list[StaleJob]
    calls: int
    cost: float
    gates: dict[str, GateCheck]


def check(workspace: Workspace, names: Sequence[str], fresh: bool = False) -> Check:
    lab, lock = workspace.lab, read_lock(workspace.folder)
    goals = goals_for(lab, names) if names or lab.runnable() else []
    experiment = workspace.draft(workspace.freeze(names or lab.tables()), fresh)
    pursue(experiment, goals)
    planned = plan_jobs(experiment.book)
    for job in planned:
        require_price(job, lab)
    stale = [
        StaleJob(
            job.work.kind,
            job.work.name,
            job.calls,
            job.estimated_cost(),
            [f"{p.work.kind} {p.work.name}" for p in job.after],
        )
        for job in planned
    ]
    for suite in experiment.lab.suites:
        suite_rows(experiment, suite)
    data = {
        name: DataCheck(
            len(dataset.rows), dict(Counter(row.split for row in dataset.rows if row.split)), dataset.sealed_rows
        )
        for name, dataset in experiment.snapshot.data.items()
    }
    gates = {gate: _check_gate(contest(experiment, gate), lock) for gate in experiment.lab.gates}
    return Check(data, stale, sum(job.calls for job in stale), sum(job.cost or 0 for job in stale), gates)


def _check_gate(held: Contest, lock: LockFile) -> GateCheck:
    require_unchanged(held, lock)
    tried = {entrant.content for entrant in held.entrants.values() if entrant is not held.incumbent}
    tried |= {earlier.content for earlier in family(held, lock)}
    warnings = [
        f"{name} will be undecided: {finding}."
        for name, entrant in held.entrants.items()
        for finding in entrant.rows_seen()
    ]
    if held.spec.benches and (untimed := [name for name, entrant in held.entrants.items() if not entrant.timed]):
        warnings.append(f"A bench times language models, so it has no figures for {listing(untimed)}.")
    if not held.control:
        warnings.append("There is no control, so a pass will not show that anything simpler would do worse.")
    criteria = [reach(held, criterion) for criterion in held.criteria]
    return GateCheck(held.gate in lock.gates, criteria, gain_reach(held, len(tried)), warnings)
