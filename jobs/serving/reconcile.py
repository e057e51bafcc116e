"""Brings the machine back to how it should be, whatever was killed. Every command and every job's end does this.

It imports little unless there is something to do.
"""

import os
import sqlite3
from collections.abc import Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from gatelab.backends.machine import processes
from gatelab.store.flocks import is_held, try_lock
from gatelab.store.folder import LabFolder, machine_folder

if TYPE_CHECKING:
    from gatelab.jobs.serving.wishes import Wish


def reconcile(idle_lab: Path | None = None) -> list[str]:
    """Return what could not be done, and is tried again next time. `idle_lab` is known to be doing nothing."""
    problems = sweep()
    if any(machine_folder().glob("evicted/*.json")):
        from gatelab.backends.machine.restoring import restore_unneeded

        problems += restore_unneeded(lambda lab: lab != idle_lab and _has_card_work(LabFolder(lab)))
    return problems + revive()


def sweep() -> list[str]:
    """End the servers and containers that have lost their owner."""
    if all(is_held(record.with_suffix(".lock")) for record in machine_folder().glob("launches/*.json")):
        return []
    from gatelab.backends.machine.launches import end_orphans

    return end_orphans()


def _has_card_work(folder: LabFolder) -> bool:
    """Work that nothing is carrying out does not count. It evicts again when it resumes."""
    from gatelab.jobs.queue.leases import subject_lock

    with suppress(sqlite3.Error, OSError):
        with closing(sqlite3.connect(f"{(folder.state / 'lab.db').as_uri()}?mode=rw", uri=True, timeout=60)) as db:
            active = "select id, subject from jobs where state in ('queued', 'running') and cards != '[]'"
            jobs = db.execute(active).fetchall()
        # Killed work can outlast its supervisor, and until it is gone its server is no orphan.
        locks = [lock for job, subject in jobs for lock in (folder.flock(f"job-{job}"), subject_lock(folder, subject))]
        return bool(jobs) and any(map(is_held, [folder.flock("worker"), *locks]))
    return False


def revive() -> list[str]:
    if not (machine_folder() / "serving/wishes.json").exists():
        return []
    from gatelab.jobs.queue.environments import restored
    from gatelab.jobs.serving.wishes import editing_wishes, remove_stale_locks

    with editing_wishes() as wishes:
        remove_stale_locks(wishes)
        if wish := wishes.current:
            try:
                start_keeper(wish, restored(wish.settings))
            except OSError as error:
                wishes.current = wishes.fallback = None
                return [f"{wish.name} is no longer served, as its lab cannot be opened: {error}."]
    return []


def start_keeper(wish: Wish, environment: Mapping[str, str]) -> None:
    """Unless it has one. Call this while editing the wishes."""
    if (lock := try_lock(wish.keeper_lock)) is None:
        return
    try:
        wish.state, wish.detail = "waiting", ""
        command = processes.python("-m", "gatelab.jobs.serving.keeper", wish.token)
        outside = processes.outside_any_job(environment) | {processes.LOG_VARIABLE: str(wish.log)}
        processes.start_detached(command, wish.lab, wish.log, [lock], outside)
    finally:
        os.close(lock)
