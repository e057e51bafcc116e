"""What is to be served on this machine. It is a wish, not a job: it outlasts pauses, crashes and restarts."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from gatelab.store.files import write_whole
from gatelab.store.flocks import is_held, locked
from gatelab.store.folder import machine_folder

DEFAULT_PORT = 8400
State = Literal["waiting", "starting", "ready", "paused", "failed"]


class Wish(BaseModel):
    token: str
    name: str
    lab: Path
    snapshot: str
    candidate: str
    choice: str | None
    host: str
    port: int
    cards: list[str]
    settings: dict[str, str]
    """The part of its environment that is safe to store."""
    state: State = "waiting"
    detail: str = ""
    proven: bool = False
    """Whether it has ever been ready."""

    @property
    def log(self) -> Path:
        return self.lab / f".gatelab/logs/served-{self.token}.log"

    @property
    def keeper_lock(self) -> Path:
        return serving_file(f"keeper-{self.token}.lock")

    @property
    def url(self) -> str:
        return f"http://{f'[{self.host}]' if ':' in self.host else self.host}:{self.port}/v1"


class Wishes(BaseModel):
    current: Wish | None = None
    fallback: Wish | None = None
    """What comes back if the current one does not start."""
    failed: Wish | None = None
    port: int = DEFAULT_PORT
    """The last on which anything was ready."""
    last_log: Path | None = None

    def find(self, token: str) -> Wish | None:
        return next((wish for wish in (self.current, self.fallback) if wish and wish.token == token), None)

    def is_current(self, token: str) -> bool:
        return bool(self.current and self.current.token == token)


def serving_file(name: str) -> Path:
    return machine_folder("serving") / name


def turn_lock() -> Path:
    """Held for as long as the port, or a model behind it, is."""
    return serving_file("turn.lock")


def remove_stale_locks(wishes: Wishes) -> None:
    """Those of keepers that were killed, or never had their turn. Call this while editing the wishes."""
    wanted = [wish.keeper_lock for wish in (wishes.current, wishes.fallback) if wish]
    for lock in machine_folder("serving").glob("keeper-*.lock"):
        if lock not in wanted and not is_held(lock):
            lock.unlink(missing_ok=True)


def read_wishes() -> Wishes:
    path = serving_file("wishes.json")
    return Wishes.model_validate_json(path.read_bytes()) if path.exists() else Wishes()


@contextmanager
def editing_wishes() -> Iterator[Wishes]:
    with locked(serving_file("wishes.lock")):
        before = read_wishes()
        yield (wishes := before.model_copy(deep=True))
        if wishes != before:
            write_whole(serving_file("wishes.json"), wishes.model_dump_json(indent=2).encode())
