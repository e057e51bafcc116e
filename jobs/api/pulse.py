"""How the lab and the machine stand, cheaply enough to be asked twice a second."""

import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from gatelab.backends.machine.cards import CPU, Card, card_lock, cpu, gpus
from gatelab.backends.machine.memory import GB, holders, memory_of
from gatelab.jobs.api.serving import Served, served
from gatelab.jobs.api.workspace import Workspace
from gatelab.jobs.queue import client
from gatelab.store.db.answers import last_answer_id
from gatelab.store.errors import LabError
from gatelab.store.flocks import is_held
from gatelab.store.folder import LAB_FILE
from gatelab.store.lab.load import load_lab
from gatelab.store.lab.schema import Lab
from gatelab.store.text import users_path

_TIDY_EVERY = 10.0


@dataclass(frozen=True)
class CardUse:
    is_gpu: bool
    used_gb: float
    total_gb: float
    holder: str


@dataclass(frozen=True)
class Pulse:
    lab: Lab | None
    problem: str
    """Why there is no `lab`."""
    worker: bool
    paused: bool
    running: int
    queued: int
    cards: list[CardUse]
    served: Served | None
    warnings: list[str]
    writes: int
    """Differs whenever anything in the database does."""
    standing: object
    """Differs when a file of the lab changes, a run begins, or a job starts or ends."""
    answers: int

    @property
    def results(self) -> object:
        """Differs whenever a report may."""
        return self.standing, self.answers

    @property
    def settled_results(self) -> object:
        """As `results`, but not for each answer of a running job."""
        return self.standing, None if self.running else self.answers


class Watch:
    """While it is asked, it also revives a worker or a server that was killed, as any command would."""

    def __init__(self) -> None:
        self._lab: Lab | None = None
        self._problem = ""
        self._paths: list[Path] = []
        self._stamps: object = None
        self._tidied = time.monotonic()

    def pulse(self, workspace: Workspace) -> Pulse:
        folder, db = workspace.folder, workspace.db
        self._read_lab(folder.root)
        if time.monotonic() - self._tidied > _TIDY_EVERY:
            workspace.tidy()
            self._tidied = time.monotonic()
        active = db.execute("select id, state, attempt from jobs where state in ('queued', 'running')").fetchall()
        newest = db.execute("select (select max(id) from runs), (select max(id) from jobs)").fetchone()
        running = sum(state == "running" for _, state, _ in active)
        if not (worker := client.worker_is_running(folder)) and active:
            client.resume(folder, db)
        return Pulse(
            lab=self._lab,
            problem=self._problem,
            worker=worker,
            paused=client.is_paused(folder),
            running=running,
            queued=len(active) - running,
            cards=[_use(card, folder.root) for card in gpus() or [cpu()]],
            served=served(),
            warnings=workspace.problems,
            writes=db.execute("pragma data_version").fetchone()[0],
            standing=(self._stamps, _stamp(folder.lock_file), newest, active),
            answers=last_answer_id(db),
        )

    def _read_lab(self, root: Path) -> None:
        # Stamped before it is read, so that an edit in between is seen next time.
        own = _stamp(root / LAB_FILE)
        if (own, [*map(_stamp, self._paths)]) == self._stamps:
            return
        try:
            self._lab, self._problem = load_lab(root), ""
            texts = set(_texts(self._lab.model_dump(exclude_defaults=True)))
            # Any text may name a file, even one that is not there yet; router.py:decide does too.
            self._paths = [users_path(root, text.partition(":")[0]) for text in texts if "." in text or "/" in text]
        except LabError as error:
            self._lab, self._problem = None, str(error)
        self._stamps = own, [*map(_stamp, self._paths)]


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _texts(inner)


def _stamp(path: Path) -> object:
    with suppress(OSError, ValueError):
        found = path.stat()
        return found.st_mtime_ns, found.st_size
    return None


def _use(card: Card, root: Path) -> CardUse:
    """The holder is whoever has gatelab's lock on it, or else the program that takes most of it."""
    memory, holder = memory_of(card), ""
    if is_held(lock := card_lock(card.id)):
        holder = lock.read_text().removesuffix(f" of {root}")
    elif sizes := holders(card):
        holder = f"pid {(pid := max(sizes, key=sizes.__getitem__))}"
        with suppress(psutil.Error):
            holder = f"{psutil.Process(pid).name()} ({holder})"
    return CardUse(card.id != CPU, (memory.total - memory.free) / GB, memory.total / GB, holder)
