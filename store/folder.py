"""Where a lab keeps things."""

import os
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from gatelab.store.errors import LabError
from gatelab.store.faults import FAULTS
from gatelab.store.files import write_whole

LAB_FILE = "lab.toml"
T = TypeVar("T")


@dataclass(frozen=True)
class LabFolder:
    root: Path

    @classmethod
    def find(cls, start: Path) -> "LabFolder":
        """Return the lab that holds `start`."""
        start = start.resolve()
        for folder in (start, *start.parents):
            if (folder / LAB_FILE).is_file():
                return cls(folder)
        raise LabError(f"No {LAB_FILE} in {start} or above it. Start a lab with `gatelab init`, or try `gatelab demo`.")

    @classmethod
    def of_this_process(cls) -> "LabFolder":
        """Return the lab that it was started in. The paths are relative, so they follow a move at any moment."""
        return cls(Path())

    @property
    def lock_file(self) -> Path:
        return self.root / "gates.lock"

    @property
    def state(self) -> Path:
        return self.root / ".gatelab"

    def prepare(self) -> None:
        self.state.mkdir(mode=0o700, exist_ok=True)
        _keep_private(self.state)
        for name in ("artifacts", "locks", "logs", "snapshots"):
            (self.state / name).mkdir(exist_ok=True)

    @property
    def is_in_place(self) -> bool:
        return (self.state / "lab.db").exists()

    def require_in_place(self) -> None:
        if not self.is_in_place:
            raise LabError(f"{self.root} was moved or deleted. In its new place, `gatelab wait` follows its jobs.")

    @contextmanager
    def explaining_a_move(self) -> Iterator[None]:
        """A move can come just after any check for one, and then shows as a missing file."""
        try:
            yield
        except (LabError, *FAULTS):
            self.require_in_place()
            raise

    def require_root(self) -> None:
        """For a lab that may have no database yet."""
        if not self.root.is_dir():
            self.require_in_place()

    def artifact(self, key: str) -> Path:
        return self.state / "artifacts" / key

    def snapshot(self, key: str) -> Path:
        return self.state / "snapshots" / f"{key}.json"

    def flock(self, name: str) -> Path:
        return self.state / "locks" / name

    def log(self, job: int, attempt: int) -> Path:
        return self.state / "logs" / f"{job}.{attempt}.log"


def despite_moves(open_database: Callable[[], T]) -> T:
    """SQLite opens a database's files by their absolute names, so it fails if the current folder moves meanwhile."""
    while True:
        before = Path.cwd()
        try:
            return open_database()
        except (LabError, *FAULTS):
            if Path.cwd() == before:
                raise


def _keep_private(folder: Path) -> None:
    # A copy or an archive may have opened it up.
    if folder.stat().st_mode & 0o077:
        folder.chmod(0o700)
    if not (folder / ".gitignore").exists():
        write_whole(folder / ".gitignore", b"*\n")


def machine_folder(part: str = "") -> Path:
    """Return the folder that all labs on this machine share, or one within it."""
    # Named after the host, since several boxes may mount one home.
    default = Path.home() / ".local/state/gatelab" / socket.gethostname()
    folder = Path(os.environ.get("GATELAB_HOME") or default)
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not any(folder.iterdir()):  # one that holds the user's own files is left as it is
        _keep_private(folder)
    (folder / part).mkdir(mode=0o700, exist_ok=True)
    return folder / part


def cache_folder(part: str) -> Path:
    """Return a folder for what can be fetched or worked out again."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "gatelab" / part
    folder.mkdir(parents=True, exist_ok=True)
    return folder
