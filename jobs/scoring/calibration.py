"""A judge against people's labels."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean

from gatelab.backends.replies import named_option
from gatelab.jobs.plan.book import Answer, waits_of
from gatelab.jobs.plan.experiment import Experiment
from gatelab.jobs.scoring.card import CalibrationCard
from gatelab.jobs.scoring.judges import GRADES, SPLIT, TIE, Judge, Pair, side
from gatelab.jobs.stats.agreement import cohen_kappa, kappa_floor
from gatelab.jobs.stats.intervals import share_interval
from gatelab.store.content import digest
from gatelab.store.data.rows import Row, groups_of
from gatelab.store.errors import LabError


class Calibration:
    def __init__(self, experiment: Experiment, name: str) -> None:
        self.name = name
        self.spec = spec = experiment.lab.calibrations[name]
        self.judge = Judge(experiment, spec, spec.kind)
        self.rows = experiment.declared_rows(spec.data)
        self._place = f"[calibrations.{name}]"
        self._labels = list(map(self._label, self.rows))
        self._texts = [[row.cell(column, self._place) for row in self.rows] for column in spec.answers]
        answers = [list(map(Answer, texts)) for texts in self._texts]
        self._pairs: list[Pair] = self.judge.compare(self.rows, *answers) if spec.kind == "pairwise" else []
        self.verdicts = [pair.verdict for pair in self._pairs] or self.judge.grade(self.rows, answers[0])
        self.waits = waits_of(self.verdicts)

    def _label(self, row: Row) -> str:
        written, pairwise = row.cell(self.spec.label, self._place), self.spec.kind == "pairwise"
        if label := side(written, self.spec.answers) if pairwise else named_option(written, GRADES):
            return label
        valid = "A, B or tie; 1, 2 or 0; or an answer's column" if pairwise else "match, partial or miss"
        raise LabError(f"{row.place}: {self._place} cannot read the label {written[:60]!r}. Write {valid}.")

    @property
    def content(self) -> str:
        said = [(row.whole_prompt, row.target, row.group) for row in self.rows]
        cases = sorted(zip(said, self._labels, *self._texts, strict=True))
        return digest(cases, self.judge.rubric, self.spec.reasoning, self.judge.candidate.content(self.rows))

    def card(self) -> CalibrationCard:
        """A split verdict is a tie, as in a gate. One that is unscored disagrees."""
        said = [TIE if verdict.value == SPLIT else verdict.value for verdict in self.verdicts]
        agreed = self._agreed(said)
        interval = share_interval(agreed, groups_of(self.rows))
        positions = self._pairs if self.judge.sees_position else []
        floor = kappa_floor(said, self._labels, interval.low)
        return CalibrationCard(
            name=self.name,
            judge=self.spec.judge,
            kind=self.spec.kind,
            rows=len(said),
            unscored=dict(Counter(verdict.cause for verdict in self.verdicts if verdict.cause)),
            agreement=fmean(agreed),
            agreement_low=interval.low,
            agreement_high=interval.high,
            agreement_by_position=[fmean(self._agreed([v.value for v in own])) for own in zip(*positions, strict=True)],
            consistency=fmean([p.verdict.value not in (None, SPLIT) for p in positions]) if positions else None,
            kappa=cohen_kappa(said, self._labels),
            kappa_low=floor,
            counts=floor is not None and floor > 0,
        )

    def _agreed(self, said: Sequence[str | None]) -> list[bool]:
        return [value == label for value, label in zip(said, self._labels, strict=True)]


def calibration(experiment: Experiment, name: str) -> Calibration:
    return experiment.once(("calibration", name), lambda: Calibration(experiment, name))
