"""A gate's entrants, its criteria, and what is in service."""

from collections.abc import Container
from dataclasses import replace
from functools import cached_property

from gatelab.jobs.candidates.compose import Composition
from gatelab.jobs.candidates.recorded import KeptCandidate, RecordedCandidate
from gatelab.jobs.plan.experiment import Experiment
from gatelab.jobs.scoring.calibration import calibration
from gatelab.jobs.scoring.card import CalibrationCard
from gatelab.jobs.scoring.entrant import Entrant, tested_rows
from gatelab.jobs.scoring.findings import hopeless
from gatelab.jobs.scoring.suites import suite_rows, tag_of
from gatelab.store.content import digest, fold
from gatelab.store.data.rows import Row
from gatelab.store.errors import LabError, suggest
from gatelab.store.lab.criteria import JUDGED, PER_OPTION, Criterion, MetricName
from gatelab.store.lab.gates import ChoiceSuite
from gatelab.store.lab.references import has_recorded_judge, primary_metric, refusal
from gatelab.store.lab.written import WrittenSuite


def rows_digest(experiment: Experiment, suite: str) -> str:
    return digest(sorted(row.input for row in experiment.declared_rows(experiment.lab.suites[suite].data)))


def with_option_spelt(experiment: Experiment, metric: MetricName, place: str) -> MetricName:
    suite = experiment.lab.suites.get(metric.suite)
    if metric.option is None or metric.is_pattern or not suite:
        return metric
    if not isinstance(suite, ChoiceSuite) or metric.base not in PER_OPTION:
        column, _, tag = metric.option.partition(".")
        tags = sorted({tag_of(row, column) for row in experiment.declared_rows(suite.data)})
        if fold(tag) in tags:
            return replace(metric, option=f"{column}.{fold(tag)}")
        raise refusal(place, f"in {metric}, no row's {column} is {tag!r}. {suggest(tag, tags)}")
    names = experiment.question(suite.choice).names
    if option := next((name for name in names if fold(name) == fold(metric.option or "")), None):
        return replace(metric, option=option)
    problem = f"in {metric}, {metric.option!r} is not an option. {suggest(metric.option or '', names)}"
    raise refusal(place, problem)


