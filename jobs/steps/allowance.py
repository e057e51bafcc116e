"""Holds a run to the lab's `max_cost`, across its jobs and across the times that it is resumed."""

from sqlite_utils import Database

from gatelab.jobs.plan.snapshot import Snapshot
from gatelab.store.content import digest
from gatelab.store.db.connection import transaction
from gatelab.store.db.jobs import add_spending
from gatelab.store.db.runs import Run, spending
from gatelab.store.errors import WorkError

_NOTHING = 1e-12


def errand_key(snapshot: Snapshot) -> str:
    """Name what was asked, and nothing of the lab, since raising `max_cost` must not start the count again."""
    return digest(snapshot.errand.model_dump_json(exclude_defaults=True)) if snapshot.errand else ""


class RunAllowance:
    def __init__(self, db: Database, run: Run, job_id: int, limit: float) -> None:
        self._db, self._run, self._job_id, self._limit = db, run, job_id, limit
        # What a killed attempt had in flight may well have been billed.
        db.execute("update jobs set spent = spent + reserved, reserved = 0 where id = ?", [job_id])

    def reserve(self, most: float) -> bool:
        with transaction(self._db):
            spent, in_flight = spending(self._db, self._run)
            if fits := spent + in_flight + most <= self._limit + _NOTHING:
                add_spending(self._db, self._job_id, 0, most)
        if not fits and in_flight < _NOTHING:
            raise WorkError(
                f"Paused: the run has cost {spent:.4g}, and its next request could pass max_cost = {self._limit:g}. "
                "Raise `max_cost`, and run the command again; the answers so far are kept."
            )
        return fits

    def settle(self, most: float, spent: float) -> None:
        add_spending(self._db, self._job_id, spent, -most)
