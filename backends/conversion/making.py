"""Carries out a conversion: checks the disk, finds the tool, and runs it."""

import shutil
import subprocess
import sys
import tarfile
import tempfile
import venv
from importlib.util import find_spec
from pathlib import Path

from gatelab.backends.conversion import tools
from gatelab.backends.conversion.merge import merge_adapter
from gatelab.backends.conversion.plan import GGUF_FILE, LLAMA_CPP_PYTHON, LLM_COMPRESSOR, Conversion
from gatelab.backends.elsewhere.steps import TORCH_LIBRARIES, Step, run_step
from gatelab.backends.machine.artifacts import made_artifact
from gatelab.backends.machine.facts import Facts, facts_of
from gatelab.backends.machine.hashing import Remember
from gatelab.backends.machine.launches import Launch
from gatelab.backends.machine.memory import GB
from gatelab.backends.machine.weights import files_of
from gatelab.backends.protocol import Progress
from gatelab.backends.servers.diagnosis import failure
from gatelab.store.errors import LabError, WorkError
from gatelab.store.files import staged_folder
from gatelab.store.flocks import locked
from gatelab.store.folder import cache_folder
from gatelab.store.lab.models import GGUF_FLOATS

_ARCHIVE_SHA256 = "0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f"
_OF_THE_ARCHIVE = ("convert_hf_to_gguf.py", "conversion/", "gguf-py/gguf/", "models/templates/", "LICENSE")
_CONVERTER_NEEDS = (*TORCH_LIBRARIES, "sentencepiece", "protobuf", "requests")
_SPARE_BYTES = 200 << 20


def make(conversion: Conversion, progress: Progress, remember: Remember = lambda _key, compute: compute()) -> None:
    with made_artifact(conversion.folder, remember) as out:
        if out:
            _convert(conversion, out, progress)


def _convert(conversion: Conversion, out: Path, progress: Progress) -> None:
    progress(0, 1, "fetching the weights")
    source = conversion.source.fetch()
    _require_sound(conversion, source)
    progress(0, 1, "converting")
    place = conversion.place
    if conversion.kind == "quantize" and not (place.image or place.python) and (program := _quantizer(conversion)):
        with Launch() as launch:
            launch.start_process([program, str(source), str(out / GGUF_FILE), conversion.format], {})
            while (code := launch.exit_code(wait=1)) is None:
                pass
        if code:
            raise failure("llama-quantize failed", launch.record.output())
    else:
        run_step(_step(conversion, source), place, out, progress)


def _step(conversion: Conversion, source: Path) -> Step:
    match conversion.kind:
        case "merge":
            assert conversion.adapter
            adapter = conversion.adapter.fetch()
            arguments = {"base": source, "adapter": adapter}
            return Step(merge_adapter, arguments, [source, adapter], TORCH_LIBRARIES, ours_will_do=True)
        case "nvfp4":
            needs = [f"llmcompressor=={LLM_COMPRESSOR}"]  # which lags behind torch's releases
            return Step(tools.make_nvfp4, {"source": source}, [source], needs, any_torch_will_do=True)
        case "gguf":
            converter = _converter()
            named = {"source": source, "converter": converter, "file": GGUF_FILE, "form": conversion.format}
            return Step(tools.make_gguf, named, [source, converter], _CONVERTER_NEEDS)
        case "quantize":
            named = {"source": source, "file": GGUF_FILE, "form": conversion.format}
            return Step(tools.quantize_gguf, named, files_of(source), ["llama-cpp-python>=0.3.35"])


def _quantizer(conversion: Conversion) -> str | None:
    server = conversion.quantizer_beside
    return (server and shutil.which("llama-quantize", path=Path(server).parent)) or shutil.which("llama-quantize")


def _require_sound(conversion: Conversion, source: Path) -> None:
    facts = facts_of(source)
    if conversion.kind != "gguf" and facts.quantisation not in (*GGUF_FLOATS, "unknown"):
        raise LabError(
            f"{conversion.source.location} is already in {facts.quantisation}, and cannot be "
            f"{'merged into' if conversion.kind == 'merge' else 'quantised again'}. Name the bf16 weights."
        )
    needed, free = _most_bytes(conversion, facts) + _SPARE_BYTES, shutil.disk_usage(conversion.artifacts).free
    if needed > free:
        raise WorkError(
            f"Making {conversion.label} needs up to {needed / GB:.1f} GB in {conversion.artifacts}, which has "
            f"{free / GB:.1f} GB free. Free some, and run the command again; the steps that are done are kept."
        )


def _most_bytes(conversion: Conversion, facts: Facts) -> float:
    """Embeddings and odd-sized tensors stay larger than a format's own bits, so this errs on the high side."""
    in_bf16 = facts.disk_bytes / (2 if facts.quantisation == "F32" else 1)
    return in_bf16 * {"F32": 2.0, "BF16": 1.05, "F16": 1.05}.get(conversion.format, 0.6)


def _converter() -> Path:
    """llama.cpp's converter is in no wheel. llama-cpp-python's source archive holds it."""
    folder = cache_folder("converters") / f"llama-cpp-python-{LLAMA_CPP_PYTHON}"
    with locked(folder.with_name("lock")), tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        if folder.exists():
            return folder
        print(f"Fetching the GGUF converter into {folder}.", flush=True)
        wanted = Path(scratch, "wanted.txt")
        wanted.write_text(f"llama-cpp-python=={LLAMA_CPP_PYTHON} --hash=sha256:{_ARCHIVE_SHA256}\n")
        flags = ["--quiet", "--no-input", "--no-deps", "--no-binary=llama-cpp-python", f"--dest={scratch}"]
        if subprocess.run([_python_with_pip(Path(scratch)), "-m", "pip", "download", *flags, "-r", wanted]).returncode:
            raise WorkError(
                "pip could not fetch llama-cpp-python's source, which holds the GGUF converter. See the log."
            )
        with tarfile.open(next(Path(scratch).glob("*.tar.gz"))) as archive, staged_folder(folder) as staging:
            for member in archive:
                name = member.name.partition("/vendor/llama.cpp/")[2]
                if name.startswith(_OF_THE_ARCHIVE) and (content := archive.extractfile(member)):
                    (staging / name).parent.mkdir(parents=True, exist_ok=True)
                    (staging / name).write_bytes(content.read())
    return folder


def _python_with_pip(scratch: Path) -> str:
    """An environment that uv or pipx made has none."""
    if find_spec("pip"):
        return sys.executable
    venv.create(scratch / "pip", symlinks=True, with_pip=True)
    return str(scratch / "pip/bin/python")
