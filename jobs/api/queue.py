"""Looking at the queue, and steering it."""

import json
import time
from contextlib import suppress
from pathlib import Path

from gatelab.backends.servers.diagnosis import diagnose
from gatelab.backends.servers.signatures import signatures
from gatelab.jobs.api.running import Watcher, finish, wait_for
from gatelab.jobs.api.workspace import Workspace
from gatelab.jobs.queue import client
from gatelab.store.db.jobs import ACTIVE, Job, curve_of, get_job, jobs_by_id, select_jobs
from gatelab.store.db.runs import get_run
from gatelab.store.errors import LabError

_DIAGNOSED_BYTES = 32 << 10
# A job's end is timed a moment before others can see it.
_COMMIT_SECONDS = 2
_FIRST_JOBS = 100
_CHANGED = "id > ? or finished > ? or state in ('queued', 'running') or id in (select value from json_each(?))"


def list_jobs(workspace: Workspace, most: int | None = None) -> list[Job]:
    """Return every job, or the unfinished ones and the `most` newest."""
    if most is None:
        return select_jobs(workspace.db)
    return select_jobs(workspace.db, "id > (select max(id) from jobs) - ? or state in ('queued', 'running')", most)


def find_job(workspace: Workspace, job_id: int | None) -> Job:
    """Without an id, return the job that started last."""
    if job_id is not None:
        return get_job(workspace.db, job_id)
    if latest := select_jobs(workspace.db, "started = (select max(started) from jobs)"):
        return latest[-1]
    raise LabError("No job has started yet. `gatelab run` queues what is stale.")


def log_path(workspace: Workspace, job: Job, attempt: int | None = None) -> Path:
    if attempt is not None and not 1 <= attempt <= job.attempt:
        raise LabError(f"There is no attempt {attempt}: {job.label} has had {job.attempt}.")
    return workspace.folder.log(job.id, attempt or job.attempt)


def cancel(workspace: Workspace, job_id: int) -> None:
    client.cancel(workspace.db, job_id)
    resume(workspace)


def cancel_and_wait(workspace: Workspace, job_ids: list[int]) -> list[Job]:
    """Return once their processes are gone."""
    unfinished = {job_id for job_id in job_ids if get_job(workspace.db, job_id).state in ACTIVE}
    # Last first, since cancelling a job also ends those that wait for it.
    for job_id in sorted(unfinished or job_ids, reverse=True):
        cancel(workspace, job_id)
    with suppress(LabError):
        wait_for(workspace, job_ids, lambda _jobs: None)
    return jobs_by_id(workspace.db, job_ids)


def jobs_to_wait_for(workspace: Workspace) -> list[int]:
    """Return the jobs of every unfinished run, or else of the last run, whose outcome is then reported."""
    unfinished = select_jobs(workspace.db, "run in (select run from jobs where state in ('queued', 'running'))")
    return [job.id for job in unfinished or select_jobs(workspace.db, "run = (select max(id) from runs)")]


def follow(workspace: Workspace, job_ids: list[int], watch: Watcher) -> None:
    """Wait for jobs, and for whatever more their runs turn out to need."""
    runs = [get_run(workspace.db, run) for run in {job.run for job in jobs_by_id(workspace.db, job_ids) if job.run}]
    wait_for(workspace, job_ids, watch)
    workspace.close_finished_runs()
    for run in runs:
        if not run.finished and get_run(workspace.db, run.id).finished:
            finish(workspace, run, watch)


def retry(workspace: Workspace, job_id: int) -> list[int]:
    return client.retry(workspace.folder, workspace.db, job_id)


def move_to_front(workspace: Workspace, job_id: int) -> list[int]:
    return client.move_to_front(workspace.db, job_id)


def set_paused(workspace: Workspace, paused: bool) -> None:
    """A paused queue starts nothing, and what runs goes on."""
    client.set_paused(workspace.folder, paused)
    resume(workspace)


def resume(workspace: Workspace) -> None:
    client.resume(workspace.folder, workspace.db)


def loss_curve(workspace: Workspace, job: Job) -> list[float]:
    return curve_of(workspace.db, job.id, "loss")


def why_it_failed(workspace: Workspace, job: Job) -> str:
    """Return its error, and what a known signature in the end of its log adds to that."""
    error, log = job.error or "", log_path(workspace, job)
    if job.state != "failed" or "\nRemedy: " in error or not log.exists():
        return error
    with log.open("rb") as file:
        file.seek(max(log.stat().st_size - _DIAGNOSED_BYTES, 0))
        found = diagnose(file.read().decode(errors="replace"), signatures(workspace.folder.root))
    return f"{found}\n{error}" if found.signature else error


class JobList:
    """Every job: the running, the queued in their turn, and the rest from the newest.

    The first reading has only the newest, to be quick. After the second, only those that may have changed are read.
    """

    def __init__(self) -> None:
        self._jobs: dict[int, Job] = {}
        self._read_at = 0.0
        self.is_whole = False

    def read(self, workspace: Workspace) -> list[Job]:
        since, self._read_at = self._read_at, time.time() - _COMMIT_SECONDS
        if self.is_whole:
            unfinished = json.dumps([job.id for job in self._jobs.values() if job.state in ACTIVE])
            found = select_jobs(workspace.db, _CHANGED, max(self._jobs, default=0), since, unfinished)
        else:
            found, self._jobs = list_jobs(workspace, None if since else _FIRST_JOBS), {}
            self.is_whole = bool(since) or len(found) < _FIRST_JOBS
        self._jobs |= {job.id: job for job in found}
        active = [job for job in found if job.state in ACTIVE]
        active.sort(key=lambda job: (job.state == "queued", -job.priority))
        return active + [job for job in reversed(self._jobs.values()) if job.state not in ACTIVE]
