"""A job's progress, in its row and in its log."""

import re
import time
from collections import deque

from sqlite_utils import Database

from gatelab.store.db.jobs import Curve, add_point, update_job

_PROGRESS_EVERY = 0.2
_LOG_EVERY = 5.0
_RATE_OVER = 100
# Notes are all that a step in another environment sends back, so curves are read from them.
_CURVES: dict[Curve, re.Pattern[str]] = {
    "loss": re.compile(r"\bloss (\d+\.?\d*)$"),
    "tok/s": re.compile(r"^decode: (\d+\.?\d*) tok/s"),
}


class JobProgress:
    def __init__(self, db: Database, job_id: int) -> None:
        self._db = db
        self._job_id = job_id
        self._saved = 0.0
        self._last = self._last_logged = -1, ""
        self._logged = time.monotonic()
        self._total = 0
        self._recent = deque[tuple[float, int]](maxlen=_RATE_OVER)

    def __call__(self, done: int, total: int, note: str, kept: bool = False) -> None:
        """`kept` says that this progress outlives a crash, so earlier crashes no longer count against the job."""
        now = time.monotonic()
        for curve, pattern in _CURVES.items():
            if found := pattern.search(note):
                add_point(self._db, self._job_id, curve, done, float(found[1]))
        if now - self._saved > _PROGRESS_EVERY or (done in (0, 1, total) and (done, note) != self._last):
            self._saved, self._last = now, (done, note)
            update_job(self._db, self._job_id, done=done, total=total, note=note, rate=self._rate(now, done, total))
            if kept:
                update_job(self._db, self._job_id, crashes=0)
        if now - self._logged > _LOG_EVERY and (done, note) != self._last_logged:
            self._logged, self._last_logged = now, (done, note)
            print(f"{done} of {total} {note}".strip())

    def _rate(self, now: float, done: int, total: int) -> float | None:
        """Timed from the stage's first finished piece, so that loading and resumed work do not count."""
        if total != self._total or (self._recent and done < self._recent[-1][1]):
            self._total = total
            self._recent.clear()
        if done:
            self._recent.append((now, done))
        then, done_then = self._recent[0] if self._recent else (now, done)
        return (done - done_then) / (now - then) if done > done_then and now > then else None
