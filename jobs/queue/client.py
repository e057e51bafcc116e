"""The queue as a command sees it."""

import os
import secrets
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from sqlite_utils import Database

from gatelab.backends.machine import processes
from gatelab.jobs.queue.environments import lacks_secrets, restored, safe_settings
from gatelab.jobs.queue.mailbox import Environments, create_mailbox, post
from gatelab.store.db.connection import transaction
from gatelab.store.db.jobs import ACTIVE, Job, NewJob, active_jobs, add_job, get_job, select_jobs, update_job
from gatelab.store.errors import LabError, WorkError
from gatelab.store.faults import explained
from gatelab.store.flocks import locked, try_lock
from gatelab.store.folder import LabFolder

_LEAVING_SECONDS = 10
_LEAST_ROOM = 1 << 20


def wake_worker(folder: LabFolder, environments: Environments | None = None) -> None:
    """Give the worker a message, starting one if none runs. It need not have finished starting."""
    folder.require_in_place()
    deadline = time.monotonic() + _LEAVING_SECONDS
    with locked(folder.flock("worker-start")):
        while not post(folder, environments or {}):
            if (lock := try_lock(folder.flock("worker"))) is not None:
                try:
                    _start_worker(folder, lock)
                finally:
                    os.close(lock)
            elif time.monotonic() > deadline:
                raise WorkError("This lab's worker does not answer. Was it started with another GATELAB_HOME?")
            else:
                time.sleep(0.02)


def _start_worker(folder: LabFolder, lock: int) -> None:
    _require_room(folder)
    mailbox = create_mailbox(folder)
    # Its messages are remade from the jobs table, so whatever a crash left of the file can go.
    for leftover in folder.state.glob("queue.db*"):
        leftover.unlink()
    command = processes.python("-m", "gatelab.jobs.queue.worker", str(mailbox))
    environment = processes.outside_any_job(os.environ)
    processes.start_detached(command, folder.root, folder.state / "logs/worker.log", [lock, mailbox], environment)
    os.close(mailbox)


def _require_room(folder: LabFolder) -> None:
    """A worker that cannot write dies at once, and whoever waits for its jobs would start new ones for ever."""
    try:
        with tempfile.TemporaryFile(dir=folder.state) as probe:
            os.posix_fallocate(probe.fileno(), 0, _LEAST_ROOM)
    except OSError as error:
        raise WorkError(explained(error, folder.root)) from None


def worker_is_running(folder: LabFolder) -> bool:
    with locked(folder.flock("worker-start")):
        lock = try_lock(folder.flock("worker"))
        if lock is not None:
            os.close(lock)
    return lock is None


class Submission:
    def __init__(self, db: Database, handover: str) -> None:
        self._db = db
        self._handover = handover

    def add(self, job: NewJob) -> int:
        return add_job(self._db, replace(job, handover=self._handover, settings=safe_settings()))

    def add_again(self, job: Job) -> None:
        cleared = {"crashes": 0, "cancel": False, "error": None, "status": None, "finished": None, "waiting": None}
        handed = {"handover": self._handover, "settings": safe_settings()}
        update_job(self._db, job.id, {"state": job.state}, state="queued", **cleared, **handed)


@contextmanager
def submitting(folder: LabFolder, db: Database) -> Iterator[Submission]:
    """Add jobs in one transaction. They run in this process's environment."""
    environments = {secrets.token_hex(8): dict(os.environ)}
    wake_worker(folder, environments)
    with transaction(db):
        yield Submission(db, next(iter(environments)))
    wake_worker(folder, environments)


def resume(folder: LabFolder, db: Database) -> None:
    """See that unfinished work goes on, and give a job the keys that a crash took from it."""
    if jobs := active_jobs(db):
        in_need = [job for job in jobs if lacks_secrets(job) and all(map(os.environ.get, job.secrets))]
        wake_worker(folder, {job.handover: restored(job.settings) for job in in_need})


def cancel(db: Database, job_id: int) -> None:
    with transaction(db):
        job = get_job(db, job_id)
        if job.state not in ACTIVE:
            raise LabError(f"Cannot cancel {job.label}: it is {job.state}.")
        update_job(db, job.id, cancel=True)
        update_job(db, job.id, {"state": "queued"}, state="cancelled", waiting=None, finished=time.time())


def is_paused(folder: LabFolder) -> bool:
    return folder.flock("paused").exists()


def set_paused(folder: LabFolder, paused: bool) -> None:
    if paused:
        folder.flock("paused").touch()
    else:
        folder.flock("paused").unlink(missing_ok=True)


def move_to_front(db: Database, job_id: int) -> list[int]:
    """Put a job, and those that it waits for, ahead of all others."""
    with transaction(db):
        job, active = get_job(db, job_id), active_jobs(db)
        if job.state != "queued":
            raise LabError(f"Cannot move {job.label}: it is {job.state}. Only a queued job has a place in the queue.")
        needed, moved, priority = {job.id}, [], max(other.priority for other in active) + 1
        for other in reversed(active):
            if other.id in needed:
                needed.update(other.after)
                update_job(db, other.id, priority=priority)
                moved.append(other.id)
    return sorted(moved)


def retry(folder: LabFolder, db: Database, job_id: int) -> list[int]:
    """Queue a job again under its own id, with what it needs and what was cancelled for want of it."""
    job = get_job(db, job_id)
    if job.state not in ("failed", "cancelled"):
        raise LabError(f"Cannot retry {job.label}: it is {job.state}. Only a failed or cancelled job can be retried.")
    stopped = {other.id: other for other in select_jobs(db, "state in ('failed', 'cancelled')")}
    chosen = {job.id: job}
    for other in stopped.values():  # a job's id is above those of the jobs that it needs
        if not other.cancel and chosen.keys() & other.after:
            chosen[other.id] = other
    for other in reversed(stopped.values()):
        if any(other.id in member.after for member in chosen.values()):
            chosen[other.id] = other
    with submitting(folder, db) as submission:
        for member in chosen.values():
            submission.add_again(member)
    return sorted(chosen)
