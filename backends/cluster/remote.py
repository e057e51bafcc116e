"""Sends a step's inputs to a node that Ray picks, follows it, and brings its files back."""

import json
import logging
import signal
import socket
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import ray
from pydantic_core import to_json
from ray.exceptions import RayActorError, RayError, RayTaskError

from gatelab.backends.cluster.runner import PIECE, Runner
from gatelab.backends.elsewhere.steps import Step, copy_our_code
from gatelab.backends.machine.weights import files_of
from gatelab.backends.protocol import Progress
from gatelab.store.errors import WorkError, error_with
from gatelab.store.flocks import locked
from gatelab.store.folder import machine_folder
from gatelab.store.lab.variation import Cluster

_POLL = 0.3
_CONNECT_SECONDS = 10
_CONNECT_TRIES = 3
_MOST_NODES_LOST = 3
_OUT = "out"


def run_on_cluster(step: Step, cluster: Cluster, wants_gpu: bool, out: Path, progress: Progress) -> None:
    # A cancelled job must free its node at once, and not when Ray misses it.
    signal.signal(signal.SIGTERM, lambda number, _frame: sys.exit(128 + number))
    progress(0, 1, "connecting to the cluster")
    with _connected(cluster):
        gpus = cluster.gpus if cluster.gpus is not None else int(wants_gpu and "GPU" in ray.cluster_resources())
        wanted = {"num_cpus": cluster.cpus, "num_gpus": gpus, "resources": cluster.resources}
        print(f"Asking Ray for {cluster.cpus:g} CPUs and {gpus:g} GPUs.", flush=True)
        if wants_gpu and not gpus and cluster.gpus is None:
            print("No node has a GPU now, so this trains on a CPU. To wait for one, set gpus = 1 under [ray].")
        for _ in range(_MOST_NODES_LOST):
            runner: Any = ray.remote(Runner).options(max_concurrency=2, **wanted).remote()
            try:
                return _Visit(runner, step, progress).make(out)
            except RayActorError as error:
                print(f"The step's process on the cluster is gone: {error}", flush=True)
            finally:
                with suppress(RayError, ConnectionError):
                    ray.wait([runner.clear.remote()], timeout=1)
                    ray.kill(runner)
    raise WorkError(f"The step died on the cluster {_MOST_NODES_LOST} times. The log has Ray's reasons.")


@contextmanager
def _connected(cluster: Cluster) -> Iterator[None]:
    address = urlsplit(cluster.address)
    with tempfile.TemporaryDirectory() as code:
        # A whole package, so that it wins over any other gatelab that the cluster has.
        copy_our_code(Path(code))
        Path(code, "gatelab/__init__.py").touch()
        runtime_env = cluster.runtime_env | {"py_modules": [f"{code}/gatelab"]}
        try:
            # Ray alone would try for minutes.
            socket.create_connection((address.hostname, address.port), _CONNECT_SECONDS).close()
            _init(cluster.address, runtime_env)
            yield
        except (ConnectionError, TimeoutError, socket.gaierror, RuntimeError, RayError) as error:
            reason = str(error).strip().rpartition("\n")[2].rstrip(". ")
            raise WorkError(
                f"The Ray cluster at {cluster.address} cannot be used: {reason}. Once it is up, with this Python's and "
                "Ray's versions, `gatelab run` goes on from here."
            ) from None
        finally:
            ray.shutdown()


def _init(address: str, runtime_env: dict[str, Any]) -> None:
    """The head forks a server for each client, and that can die if others are connecting. So they take turns."""
    for tries_left in reversed(range(_CONNECT_TRIES)):
        try:
            with locked(machine_folder() / "ray-connect.lock"):
                ray.init(address, runtime_env=runtime_env, log_to_driver=False, logging_level=logging.ERROR)
            return
        except ConnectionAbortedError:
            if not tries_left:
                raise
            print("The cluster dropped the connection. Trying again.", flush=True)
            ray.shutdown()


class _Visit:
    """One try on one node. What the step writes besides its result comes back as it goes, so the next can resume."""

    def __init__(self, runner: Any, step: Step, progress: Progress) -> None:
        self._runner, self._step, self._progress = runner, step, progress
        self._names = {folder: f"folder-{number}" for number, folder in enumerate((*step.reads, *step.writes))}
        self._fetched: dict[Path, int] = {}

    def make(self, out: Path) -> None:
        placed = self._runner.root.remote()
        while not ray.wait([placed], timeout=_POLL)[0]:
            self._progress(0, 1, "waits for the cluster to have room")
        paths = {str(folder): f"{ray.get(placed)}/{name}" for folder, name in self._names.items()}
        self._progress(0, 1, "sending its inputs")
        for folder, name in self._names.items():
            self._send(folder, name)
        ray.get(self._runner.files.remote(_OUT))
        arguments = _moved(json.loads(to_json(self._step.arguments)), paths)
        running = self._runner.run.remote(self._step.function_name, _OUT, arguments)
        ended = False
        while not ended:
            ended = bool(ray.wait([running], timeout=_POLL)[0])
            progress, text = ray.get(self._runner.news.remote())
            print(text, end="", flush=True)
            for folder in self._step.writes:
                with suppress(RayTaskError):  # a file that is being replaced comes the next time
                    self._fetch(self._names[folder], folder, hidden=False)
            self._progress(*progress)
        if failure := ray.get(running):
            raise error_with(*failure)
        self._fetch(_OUT, out, hidden=True)

    def _send(self, folder: Path, name: str) -> None:
        for file in files_of(folder):
            with file.open("rb") as opened:
                for _ in range(file.stat().st_size // PIECE + 1):
                    ray.get(self._runner.append.remote(f"{name}/{file.relative_to(folder)}", opened.read(PIECE)))
        self._fetched |= {folder / file: at for file, at in ray.get(self._runner.files.remote(name)).items()}

    def _fetch(self, name: str, folder: Path, hidden: bool) -> None:
        for file, written in ray.get(self._runner.files.remote(name)).items():
            target = folder / file
            if self._fetched.get(target) != written and (hidden or not target.name.startswith(".")):
                target.parent.mkdir(parents=True, exist_ok=True)
                if self._copy(f"{name}/{file}", written, staging := target.with_name(f".{target.name}.arriving")):
                    staging.replace(target)
                    self._fetched[target] = written

    def _copy(self, name: str, written: int, target: Path) -> bool:
        """Say whether all its pieces were of one version."""
        with target.open("wb") as file:
            while True:
                piece, version = ray.get(self._runner.read.remote(name, file.tell()))
                if version != written or file.write(piece) < PIECE:
                    return bool(version == written)


def _moved(value: Any, paths: dict[str, str]) -> Any:
    """Give each folder among the arguments its place on the node."""
    if isinstance(value, dict):
        return {key: _moved(inner, paths) for key, inner in value.items()}
    if isinstance(value, list):
        return [_moved(inner, paths) for inner in value]
    return paths.get(value, value) if isinstance(value, str) else value
