"""Clears other workloads off the machine for its GPU jobs.

What it takes to restore is on disk before anything is evicted, so any later command can finish the job.
"""

import os
import shutil
import subprocess
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel

from gatelab.backends.machine.kubernetes import Cluster, Spec
from gatelab.store.content import digest
from gatelab.store.errors import WorkError
from gatelab.store.files import write_whole
from gatelab.store.flocks import locked
from gatelab.store.folder import machine_folder
from gatelab.store.lab.eviction import Evict
from gatelab.store.text import users_path


class Eviction(BaseModel):
    """One workload, or one pair of commands."""

    what: str
    labs: list[Path] = []
    """Those whose jobs need it gone."""
    done: bool = False
    problem: str | None = None
    """Why the last try to restore it failed."""
    cluster: Cluster | None = None
    spec: Spec = {}
    restore_command: str | None = None
    folder: Path = Path()
    search_path: str = ""
    timeout: float = 0

    def save(self, path: Path) -> None:
        write_whole(path, self.model_dump_json(indent=2).encode())

    def shell(self, command: str) -> None:
        output = eviction_log()
        # To a file, since a command that starts a daemon would hold a pipe open for good.
        with output.open("ab") as log:
            start = log.tell()
            try:
                subprocess.run(
                    command,
                    shell=True,
                    cwd=self.folder if self.folder.is_dir() else Path.home(),
                    env=os.environ | {"PATH": self.search_path},
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    timeout=self.timeout,
                    start_new_session=True,
                    check=True,
                )
            except subprocess.SubprocessError as error:
                said = output.read_bytes()[start:].decode(errors="replace").strip()
                raise WorkError(f"{error} {said[-300:]}".strip().rstrip(".")) from None

    def restore(self) -> None:
        if self.cluster:
            self.cluster.restore(self.spec)
        else:
            self.shell(self.restore_command or "")


def eviction_log() -> Path:
    return machine_folder("logs") / "evictions.log"


def eviction_lock() -> Path:
    """Held while anything is being evicted or restored."""
    return machine_folder() / "evicted.lock"


def evictions() -> dict[Path, Eviction]:
    found = {}
    for path in machine_folder("evicted").glob("*.json"):
        with suppress(FileNotFoundError):  # restored just now
            found[path] = Eviction.model_validate_json(path.read_bytes())
    return found


def evict(name: str, table: Evict, lab: Path) -> None:
    try:
        with locked(eviction_lock()):
            if table.stop:
                _run_stop_command(table, lab)
            else:
                _evict_workloads(table, lab)
    except WorkError as error:
        raise WorkError(f"[evict.{name}] could not clear the machine: {error}.") from None


def _recorded(key: object, lab: Path, new: Callable[[], Eviction]) -> tuple[Path, Eviction]:
    """An earlier record stands: by now the cluster would show only the evicted state."""
    path = machine_folder("evicted") / f"{digest(key)}.json"
    eviction = Eviction.model_validate_json(path.read_bytes()) if path.exists() else new()
    eviction.labs, eviction.problem = list(dict.fromkeys([*eviction.labs, lab])), None
    eviction.save(path)
    return path, eviction


def _run_stop_command(table: Evict, lab: Path) -> None:
    stop, settings = table.stop or "", {"folder": lab, "search_path": os.environ["PATH"], "timeout": table.timeout}
    new = Eviction.model_validate({"what": f"what `{stop}` stops", "restore_command": table.restore} | settings)
    path, eviction = _recorded((stop, table.restore, str(lab)), lab, lambda: new)
    if not eviction.done:
        print(f"Evicting with: {stop}", flush=True)
        eviction.shell(stop)
        eviction.model_copy(update={"done": True}).save(path)


def _evict_workloads(table: Evict, lab: Path) -> None:
    cluster = _cluster(table, lab)
    saved = [
        _recorded(
            (cluster.kubectl[-2:], workload),
            lab,
            lambda: Eviction(what=workload, cluster=cluster, spec=cluster.spec_to_save(workload)),  # noqa: B023
        )
        for workload in table.workloads
    ]
    for path, eviction in saved:
        if not eviction.done:
            print(f"Evicting {eviction.what}. Its spec is saved in {path}.", flush=True)
            cluster.evict(eviction.spec)
    for path, eviction in saved:
        if not eviction.done:
            cluster.wait_until_gone(eviction.spec)
            eviction.model_copy(update={"done": True}).save(path)


def _cluster(table: Evict, lab: Path) -> Cluster:
    if not (program := shutil.which(table.kubectl[0])):
        raise WorkError(f'{table.kubectl[0]} is not installed. With k3s, set kubectl = "k3s kubectl"')
    config = str(users_path(lab, table.kubeconfig)) if table.kubeconfig else os.environ.get("KUBECONFIG", "")
    kubectl = [*(["env", f"KUBECONFIG={config}"] if config else []), program, *table.kubectl[1:]]
    loose = Cluster(kubectl=kubectl, timeout=table.timeout)
    context = f"--context={table.context or loose.run('config', 'current-context').strip()}"
    namespace = table.namespace or loose.run(context, "config", "view", "--minify", "--output=jsonpath={..namespace}")
    return Cluster(kubectl=[*kubectl, context, f"--namespace={namespace or 'default'}"], timeout=table.timeout)
