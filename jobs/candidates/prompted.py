"""A language model with a prompt."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import chain, zip_longest
from typing import TYPE_CHECKING

from gatelab.backends.models import Model
from gatelab.backends.protocol import NAME_ONE, Decoding, Frame, ReasonedFrame, Request
from gatelab.jobs.candidates.base import Candidate, DecodingSettings, Question
from gatelab.jobs.plan.book import NOTHING, Answer, Waits, waits_of
from gatelab.store.content import draw, fold
from gatelab.store.data.rows import Row, with_option_targets
from gatelab.store.errors import LabError
from gatelab.store.lab.candidates import CONTENT_FREE, Prompted
from gatelab.store.records import LEAST_PROBABILITY, Option, normalised, top_option

if TYPE_CHECKING:
    from gatelab.jobs.plan.experiment import Experiment
    from gatelab.jobs.steps.lora import LoraTraining

_LISTED_LAST_UP_TO = 4
_DEBIAS_ROWS = 24
_CONTENT_FREE_ROWS = [Row("", text) for text in ("N/A", "[MASK]", "...")]


Wording = tuple[str, Callable[[str], str]]
"""A system prompt, and how a row's text is put."""


def choice_wording(question: Question, system: str, has_examples: bool) -> Wording:
    lines = [question.text, "", "Options:", *map(_listed, question.options)]
    task = "\n".join(lines if question.reasoned else [*lines, "", NAME_ONE])
    if question.briefing:  # its question comes last, so that no text under judgment has the last word
        return _joined(system, question.briefing), lambda text: f"{text}\n\n{task}"
    # Last, a row's orders share its text. First, all rows share a long list, and examples show what is wanted.
    if len(question.options) <= _LISTED_LAST_UP_TO and not has_examples:
        return system, lambda text: f"Text: {text}\n\n{task}"
    return _joined(system, task), lambda text: f"Text: {text}"


def _joined(*blocks: str) -> str:
    return "\n\n".join(filter(None, blocks))


