"""The families that a model writes: questions, phrasings and refusals."""

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING

from gatelab.jobs.candidates.base import Question
from gatelab.jobs.candidates.judging import briefing, case, consult
from gatelab.jobs.plan.book import Answer, Waits, waits_of
from gatelab.jobs.stats.declines import declines, invented_figures
from gatelab.jobs.stats.repetition import repetition
from gatelab.store.content import bare_words, fold
from gatelab.store.data.rows import Row
from gatelab.store.errors import LabError, suggest
from gatelab.store.lab.families import Phrasings, Questions, Refusals
from gatelab.store.lab.written import LOOP_THRESHOLD
from gatelab.store.records import Option

if TYPE_CHECKING:
    from gatelab.jobs.plan.experiment import Experiment

_BRIEFS = {
    "questions": "Write what someone who seeks advice would ask, if this text is the full answer. They have not "
    "read the text, so do not mention it.",
    "phrasings": "Write what different people would ask, if this text is the full answer. Vary the wording. They "
    "have not read the text, so do not mention it.",
    "refusals": "You have no evidence with which to answer this question. Say plainly that you cannot answer, say "
    "what is missing, and say how the asker could find out. Give no number that is not in the question.",
}
_RUBRIC = (
    "You check training pairs. Read the question exactly as it is asked, and decide whether the text answers all of "
    "it. A text that is only about the same topic does not."
)
_ANSWERS = (
    Option("fully", "the text answers all that is asked"),
    Option("partly", "it answers only some of it"),
    Option("no", "it does not answer it"),
)
_LEAD = re.compile(r"^\s*(?:(?:[-*•]|\(?\d+[.)])\s+)?(?:\**(?:question|q)(?: ?\d+)?:)?", re.IGNORECASE)
_POINTS_AT_THE_TEXT = re.compile(
    r"\b(?:the|this) (?:above |given )?(?:text|passage|excerpt)\b|\bthis (?:article|document)\b"
)


@dataclass
class Draft:
    row: Row
    rejected: str | None = None
    detail: str = ""
    """The judge's reasoning, or what a check found."""


def write(
    experiment: Experiment, name: str, spec: Questions | Phrasings | Refusals, rows: list[Row]
) -> tuple[list[Draft], Waits]:
    brief = experiment.snapshot.texts[spec.brief] if spec.brief else _BRIEFS[spec.kind]
    if isinstance(spec, Refusals):
        return _refusals(experiment, name, spec, brief, rows)
    return _questions(experiment, spec, brief, rows)


def _out_of_range(text: str, spec: Questions | Phrasings | Refusals) -> str | None:
    words = len(text.split())
    if words < spec.min_words:
        return f"under {spec.min_words} words"
    return f"over {spec.max_words} words" if words > spec.max_words else None


def _offspring(row: Row, number: int, prompt: str, completion: str) -> Row:
    written = row._replace(id=f"{row.id}~{number + 1}", input=prompt, target=completion, generated=True)
    return written._replace(group=row.group or fold(row.id), origin=row.input)


def _questions(
    experiment: Experiment, spec: Questions | Phrasings, brief: str, rows: list[Row]
) -> tuple[list[Draft], Waits]:
    drafts = [
        Draft(_offspring(row, 0, "", row.target or row.input), f"the text is {problem}")
        for row in rows
        if (problem := _out_of_range(row.target or row.input, spec))
    ]
    rows = [row for row in rows if not _out_of_range(row.target or row.input, spec)]
    wanted = "one question" if spec.per_row == 1 else f"{spec.per_row} questions, each on a line of its own,"

    def briefed(row: Row) -> Row:
        known = f"\n\nOne way to ask is: {row.input}" if row.target else ""
        return Row(row.id, f"Text: {row.target or row.input}{known}\n\n{brief} Reply with {wanted} and nothing else.")

    answers = experiment.candidate(spec.writer).generate(list(map(briefed, rows)), {})
    written: list[tuple[Draft, Waits]] = []
    for row, answer in zip(rows, answers, strict=True):
        lines = [_LEAD.sub("", line).strip('"“”* ') for line in (answer.value or "").splitlines()]
        asked = [line for line in lines if re.search("[?？؟]", line)]  # noqa: RUF001
        for number in range(spec.per_row):
            # While it is awaited, the stand-in only has to differ from the others.
            question = f"{row.id} {number}" if answer.waits else "".join(asked[number : number + 1])
            draft = Draft(_offspring(row, number, question, row.target or row.input))
            if not question:
                draft.rejected, draft.detail = _unwritten(answer) or "the writer gave no question", answer.value or ""
            elif _POINTS_AT_THE_TEXT.search(fold(question)):
                draft.rejected = "the question points at a text that the asker has not seen"
            written.append((draft, answer.waits))
    waits = waits_of(answers)
    if spec.judge:
        waits |= _judge(experiment, spec.judge, [pair for pair in written if not pair[0].rejected])
    return [*(draft for draft, _ in written), *drafts], waits


