"""`gates.lock`: what must outlive `.gatelab/` for a verdict to be trusted. It goes into the user's git."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from gatelab.store.errors import LabError
from gatelab.store.files import write_whole
from gatelab.store.flocks import locked
from gatelab.store.folder import LabFolder

VERSION = 1


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")


class _Entry(BaseModel):
    model_config = ConfigDict(defer_build=True)


class Amendment(_Entry):
    at: str = Field(default_factory=now)
    reason: str
    changes: list[str]
    verdicts_before: dict[str, str]


class Try(_Entry):
    """A candidate that was scored on a gate's rows."""

    gate: str
    rows: str
    candidate: str
    content: str
    at: str = Field(default_factory=now)
    p_values: dict[str, float] = {}
    """By a digest of the metric, the rows and the opponent."""


class Promotion(_Entry):
    at: str = Field(default_factory=now)
    candidate: str
    content: str
    grounds: str
    rolled_back: str | None = None


class BestLearned(_Entry):
    at: str = Field(default_factory=now)
    candidate: str
    content: str
    metric: str
    rows: str
    value: float


class GateLock(_Entry):
    locked_at: str = Field(default_factory=now)
    definition: dict[str, Any]
    earlier_gates: list[str] = []
    """What other gates had already found on the same rows."""
    verdicts: dict[str, str] = {}
    amendments: list[Amendment] = []
    promotions: list[Promotion] = []
    best_learned: list[BestLearned] = []


class Seal(_Entry):
    data: str
    path: str
    split: str
    texts: str = ""
    """The digests of its rows, separated by spaces. They stay sealed wherever an edit moves them."""
    inputs: list[list[str]] = []
    """The columns that those texts were made of."""
    opened_at: str | None = None
    reason: str | None = None


class Making(_Entry):
    """Digests of how a candidate's definition came out, where models' answers decide that."""

    first: str
    latest: str


class LockFile(_Entry):
    version: int = VERSION
    gates: dict[str, GateLock] = {}
    tries: list[Try] = []
    seals: list[Seal] = []
    date_cuts: dict[str, list[str]] = {}
    makings: dict[str, Making] = {}

    def promoted_at(self, gate: str) -> Promotion | None:
        """Return the promotion that stands."""
        promotions = self.gates[gate].promotions if gate in self.gates else []
        return next((entry for entry in reversed(promotions) if not entry.rolled_back), None)

    def seals_on(self, data: str, path: str) -> list[Seal]:
        # Either matches, so that renaming the table or the file opens nothing.
        return [seal for seal in self.seals if seal.data == data or seal.path == path]

    def still_sealed(self, data: str, path: str, declared: set[str]) -> set[str]:
        seals = self.seals_on(data, path)
        return (declared | {seal.split for seal in seals}) - {seal.split for seal in seals if seal.opened_at}


def read_lock(folder: LabFolder) -> LockFile:
    if not folder.lock_file.exists():
        return LockFile()
    try:
        lock = LockFile.model_validate_json(folder.lock_file.read_text(encoding="utf-8-sig"))
    except (ValidationError, UnicodeDecodeError):
        raise LabError(f"{folder.lock_file} is damaged. Restore it from version control.") from None
    if lock.version > VERSION:
        raise LabError(f"{folder.lock_file} was written by a newer gatelab. Upgrade to read it.")
    return lock


@contextmanager
def editing_lock(folder: LabFolder) -> Iterator[LockFile]:
    """Yield the lock file's content, and save it if the block changed it and completed."""
    with locked(folder.flock("gates")):
        lock = read_lock(folder)
        before = lock.model_dump()
        yield lock
        if lock.model_dump() != before:
            write_whole(folder.lock_file, lock.model_dump_json(indent=2, exclude_none=True).encode() + b"\n")
