"""A candidate in a gate: its answers to the suites, under each of its seeds."""

from collections.abc import Sequence
from functools import cached_property
from itertools import product

from gatelab.jobs.candidates.base import Candidate
from gatelab.jobs.candidates.prompted import PromptedCandidate
from gatelab.jobs.plan.experiment import Experiment
from gatelab.jobs.scoring.identity import Identity
from gatelab.jobs.scoring.metrics import blind_read, measure
from gatelab.jobs.scoring.samples import Even, Repeats, Sample
from gatelab.jobs.scoring.suites import STOPPED, Sitting, sit, suite_rows
from gatelab.jobs.steps.benches import Timed
from gatelab.jobs.steps.training import Training
from gatelab.store.data.resemblance import remembered_resembling
from gatelab.store.data.rows import Row
from gatelab.store.lab.criteria import METRICS, OUTCOMES, MetricName
from gatelab.store.lab.written import WrittenSuite

Pairing = tuple[list[Sample], list[Sample]]


class Entrant:
    def __init__(
        self,
        experiment: Experiment,
        candidate: Candidate,
        suites: list[str],
        limit: int | None = None,
        benches: Sequence[str] = (),
        opponent: Candidate | None = None,
        other_seeds: Sequence[Candidate] = (),
        stopped: bool = False,
    ) -> None:
        self.candidate, self.opponent = candidate, opponent
        self.sittings = {suite: sit(experiment, candidate, suite, limit, opponent, stopped) for suite in suites}
        self.timed = {
            bench: Timed(experiment.book, candidate.model, experiment.lab.benches[bench], experiment.snapshot.machine)
            for bench in benches
            if isinstance(candidate, PromptedCandidate)
        }
        self.complete = not any(sitting.waits for sitting in self.sittings.values())
        self.complete &= not any(timed.waits for timed in self.timed.values())
        others = (Entrant(experiment, other, suites, limit, (), opponent, stopped=stopped) for other in other_seeds)
        self.seeds = [self, *others]
        """The first is the one that would go into service."""
        self.complete = all(each.complete for each in self.seeds)
        self._benches = benches
        self._experiment = experiment
        self._stopped = stopped

    @cached_property
    def cut_short(self) -> bool:
        answers = (answer for each in self.every_sitting for answer in (*each.every_answer, *(each.marks or ())))
        return self._stopped and any(answer.cause == STOPPED for answer in answers)

    @cached_property
    def samples(self) -> dict[MetricName, list[Sample]]:
        """One for each seed and order. Figures and verdicts take the worst."""
        return {metric: [sample for own in self.by_seed(metric) for sample in own] for metric in self._own_samples}

    def by_seed(self, metric: MetricName) -> list[list[Sample]]:
        # A person reads, and a bench times, only what would go into service.
        seeds = self.seeds[:1] if metric.base == "read" else self.seeds
        return [each._own_samples[metric] for each in seeds if metric in each._own_samples]

    @cached_property
    def _own_samples(self) -> dict[MetricName, list[Sample]]:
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

    def against(self, other: Entrant, metric: MetricName, in_service: bool = False) -> list[Pairing]:
        """Return its samples and the other's for each pair of their seeds, if they can be compared on this metric.

        Of what was promoted, only the first seed is in service.
        """
        if metric.base in OUTCOMES or metric.suite not in (*self.sittings, *self._benches):
            return []
        if metric.base != "win_rate":
            return list(product(self.by_seed(metric), other.by_seed(metric)[: 1 if in_service else None]))
        own = self if other.candidate is self.opponent else self.bout(other, metric.suite)
        # Its own sittings may be whole though a bout with another was never judged.
        whole = own.complete and (own is self or not own.cut_short)
        return [(samples, [Even()]) for samples in own.by_seed(metric)] if whole else []

    def bout(self, other: Entrant, suite: str) -> Entrant:
        others = [each.candidate for each in self.seeds[1:]]
        return Entrant(self._experiment, self.candidate, [suite], None, (), other.candidate, others, self._stopped)

    @cached_property
    def identity(self) -> Identity:
        rows = tested_rows(self._experiment, list(self.sittings))
        return Identity(self._experiment, [each.candidate for each in self.seeds], rows, self.complete)

    @property
    def content(self) -> str:
        return self.identity.content

    @property
    def every_sitting(self) -> list[Sitting]:
        return [sitting for each in self.seeds for sitting in each.sittings.values()]

    @property
    def trainings(self) -> list[Training]:
        return list(
            dict.fromkeys(part.training for each in self.seeds for part in each.candidate.whole() if part.training)
        )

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
            texts = [(at, text) for at, row in enumerate(rows) for text in dict.fromkeys([row.input, *row.known_by])]
            alike = remembered_resembling(self._experiment.book.db, [text for _, text in texts], seen)
            if found := sorted({texts[index][0] for index in alike}):
                findings.append(
                    f"it was trained on, chosen on, or has as examples, {len(found)} of the rows of {suite}, such as "
                    f"{rows[found[0]].place}. Take those, and their near-repeats, out of what it learns from"
                )
        return findings


def tested_rows(experiment: Experiment, suites: list[str]) -> list[Row]:
    """Return the rows of those suites that are not in-sample, as they are before any labelling."""
    specs = [experiment.lab.suites[suite] for suite in sorted(suites)]
    return [row for spec in specs if not spec.in_sample for row in experiment.declared_rows(spec.data)]
