"""How a job and what is served share a card: the job borrows the server, or has it paused.

Every claim is a file lock, so a job that dies gives everything back.
"""

import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from gatelab.backends.machine.cards import own_cards
from gatelab.backends.protocol import Progress
from gatelab.store.errors import WorkError
from gatelab.store.flocks import is_held, locked
from gatelab.store.folder import machine_folder

if TYPE_CHECKING:
    from gatelab.backends.machine.launches import Record
    from gatelab.store.lab.eviction import Evict  # the worker imports this module, and needs no lab file


def occupant_lock(card: str) -> Path:
    """Held by what is served, for as long as it has memory on the card."""
    return machine_folder("serving") / f"occupant-{card}.lock"


def claim_lock(card: str) -> Path:
    """Held by a job that wants the card empty."""
    return machine_folder("serving") / f"claim-{card}.lock"


def loan_lock() -> Path:
    """Held by a job that uses the served model's server, or by the keeper while it stops that."""
    return machine_folder("serving") / "loan.lock"


def quiet_lock() -> Path:
    """Held while a bench times the served model, which then answers nobody else."""
    return machine_folder("serving") / "quiet.lock"


def answering_lock() -> Path:
    """Held by what is served, while any request is under way."""
    return machine_folder("serving") / "answering.lock"


@contextmanager
def keeping_quiet(patience: float, progress: Progress) -> Iterator[None]:
    """Turn new requests away, and wait for those under way, which would slow what is timed."""
    with locked(quiet_lock()):
        deadline = time.monotonic() + patience
        while is_held(answering_lock()):
            if time.monotonic() > deadline:
                raise WorkError(
                    f"What is served is still answering a client after {patience:g} s, so it cannot be timed. "
                    "End that request, or run `gatelab stop`, and run the command again."
                )
            progress(0, 1, "waiting for requests under way")
            time.sleep(0.1)
        yield


class Room(ExitStack):
    """A job's card. What it takes, it holds until the block ends."""

    def __init__(self, evictions: Mapping[str, Evict], lab: Path, progress: Progress) -> None:
        super().__init__()
        self._evictions, self._lab, self._progress = evictions, lab, progress

    def borrow(self, setup: str) -> Record | None:
        """Return the served model's server, if that has this setup."""
        from gatelab.backends.machine.launches import offered
        from gatelab.jobs.serving.wishes import read_wishes

        def find() -> Record | None:
            wish = read_wishes().current
            return offered(setup, wish.log) if wish and wish.state == "ready" else None

        if not find():
            return None
        with ExitStack() as loan:
            loan.enter_context(locked(loan_lock()))
            if record := find():
                self.push(loan.pop_all())
                self._evict()
        return record

    def clear(self, gpus: int = 1) -> None:
        from gatelab.jobs.serving.reconcile import sweep

        for card in own_cards(gpus):
            self.enter_context(locked(claim_lock(card.id)))
            if is_held(occupant_lock(card.id)):
                print("Pausing what is served, until the jobs are done.")
                self._progress(0, 1, "pausing what is served")
            with locked(occupant_lock(card.id)):
                print(*(f"{problem}\n" for problem in sweep()), sep="", end="")
        self._evict()

    def _evict(self) -> None:
        for name, table in self._evictions.items():
            from gatelab.backends.machine.eviction import evict

            self._progress(0, 1, f"evicting {name}")
            evict(name, table, self._lab)
