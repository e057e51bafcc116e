"""What a job must have to itself. Each lease is a file lock, which the kernel frees when its holders die."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from gatelab.backends.machine.cards import CPU, card_lock, members
from gatelab.jobs.serving.sharing import occupant_lock
from gatelab.store.content import digest
from gatelab.store.db.jobs import Job
from gatelab.store.flocks import is_held, try_lock
from gatelab.store.folder import LabFolder


def subject_lock(folder: LabFolder, subject: str) -> Path:
    return folder.flock(f"subject-{digest(subject)}")


class Busy(Exception):
    """Says what the job waits for."""


@dataclass
class Leases:
    held: dict[int, Path] = field(default_factory=dict)
    """By descriptor."""
    card: str | None = None

    def close(self) -> None:
        # Closed and not unlocked, since the supervisor's copies share the lock.
        while self.held:
            os.close(self.held.popitem()[0])

    def take(self, folder: LabFolder, job: Job, passed_over: set[Path]) -> None:
        """`passed_over` holds what a job further ahead found busy, which no later one may then slip into."""
        subject = subject_lock(folder, job.subject)
        if not self._take(subject, job.label, passed_over):
            raise Busy(f"waits for {subject.read_text() or 'another job'}, which has the same work")
        of_this_lab = f" of {folder.root.absolute()}"
        self.take_card(job.cards, job.label + of_this_lab, passed_over, of_this_lab)

    def take_card(self, cards: list[str], holder: str, passed_over: set[Path], unsaid: str = "") -> None:
        """Take any one of these cards, or sets of cards."""
        # One that holds what is served comes last, as taking it would pause that.
        by_use = sorted(cards, key=lambda card: any(is_held(occupant_lock(each)) for each in members(card)))
        paths = {card: list(map(card_lock, members(card))) for card in by_use}
        self.card = next((card for card, own in paths.items() if self._take_all(own, holder, passed_over)), None)
        if paths and not self.card:
            # Its cards are kept for it, or jobs that need only one would go ahead for ever.
            passed_over.update(wanted := dict.fromkeys(path for own in paths.values() for path in own))
            holders = "; ".join(dict.fromkeys(path.read_text() for path in wanted if is_held(path))) or "a job ahead"
            raise Busy(f"waits for the {'CPU' if cards == [CPU] else 'GPU'}, held by {holders.replace(unsaid, '')}")

    def _take_all(self, paths: list[Path], holder: str, passed_over: set[Path]) -> bool:
        before = len(self.held)
        if not (taken := all(self._take(path, holder, passed_over) for path in paths)):
            while len(self.held) > before:
                os.close(self.held.popitem()[0])
        return taken

    def _take(self, path: Path, holder: str, passed_over: set[Path]) -> bool:
        descriptor = None if path in passed_over else try_lock(path)
        if descriptor is None:
            passed_over.add(path)
            return False
        self.held[descriptor] = path
        path.write_text(holder)
        return True
