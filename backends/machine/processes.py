"""Starting processes that outlive the terminal, and ending whole trees of them."""

import ctypes
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

MARKER_VARIABLE = "GATELAB_ATTEMPT"
LOG_VARIABLE = "GATELAB_LOG"
PR_SET_PDEATHSIG = 1
PR_SET_CHILD_SUBREAPER = 36


def python(*arguments: str) -> list[str]:
    # -P keeps the lab's own files from shadowing a library.
    return [sys.executable, "-P", "-X", "utf8", "-u", *arguments]


def start_detached(
    command: list[str], cwd: Path, log: Path, descriptors: Sequence[int], environment: Mapping[str, str]
) -> subprocess.Popen[bytes]:
    with log.open("ab") as output:
        return subprocess.Popen(
            command,
            cwd=cwd,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=descriptors,
            start_new_session=True,
        )


def prctl(option: int, value: int) -> None:
    ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)


def marked(marker: str, variable: str = MARKER_VARIABLE) -> list[psutil.Process]:
    """Find an attempt's processes by their environment, which a reused process id or a reboot cannot fake."""
    return [p for p in psutil.process_iter(["environ"]) if (p.info["environ"] or {}).get(variable) == marker]


def with_descendants(roots: list[psutil.Process]) -> list[psutil.Process]:
    found = set(roots)
    for root in roots:
        with suppress(psutil.NoSuchProcess):
            found.update(root.children(recursive=True))
    return list(found)


def outside_any_job(environment: Mapping[str, str]) -> dict[str, str]:
    """Return the environment for a process that must outlive the job that happens to start it."""
    return {name: value for name, value in environment.items() if name != MARKER_VARIABLE}


def end_all(find: Callable[[], list[psutil.Process]], grace: float) -> None:
    """Ask the processes to end, then kill those that stay, until none is found."""
    deadline = time.monotonic() + grace
    asked: set[psutil.Process] = set()
    while alive := [process for process in find() if _is_alive(process)]:
        for process in alive:
            with suppress(psutil.NoSuchProcess):
                if time.monotonic() >= deadline:
                    process.kill()
                elif process not in asked:
                    process.terminate()
        asked.update(alive)
        time.sleep(0.02)


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
