"""The other side of `run_step`. It starts with only the standard library.

What a step needs and the environment lacks goes into a layer on top of it, so the environment itself is never
changed, and its torch is used as it is, unless the step does not mind.
"""

import fcntl
import json
import os
import signal
import site
import subprocess
import sys
import sysconfig
import venv
from contextlib import suppress
from importlib import import_module
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from gatelab.store.errors import LabError

_LEAST_PYTHON = (3, 11)
# Built for the machine and for each other. The index's own may not know its GPU.
_NEVER_REPLACED = ("torch", "torchvision", "torchaudio", "triton")


def _report(scratch: Path, name: str, value: object) -> None:
    (scratch / "unfinished").write_text(json.dumps(value))
    (scratch / "unfinished").replace(scratch / name)


def _pins() -> list[str]:
    pins = []
    for name in _NEVER_REPLACED:
        with suppress(PackageNotFoundError):
            pins.append(f"{name}=={version(name)}")
    return pins


def _layered_python(layer: Path, requirements: list[str], keeps_torch: bool) -> str:
    if sys.version_info < _LEAST_PYTHON:
        raise LabError(f"{sys.executable} is Python {sys.version.split()[0]}. gatelab's steps need 3.11 or later.")
    folder, whole, pins = layer / "environment", layer / "whole", _pins()
    built_on, pins = "\n".join([sys.version, *pins]), pins if keeps_torch else []
    with (layer / "lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not whole.exists() or whole.read_text() != built_on:
            venv.create(folder, clear=True, symlinks=True, with_pip=not find_spec("pip"))
            below = [*site.getsitepackages(), *([site.getusersitepackages()] if site.ENABLE_USER_SITE else [])]
            packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
            (packages / "below.pth").write_text("".join(f"import site; site.addsitedir({path!r})\n" for path in below))
        whole.unlink(missing_ok=True)
        python = str(folder / "bin/python")
        print(f"Making sure of {', '.join(requirements)} in {folder}.", flush=True)
        # pip reports the environment's own packages that a layer shadows, which is the point of one.
        quiet = ["--quiet", "--no-warn-conflicts", "--disable-pip-version-check", "--no-input"]
        (constraints := layer / "constraints.txt").write_text("\n".join(pins))
        if subprocess.run([python, "-m", "pip", "install", *quiet, "-c", constraints, *requirements]).returncode:
            kept = f" It must keep {', '.join(pins)}; if that is why, use another `image` or `python`." if pins else ""
            raise LabError(f"pip could not install {', '.join(requirements)}. The log has its reason.{kept}")
        whole.write_text(built_on)
    return python


def _run(scratch: Path, task: dict[str, Any], in_layer: bool) -> None:
    if not in_layer:
        _report(scratch, "progress", [0, 1, "preparing its environment"])
        python = _layered_python(Path(task["layer"]), task["requirements"], task["keeps_torch"])
        os.execv(python, [python, "-P", "-u", "-m", "gatelab.backends.elsewhere.inside", str(scratch), "in-layer"])
    _report(scratch, "progress", [0, 1, "working"])
    module, _, name = task["function"].partition(":")
    function = getattr(import_module(module), name)
    function(Path(task["out"]), lambda *progress: _report(scratch, "progress", progress), **task["arguments"])


if __name__ == "__main__":
    # A container's first process ignores signals that it has no handler for.
    signal.signal(signal.SIGTERM, lambda number, _frame: os._exit(128 + number))
    _scratch = Path(sys.argv[1])
    try:
        _run(_scratch, json.loads((_scratch / "task").read_text()), in_layer=len(sys.argv) > 2)
    except LabError as error:
        _report(_scratch, "error", [error.exit_status, str(error)])
        sys.exit(error.exit_status)
