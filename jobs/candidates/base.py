"""What every kind of candidate offers."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from gatelab.backends.models import Model
from gatelab.backends.protocol import Frame
from gatelab.jobs.plan.book import Answer
from gatelab.store.data.rows import Row
from gatelab.store.errors import LabError
from gatelab.store.records import Option

if TYPE_CHECKING:
    from gatelab.jobs.steps.training import Training

DecodingSettings = Mapping[str, Any]


@dataclass(frozen=True)
class Question:
    text: str
    options: tuple[Option, ...]
    """In the order shown."""
    choice: str = ""
    """Its name in the lab file, if it has one."""
    decoding: DecodingSettings = field(default_factory=dict)
    withheld: bool = False
    """Whether a rule must do without each row's own operation."""
    briefing: str = ""
    """A judge's rubric, which goes into the system prompt."""
    reasoned: bool = False

    @property
    def names(self) -> list[str]:
        return [option.name for option in self.options]

    def bare_frame(self, keep_order: bool = False) -> Frame:
        """For a model that takes no prompt. Without the order, every order makes the same request."""
        return Frame(tuple(map(Option, self.names if keep_order else sorted(self.names))))


class Candidate(ABC):
    """Reads its answers from the book. It asks no model itself: what is missing comes back pending."""

    sees_order = False
    sees_options = False
    """Whether leaving an option out could change which of the others it picks."""
    training: Training | None = None

    def __init__(self, name: str) -> None:
        self.name = name

    @abstractmethod
    def choose(self, rows: Sequence[Row], question: Question) -> list[Answer]: ...

    def generate(self, rows: Sequence[Row], decoding: DecodingSettings) -> list[Answer]:
        raise LabError(f"{self.name!r} only chooses among options, and cannot write an answer. Give it a choice.")

    @abstractmethod
    def content(self, rows: Sequence[Row]) -> object:
        """What it is, apart from its name, and before any work is done. Recorded answers count on these rows."""

    def parts(self) -> Sequence[Candidate]:
        return ()

    def seen_texts(self) -> list[str]:
        """The rows that it was trained or calibrated on, or has as examples."""
        return [text for part in self.parts() for text in part.seen_texts()]

    def operations(self) -> set[str]:
        """The operations that could be withheld from it, folded."""
        return {operation for part in self.parts() for operation in part.operations()}

    def models(self) -> list[Model]:
        """All that it asks, of those that exist yet."""
        found = (getattr(part, role, None) for part in self.whole() for role in ("model", "retriever"))
        return list(filter(None, found))

    def whole(self) -> list[Candidate]:
        return [self, *(member for part in self.parts() for member in part.whole())]
