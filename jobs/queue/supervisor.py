"""One attempt of one job: starts the work, watches for a cancel, clears the process tree, records the outcome.

It inherits the job's lock and its leases, and so needs no worker once it has started.
"""

import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

import psutil

from gatelab.backends.machine import processes

_GRACE = 3.0
_CANCEL_POLL = 0.1


def _watch(pid: int) -> threading.Event:
    """The child is left unreaped, so that its id stays its own. Portable builds of Python have no pidfd_open."""

    def wait() -> None:
        with suppress(ChildProcessError):
            os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
        ended.set()

    ended = threading.Event()
    threading.Thread(target=wait, daemon=True).start()
    return ended


def supervise(job_id: int, attempt: int, marker: str, leases: list[int], command: list[str]) -> None:
    root = Path.cwd()
    # The worker names the log relative to the lab, which may have moved since.
    os.environ[processes.LOG_VARIABLE] = str(root / os.environ[processes.LOG_VARIABLE])
    # Orphans come back to this process, so that daemons stay within reach.
    processes.prctl(processes.PR_SET_CHILD_SUBREAPER, 1)
    work = subprocess.Popen(
        processes.python(*command),
        env=os.environ | {processes.MARKER_VARIABLE: marker, "GATELAB_JOB": str(job_id)},
        pass_fds=leases,
        preexec_fn=lambda: processes.prctl(processes.PR_SET_PDEATHSIG, signal.SIGKILL),
    )
    ended = _watch(work.pid)

    # Imported while the work starts up.
    from gatelab.jobs.queue.client import wake_worker
    from gatelab.jobs.queue.outcomes import record_outcome
    from gatelab.jobs.serving.reconcile import sweep
    from gatelab.store.db.connection import connect
    from gatelab.store.db.jobs import active_jobs, get_job
    from gatelab.store.folder import LabFolder, despite_moves

    as_started, wherever_now = LabFolder(root), LabFolder.of_this_process()
    db = despite_moves(lambda: connect(wherever_now, create=False))
    while not ended.wait(_CANCEL_POLL):
        # The work holds paths in the lab's old place, so after a move it starts again.
        if get_job(db, job_id).cancel or not as_started.is_in_place:
            break
    # In this order, so that a container is stopped, and its end saved, while the engine's monitor still lives.
    processes.end_all(lambda: [psutil.Process(work.pid)], _GRACE)
    for problem in sweep():
        print(problem)
    processes.end_all(lambda: psutil.Process().children(recursive=True), _GRACE)
    exit_code = work.wait()
    for lease in leases:
        os.close(lease)
    record_outcome(db, job_id, attempt, exit_code, moved=not as_started.is_in_place)
    if (active_jobs(db) or get_job(db, job_id).cards) and wherever_now.is_in_place:
        wake_worker(wherever_now)


if __name__ == "__main__":
    _job, _attempt, _marker, _leases, *_command = sys.argv[1:]
    supervise(int(_job), int(_attempt), _marker, [int(lease) for lease in _leases.split(",")], _command)
