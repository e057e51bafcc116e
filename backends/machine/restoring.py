"""Brings back what was evicted. A process of its own does it, so that a slow cluster holds up no command."""

import os
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from gatelab.backends.machine import processes
from gatelab.backends.machine.eviction import Eviction, eviction_lock, eviction_log, evictions
from gatelab.backends.machine.launches import end_orphans
from gatelab.store.errors import WorkError
from gatelab.store.flocks import is_held, try_lock
from gatelab.store.folder import machine_folder

# How long a command waits to learn the outcome: of a first try, and of another after a failure.
_PATIENCE, _PATIENCE_AGAIN = 10, 3
_POLL = 0.05


def _restoring_lock() -> Path:
    return machine_folder() / "restoring.lock"


def _slow_mark() -> Path:
    """There once a command has waited in vain, so that no other does."""
    return machine_folder() / "restoring-is-slow"


def restore_unneeded(has_gpu_work: Callable[[Path], bool]) -> list[str]:
    """Return what is not restored yet. It stays on record, and the next command tries again."""

    def unneeded() -> dict[Path, Eviction]:
        return {path: each for path, each in evictions().items() if not any(map(has_gpu_work, each.labs))}

    if not (due := unneeded()):
        return []
    end_orphans()  # a job may have died since the last sweep, and its server holds the memory
    first_try = not all(eviction.problem for eviction in due.values())
    with ExitStack() as held:
        locks = []
        for path in (_restoring_lock(), eviction_lock()):
            if (lock := try_lock(path)) is None:  # a job that is evicting leaves this to its own end
                break
            locks.append(lock)
            held.callback(os.close, lock)
        else:
            if first_try:
                _slow_mark().unlink(missing_ok=True)
            # Asked again, now that no job can evict.
            command = processes.python("-m", "gatelab.backends.machine.restoring", *map(str, unneeded()))
            environment = processes.outside_any_job(os.environ)
            processes.start_detached(command, machine_folder(), eviction_log(), locks, environment)
    _await_outcome(_PATIENCE if first_try else _PATIENCE_AGAIN)
    return [_standing(path, eviction) for path, eviction in unneeded().items()]


def _await_outcome(patience: float) -> None:
    deadline = time.monotonic() + patience
    while is_held(_restoring_lock()) and not _slow_mark().exists():
        if time.monotonic() > deadline:
            _slow_mark().touch()
        time.sleep(_POLL)


def _standing(path: Path, eviction: Eviction) -> str:
    if not eviction.problem:
        return f"Still restoring {eviction.what}, in the background. `gatelab doctor` shows whether it is back."
    return (
        f"Could not restore {eviction.what}: {eviction.problem}. Every gatelab command tries again, "
        f"until that works or you delete {path}."
    )


def restore_under_way() -> bool:
    """A try after a failure does not count, since those may go on for good."""
    return is_held(_restoring_lock()) and not all(eviction.problem for eviction in evictions().values())


def _restore(paths: list[Path]) -> None:
    for path, eviction in evictions().items():
        if path in paths:
            # A job that comes when this was left half done must evict again.
            eviction.done = False
            eviction.save(path)
            try:
                eviction.restore()
                path.unlink(missing_ok=True)
            except (WorkError, OSError) as error:
                eviction.problem = str(error)
                if path.exists():  # deleting it is how a user gives up
                    eviction.save(path)


if __name__ == "__main__":
    _restore([Path(argument) for argument in sys.argv[1:]])
