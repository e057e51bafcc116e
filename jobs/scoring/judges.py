"""A suite's judge. It grades one answer against a key, or picks between two in both positions."""

from collections.abc import Sequence
from typing import NamedTuple

from gatelab.backends.replies import named_option
from gatelab.jobs.candidates.base import Question
from gatelab.jobs.candidates.judging import briefing, case, consult
from gatelab.jobs.candidates.recorded import RecordedCandidate
from gatelab.jobs.plan.book import Answer, Waits, waits_of
from gatelab.jobs.plan.experiment import Experiment
from gatelab.store.data.rows import Row
from gatelab.store.lab.written import Judges
from gatelab.store.records import Option

GRADES = ("match", "partial", "miss")
FIRST, SECOND, TIE, SPLIT = "A", "B", "tie", "split"
_RUBRICS = {
    "keyed": "You grade an answer against its key. Judge the substance, not the wording or the length. An answer "
    "that contradicts the key, or makes up facts, figures or sources, is a miss.",
    "pairwise": "You compare two answers to one prompt. Pick the one that is closer in substance to the reference, "
    "or without a reference the one that does better what the prompt asks. Facts, figures or sources that are made "
    "up count heavily against an answer. Length, style and position count for nothing.",
}
_ASKED = {"keyed": "How does the answer stand to the key?", "pairwise": "Which answer is better by these rules?"}
_OPTIONS = {
    "keyed": (
        Option("match", "it says what the key says"),
        Option("partial", "it has some of the key, and contradicts none"),
        Option("miss", "it lacks the key, contradicts it or makes things up"),
    ),
    "pairwise": (Option(FIRST, "answer A"), Option(SECOND, "answer B"), Option(TIE, "neither is better")),
}
_SWAPPED = {FIRST: SECOND, SECOND: FIRST}
_OTHER_SPELLINGS = {"1": FIRST, "2": SECOND, "0": TIE, "equal": TIE}


class Pair(NamedTuple):
    """The verdicts in both positions. In each, A is the first answer that was given, wherever it was shown."""

    as_given: Answer
    swapped: Answer

    @property
    def verdict(self) -> Answer:
        if waits := waits_of(self):
            return Answer.pending(waits)
        cause = self.as_given.cause or self.swapped.cause
        value = self.as_given.value if self.as_given.value == self.swapped.value else SPLIT
        return Answer(None if cause else value, None, cause, calls=self.as_given.calls + self.swapped.calls)


def side(written: str, columns: Sequence[str] = ()) -> str | None:
    """Read a person's or a recorded judge's pick: A, B or tie, 1, 2 or 0, or the name of an answer's column."""
    spellings = {name: name for name in (FIRST, SECOND, TIE)} | _OTHER_SPELLINGS
    spellings |= dict(zip(columns, (FIRST, SECOND), strict=False))
    return spellings.get(named_option(written.removesuffix(".0"), list(spellings)) or "")


class Judge:
    def __init__(self, experiment: Experiment, spec: Judges, kind: str) -> None:
        self.candidate = experiment.candidate(spec.judge or "")
        self.rubric = experiment.snapshot.texts[spec.rubric] if spec.rubric else _RUBRICS[kind]
        self._book = experiment.book
        self._question = Question(_ASKED[kind], _OPTIONS[kind], briefing=briefing(self.rubric), reasoned=spec.reasoning)

    @property
    def sees_position(self) -> bool:
        return not isinstance(self.candidate, RecordedCandidate) or self.candidate.sees_order

    def grade(self, rows: Sequence[Row], answers: Sequence[Answer]) -> list[Answer]:
        cases = [
            (case(row, {"prompt": row.whole_prompt, "key": row.target, "answer": _text(answer)}), answer.waits)
            for row, answer in zip(rows, answers, strict=True)
        ]
        return consult(self._book, self.candidate, self._question, cases)

    def compare(self, rows: Sequence[Row], firsts: Sequence[Answer], seconds: Sequence[Answer]) -> list[Pair]:
        if isinstance(judge := self.candidate, RecordedCandidate):
            waits = [first.waits | second.waits for first, second in zip(firsts, seconds, strict=True)]
            picks = [list(map(_recorded, judge.cells(rows, order), waits, strict=True)) for order in ("a b", "b a")]
            return list(map(Pair, *picks, strict=True))
        swapped = [v._replace(value=_SWAPPED.get(v.value or "", v.value)) for v in self._pick(rows, seconds, firsts)]
        return list(map(Pair, self._pick(rows, firsts, seconds), swapped, strict=True))

    def _pick(self, rows: Sequence[Row], firsts: Sequence[Answer], seconds: Sequence[Answer]) -> list[Answer]:
        cases: list[tuple[Row, Waits]] = []
        for row, first, second in zip(rows, firsts, seconds, strict=True):
            shown = {"answer-A": _text(first), "answer-B": _text(second)}
            material = case(row, {"prompt": row.whole_prompt, "reference": row.target} | shown)
            cases.append((material, first.waits | second.waits))
        return consult(self._book, self.candidate, self._question, cases)


def _text(answer: Answer) -> str:
    """An awaited answer has a stand-in as its value."""
    return answer.value or "(no answer)"


def _recorded(cell: str, waits: Waits) -> Answer:
    if waits:
        return Answer.pending(waits)
    return Answer(picked) if (picked := side(cell)) else Answer(cause="the judge gave no verdict (none is recorded)")
