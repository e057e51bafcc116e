"""Submitting work, and following it."""

import os
import time
from collections.abc import Callable, Sequence

from gatelab.backends.machine.cards import card_sets
from gatelab.backends.models import Endpoint
from gatelab.jobs.api.workspace import Workspace
from gatelab.jobs.plan.goals import pursue
from gatelab.jobs.plan.schedule import PlannedJob, plan_jobs
from gatelab.jobs.plan.snapshot import ERRAND, Snapshot
from gatelab.jobs.queue import client
from gatelab.jobs.scoring.contest import contest
from gatelab.jobs.scoring.locks import changes, lock_gate, record_data, record_tries
from gatelab.jobs.steps.allowance import errand_key
from gatelab.store.db.jobs import ACTIVE, Job, NewJob, jobs_by_id, select_jobs, update_job
from gatelab.store.db.runs import Run, add_run, get_run, latest_run, run_under_way
from gatelab.store.errors import LabError, WorkError, error_with
from gatelab.store.lab.references import require_name
from gatelab.store.lab.schema import Lab
from gatelab.store.lockfile import editing_lock

Watcher = Callable[[list[Job]], None]
# Looking takes the core from a model that is using them all, so a long wait looks less often.
_POLL_LEAST, _POLL_MOST, _POLL_SHARE = 0.01, 0.25, 0.005
_MOST_ROUNDS = 3
_RESUME_EVERY = 1.0


def goals_for(lab: Lab, names: Sequence[str]) -> list[str]:
    runnable = lab.runnable()
    if not runnable:
        raise LabError("lab.toml has nothing to run. Add a table such as [gates.NAME] or [train.NAME].")
    wanted = {require_name(name, "table to run", runnable) for name in names}
    return [name for name in runnable if name in wanted or not wanted]


def submit(
    workspace: Workspace, names: Sequence[str], fresh: bool = False, priority: int = 0, fail_fast: bool = False
) -> Run:
    """Queue what is stale of these names, or of the whole lab."""
    goals = goals_for(workspace.lab, names)
    snapshot = workspace.freeze(goals)
    snapshot.fail_fast = fail_fast
    return submit_snapshot(workspace, snapshot, goals, fresh, priority)


def submit_snapshot(
    workspace: Workspace, snapshot: Snapshot, goals: list[str], fresh: bool = False, priority: int = 0
) -> Run:
    workspace.close_finished_runs()
    if fresh:
        _lock_unfinished_gates(workspace)
    db, experiment = workspace.db, workspace.draft(snapshot, fresh)
    pursue(experiment, goals)
    planned = plan_jobs(experiment.book)
    for job in planned:
        if job.endpoint:
            require_key(job.endpoint)
        require_price(job, snapshot.lab)
        cards_for(job)
    for name in (name for name, spec in snapshot.lab.train.items() if spec.sweep):
        experiment.sweep(name).record_looks()
    if goals != [ERRAND]:
        with editing_lock(workspace.folder) as lock:
            record_data(experiment, lock)
            for gate in experiment.lab.gates:
                lock_gate(contest(experiment, gate), lock)
                record_tries(contest(experiment, gate), lock)
    key = snapshot.save(workspace.folder)
    if not planned:
        run = add_run(db, key, goals, experiment.book.window, errand_key(snapshot))
    else:
        with client.submitting(workspace.folder, db) as submission:
            if (run_before := run_under_way(db, key, goals)) and run_before.window.fresh >= fresh:
                run = run_before
                for queued in jobs_of(workspace, run):
                    update_job(db, queued.id, priority=max(priority, queued.priority))
            else:
                run = add_run(db, key, goals, experiment.book.window, errand_key(snapshot))
                ids: dict[PlannedJob, int] = {}
                for job in planned:
                    ids[job] = submission.add(_new_job(job, run, [ids[parent] for parent in job.after], priority))
    workspace.remember(run, experiment)
    return run


def _lock_unfinished_gates(workspace: Workspace) -> None:
    """A run that was cancelled may have shown figures on labels that are not locked yet."""
    with editing_lock(workspace.folder) as lock:
        for gate, locked in lock.gates.items():
            run = latest_run(workspace.db, gate)
            if (
                run
                and run.window.upto is None
                and not changes(held := contest(workspace.experiment(run), gate), locked)
            ):
                lock_gate(held, lock)


def require_key(endpoint: Endpoint) -> None:
    if (variable := endpoint.spec.key_env) and not os.environ.get(variable):
        raise LabError(f"[models.{endpoint.name}] needs its key in the environment variable {variable}. Set it.")


def require_price(job: PlannedJob, lab: Lab) -> None:
    spec = job.endpoint and job.endpoint.spec
    if lab.max_cost is not None and spec and (spec.key_env or spec.key_command) and not spec.price:
        raise LabError(
            f"[models.{job.work.name}] has a key and no `price`, so `max_cost` could not hold it. "
            "Give it one; price = { input = 0, output = 0 } says that it is free."
        )


def cards_for(job: PlannedJob) -> list[str]:
    work = job.work
    return card_sets(work.model.gpus if work.model else 1, work.uses_torch, work.name) if work.needs_card else []


def _new_job(job: PlannedJob, run: Run, after: list[int], priority: int) -> NewJob:
    return NewJob(
        kind=job.work.kind,
        name=job.work.name,
        command=["-m", "gatelab.jobs.steps.work"],
        subject=job.subject,
        run=run.id,
        cards=cards_for(job),
        secrets=list(job.work.secrets),
        after=after,
        priority=priority,
    )


def jobs_of(workspace: Workspace, run: Run) -> list[Job]:
    return select_jobs(workspace.db, "run = ?", run.id)


def wait_for(workspace: Workspace, job_ids: list[int], watch: Watcher) -> None:
    """Return once the jobs are done, or raise what stopped them."""
    resumed = began = time.monotonic()
    while True:
        jobs = jobs_by_id(workspace.db, job_ids)
        watch(jobs)
        if not any(job.state in ACTIVE for job in jobs):
            break
        if time.monotonic() - resumed > _RESUME_EVERY:
            client.resume(workspace.folder, workspace.db)
            resumed = time.monotonic()
        time.sleep(min(_POLL_LEAST + _POLL_SHARE * (time.monotonic() - began), _POLL_MOST))
    workspace.tidy()
    if failed := next((job for job in jobs if job.state == "failed"), None):
        raise error_with(
            failed.status, f"{failed.error}\nThat stopped {failed.label}; `gatelab logs {failed.id}` has its log."
        )
    if cancelled := next((job for job in jobs if job.state == "cancelled"), None):
        raise WorkError(
            f"The work is unfinished: {cancelled.label} was cancelled. `gatelab retry {cancelled.id}` resumes it."
        )


def finish(workspace: Workspace, run: Run, watch: Watcher) -> Run:
    """Follow a run to its end, and return it closed and complete."""
    for _ in range(_MOST_ROUNDS):
        wait_for(workspace, [job.id for job in jobs_of(workspace, run)], watch)
        workspace.close_finished_runs()
        run = get_run(workspace.db, run.id)
        experiment = workspace.experiment(run)
        pursue(experiment, run.goals)
        if not experiment.book.missing:
            return run
        # Another run has mended an answer that this one's ledger rested on, and so moved all that follows from it.
        run = submit_snapshot(workspace, experiment.snapshot, run.goals)
    raise WorkError("The jobs keep ending with answers still missing. `gatelab logs` has the last one's log.")
