"""One fit of a training table: which seed it is, and with a sweep, of which settings."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from gatelab.jobs.plan.book import NOTHING, Waits
from gatelab.store.content import digest

if TYPE_CHECKING:
    from gatelab.jobs.scoring.sweep import Sweep


@dataclass(frozen=True)
class Fit:
    name: str
    number: int
    """Of its seed, from 0."""
    sweep: Sweep | None

    @property
    def label(self) -> str:
        return f"{self.name}#{self.number + 1}" if self.number else self.name

    @property
    def table(self) -> str:
        return self.sweep.chosen if self.sweep else self.name

    @property
    def waits(self) -> Waits:
        return self.sweep.waits if self.sweep else NOTHING

    @property
    def content(self) -> str | None:
        """With a sweep it is the whole search, since the choice is not known beforehand."""
        return digest("swept", self.sweep.content, self.number) if self.sweep else None

    def seen_texts(self) -> list[str]:
        return [text for row in self.sweep.rows for text in row.exposes] if self.sweep else []
