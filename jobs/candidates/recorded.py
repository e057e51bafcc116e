"""Answers that were made elsewhere: in a column, in a file, or by a person at the keyboard."""

from collections.abc import Sequence
from functools import cache

from gatelab.backends.replies import NOT_AN_OPTION, named_option
from gatelab.jobs.candidates.base import Candidate, DecodingSettings, Question
from gatelab.jobs.plan.book import Answer, Book
from gatelab.store.content import digest, fold
from gatelab.store.data.rows import Row
from gatelab.store.data.sidecars import RecordedAnswers, order_key
from gatelab.store.db.answers import latest_replies
from gatelab.store.errors import LabError
from gatelab.store.lab.candidates import Recorded

ABSTAIN = "abstain"
_MISSING = Answer(cause="no recorded answer")


class RecordedCandidate(Candidate):
    def __init__(self, name: str, spec: Recorded, from_file: RecordedAnswers) -> None:
        super().__init__(name)
        self._spec = spec
        self._from_file = from_file
        self._rows_by_id: dict[str, Row] = {}
        self.sees_order = any(from_file)

    def choose(self, rows: Sequence[Row], question: Question) -> list[Answer]:
        names = question.names
        for order in filter(None, self._from_file):
            if sorted(order.split()) != sorted(order_key(names).split()):
                raise self._error(f"{self._spec.path} has the order {order!r}, which does not list each option once.")

        @cache
        def read(cell: str) -> Answer:
            if option := named_option(cell, names):
                return Answer(option)
            return Answer() if fold(cell) == ABSTAIN else Answer(cause=NOT_AN_OPTION)

        return [read(cell) if cell else _MISSING for cell in self.cells(rows, order_key(names))]

    def generate(self, rows: Sequence[Row], decoding: DecodingSettings) -> list[Answer]:
        return [Answer(cell) if cell else _MISSING for cell in self.cells(rows, "")]

    def cells(self, rows: Sequence[Row], order: str) -> list[str]:
        if column := self._spec.column:
            if lacking := next((row for row in rows if not row.generated and column not in (row.cells or ())), None):
                raise self._error(
                    f"{lacking.place.partition(',')[0]} has no column {column!r}. Add it, or mend `column`."
                )
            return [(row.cells or {}).get(column, "") for row in rows]
        for row in rows:
            if (other := self._rows_by_id.setdefault(row.id, row)).input != row.input:
                raise self._error(f"{other.place} and {row.place} share the id {row.id!r}. Give them different ids.")
        if rows and not any(self._from_file.values()):
            raise self._error(f"no id in {self._spec.path} is a row's, such as {rows[0].id!r}. Mend its ids.")
        in_order, in_any = self._from_file.get(order, {}), self._from_file.get("", {})
        return [in_order.get(row.id) or in_any.get(row.id, "") for row in rows]

    def content(self, rows: Sequence[Row]) -> object:
        texts = [row.input for row in rows]
        orders = sorted(self._from_file) or [""]
        return "recorded", [(o, sorted(zip(texts, map(fold, self.cells(rows, o)), strict=True))) for o in orders]

    def to_keep(self, rows: Sequence[Row]) -> RecordedAnswers:
        """Return its answers as a KeptCandidate reads them."""
        return {
            order: {key: cell for row, cell in zip(rows, self.cells(rows, order), strict=True) for key in _keys(row)}
            for order in self._from_file or [""]
        }

    def _error(self, problem: str) -> LabError:
        return LabError(f"[candidates.{self.name}]: {problem}")


def _keys(row: Row) -> tuple[str, str]:
    # The id only tells apart rows with one text, since ids may be row numbers, which shift.
    return digest(row.input, row.id), digest(row.input)


class KeptCandidate(RecordedCandidate):
    """A recorded candidate as it was when it was promoted."""

    def catch_up(self, current: RecordedCandidate, rows: Sequence[Row]) -> None:
        """Take its answers to rows that were added since, if it has changed none of its others."""
        now = current.to_keep(rows)
        if now.keys() == self._from_file.keys() and all(
            fold(then) == fold(cell)
            for order in now
            for then, cell in zip(self.cells(rows, order), current.cells(rows, order), strict=True)
            if then
        ):
            self._from_file = now

    def cells(self, rows: Sequence[Row], order: str) -> list[str]:
        answers = self._from_file.get(order) or self._from_file.get("", {})
        return [next((answers[key] for key in _keys(row) if key in answers), "") for row in rows]


class PersonCandidate(Candidate):
    """A person's answers are stored like a model's, by `gatelab review`. Abstaining means that no option fits."""

    def __init__(self, name: str, book: Book) -> None:
        super().__init__(name)
        self._book = book

    def keys(self, rows: Sequence[Row], question: Question) -> list[str]:
        # By the choice's name, so that rewording it, or adding an option, costs nobody their work.
        return [digest("person", self.name, question.choice, row.input) for row in rows]

    def choose(self, rows: Sequence[Row], question: Question) -> list[Answer]:
        keys = self.keys(rows, question)
        # As they stood at submission, so that a review cannot change a ledger under a running job.
        found = latest_replies(self._book.db, keys, self._book.window.since)
        replies = {key: stored.reply for key, stored in found.items() if not stored.reply.cause}
        given = {key: reply.text for key, reply in replies.items() if reply.text in (None, *question.names)}
        return [Answer(given[key]) if key in given else Answer(cause="not reviewed yet") for key in keys]

    def content(self, rows: Sequence[Row]) -> object:
        return "person", self.name
