"""The rule control: a stem picks the operation, and the table gives its option."""

from collections.abc import Sequence

from gatelab.backends.models import Embedder
from gatelab.backends.protocol import NO_MATCH, Frame, Request
from gatelab.jobs.candidates.base import Candidate, Question
from gatelab.jobs.plan.book import Answer, Book
from gatelab.store.content import fold
from gatelab.store.data.rows import Row
from gatelab.store.data.sidecars import Operation
from gatelab.store.errors import LabError, suggest
from gatelab.store.records import Option, normalised

_STEM_QUESTION = "Which operation does this text ask for?"


class EmbeddingStem(Candidate):
    sees_options = True

    def __init__(self, book: Book, model: Embedder) -> None:
        super().__init__(model.name)
        self.model = model
        self._book = book

    def choose(self, rows: Sequence[Row], question: Question) -> list[Answer]:
        frame = Frame(question.options)
        return self._book.ask(self.model, [Request(frame, row.input) for row in rows])

    def content(self, rows: Sequence[Row]) -> object:
        return self.model.content


class RuleCandidate(Candidate):
    def __init__(self, name: str, table: list[Operation], stem: Candidate) -> None:
        super().__init__(name)
        self._table = {fold(operation.name): operation for operation in sorted(table)}
        self._stem = stem

    def choose(self, rows: Sequence[Row], question: Question) -> list[Answer]:
        option_of = self._options_by_operation(question)
        batches: dict[str | None, list[int]] = {}
        for index, row in enumerate(rows):
            batches.setdefault(row.group if question.withheld and row.group in self._table else None, []).append(index)
        answers: dict[int, Answer] = {}
        for withheld, indices in batches.items():
            picks = self._stem.choose([rows[index] for index in indices], self._stem_question(question, withheld))
            offered = {name: option for name, option in option_of.items() if not withheld or fold(name) != withheld}
            answers.update(zip(indices, (_as_option(pick, offered, question) for pick in picks), strict=True))
        return [answers[index] for index in range(len(rows))]

    def _options_by_operation(self, question: Question) -> dict[str, str]:
        spellings = {fold(name): name for name in question.names}
        for operation in self._table.values():
            if fold(operation.option) not in spellings:
                raise LabError(
                    f"{operation.place}: {operation.option!r} is no option of the choice that {self.name} is given. "
                    f"{suggest(operation.option, question.names)}"
                )
        return {operation.name: spellings[fold(operation.option)] for operation in self._table.values()}

    def _stem_question(self, question: Question, withheld: str | None) -> Question:
        # A stem that takes no notice of the offer is not asked again; naming the withheld operation is no match.
        listed = [op for key, op in self._table.items() if key != withheld or not self._stem.sees_options]
        options = [operation.as_option() for operation in listed]
        return Question(
            _STEM_QUESTION, (*options, Option(NO_MATCH, "No operation above fits")), decoding=question.decoding
        )

    def content(self, rows: Sequence[Row]) -> object:
        table = [(key, fold(op.option), op.description, op.examples) for key, op in self._table.items()]
        return "rule", table, self._stem.content(rows)

    def parts(self) -> Sequence[Candidate]:
        return [self._stem]

    def seen_texts(self) -> list[str]:
        return [*super().seen_texts(), *(text for operation in self._table.values() for text in operation.examples)]

    def operations(self) -> set[str]:
        return set(self._table)


def _as_option(pick: Answer, offered: dict[str, str], question: Question) -> Answer:
    shares = dict.fromkeys(question.names, 0.0)
    for operation, share in (pick.probabilities or {}).items():
        if operation in offered:
            shares[offered[operation]] += share
    probabilities = normalised(shares) if any(shares.values()) else None
    return pick._replace(value=offered.get(pick.value or ""), probabilities=probabilities)
