"""The worker: launches jobs as they become ready, recovers those that died, and leaves when idle.

huey orders and delays the launches. It delivers at most once, so the jobs table is the truth: a launch is an
idempotent claim, and a ready job without a message gets a new one.
"""

import os
import secrets
import subprocess
import sys
import time
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

from huey import SqliteHuey
from huey.serializer import JSONSerializer

from gatelab.backends.machine import processes
from gatelab.backends.machine.cards import visible_setting
from gatelab.jobs.queue.client import is_paused
from gatelab.jobs.queue.environments import needs_secrets, restored
from gatelab.jobs.queue.leases import Busy, Leases
from gatelab.jobs.queue.mailbox import Environments, Mailbox, mailbox_path
from gatelab.jobs.queue.outcomes import record_outcome
from gatelab.jobs.serving.reconcile import reconcile, sweep
from gatelab.store.db.connection import connect
from gatelab.store.db.jobs import ACTIVE, Job, active_jobs, get_job, jobs_by_id, select_jobs, update_job
from gatelab.store.errors import WorkError
from gatelab.store.flocks import try_lock
from gatelab.store.folder import LabFolder, despite_moves

_TICK = 0.2
_IDLE_SECONDS = 3.0
_MOST_AT_ONCE = 8


@dataclass
class _Round:
    """One pass over the queue. What comes free meanwhile waits for the next, or a job further back would get it."""

    paused: bool = False
    passed_over: set[Path] = field(default_factory=set)


