"""Candidates made of other candidates."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from gatelab.jobs.candidates.base import Candidate, DecodingSettings, Question
from gatelab.jobs.plan.book import NOTHING, Answer, Waits, waits_of
from gatelab.store.content import fold
from gatelab.store.data.rows import Row
from gatelab.store.errors import LabError, suggest
from gatelab.store.lab.candidates import Compose
from gatelab.store.lab.references import refusal
from gatelab.store.records import LEAST_PROBABILITY, normalised, top_option

if TYPE_CHECKING:
    from gatelab.jobs.plan.experiment import Experiment

_NO_PROBABILITIES = "this composition needs probabilities, and a member gave none"
Asking = Callable[[Candidate, Sequence[Row]], list[Answer]]


class Composition(Candidate):
    def __init__(self, experiment: Experiment, name: str, spec: Compose) -> None:
        super().__init__(name)
        self._experiment = experiment
        self.spec = spec
        self._members = [experiment.candidate(member) for member in spec.of]
        self.sees_order = any(member.sees_order for member in self._members)
        self.sees_options = any(member.sees_options for member in self._members)

    def choose(self, rows: Sequence[Row], question: Question) -> list[Answer]:
        if self.spec.unsure_below is not None:
            return self._cascade(rows, lambda member, some: member.choose(some, question))
        by_row = self._member_answers(rows, question)
        if self.spec.prefer is None:
            return [self._combined(answers) for answers in by_row]
        preferred = self._preferred(question)
        if self.spec.threshold is None and self.spec.max_miss is None:
            return [self._if_any_says(preferred, answers) for answers in by_row]
        threshold, waits = self.threshold(question)
        if waits:
            return [Answer.pending(waits | waits_of(answers)) for answers in by_row]
        return [_if_likely_enough(preferred, threshold, self._combined(answers)) for answers in by_row]

    def generate(self, rows: Sequence[Row], decoding: DecodingSettings) -> list[Answer]:
        if self.spec.prefer or self.spec.blend:
            return super().generate(rows, decoding)
        return self._cascade(rows, lambda member, some: member.generate(some, decoding))

    def _member_answers(self, rows: Sequence[Row], question: Question) -> list[tuple[Answer, ...]]:
        return list(zip(*(member.choose(rows, question) for member in self._members), strict=True))

    def _preferred(self, question: Question) -> str:
        written = self.spec.prefer or ""
        if name := next((name for name in question.names if fold(name) == fold(written)), None):
            return name
        raise self._error("prefer", f"{written!r} is not an option. {suggest(written, question.names)}")

    def _combined(self, answers: Sequence[Answer]) -> Answer:
        if self.spec.blend:
            return _blend(answers, self.spec.blend)
        last = next(
            (i for i, answer in enumerate(answers) if answer.cause or answer.value is not None), len(answers) - 1
        )
        return _drawing_on(
            answers[last], answers[: last + 1], waits_of(answers[last:]) if answers[last].waits else NOTHING
        )

    def _if_any_says(self, preferred: str, answers: Sequence[Answer]) -> Answer:
        says_so = [answer for answer in answers if answer.value == preferred]
        # An unscored member might have said so.
        deciding = [*says_so, *(answer for answer in answers if answer.cause), self._combined(answers)][0]
        return _drawing_on(deciding, answers, waits_of(answers))

    def _cascade(self, rows: Sequence[Row], ask: Asking) -> list[Answer]:
        answers = ask(self._members[0], rows)
        for member in self._members[1:]:
            unsure = [index for index, answer in enumerate(answers) if answer.waits or self._is_unsure(answer)]
            with self._experiment.book.later(waits_of(answers)):
                handed = ask(member, [rows[index] for index in unsure]) if unsure else []
            for index, answer in zip(unsure, handed, strict=True):
                earlier = answers[index]
                taken = earlier if earlier.waits else answer._replace(handed_on=True)
                answers[index] = _drawing_on(taken, [earlier, answer], earlier.waits | answer.waits)
        return answers

    def _is_unsure(self, answer: Answer) -> bool:
        if answer.value is None:
            return not answer.cause
        return (answer.probabilities or {}).get(answer.value, 1.0) < (self.spec.unsure_below or 0)

    def threshold(self, question: Question) -> tuple[float, Waits]:
        if self.spec.threshold is not None:
            return self.spec.threshold, NOTHING
        # One threshold serves every order.
        options = tuple(sorted(question.options, key=lambda option: option.name))
        plain = replace(question, options=options, withheld=False, decoding={})
        return self._experiment.once(("threshold", self, plain.text, options), lambda: self._calibrate(plain))

    def _calibrate(self, question: Question) -> tuple[float, Waits]:
        """Take the conformal quantile: on rows like these, the expected miss rate is at most `max_miss`."""
        preferred, max_miss = self._preferred(question), self.spec.max_miss or 0
        source, waits = self._experiment.rows_to_fit_on(self.spec.calibrate or "")
        keyed = source if waits else [row for row in source if fold(row.target) == fold(preferred)]
        # A member is right about the rows that it has seen, which says nothing of how often it will miss.
        seen = set(super().seen_texts())
        rows = [row for row in keyed if row.input not in seen]
        rank = math.floor(max_miss * (len(rows) + 1) + 1e-9)
        if rank < 1 and not waits:
            also = f", besides {len(keyed) - len(rows)} that a member was fitted on" if len(rows) < len(keyed) else ""
            raise self._error(
                "calibrate",
                f"a `max_miss` of {max_miss:.2%} takes {math.ceil(1 / max_miss) - 1} rows whose target is {preferred}, "
                f"and {self.spec.calibrate} has {len(rows)}{also}. Use more dev rows, or raise `max_miss`.",
            )
        with self._experiment.book.later(waits):
            answers = [self._combined(answers) for answers in self._member_answers(rows, question)]
        if waits := waits | waits_of(answers):
            return 0.0, waits
        # A row that is answered rightly anyway needs no threshold; one that is unscored is missed at any.
        needed = [1.0 if a.value == preferred else (a.probabilities or {}).get(preferred, 0.0) for a in answers]
        threshold = sorted(needed)[rank - 1]
        if threshold == 0:
            raise self._error(
                "max_miss",
                f"too many calibration rows give {preferred} no probability, or are unscored, for any threshold to "
                "hold. Raise `max_miss`, or compose members that give probabilities.",
            )
        return threshold, NOTHING

    def content(self, rows: Sequence[Row]) -> object:
        calibration = self.spec.calibrate and self._experiment.content_to_fit_on(self.spec.calibrate)
        return self.spec.fingerprint("of", "calibrate"), calibration, [member.content(rows) for member in self._members]

    def parts(self) -> Sequence[Candidate]:
        return self._members

    def seen_texts(self) -> list[str]:
        rows = self._experiment.rows_to_fit_on(self.spec.calibrate).rows if self.spec.calibrate else []
        return [*super().seen_texts(), *(text for row in rows for text in row.exposes)]

    def operations(self) -> set[str]:
        # Withholding would send a cascade's rows to its costly model.
        return super().operations() if self.spec.unsure_below is None else set()

    def _error(self, key: str, problem: str) -> LabError:
        return refusal(f"[candidates.{self.name}] {key}", problem)


def _drawing_on(deciding: Answer, consulted: Sequence[Answer], waits: Waits) -> Answer:
    if waits:
        return Answer.pending(waits)
    return deciding._replace(calls=tuple(call for answer in consulted for call in answer.calls))


def _blend(answers: Sequence[Answer], weights: list[float]) -> Answer:
    """Take the weighted geometric mean of the members' probabilities.

    A rule that abstains still leans some way, and that counts. Without it, the others' overconfidence on those few
    rows would set a calibrated threshold for all.
    """
    deciding = next((answer for answer in answers if answer.cause), Answer())
    if not deciding.cause and any(answer.value is not None for answer in answers):
        votes = [(a.probabilities, weight) for a, weight in zip(answers, weights, strict=True) if a.probabilities]
        if any(answer.value is not None and not answer.probabilities for answer in answers):
            deciding = Answer(cause=_NO_PROBABILITIES)
        else:
            total = sum(weight for _, weight in votes)
            pooled = {
                name: math.prod(max(p.get(name, 0), LEAST_PROBABILITY) ** (weight / total) for p, weight in votes)
                for name in dict.fromkeys(name for shares, _ in votes for name in shares)
            }
            deciding = Answer(top_option(pooled), normalised(pooled))
    return _drawing_on(deciding, answers, waits_of(answers))


def _if_likely_enough(preferred: str, threshold: float, answer: Answer) -> Answer:
    if answer.cause or answer.value == preferred:
        return answer
    if answer.probabilities is None:
        return answer if answer.value is None else answer._replace(value=None, cause=_NO_PROBABILITIES)
    return answer._replace(value=preferred) if answer.probabilities.get(preferred, 0.0) >= threshold else answer