class PromptedCandidate(Candidate):
    sees_order = sees_options = True

    def __init__(
        self, experiment: Experiment, name: str, spec: Prompted, model: Model, training: LoraTraining | None
    ) -> None:
        super().__init__(name)
        self.model, self.training = model, training
        self.retriever = experiment.corpus(spec.retrieve).retriever(spec.top_k) if spec.retrieve else None
        self.decoding = experiment.lab.model(spec.model).decoding() | spec.decoding()
        self._experiment = experiment
        self._spec = spec
        self._system = "\n\n".join(experiment.snapshot.texts[block] for block in spec.system)
        self.examples, example_waits = self._pick(spec.examples, spec.shots, [], keyed=True)
        self.debias_rows, debias_waits = self._pick(spec.debias, _DEBIAS_ROWS, self.examples, keyed=False)
        self._waits = example_waits | debias_waits

    def _pick(self, source: str | None, count: int, taken: list[Row], keyed: bool) -> tuple[list[Row], Waits]:
        """Take seeded rows, from each target in turn."""
        if source in (None, CONTENT_FREE):
            return [], NOTHING
        rows, waits = self._experiment.rows_to_fit_on(source or "")
        # An example needs a prompt of its own, without itself, which shares little with the others.
        rows = [row for row in rows if row not in taken] or rows
        by_target: dict[str, list[Row]] = {}
        for row in sorted([row for row in rows if row.target] or ([] if keyed else rows), key=lambda r: draw(r.input)):
            by_target.setdefault(fold(row.target), []).append(row)
        if not by_target and not waits:
            raise LabError(f"[candidates.{self.name}]: no row of {source} has a target to show. Name other rows.")
        picked = [row for row in chain.from_iterable(zip_longest(*by_target.values())) if row][:count]
        return sorted(picked, key=lambda row: draw("shown", row.input)), waits

    def choose(self, rows: Sequence[Row], question: Question) -> list[Answer]:
        system, put = choice_wording(question, self._system, bool(self._spec.examples))
        shown = with_option_targets(self.examples, question.names, f"the choice that {self.name} is given")
        examples = {row.input: (put(row.input), row.target) for row in shown}
        probes = _CONTENT_FREE_ROWS if self._spec.debias == CONTENT_FREE else self.debias_rows
        frame = (ReasonedFrame if question.reasoned else Frame)(tuple(map(Option, question.names)), system)
        answers = self._ask([*probes, *rows], put, frame, examples, question.decoding)
        return _debiased(answers[len(probes) :], answers[: len(probes)]) if self._spec.debias else answers

    def writing_frame(self) -> Frame:
        turns = tuple({row.input: (row.input, row.target) for row in self.examples}.values())
        return Frame((), self._system, turns, Decoding(**self.decoding))

    def generate(self, rows: Sequence[Row], decoding: DecodingSettings) -> list[Answer]:
        examples = {row.input: (row.input, row.target) for row in self.examples}
        return self._ask(rows, str, Frame((), self._system), examples, decoding)

    def _ask(
        self,
        rows: Sequence[Row],
        put: Callable[[str], str],
        bare: Frame,
        examples: dict[str, tuple[str, str]],
        decoding: DecodingSettings,
    ) -> list[Answer]:
        usual = replace(bare, examples=tuple(examples.values()), decoding=Decoding(**self.decoding | dict(decoding)))

        def frame(row: Row) -> Frame:
            if not row.earlier and row.input not in examples:
                return usual
            # A row that is one of the examples must not see its own label.
            turns = [turn for text, turn in examples.items() if text != row.input]
            system, exchanges = row.chat
            return replace(usual, system=_joined(usual.system, system), examples=(*turns, *exchanges))

        book, model, plain = self._experiment.book, self.model, Frame()
        found = book.ask(self.retriever, [Request(plain, row.input) for row in rows]) if self.retriever else []
        evidence = [f"Evidence:\n{passages.value}\n\n" for passages in found] or [""] * len(rows)
        requests = [Request(frame(row), lead + put(row.input)) for row, lead in zip(rows, evidence, strict=True)]
        with book.later(waits := self._waits | waits_of(found)):
            answers = book.ask(model, requests)
        if waits:  # the prompts may yet change, so none of these answers counts
            need = book.expect_of(model, waits)
            return [Answer.pending(frozenset([need]))] * len(requests)
        return [a._replace(calls=f.calls + a.calls) for f, a in zip(found, answers, strict=True)] if found else answers

    def content(self, rows: Sequence[Row]) -> object:
        spec = self._spec
        sources = [
            s if s in (None, CONTENT_FREE) else self._experiment.content_to_fit_on(s or "")
            for s in (spec.examples, spec.debias)
        ]
        return (
            "prompted",
            self.model.content,
            self._system,
            Decoding(**self.decoding),
            sources,
            spec.examples and spec.shots,
            *([self.retriever.content] if self.retriever else []),
        )

    def seen_texts(self) -> list[str]:
        shown = [] if self._waits else [text for row in (*self.examples, *self.debias_rows) for text in row.exposes]
        return shown + (self.training.seen_texts() if self.training else [])


def _listed(option: Option) -> str:
    examples = f" (for example: {' | '.join(option.examples)})" if option.examples else ""
    return f"- {option.name}{f': {option.description}' if option.description else ''}{examples}"


def _debiased(answers: list[Answer], probes: list[Answer]) -> list[Answer]:
    """Subtract each option's mean log-probability on the probes. They were put in the same order as the rows,
    so this takes out a liking for a position as well as for a name."""
    if waits := waits_of(probes):
        return [Answer.pending(waits | answer.waits) for answer in answers]
    known = [probe.probabilities for probe in probes if probe.probabilities]
    bias = {
        name: math.exp(sum(math.log(max(shares[name], LEAST_PROBABILITY)) for shares in known) / len(known))
        for name in (known[0] if known else ())
    }

    def corrected(answer: Answer) -> Answer:
        if answer.cause:
            return answer
        if not answer.probabilities or not bias:
            return answer._replace(value=None, cause="`debias` needs probabilities, and the model gave none")
        weights = {name: share / bias[name] for name, share in answer.probabilities.items()}
        return answer._replace(value=top_option(weights), probabilities=normalised(weights))

    return [corrected(answer) for answer in answers]
