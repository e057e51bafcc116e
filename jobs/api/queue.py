"""Looking at the queue, and steering it."""

from contextlib import suppress
from pathlib import Path

from gatelab.jobs.api.running import wait_for
from gatelab.jobs.api.workspace import Workspace
from gatelab.jobs.queue import client
from gatelab.store.db.jobs import ACTIVE, Job, get_job, jobs_by_id, select_jobs
from gatelab.store.errors import LabError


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


def retry(workspace: Workspace, job_id: int) -> list[int]:
    return client.retry(workspace.folder, workspace.db, job_id)


def resume(workspace: Workspace) -> None:
    client.resume(workspace.folder, workspace.db)


def worker_is_running(workspace: Workspace) -> bool:
    return client.worker_is_running(workspace.folder)