class Contest:
    def __init__(self, experiment: Experiment, gate: str, stopped: Container[str] = ()) -> None:
        self.experiment = experiment
        self.gate = gate
        self.spec = spec = experiment.lab.gates[gate]
        self.written_criteria = [self._spelt(Criterion.parse(text)) for text in spec.criteria]
        primary = primary_metric(experiment.lab, spec)
        self.primary = primary and with_option_spelt(experiment, primary, f"[gates.{gate}]")
        self.entrants = {
            name: Entrant(
                experiment,
                experiment.candidate(name),
                [suite for suite in spec.suites if suite not in spec.excused(name)],
                benches=spec.benches,
                opponent=experiment.candidate(opponent) if (opponent := spec.opponent(name)) else None,
                other_seeds=[each.candidate(name) for each in experiment.reseeded(name)],
                stopped=name in stopped,
            )
            for name in spec.entrants
        }
        self.control = self.entrants[spec.control] if spec.control else None
        self._refuse_calibration_on_its_rows()
        self.promoted = experiment.snapshot.incumbents.get(gate)
        self.incumbent_problem = "the copy that was kept is gone"
        self.has_recorded_judge = any(has_recorded_judge(experiment.lab, suite) for suite in spec.suites)
        self.incumbent = self._incumbent()
        judged = [each for name in spec.candidates for each in (self.entrants[name], self.opponent(name))]
        if self.has_recorded_judge and self.incumbent not in judged:
            self.incumbent, self.incumbent_problem = None, "the recorded judge never saw its answers"
        self.bouts = self._bouts_with_the_incumbent()
        written = [suite for name in spec.suites if isinstance(suite := experiment.lab.suites[name], WrittenSuite)]
        self.calibrations = {name: calibration(experiment, name) for suite in written for name in suite.calibrations}

    def opponent(self, name: str) -> Entrant | None:
        return self.entrants.get(self.spec.opponent(name) or "")

    def _bouts_with_the_incumbent(self) -> list[Entrant]:
        """A win rate against one opponent says nothing of another."""
        if not (self.incumbent and self.primary and self.primary.base == "win_rate"):
            return []
        suite = self.primary.suite
        rivals = [entrant for name, entrant in self.entrants.items() if self.spec.is_challenger(name)]
        return [e.bout(self.incumbent, suite) for e in rivals if e is not self.incumbent and suite in e.sittings]

    def calibrations_of(self, metric: MetricName) -> list[CalibrationCard] | None:
        """Return those of the judge that the metric rests on, or None if it rests on none."""
        suite = self.experiment.lab.suites.get(metric.suite)
        if not isinstance(suite, WrittenSuite) or not suite.judge or metric.base not in JUDGED:
            return None
        return [self.calibrations[name].card() for name in suite.calibrations]

    def _spelt(self, criterion: Criterion) -> Criterion:
        return replace(criterion, metric=with_option_spelt(self.experiment, criterion.metric, f"[gates.{self.gate}]"))

    @cached_property
    def criteria(self) -> list[Criterion]:
        """With each `*` spelt out as the options, or the tags, that have rows."""
        criteria = []
        for criterion in self.written_criteria:
            metric = criterion.metric
            rows = suite_rows(self.experiment, metric.suite).rows if metric.is_pattern else []
            column = (metric.option or "").rpartition(".")[0]
            targets = {f"{column}.{tag_of(row, column)}" if column else row.target for row in rows} - {""}
            options = sorted(targets) if targets else [metric.option]
            criteria += [replace(criterion, metric=replace(metric, option=option)) for option in options]
        return criteria

    def _refuse_calibration_on_its_rows(self) -> None:
        parts = {part for entrant in self.entrants.values() for part in entrant.candidate.whole()}
        for part in parts:
            if isinstance(part, Composition) and part.spec.calibrate:
                tested = {(row.place, row.input) for row in tested_rows(self.experiment, self.spec.suites)}
                if any((row.place, row.input) in tested for row in self.experiment.declared_rows(part.spec.calibrate)):
                    raise refusal(
                        f"[candidates.{part.name}] calibrate",
                        f"[gates.{self.gate}] scores rows of {part.spec.calibrate}. Calibrate on dev rows.",
                    )

    def _incumbent(self) -> Entrant | None:
        """Return what is in service: at first the control. None if that is nothing, or can no longer be run."""
        if not self.promoted:
            return self.control
        if same := next((e for e in self.entrants.values() if e.content == self.promoted.content), None):
            return same
        if not self.promoted.snapshot:
            return None
        then = Experiment(self.promoted.snapshot, self.experiment.folder, self.experiment.book)
        try:
            candidate = then.candidate(self.promoted.candidate)
            current = {part.name: part for entrant in self.entrants.values() for part in entrant.candidate.whole()}
            for part in candidate.whole():
                if isinstance(part, KeptCandidate) and isinstance(
                    same_name := current.get(part.name), RecordedCandidate
                ):
                    part.catch_up(same_name, self.declared_rows)
            return Entrant(self.experiment, candidate, self.spec.suites)
        except LabError as error:  # the gate has been amended beyond what it can answer
            self.incumbent_problem = str(error).partition(". ")[0]
            return None

    @property
    def declared_rows(self) -> list[Row]:
        sources = [self.experiment.lab.suites[suite].data for suite in self.spec.suites]
        return [row for source in sources for row in self.experiment.declared_rows(source)]

    @property
    def complete(self) -> bool:
        entrants = *self.entrants.values(), self.incumbent, *self.bouts
        return all(e.complete for e in entrants if e) and not any(c.waits for c in self.calibrations.values())

    @cached_property
    def rows(self) -> str:
        """Names the rows on which promotion is decided."""
        return rows_digest(self.experiment, self.primary.suite if self.primary else self.spec.suites[0])


def contest(experiment: Experiment, gate: str) -> Contest:
    def held() -> Contest:
        if not experiment.snapshot.fail_fast:
            return Contest(experiment, gate)
        all_stopped = Contest(experiment, gate, experiment.lab.gates[gate].entrants)
        return Contest(experiment, gate, hopeless(all_stopped))

    return experiment.once(("contest", gate), held)
