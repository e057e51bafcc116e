"""Marks written answers: the repetition screen first, and then a grader or the judge."""

import re
from collections.abc import Callable, Sequence

from gatelab.jobs.plan.book import Answer, waits_of
from gatelab.jobs.scoring.judges import FIRST, SECOND, Judge
from gatelab.jobs.stats.declines import declines, invented_figures
from gatelab.jobs.stats.repetition import repetition
from gatelab.store.content import fold
from gatelab.store.data.rows import Row
from gatelab.store.errors import LabError
from gatelab.store.lab.written import KeyedSuite, WrittenSuite

LOOPED = "looped"
_OUTCOMES = {FIRST: "win", SECOND: "loss"}


def _exact(answer: Answer, row: Row) -> bool:
    """Letter case, spacing and a closing full stop do not count."""
    return fold(answer.value or "").removesuffix(".") == fold(row.target).removesuffix(".")


def _contains(answer: Answer, row: Row) -> bool:
    """As whole words, so that "no" is not found in "know", nor 5 in 2.5. Unspaced scripts have no such edges."""
    key = fold(row.target).removesuffix(".") or fold(row.target)
    before = r"(?<![a-z0-9])(?<!\d[.,])" if key[0].isascii() and key[0].isalnum() else ""
    after = r"(?![a-z0-9]|[.,]\d)" if key[-1].isascii() and key[-1].isalnum() else ""
    return bool(re.search(before + re.escape(key) + after, fold(answer.value or "")))


def pattern_of(row: Row) -> re.Pattern[str]:
    try:
        return re.compile(row.target, re.IGNORECASE)
    except (re.error, RecursionError, OverflowError) as error:
        raise LabError(f"{row.place} (id {row.id}): the target is not a pattern ({error}). Mend it.") from None


def _declines(answer: Answer, row: Row) -> bool:
    text = answer.value or ""
    return declines(text) and not invented_figures(text, f"{row.whole_prompt}\n{answer.evidence}")


_GRADERS: dict[str, Callable[[Answer, Row], bool]] = {
    "exact": _exact,
    "contains": _contains,
    "pattern": lambda answer, row: bool(pattern_of(row).search(answer.value or "")),
    "declines": _declines,
}


def has_looped(answer: Answer, spec: WrittenSuite) -> bool:
    # A loop usually runs until it is cut off, and is a loop all the same.
    return repetition(answer.written) > spec.loop_threshold


def _standing_in(name: str, row: Row, answer: Answer) -> Answer:
    return answer._replace(value=f"{name} {row.target}") if answer.waits else answer


def grades(
    spec: KeyedSuite, judge: Judge | None, name: str, rows: Sequence[Row], answers: Sequence[Answer]
) -> list[Answer]:
    """Return match, partial, miss or looped for each answer, with the judge's calls."""

    def settled(row: Row, answer: Answer) -> Answer | None:
        if answer.waits:
            return None if judge else answer
        if not judge and spec.grader == "exact" and answer.value is not None and _exact(answer, row):
            return Answer("match")  # though the key itself may repeat
        if has_looped(answer, spec):
            return Answer(LOOPED)
        if answer.value is None:
            return Answer(cause=answer.cause) if answer.cause else Answer("miss")
        return None if judge else Answer("match" if _GRADERS[spec.grader](answer, row) else "miss")

    marks = list(map(settled, rows, answers, strict=True))
    open_rows = [
        (row, _standing_in(name, row, a)) for row, a, mark in zip(rows, answers, marks, strict=True) if not mark
    ]
    return _filled(marks, judge.grade(*zip(*open_rows, strict=True)) if judge and open_rows else [])


def outcomes(
    spec: WrittenSuite,
    judge: Judge,
    names: tuple[str, str],
    rows: Sequence[Row],
    own: Sequence[Answer],
    theirs: Sequence[Answer],
) -> list[Answer]:
    """Return win, tie, loss or split for each of `own`, with the judge's calls."""

    def settled(first: Answer, second: Answer) -> Answer | None:
        if waits_of([first, second]):
            return None
        void = [has_looped(answer, spec) or (answer.value is None and not answer.cause) for answer in (first, second)]
        if first.cause and not void[0]:
            return Answer(cause=first.cause)
        if second.cause and not void[1]:
            return Answer(cause=f"the opponent is unscored ({second.cause})")
        if any(void):
            return Answer("tie" if all(void) else "loss" if void[0] else "win")
        return Answer("tie") if first.value == second.value else None

    marks = list(map(settled, own, theirs, strict=True))
    open_rows = [
        (row, _standing_in(names[0], row, first), _standing_in(names[1], row, second))
        for row, first, second, mark in zip(rows, own, theirs, marks, strict=True)
        if not mark
    ]
    verdicts = [pair.verdict for pair in judge.compare(*zip(*open_rows, strict=True))] if open_rows else []
    return _filled(marks, [v._replace(value=_OUTCOMES.get(v.value or "", v.value)) for v in verdicts])


def _filled(marks: Sequence[Answer | None], verdicts: Sequence[Answer]) -> list[Answer]:
    left = iter(verdicts)
    return [mark or next(left) for mark in marks]
