"""What this box can run, and why a server died. Neither needs a lab."""

import gzip
import io
import os
import shutil
import subprocess
import sys
import zlib
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import psutil

from gatelab.backends.machine.cards import Card, cpu, gpus, torch_has_cuda
from gatelab.backends.machine.engines import ENGINES, INSTALL_ENGINE, engine_named
from gatelab.backends.machine.eviction import evictions
from gatelab.backends.machine.memory import GB, bandwidth_of, holders, memory_of
from gatelab.backends.servers import diagnosis
from gatelab.backends.servers.dialects import DIALECTS
from gatelab.backends.servers.history import Start, starts
from gatelab.backends.servers.runtimes import INSTALL_LLAMA_CPP, installed
from gatelab.backends.servers.signatures import signatures
from gatelab.jobs.api.serving import Served, served
from gatelab.jobs.serving.reconcile import reconcile
from gatelab.store.errors import LabError
from gatelab.store.folder import LabFolder, cache_folder
from gatelab.store.limits import MAX_FILE_BYTES
from gatelab.store.text import decoded, require_file

_GZIP = b"\x1f\x8b"
_INSTALL_TORCH = (
    "This torch has no CUDA. Install a CUDA build, or train in a container, as a DGX Spark does with "
    'image = "nvcr.io/nvidia/pytorch:25.11-py3"'
)


@dataclass
class CardReport:
    name: str
    total_gb: float
    free_gb: float
    unified: bool
    bandwidth: float | None
    holders: list[str]


@dataclass
class Disk:
    path: Path
    free_gb: float


@dataclass
class Tool:
    found: str | None
    remedy: str | None = None


@dataclass
class Checkup:
    gpus: list[CardReport]
    cpu: CardReport
    disks: dict[str, Disk]
    runtimes: dict[str, Tool]
    served: Served | None
    evicted: list[str]
    starts: list[Start]
    problems: list[str]


def checkup(start: Path) -> Checkup:
    from huggingface_hub.constants import HF_HUB_CACHE

    problems = reconcile() + signatures(_lab_or(start)).problems
    places = {"lab": _lab_or(start), "model cache": Path(HF_HUB_CACHE), "converters": cache_folder("")}
    runtimes = {name: _server(name) for name in DIALECTS} | {name: _engine(name) for name in ENGINES}
    runtimes["llama-cpp"] = _package("llama-cpp-python", INSTALL_LLAMA_CPP)
    runtimes["torch"] = _package("torch", "Install it with `pip install torch`")
    if gpus() and not torch_has_cuda():
        runtimes["torch"].remedy = _INSTALL_TORCH
    if gpus():
        toolkit = shutil.which("nvidia-ctk")
        runtimes["nvidia-ctk"] = Tool(toolkit, None if toolkit else "Install the NVIDIA Container Toolkit")
    kubectl = shutil.which("kubectl") or shutil.which("k3s")
    runtimes["kubectl"] = Tool(kubectl, None if kubectl else "Only [evict] needs it. It comes with k3s")
    return Checkup(
        gpus=list(map(_card, gpus())),
        cpu=_card(cpu()),
        disks={name: _disk(path) for name, path in places.items()},
        runtimes=runtimes,
        served=served(),
        evicted=[eviction.what for eviction in evictions().values()],
        starts=starts(),
        problems=problems,
    )


def _lab_or(start: Path) -> Path:
    with suppress(LabError):
        return LabFolder.find(start).root
    return start.resolve()


def _card(card: Card) -> CardReport:
    def named(pid: int) -> str:
        with suppress(psutil.Error):
            return psutil.Process(pid).name()
        return "a process"

    total, free, unified = memory_of(card)
    holding = [f"{named(pid)} (pid {pid}, {size / GB:.1f} GB)" for pid, size in holders(card).items()]
    return CardReport(card.name, total / GB, free / GB, unified, bandwidth_of(card), holding)


def _disk(path: Path) -> Disk:
    return Disk(path, shutil.disk_usage(next(place for place in (path, *path.parents) if place.exists())).free / GB)


def _server(name: str) -> Tool:
    if not (program := installed(name)):
        return Tool(None, f"{DIALECTS[name].install}; or name an `image`")
    try:
        env = os.environ | DIALECTS[name].env
        ended = subprocess.run(
            [program, "--version"], stdin=subprocess.DEVNULL, capture_output=True, timeout=120, env=env
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return Tool(program, f"It does not run: {error}")
    said = (ended.stdout + ended.stderr).decode(errors="replace")
    if ended.returncode:
        found = diagnosis.diagnose(said, signatures(Path.cwd()))
        return Tool(program, f"It does not run: {found.line}. {found.remedy if found.signature else ''}".rstrip(". "))
    versions = [line for line in said.splitlines() if line.startswith("version:") or line[:1].isdecimal()]
    return Tool(f"{program} {(versions or [''])[-1].removeprefix('version: ')}".strip())


def _engine(name: str) -> Tool:
    try:
        return Tool(engine_named(name).run("--version").strip())
    except LabError as error:
        said = " ".join(str(error).split())[:200].rstrip(".?")
        return Tool(None, said if shutil.which(name) else INSTALL_ENGINE.rstrip("."))


def _package(name: str, remedy: str) -> Tool:
    try:
        return Tool(version(name))
    except PackageNotFoundError:
        return Tool(None, remedy)


def diagnose(log: Path, start: Path) -> diagnosis.Diagnosis:
    """The log is a file, a pipe, or a dash for standard input, and may be gzipped."""
    return diagnosis.diagnose(decoded(_read_log(log), log, strict=False), signatures(_lab_or(start)))


def _read_log(log: Path) -> bytes:
    piped = str(log) == "-"
    if not piped and (log.is_dir() or not log.exists()):
        require_file(log)
    try:
        with nullcontext(sys.stdin.buffer) if piped else log.open("rb") as opened:
            raw = opened.read(MAX_FILE_BYTES + 1)
        if raw.startswith(_GZIP):
            raw = gzip.GzipFile(fileobj=io.BytesIO(raw)).read(MAX_FILE_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise LabError(f"{log} cannot be read ({error}). Copy it again, or pipe what is left of it in.") from None
    if len(raw) > MAX_FILE_BYTES:
        raise LabError(f"{log} is over the limit of {MAX_FILE_BYTES >> 30} GiB. Pipe its end in with `tail`.")
    return raw
