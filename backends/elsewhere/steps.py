"""Runs a function of gatelab's, with files in and files out, wherever the lab says."""

import json
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from pydantic_core import to_json

from gatelab import backends, store
from gatelab.backends.machine.cards import own_card
from gatelab.backends.machine.engines import find_engine
from gatelab.backends.machine.launches import Launch
from gatelab.backends.machine.weights import Weights
from gatelab.backends.protocol import Progress
from gatelab.backends.servers.diagnosis import failure
from gatelab.store.content import digest
from gatelab.store.errors import LabError, error_with
from gatelab.store.folder import cache_folder
from gatelab.store.lab.models import Place
from gatelab.store.text import users_path

TORCH_LIBRARIES = ("transformers>=5.17", "peft>=0.18", "safetensors>=0.5")
OUR_LIBRARIES = ("pydantic>=2.11", "psutil>=6", "numpy", "safetensors>=0.5", "nvidia-ml-py")
_PIP_SETTINGS = ("PIP_INDEX_URL", "PIP_EXTRA_INDEX_URL", "HTTPS_PROXY", "https_proxy", "NO_PROXY", "no_proxy")


@dataclass(frozen=True)
class Step:
    function: Callable[..., None]
    """Takes the folder to fill, a `Progress`, and the arguments, which reach it as JSON."""
    arguments: Mapping[str, object]
    reads: Sequence[Path] = ()
    requirements: Sequence[str] = ()
    writes: Sequence[Path] = field(default=(), kw_only=True)
    """Folders, besides the one to fill."""
    ours_will_do: bool = field(default=False, kw_only=True)
    """Whether gatelab's own environment is known to meet the requirements."""
    any_torch_will_do: bool = field(default=False, kw_only=True)
    """Whether a layer on gatelab's own environment may bring its own torch, which need not know the GPU."""

    @property
    def function_name(self) -> str:
        return f"{self.function.__module__}:{self.function.__name__}"


def copy_our_code(folder: Path) -> None:
    """As much of gatelab as a step imports."""
    for package in (backends, store):
        copy = folder / package.__name__.replace(".", "/")
        shutil.copytree(package.__path__[0], copy, ignore=shutil.ignore_patterns("__pycache__"))


def within_reach(weights: Weights, place: Place) -> tuple[Weights, list[Path]]:
    """Return weights as a step sees them, and what it reads. Fetched here, they need no key to the hub there."""
    if not place.image and not place.python:
        return weights, []
    folder = weights.fetch()
    return replace(weights, location=str(folder), on_hub=False), [folder]


def python_of(place: Place, root: Path) -> str:
    if place.image or not place.python:
        return place.python or ("python3" if place.image else sys.executable)
    path = users_path(root, place.python)
    # Not resolved, as a virtual environment is known by the link's own place.
    found = shutil.which(path / "bin/python" if path.is_dir() else path) or shutil.which(place.python)
    if not found:
        raise LabError(f"`python` names {path}, which is not a program. Name the python of an environment.")
    return str(Path(found).absolute())


def require_place(place: Place, root: Path) -> None:
    python_of(place, root)
    if place.image:
        find_engine(place.engine)


def run_step(step: Step, place: Place, out: Path, progress: Progress) -> None:
    arguments = json.loads(to_json(step.arguments))
    if step.ours_will_do and not place.image and not place.python:
        step.function(out, progress, **arguments)
        return
    # Beside the output, where a killed job's leftovers are looked for.
    with tempfile.TemporaryDirectory(prefix=f"{out.name}.", dir=out.parent, ignore_cleanup_errors=True) as made:
        scratch = Path(made)
        copy_our_code(scratch / "code")
        task = {"function": step.function_name, "arguments": arguments}
        with Launch() as launch:
            _start(launch, step, place, out, scratch, task)
            while (code := launch.exit_code(wait=0.3)) is None:
                if (scratch / "progress").exists():
                    progress(*json.loads((scratch / "progress").read_text()))
        if (scratch / "error").exists():
            raise error_with(*json.loads((scratch / "error").read_text()))
        if code:
            raise failure("The step failed", launch.record.output())


def _start(launch: Launch, step: Step, place: Place, out: Path, scratch: Path, task: dict[str, object]) -> None:
    python = python_of(place, Path.cwd())
    engine = find_engine(place.engine) if place.image else None
    image = engine and engine.pulled(place.image[0], launch.record.log)["Id"]
    layer = cache_folder(f"layers/{digest(image, python, step.requirements)}")
    task |= {"out": str(out), "layer": str(layer), "requirements": step.requirements}
    task["keeps_torch"] = bool(place.image or place.python or not step.any_torch_will_do)
    (scratch / "task").write_text(json.dumps(task))
    command = [python, "-u", "-m", "gatelab.backends.elsewhere.inside", str(scratch)]
    env = {"PYTHONPATH": str(scratch / "code"), "PYTHONSAFEPATH": "1", "PYTHONUTF8": "1", "HF_HUB_OFFLINE": "1"}
    if not engine:
        launch.start_process(command, env)
        return
    flags = [*engine.card_flags(own_card()), *engine.own_user_flags(), "--shm-size=8g", f"--workdir={scratch}"]
    flags += engine.mount_flags(step.reads, [out, scratch, layer, *step.writes])
    # By name alone, as an index's address may hold a password.
    flags += [f"--env={name}" for name in _PIP_SETTINGS if name in os.environ]
    # NVIDIA's images pin every package that they hold, which a layer need not respect.
    env |= {"HOME": str(scratch), "USER": "gatelab", "PIP_CONSTRAINT": ""}
    launch.create_container(engine, place.image[0], [*flags, *place.container_flags], command, env)
    launch.start_container()
