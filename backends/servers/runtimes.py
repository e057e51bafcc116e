"""Finds the program or the images that will serve a model, and names them by what they are. It runs no server."""

import shutil
import sys
from dataclasses import dataclass, field
from importlib.metadata import PackageNotFoundError, version
from itertools import pairwise
from pathlib import Path

from gatelab.backends.machine.hashing import Remember, file_hash
from gatelab.store.content import digest
from gatelab.store.errors import LabError
from gatelab.store.lab.models import ServerModel
from gatelab.store.text import users_path

INSTALL_LLAMA_CPP = "Install it with `pip install llama-cpp-python`; for a GPU, set CMAKE_ARGS=-DGGML_CUDA=on first"


@dataclass(frozen=True)
class Runtime:
    identity: str
    """Changes when it is upgraded, and with it the keys of its answers."""
    program: str | None = None
    files: dict[str, str] = field(default_factory=dict)
    """The files that `flags` name, as written and in full."""

    def with_full_paths(self, flags: list[str]) -> list[str]:
        parts = [flag.partition("=") if flag.startswith("-") else ("", "", flag) for flag in flags]
        return [name + equals + self.files.get(value, value) for name, equals, value in parts]


def installed(name: str) -> str | None:
    return shutil.which(name) or shutil.which(name, path=Path(sys.executable).parent)


def llama_cpp_runtime() -> Runtime:
    try:
        return Runtime(version("llama-cpp-python"))
    except PackageNotFoundError:
        raise LabError(f"llama-cpp-python is not installed. {INSTALL_LLAMA_CPP}.") from None


def find_runtime(spec: ServerModel, root: Path, remember: Remember, kept: Runtime | None = None) -> Runtime:
    """`kept` knows where the files of its flags are now, if the lab has moved since their paths were written."""
    known = kept.files if kept else {}
    words = [word for flag in spec.flags for word in (flag.split("=", 1) if flag.startswith("-") else [flag])]
    files = {
        value: str(file)
        for flag, value in pairwise(words)
        if "log" not in flag and len(value) < 256 and (file := users_path(root, known.get(value, value))).is_file()
    }
    read = [file_hash(Path(file), remember) for file in files.values()]
    if spec.image:
        return Runtime(digest(_images(spec, remember), read), files=files)
    program = _program(spec, root)
    real = Path(program).resolve()
    # The program itself may be a stub, which an upgrade leaves as it is.
    packages = sorted(path.name for path in real.parent.parent.glob("lib/python*/*-packages/vllm*.dist-info"))
    libraries = sorted([*real.parent.glob("libllama.so"), *real.parent.parent.glob("lib/libllama.so")])
    behind = packages if spec.backend == "vllm" else [file_hash(library, remember) for library in libraries]
    return Runtime(digest(file_hash(real, remember), behind, read), program, files)


def _program(spec: ServerModel, root: Path) -> str:
    from gatelab.backends.servers.dialects import DIALECTS

    if not spec.program:
        if found := installed(spec.backend):
            return str(Path(found).absolute())
        raise LabError(f"{spec.backend} is not installed. {DIALECTS[spec.backend].install}; or name an `image`.")
    path = users_path(root, spec.program)
    places = [*map(str, (path, path / "bin" / spec.backend, path / spec.backend)), spec.program]
    if not (found := next(filter(None, map(shutil.which, places)), None)):
        raise LabError(f"`program` names {path}, which is neither a program nor a folder with {spec.backend} in it.")
    return str(Path(found).absolute())


def _images(spec: ServerModel, remember: Remember) -> list[str | None]:
    """An image is known by its name until that comes to mean another, so that pulling it makes nothing stale."""
    from gatelab.backends.machine.engines import find_engine

    engine = find_engine(spec.engine)
    ids = {name: str(image["Id"]) for name in spec.image if (image := engine.image(name))}
    first = {name: remember(digest("image", name), ids[name].__str__) for name in ids}
    return [ids.get(name) if ids.get(name) != first.get(name) else None for name in spec.image]
