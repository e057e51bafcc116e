"""Chooses among the arms of a sweep, on a dev suite."""

from functools import cached_property

from gatelab.jobs.plan.book import NOTHING
from gatelab.jobs.plan.experiment import Experiment
from gatelab.jobs.scoring import verdicts
from gatelab.jobs.scoring.card import Figure
from gatelab.jobs.scoring.contest import rows_digest, with_option_spelt
from gatelab.jobs.scoring.locks import suite_definition
from gatelab.jobs.scoring.metrics import measure
from gatelab.jobs.scoring.suites import Sitting, answer_rows, suite_rows
from gatelab.jobs.steps.training_report import ArmReport, SweepReport
from gatelab.store.content import digest
from gatelab.store.data.resemblance import remembered_resembling
from gatelab.store.db.runs import record_look
from gatelab.store.lab.criteria import MetricName
from gatelab.store.lab.references import refusal


class Sweep:
    def __init__(self, experiment: Experiment, name: str) -> None:
        spec = experiment.lab.train[name]
        self._experiment, self._name, self._arms = experiment, name, spec.arms(name)
        self._metric = MetricName.parse(spec.select or "")
        self._metric = with_option_spelt(experiment, self._metric, f"[train.{name}] select")
        self._source = experiment.lab.suites[self._metric.suite].data
        # A dev row that is like one of a gate's would let that row choose.
        usable = {row.id for row in experiment.rows_to_fit_on(self._source).rows}
        rows, waits = suite_rows(experiment, self._metric.suite)
        rows = [row for row in rows if row.id in usable]
        # One that an arm was trained on would reward the arm that overfits most.
        seen = list(dict.fromkeys(text for arm in self._arms for text in experiment.candidate(arm).seen_texts()))
        taught = set(remembered_resembling(experiment.book.db, [row.known_by[0] for row in rows], seen))
        self.rows = [row for index, row in enumerate(rows) if index not in taught]
        if not self.rows:
            problem = f"every row of {self._source} is like a training row or a held-out one. Use dev rows."
            raise refusal(f"[train.{name}] select", problem)
        self._sittings = {
            arm: answer_rows(experiment, experiment.candidate(arm), self._metric.suite, self.rows, waits, None)
            for arm in self._arms
        }
        self.waits = NOTHING.union(*(sitting.waits for sitting in self._sittings.values()))

    @cached_property
    def _figures(self) -> dict[str, Figure]:
        return {} if self.waits else {arm: self._figure(sitting) for arm, sitting in self._sittings.items()}

    def _figure(self, sitting: Sitting) -> Figure:
        samples = measure(sitting).get(self._metric.within_suite)
        if not samples or not samples[0].n:
            raise refusal(f"[train.{self._name}] select", f"no row measures {self._metric}. Choose by another metric.")
        return verdicts.figure(self._metric, samples)

    @cached_property
    def chosen(self) -> str:
        """Of equals, the first. Until all are scored, the first stands in."""
        if self._figures and all(figure.unscored == figure.n for figure in self._figures.values()):
            sitting = next(iter(self._sittings.values()))
            cause = next(answer.cause for answer in (*sitting.every_answer, *(sitting.marks or ())) if answer.cause)
            raise refusal(
                f"[train.{self._name}] select", f"no answer of any arm was scored ({cause}). Mend that first."
            )
        sign = 1 if self._metric.higher_is_better else -1
        return max(self._arms, key=lambda arm: sign * (self._figures[arm].value or 0) if self._figures else 0)

    @cached_property
    def content(self) -> str:
        experiment = self._experiment
        arms = [experiment.candidate(arm).content([]) for arm in self._arms]
        dev = suite_definition(experiment, self._metric.suite), experiment.content_to_fit_on(self._source)
        return digest(arms, self._metric.within_suite, dev)

    def record_looks(self) -> None:
        """Should a gate ever score these rows, Holm's correction counts the arms."""
        experiment, rows = self._experiment, rows_digest(self._experiment, self._metric.suite)
        for arm in self._arms:
            content = digest(experiment.candidate(arm).content([]))
            record_look(experiment.book.db, rows, content, arm)

    def report(self) -> SweepReport:
        arms = [
            ArmReport(arm, self._arms[arm], figure.value, figure.low, figure.high, figure.unscored)
            for arm, figure in self._figures.items()
        ]
        return SweepReport(str(self._metric), len(self.rows), None if self.waits else self.chosen, arms)
