"""A gate's entrants, and their answers to its suites."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import product

from gatelab.jobs.candidates.base import Candidate
from gatelab.jobs.candidates.compose import Composition
from gatelab.jobs.candidates.prompted import PromptedCandidate
from gatelab.jobs.candidates.recorded import KeptCandidate, RecordedCandidate
from gatelab.jobs.plan.experiment import Experiment
from gatelab.jobs.scoring.calibration import calibration
from gatelab.jobs.scoring.card import CalibrationCard
from gatelab.jobs.scoring.metrics import blind_read, measure
from gatelab.jobs.scoring.samples import Even, Repeats, Sample
from gatelab.jobs.scoring.suites import sit, suite_rows, tag_of
from gatelab.jobs.steps.benches import Timed
from gatelab.jobs.steps.lora import LoraTraining
from gatelab.jobs.steps.training import Training
from gatelab.store.content import digest, fold
from gatelab.store.data.resemblance import remembered_resembling
from gatelab.store.data.rows import Row
from gatelab.store.errors import LabError, suggest
from gatelab.store.lab.criteria import JUDGED, METRICS, OUTCOMES, PER_OPTION, Criterion, MetricName
from gatelab.store.lab.generative import WrittenSuite
from gatelab.store.lab.references import primary_metric, refusal
from gatelab.store.lab.schema import ChoiceSuite


class Entrant:
    def __init__(
        self,
        experiment: Experiment,
        candidate: Candidate,
        suites: list[str],
        limit: int | None = None,
        benches: Sequence[str] = (),
        opponent: Candidate | None = None,
    ) -> None:
        self.candidate, self.opponent = candidate, opponent
        self.sittings = {suite: sit(experiment, candidate, suite, limit, opponent) for suite in suites}
        self.timed = {
            bench: Timed(experiment.book, candidate.model, experiment.lab.benches[bench], experiment.snapshot.machine)
            for bench in benches
            if isinstance(candidate, PromptedCandidate)
        }
        self.complete = not any(sitting.waits for sitting in self.sittings.values())
        self.complete &= not any(timed.waits for timed in self.timed.values())
        self._benches = benches
        self._experiment = experiment

    @cached_property
    def samples(self) -> dict[MetricName, list[Sample]]:
        samples = {
            MetricName.parse(f"{suite}.{name}"): list(samples)
            for suite, sitting in self.sittings.items()
            for name, samples in measure(sitting).items()
        }
        for suite, sitting in self.sittings.items():
            if isinstance(sitting.spec, WrittenSuite):
                samples[MetricName(suite, "read")] = blind_read(self._experiment, sitting, sitting.spec)
        for bench, name in product(self._benches, METRICS["bench"]):
            figures = self.timed[bench].figures[name] if self.timed else []
            samples[MetricName(bench, name)] = [Repeats(figures, exact=name.endswith("_gb"))]
        return samples

    def against(self, other: "Entrant", metric: MetricName) -> tuple[list[Sample], list[Sample]] | None:
        """Return its samples and the other's, or None if they cannot be compared on this metric."""
        if metric.base in OUTCOMES or metric.suite not in (*self.sittings, *self._benches):
            return None
        if metric.base != "win_rate":
            both = metric in self.samples and metric in other.samples
            return (self.samples[metric], other.samples[metric]) if both else None
        own = self if other.candidate is self.opponent else self.bout(other, metric.suite)
        return (own.samples[metric], [Even()]) if own.complete and metric in own.samples else None

    def bout(self, other: "Entrant", suite: str) -> "Entrant":
        return Entrant(self._experiment, self.candidate, [suite], opponent=other.candidate)

    @cached_property
    def content(self) -> str:
        return digest(self.candidate.content(tested_rows(self._experiment, list(self.sittings))))

    @property
    def trainings(self) -> list[Training | LoraTraining]:
        return list(dict.fromkeys(part.training for part in self.candidate.whole() if part.training))

    @property
    def failed_fit(self) -> bool:
        return any(training.report().failed_fit for training in self.trainings)

    def rows_seen(self) -> list[str]:
        """Say, for each suite that has any, which rows it was fitted on or has as examples, or nearly."""
        seen, findings = self.candidate.seen_texts(), []
        for suite, sitting in self.sittings.items():
            rows, waits = suite_rows(self._experiment, suite)
            if sitting.spec.in_sample or waits:
                continue
            if found := remembered_resembling(self._experiment.book.db, [row.essence for row in rows], seen):
                findings.append(
                    f"it was trained on, or has as examples, {len(found)} of the rows of {suite}, such as "
                    f"{rows[found[0]].place}. Take those, and their near-repeats, out of what it learns from"
                )
        return findings


def tested_rows(experiment: Experiment, suites: list[str]) -> list[Row]:
    """Return the rows of those suites that are not in-sample, as they are before any labelling."""
    specs = [experiment.lab.suites[suite] for suite in sorted(suites)]
    return [row for spec in specs if not spec.in_sample for row in experiment.declared_rows(spec.data)]


def rows_digest(experiment: Experiment, suite: str) -> str:
    return digest(sorted(row.input for row in experiment.declared_rows(experiment.lab.suites[suite].data)))


class Contest:
    def __init__(self, experiment: Experiment, gate: str) -> None:
        self.experiment = experiment
        self.gate = gate
        self.spec = spec = experiment.lab.gates[gate]
        self.written_criteria = [self._spelt(Criterion.parse(text)) for text in spec.criteria]
        primary = primary_metric(experiment.lab, spec)
        self.primary = primary and self._with_option_spelt(primary)
        self.entrants = {
            name: Entrant(
                experiment,
                experiment.candidate(name),
                [suite for suite in spec.suites if suite not in spec.excused(name)],
                benches=spec.benches,
                opponent=experiment.candidate(opponent) if (opponent := spec.opponent(name)) else None,
            )
            for name in spec.entrants
        }
        self.control = self.entrants[spec.control] if spec.control else None
        self._refuse_calibration_on_its_rows()
        self.promoted = experiment.snapshot.incumbents.get(gate)
        self.incumbent_problem = "the copy that was kept is gone"
        self.incumbent = self._incumbent()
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

    def _with_option_spelt(self, metric: MetricName) -> MetricName:
        suite = self.experiment.lab.suites.get(metric.suite)
        if metric.option is None or metric.is_pattern or not suite:
            return metric
        if not isinstance(suite, ChoiceSuite) or metric.base not in PER_OPTION:
            column, _, tag = metric.option.partition(".")
            tags = sorted({tag_of(row, column) for row in self.experiment.declared_rows(suite.data)})
            if fold(tag) in tags:
                return replace(metric, option=f"{column}.{fold(tag)}")
            raise refusal(f"[gates.{self.gate}]", f"in {metric}, no row's {column} is {tag!r}. {suggest(tag, tags)}")
        names = self.experiment.question(suite.choice).names
        if option := next((name for name in names if fold(name) == fold(metric.option or "")), None):
            return replace(metric, option=option)
        problem = f"in {metric}, {metric.option!r} is not an option. {suggest(metric.option or '', names)}"
        raise refusal(f"[gates.{self.gate}]", problem)

    def _spelt(self, criterion: Criterion) -> Criterion:
        return replace(criterion, metric=self._with_option_spelt(criterion.metric))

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
    return experiment.once(("contest", gate), lambda: Contest(experiment, gate))