def _judge(experiment: Experiment, judge: str, drafts: list[tuple[Draft, Waits]]) -> Waits:
    question = Question("Does the text answer the question?", _ANSWERS, briefing=briefing(_RUBRIC), reasoned=True)
    cases = [(case(d.row, {"text": d.row.target, "question": d.row.input}), waits) for d, waits in drafts]
    verdicts = consult(experiment.book, experiment.candidate(judge), question, cases) if cases else []
    reasons = {"partly": "the text answers only part of the question", "no": "the text does not answer the question"}
    for (draft, _), verdict in zip(drafts, verdicts, strict=True):
        if not verdict.waits:
            draft.rejected, draft.detail = verdict.cause or reasons.get(verdict.value or ""), verdict.reasoning
    return waits_of(verdicts)


def _unwritten(answer: Answer) -> str | None:
    return answer.cause and f"the writer gave no answer ({answer.cause})"


def _refusals(
    experiment: Experiment, name: str, spec: Refusals, brief: str, rows: list[Row]
) -> tuple[list[Draft], Waits]:
    axes = {fold(axis): words for axis, words in spec.axes.items()}
    planned, briefs = [], []
    for row in rows:
        if (axis := fold(row.cell(spec.axis, f"[families.{name}]"))) not in axes:
            raise LabError(f"{row.place}: {axis!r} is not among the `axes` of [families.{name}]. {suggest(axis, axes)}")
        for number in range(spec.per_row):
            version = f" This is version {number + 1}, so word it afresh." if number else ""
            subject = f"What is missing concerns {axis}; use a word such as {' or '.join(axes[axis][:4])}."
            length = f"Reply with the refusal alone, in {spec.min_words} to {spec.max_words} words."
            briefs.append(Row(row.id, f"Question: {row.input}\n\n{brief} {subject} {length}{version}"))
            planned.append((row, number, axis))
    answers = experiment.candidate(spec.writer).generate(briefs, {})
    drafts = []
    for (row, number, axis), answer in zip(planned, answers, strict=True):
        draft = Draft(_offspring(row, number, row.input, text := answer.value or ""))
        invented = invented_figures(text, row.whole_prompt)
        draft.detail = ", ".join(invented)
        rejected = (
            _unwritten(answer)
            or ("it repeats itself" if repetition(text) > LOOP_THRESHOLD else None)
            or (None if declines(text) else "it does not decline in so many words")
            or ("it gives a figure that is not in the prompt" if invented else None)
            or _out_of_range(text, spec)
            or _off_axis(text, axis, axes)
        )
        draft.rejected = None if answer.waits else rejected
        drafts.append(draft)
    return drafts, waits_of(answers)


def _off_axis(text: str, own: str, axes: dict[str, list[str]]) -> str | None:
    """A word counts wherever one of the text's starts with it, so "measure" finds "measurements"."""
    words = f" {bare_words(text)}"
    hits = {axis: sum(words.count(f" {bare_words(word)}") for word in own_words) for axis, own_words in axes.items()}
    if max(hits.values()) > hits[own]:
        return "it declines on another axis"
    return None if hits[own] else "it does not speak of the question's axis"
