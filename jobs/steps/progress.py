"""A job's progress, in its row and in its log."""

import time

from sqlite_utils import Database

from gatelab.store.db.jobs import update_job

_PROGRESS_EVERY = 0.2
_LOG_EVERY = 5.0


class JobProgress:
    def __init__(self, db: Database, job_id: int) -> None:
        self._db = db
        self._job_id = job_id
        self._saved = 0.0
        self._last = self._last_logged = -1, ""
        self._logged = time.monotonic()

    def __call__(self, done: int, total: int, note: str, kept: bool = False) -> None:
        """`kept` says that this progress outlives a crash, so earlier crashes no longer count against the job."""
        now = time.monotonic()
        if now - self._saved > _PROGRESS_EVERY or (done in (0, 1, total) and (done, note) != self._last):
            self._saved, self._last = now, (done, note)
            update_job(self._db, self._job_id, done=done, total=total, note=note)
            if kept:
                update_job(self._db, self._job_id, crashes=0)
        if now - self._logged > _LOG_EVERY and (done, note) != self._last_logged:
            self._logged, self._last_logged = now, (done, note)
            print(f"{done} of {total} {note}".strip())
