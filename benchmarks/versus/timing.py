"""Times one try of gatelab or of a peer, each in processes of its own."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import tomli_w

from gatelab.store.db.connection import connect
from gatelab.store.db.jobs import select_jobs
from gatelab.store.files import write_json_lines
from gatelab.store.folder import LabFolder

PEERS = Path(__file__).parent / "peers"
PEERS_ENVIRONMENT = Path(__file__).parents[2] / "build/peers"
_LOADED = re.compile(r"is ready\.$|^Training (on|the) ", re.MULTILINE)
_LOOK_EVERY = 0.04
_OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
# What gatelab tells the allocator from within.
_ALLOCATOR = {"MALLOC_TRIM_THRESHOLD_": str(256 << 20), "MALLOC_MMAP_THRESHOLD_": str(32 << 20)}


@dataclass
class Timed:
    whole: float
    work: float
    """The whole, less start-up and model loading."""
    result: Any = None
    memory: int = 0


def install_peers() -> None:
    shared = [f"{name}=={version(name).partition('+')[0]}" for name in ("torch", "transformers", "peft")]
    subprocess.run([sys.executable, "-m", "venv", PEERS_ENVIRONMENT], check=True)
    install = [PEERS_ENVIRONMENT / "bin/pip", "install", "-qq", "--requirement", PEERS / "requirements.txt", *shared]
    subprocess.run(install, check=True)


def peer(script: str, job: Mapping[str, Any]) -> Timed:
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "job.json")).write_text(json.dumps(job))
        command = [PEERS_ENVIRONMENT / "bin/python", PEERS / f"with_{script}.py", file]
        environment, started = os.environ | _OFFLINE | _ALLOCATOR | {"XDG_DATA_HOME": folder}, time.perf_counter()
        ended = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
        if ended.returncode:
            raise SystemExit(f"{script} failed:\n{ended.stderr[-3000:]}")
        return Timed(time.perf_counter() - started, **json.loads(file.read_text()))


class Lab:
    def __init__(
        self, scratch: Path, tables: Mapping[str, Any], rows: Sequence[Mapping[str, str]], files: Mapping[str, str] = {}
    ) -> None:
        self.root = Path(tempfile.mkdtemp(dir=scratch))
        (self.root / "lab.toml").write_text(tomli_w.dumps({"data": {"rows": {"path": "rows.jsonl"}}, **tables}))
        write_json_lines(self.root / "rows.jsonl", rows)
        for name, text in files.items():
            (self.root / name).write_text(text, encoding="utf-8")

    def run(self, *arguments: str, loads_models: bool = True) -> Timed:
        """A job's work runs from the line of its log that says that its model is loaded, to its end.

        The last job's runs on until the command has printed its report and exited.
        """
        command = [Path(sys.executable).with_name("gatelab"), *arguments, "--json"]
        logs, loaded, started = self.root / ".gatelab/logs", dict[int, float](), time.time()
        with (self.root / "out").open("w+") as out, (self.root / "err").open("w+") as err:
            process = subprocess.Popen(command, cwd=self.root, stdout=out, stderr=err)
            while loads_models and process.poll() is None:
                for log in logs.glob("*.1.log"):
                    if (job := int(log.name.partition(".")[0])) not in loaded and _LOADED.search(log.read_text()):
                        loaded[job] = time.time()
                time.sleep(_LOOK_EVERY)
            status, ended = process.wait(), time.time()
        if status:
            raise SystemExit(f"gatelab failed:\n{(self.root / 'err').read_text()}")
        ends = {job.id: job.finished for job in select_jobs(connect(LabFolder(self.root)), "true")}
        ends |= {max(loaded, default=0): ended}
        work = sum(ends[job] - since for job, since in loaded.items()) if loaded else ended - started
        return Timed(ended - started, work, json.loads((self.root / "out").read_text()))