class Worker:
    """Works for the lab in the current folder."""

    def __init__(self, mailbox: Mailbox) -> None:
        # It must outlive a move, as only its memory holds the jobs' environments.
        self._folder = LabFolder.of_this_process()
        self._mailbox = mailbox
        self._db = despite_moves(lambda: connect(self._folder, create=False))
        self._huey = despite_moves(lambda: _open_huey(self._folder))
        self._launch = self._huey.task(name="launch")(self._claim_and_start)
        self._environments: Environments = {}
        self._round = _Round()
        self._leased: dict[int, list[Path]] = {}
        """What each job holds that was running as the round began, or was started in it."""
        self._supervisors: list[subprocess.Popen[bytes]] = []
        self._last_needed = self._last_worked = time.monotonic()
        self._reconciled: object = None

    def run(self) -> None:
        while self._folder.flock("worker").exists() and not self._may_leave():
            self._supervisors = [supervisor for supervisor in self._supervisors if supervisor.poll() is None]
            for job in select_jobs(self._db, "state = 'running'"):
                self._recover(job)
            self.launch_ready_jobs()
            self._reconcile_after_changes()
            self._read_mail(_TICK)
        _reconcile(idle=True)

    def launch_ready_jobs(self) -> None:
        paused = is_paused(self._folder)  # before the jobs, so that a resume finds them in their latest order
        active = active_jobs(self._db)
        self._leased = {job.id: self._leased.get(job.id, []) for job in active if job.state == "running"}
        self._round = _Round(paused, {path for paths in self._leased.values() for path in paths})
        self._send_launches(active)
        self._huey.enqueue_scheduled()
        while task := self._huey.dequeue():
            self._huey.execute(task)

    def _reconcile_after_changes(self) -> None:
        """Here and not in the job, whose environment and process tree are no place for what is restored."""
        active = active_jobs(self._db)
        # Under `gatelab worker` it never leaves, though its jobs may wait for a key for days.
        stalled = bool(active) and time.monotonic() - self._last_worked > _IDLE_SECONDS
        at_rest = (stalled or is_paused(self._folder)) and all(job.state == "queued" for job in active)
        if (standing := (at_rest, [(job.id, job.attempt) for job in active])) != self._reconciled:
            self._reconciled = standing
            _reconcile(idle=at_rest)

    def _may_leave(self) -> bool:
        if time.monotonic() - self._last_needed < _IDLE_SECONDS:
            return False
        # Senders hold this lock. Keeping it until the process ends leaves no moment for a message to be lost in.
        door = try_lock(self._folder.flock("worker-start"))
        self._read_mail(0)
        if door is not None and time.monotonic() - self._last_needed < _IDLE_SECONDS:
            os.close(door)
            return False
        return door is not None

    def _read_mail(self, wait: float) -> None:
        for message in self._mailbox.collect(wait):
            self._environments |= message
            self._last_needed = time.monotonic()

    def _recover(self, job: Job) -> None:
        """A running job whose lock is free has lost its supervisor."""
        self._last_needed = self._last_worked = time.monotonic()
        lock = try_lock(self._folder.flock(f"job-{job.id}"))
        if lock is not None:
            if get_job(self._db, job.id).state == "running":
                processes.end_all(lambda: processes.marked(self._in_this_lab(job.marker or "")), grace=0)
                sweep()
                record_outcome(self._db, job.id, job.attempt, None)
            os.close(lock)

    def _in_this_lab(self, marker: str) -> str:
        """A copy of a running lab has the same rows, and must not take the original's processes for its own."""
        state = self._folder.state.stat()
        return f"{marker}-{state.st_dev}-{state.st_ino}"

    def _send_launches(self, active: list[Job]) -> None:
        sent = {tuple(task.args) for task in (*self._huey.pending(), *self._huey.scheduled())}
        for job in active:
            if job.state == "queued" and self._is_ready(job) and (job.id, job.attempt + 1) not in sent:
                eta = datetime.fromtimestamp(job.not_before, UTC) if job.not_before > time.time() else None
                self._launch(job.id, job.attempt + 1, priority=job.priority, eta=eta)

    def _is_ready(self, job: Job) -> bool:
        unfinished = [parent for parent in jobs_by_id(self._db, job.after) if parent.state != "done"]
        if broken := next((parent for parent in unfinished if parent.state not in ACTIVE), None):
            error = f"It needs {broken.label}, which {'failed' if broken.state == 'failed' else 'was cancelled'}."
            update_job(self._db, job.id, {"state": "queued"}, state="cancelled", error=error, finished=time.time())
        elif unfinished:
            self._say_why(job, f"waits for {', '.join(parent.label for parent in unfinished)}")
        return not unfinished

    def _say_why(self, job: Job, reason: str) -> None:
        if reason != job.waiting:
            update_job(self._db, job.id, {"state": "queued"}, waiting=reason)

    def _claim_and_start(self, job_id: int, attempt: int) -> None:
        job = get_job(self._db, job_id)
        if (job.state, job.attempt) != ("queued", attempt - 1):
            return
        self._read_mail(0)  # a job's environment is posted before its row is written
        environment = dict(self._environments.get(job.handover) or restored(job.settings))
        if missing := [name for name in job.secrets if not environment.get(name)]:
            self._say_why(job, needs_secrets(missing))
            return
        self._last_needed = self._last_worked = time.monotonic()
        leases = Leases()
        lock = try_lock(self._folder.flock(f"job-{job.id}"))
        try:
            self._round.paused |= is_paused(self._folder)
            # The worker stays meanwhile, since only its memory holds the jobs' environments.
            if self._round.paused:
                raise Busy("the queue is paused; `gatelab resume` starts it")
            if lock is None:
                raise Busy("waits for its last attempt to end")
            if len(self._leased) >= _MOST_AT_ONCE:
                raise Busy(f"waits, as {_MOST_AT_ONCE} jobs are running")
            leases.take(self._folder, job, self._round.passed_over)
            if leases.card:
                environment |= visible_setting(leases.card)
            environment[processes.LOG_VARIABLE] = str(self._folder.log(job.id, attempt))
            self._start(job, attempt, lock, leases, environment)
        except Busy as reason:
            self._say_why(job, str(reason))
        finally:
            leases.close()
            if lock is not None:
                os.close(lock)

    def _start(self, job: Job, attempt: int, lock: int, leases: Leases, environment: dict[str, str]) -> None:
        marker = secrets.token_hex(16)
        unclaimed = {"state": "queued", "attempt": attempt - 1}
        claim = {"state": "running", "attempt": attempt, "marker": marker, "waiting": None, "started": time.time()}
        if not update_job(self._db, job.id, unclaimed, rate=None, **claim):
            return
        self._leased[job.id] = list(leases.held.values())
        self._round.passed_over.update(self._leased[job.id])
        arguments = [
            str(job.id),
            str(attempt),
            self._in_this_lab(marker),
            ",".join(map(str, leases.held)),
            *job.command,
        ]
        command = processes.python("-m", "gatelab.jobs.queue.supervisor", *arguments)
        try:
            log, descriptors = self._folder.log(job.id, attempt), [lock, *leases.held]
            self._supervisors.append(
                processes.start_detached(command, self._folder.root, log, descriptors, environment)
            )
        except OSError as error:
            update_job(self._db, job.id, error=f"It could not be started: {error}.")
            record_outcome(self._db, job.id, attempt, WorkError.exit_status)


def _open_huey(folder: LabFolder) -> SqliteHuey:
    huey = SqliteHuey(filename=str(folder.state / "queue.db"), results=False, serializer=JSONSerializer(), fsync=False)
    huey.pending_count()  # it connects at its first use
    return huey


def _reconcile(idle: bool) -> None:
    try:
        idle_lab = Path.cwd() if idle else None
    except FileNotFoundError:  # the lab was deleted
        idle_lab = None
    for problem in reconcile(idle_lab):
        print(problem)


def main(mailbox: int) -> None:
    pipe = mailbox_path(LabFolder.of_this_process())
    try:
        Worker(Mailbox(mailbox)).run()
    finally:
        pipe.unlink(missing_ok=True)


if __name__ == "__main__":
    main(int(sys.argv[1]))
