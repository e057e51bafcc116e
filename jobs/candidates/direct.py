"""Candidates that give a row's bare text to a model: trained Decisions, and the user's own functions."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from gatelab.backends.models import DecisionModel, Function
from gatelab.backends.protocol import NO_MATCH, Frame, Request
from gatelab.jobs.candidates.base import Candidate, DecodingSettings, Question
from gatelab.jobs.plan.book import Answer, Book, request_key
from gatelab.store.content import fold
from gatelab.store.data.rows import Row
from gatelab.store.errors import LabError
from gatelab.store.records import Option

if TYPE_CHECKING:
    from gatelab.jobs.steps.decision import DecisionTraining


class FunctionCandidate(Candidate):
    def __init__(self, book: Book, model: Function) -> None:
        super().__init__(model.name)
        self.model = model
        self._book = book

    def choose(self, rows: Sequence[Row], question: Question) -> list[Answer]:
        return self._book.ask(self.model, _requests(question.bare_frame(), rows))

    def generate(self, rows: Sequence[Row], decoding: DecodingSettings) -> list[Answer]:
        return self._book.ask(self.model, _requests(Frame(), rows))

    def content(self, rows: Sequence[Row]) -> object:
        return self.model.content


class DecisionCandidate(Candidate):
    """A Decision that was trained elsewhere."""

    def __init__(self, book: Book, model: DecisionModel) -> None:
        super().__init__(model.name)
        self.model = model
        self.sees_order = model.manifest.reads_options
        self._book = book

    def choose(self, rows: Sequence[Row], question: Question) -> list[Answer]:
        _require_offered(self.name, self.model.manifest.options, question)
        return self._book.ask(self.model, _requests(question.bare_frame(self.sees_order), rows))

    def content(self, rows: Sequence[Row]) -> object:
        return self.model.content


class TrainedCandidate(Candidate):
    training: DecisionTraining

    def __init__(self, book: Book, training: DecisionTraining) -> None:
        super().__init__(training.name)
        self.training, self.model = training, training.model
        self.sees_order = training.reads_options
        self._book = book

    def choose(self, rows: Sequence[Row], question: Question) -> list[Answer]:
        training, subject = self.training, f"trained {self.training.fit.label}"
        _require_offered(self.name, training.options, question)
        if not training.model:
            need = self._book.expect(subject, training.fit.label, training.needs_card, training.waits)
            frame = question.bare_frame(self.sees_order)
            self._book.missing[need].requests |= {request_key(subject, r): r for r in _requests(frame, rows)}
            return [Answer.pending(frozenset([need]))] * len(rows)
        return self._book.ask(training.model, _requests(question.bare_frame(self.sees_order), rows), subject)

    def content(self, rows: Sequence[Row]) -> object:
        return self.training.content

    def seen_texts(self) -> list[str]:
        return self.training.seen_texts()


def _requests(frame: Frame, rows: Sequence[Row]) -> list[Request]:
    return [Request(frame, row.input) for row in rows]


def _require_offered(name: str, learned: Sequence[Option], question: Question) -> None:
    offered = set(map(fold, question.names))
    strange = [option.name for option in learned if fold(option.name) not in offered]
    # A rule's stem may know operations that the table lacks.
    if strange and (NO_MATCH not in offered or len(strange) == len(learned)):
        raise LabError(f"{name!r} learned the option {strange[0]!r}, which it is not offered. Give it the same choice.")
