"""How an attempt ends."""

import time

from sqlite_utils import Database

from gatelab.store.db.connection import transaction
from gatelab.store.db.jobs import Job, get_job, update_job
from gatelab.store.errors import WorkError

MOST_CRASHES = 4
_RETRY_DELAY = 0.5


def record_outcome(db: Database, job_id: int, attempt: int, exit_code: int | None, moved: bool = False) -> None:
    """Record how the work exited: below zero it was killed, and None means that it lost its supervisor."""
    with transaction(db):
        job = get_job(db, job_id)
        if (job.state, job.attempt) != ("running", attempt):
            return
        if exit_code is not None:
            update_job(db, job.id, seconds=job.seconds + time.time() - (job.started or 0))
        killed = exit_code is None or exit_code < 0
        if exit_code == 0:
            update_job(db, job.id, state="done", finished=time.time(), done=job.total, note="")
        elif job.cancel:
            update_job(db, job.id, state="cancelled", finished=time.time())
        elif moved:
            _queue_again(db, job, "its lab was moved or deleted")
        elif killed and job.crashes + 1 < MOST_CRASHES:
            update_job(db, job.id, crashes=job.crashes + 1, not_before=time.time() + _RETRY_DELAY * job.crashes)
            _queue_again(db, job, "it was killed, and will resume")
        else:
            cause = (
                f"It was killed {MOST_CRASHES} times in a row, perhaps for lack of memory."
                if killed
                else f"It ended with status {exit_code}."
            )
            status = job.status or WorkError.exit_status
            update_job(db, job.id, state="failed", finished=time.time(), error=job.error or cause, status=status)


def _queue_again(db: Database, job: Job, reason: str) -> None:
    update_job(db, job.id, state="queued", error=None, status=None, waiting=reason)
