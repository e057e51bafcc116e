"""A person's blind read of written answers."""

from collections.abc import Sequence

from gatelab.jobs.plan.book import Answer, Book
from gatelab.jobs.plan.experiment import Experiment
from gatelab.jobs.scoring.graders import has_looped
from gatelab.jobs.scoring.suites import Sitting, suite_rows
from gatelab.store.content import digest, draw
from gatelab.store.data.rows import Row
from gatelab.store.db.answers import latest_replies
from gatelab.store.lab.written import WrittenSuite

ACCEPT, REJECT = "accept", "reject"


def rows_to_read(spec: WrittenSuite, rows: Sequence[Row]) -> set[str]:
    """Return their ids. The sample is seeded, and the same for every candidate."""
    return {row.id for row in sorted(rows, key=lambda row: draw("read", row.input))[: spec.read]}


def reading_key(row: Row, answer: Answer) -> str:
    """By the texts alone, so that equal answers are read once, and a changed one is read again."""
    return digest("read", row.whole_prompt, row.target, answer.value)


def needs_reading(spec: WrittenSuite, answer: Answer) -> bool:
    return answer.value is not None and not has_looped(answer, spec)


def rulings(
    experiment: Experiment, sitting: Sitting, spec: WrittenSuite, book: Book | None = None
) -> list[tuple[Row, Answer, bool | None]]:
    """Return the sample's answers, each with whether it was accepted. None where it is unscored or not read yet.

    Rulings count as they stood at submission, or as another book has them.
    """
    book, sample = book or experiment.book, rows_to_read(spec, suite_rows(experiment, sitting.suite).rows)
    pairs = [pair for pair in zip(sitting.rows, sitting.answers[0], strict=True) if pair[0].id in sample]
    keys = [reading_key(*pair) for pair in pairs]
    stored = latest_replies(book.db, keys, book.window.since)

    def outcome(key: str, answer: Answer) -> bool | None:
        if not needs_reading(spec, answer):
            return None if answer.cause and not has_looped(answer, spec) else False
        ruling = stored[key].reply.text if key in stored else None
        return None if ruling is None else ruling == ACCEPT

    return [(row, answer, outcome(key, answer)) for key, (row, answer) in zip(keys, pairs, strict=True)]
