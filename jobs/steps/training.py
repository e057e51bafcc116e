"""A Decision's training step: its rows once leaks are left out, its key, and what came of it."""

from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gatelab.backends.local.decisions.manifest import Link, Manifest
from gatelab.backends.machine.artifacts import made_artifact, require_intact
from gatelab.backends.machine.weights import local_weights
from gatelab.backends.models import DecisionModel
from gatelab.backends.protocol import Progress
from gatelab.jobs.plan.book import Work
from gatelab.jobs.plan.leaks import fit_for_training
from gatelab.jobs.stats.intervals import wilson
from gatelab.jobs.steps.fits import Fit
from gatelab.store.content import digest, fold
from gatelab.store.data.rows import Row, with_option_targets
from gatelab.store.db.connection import remember
from gatelab.store.errors import suggest
from gatelab.store.lab.fields import split_source
from gatelab.store.lab.references import refusal
from gatelab.store.lab.schema import Lab
from gatelab.store.lab.training import DecisionTraining, EncoderSettings, TwoStage, Words
from gatelab.store.lab.variation import Varied

if TYPE_CHECKING:
    from gatelab.backends.elsewhere.steps import Step
    from gatelab.jobs.plan.experiment import Experiment
    from gatelab.jobs.steps.lora import LoraTraining


@dataclass
class LinkReport:
    link: str
    rows: int
    fit: float
    majority: float
    learned: bool
    rows_cut: int
    layers_trained: int | None
    memory_estimate: int | None
    memory_peak: int | None


@dataclass
class LoraReport:
    too_long: list[str]
    """Where the rows are that were left out for it."""
    tokens: int
    completion_tokens: int
    losses: list[float]
    loss_by_epoch: list[float]
    dtype: str
    gradient_checkpointing: bool
    memory_peak: int
    seconds: float


@dataclass
class ArmReport:
    name: str
    settings: dict[str, Any]
    value: float | None
    low: float | None
    high: float | None
    unscored: int


@dataclass
class SweepReport:
    metric: str
    rows: int
    chosen: str | None
    arms: list[ArmReport]


@dataclass
class TrainingReport:
    name: str
    kind: str
    rows: int
    left_out: dict[str, int]
    unlearned_options: list[str]
    links: list[LinkReport]
    failed_fit: bool
    folder: str
    lora: LoraReport | None = None
    sweep: SweepReport | None = None
    other_seeds: list["TrainingReport"] = field(default_factory=list)


def training_work(experiment: "Experiment", training: "Training | LoraTraining") -> Work:
    spec, reads = training.spec, [training.base] if training.base else []

    def task(progress: Progress) -> None:
        report = training.report()
        left_out = ", ".join(f"{count} {reason}" for reason, count in report.left_out.items() if count) or "none"
        print(f"Training {training.fit.label} on {report.rows} rows. Left out: {left_out}.")
        progress(0, 1, "loading")
        training.run(progress)

    own_torch = not (spec.image or spec.python)
    needs_card = bool(reads) and not experiment.lab.cluster_for(spec)
    return Work("train", training.fit.label, needs_card, reads=reads, uses_torch=own_torch, task=task)


def run_training_step(
    lab: Lab, training: "Training | LoraTraining", step: "Step", out: Path, progress: Progress
) -> None:
    if cluster := lab.cluster_for(training.spec):
        from gatelab.backends.cluster.remote import run_on_cluster

        # The node downloads a hub model itself.
        reads = [Path(base.location)] if (base := training.base) and not base.on_hub else []
        run_on_cluster(replace(step, reads=reads), cluster, bool(base), out, progress)
    else:
        from gatelab.backends.elsewhere.steps import run_step

        run_step(step, training.spec, out, progress)


class Training:
    def __init__(self, experiment: "Experiment", fit: Fit, spec: DecisionTraining) -> None:
        self.name, self.fit, self.spec = fit.name, fit, spec
        self.options = experiment.snapshot.options[spec.choice]
        self.base = None if isinstance(spec, Words) or not spec.base else experiment.snapshot.weights[spec.base]
        self.needs_card = self.base is not None
        self.reads_options = isinstance(spec, EncoderSettings) and spec.reads_options and self.base is not None
        self.rows: list[Row] = []
        self.examples: list[tuple[str, str]] = []
        self.left_out: dict[str, int] = {}
        self.model: DecisionModel | None = None
        self._experiment, self._remember = experiment, partial(remember, experiment.book.db)
        self._recipe = (
            spec.fingerprint("data", "choice", "base", "table", *Varied.model_fields),
            self.base and self.base.content,
            self.options,
        )
        listed = [
            Row(operation.name, text, operation.option, fold(operation.name), place=operation.place)
            for operation in experiment.snapshot.operations.get(fit.table, [])
            for text in operation.as_option().texts
        ]
        self.table_rows = with_option_targets(
            listed, [option.name for option in self.options], f"[choices.{spec.choice}]"
        )
        self._require_sound_stages()

        rows, waits = experiment.rows(spec.data, spec.choice)
        if not waits:
            self.examples = self._examples(rows + self.table_rows)
        self.folder = experiment.folder.artifact(digest(self._recipe, self.examples))
        if not (waits := waits | fit.waits) and self.folder.exists():
            require_intact(self.folder, self._remember)
            weights = local_weights(self.folder, self._remember)
            self.model = DecisionModel(fit.label, weights, Manifest.read(self.folder))
        self.waits = waits if self.model else experiment.book.train(training_work(experiment, self), waits)

    def _require_sound_stages(self) -> None:
        names = [option.name for option in self.options]
        for option in self.spec.first if isinstance(self.spec, TwoStage) else ():
            if option not in names:
                raise refusal(f"[train.{self.name}] first", f"{option!r} is not an option. {suggest(option, names)}")

    def _examples(self, rows: list[Row]) -> list[tuple[str, str]]:
        self.rows, self.left_out = fit_for_training(self._experiment, self.spec.data, rows)
        examples = sorted((row.input, row.target) for row in self.rows)
        if len({fold(target) for _, target in examples}) < 2:
            why = "".join(f", {count} {reason}" for reason, count in self.left_out.items() if count)
            raise refusal(
                f"[train.{self.name}]",
                f"training needs rows of two options, and {self.spec.data} leaves {len(examples)} rows of "
                f"{len({target for _, target in examples})} ({len(rows)} rows{why}). Give it more labelled rows.",
            )
        return examples

    @cached_property
    def content(self) -> str:
        """All that decides its training rows, known before a ledger is labelled."""
        if self.fit.content:
            return self.fit.content
        if not self._experiment.lab.derived(split_source(self.spec.data)[0]):
            return digest("trained", self._recipe, self.examples)
        declared = self._experiment.declared_rows(self.spec.data) + self.table_rows
        usable, _ = fit_for_training(self._experiment, self.spec.data, declared, needs_target=False)
        rows = sorted((row.input, fold(row.target)) for row in usable)
        return digest("trained", self._recipe, self._experiment.rows_content(self.spec.data), rows)

    def seen_texts(self) -> list[str]:
        return [*(text for row in self.rows for text in row.exposes), *self.fit.seen_texts()]

    def run(self, progress: Progress) -> None:
        from gatelab.backends.local.decisions.step import fitting_step

        # Two tables with one recipe share a folder.
        with made_artifact(self.folder, self._remember) as folder:
            if folder:
                step = fitting_step(self.spec, self.base, self.options, self.examples)
                run_training_step(self._experiment.lab, self, step, folder, progress)

    def report(self) -> TrainingReport:
        links = [link_report(link) for link in self.model.manifest.links] if self.model else []
        taught = {target for _, target in self.examples}
        return TrainingReport(
            name=self.name,
            kind=self.spec.kind,
            rows=len(self.examples),
            left_out=self.left_out,
            unlearned_options=[option.name for option in self.options if taught and option.name not in taught],
            links=links,
            failed_fit=not all(link.learned for link in links),
            folder=str(self.folder.relative_to(self._experiment.folder.root)),
            sweep=self.fit.sweep.report() if self.fit.sweep else None,
        )


def link_report(link: Link) -> LinkReport:
    fit, majority = link.correct / link.rows, link.majority / link.rows
    learned = fit == 1 or wilson(fit, link.rows).low > majority
    extras = link.model_dump(include={"rows_cut", "layers_trained", "memory_estimate", "memory_peak"})
    return LinkReport(link.label, link.rows, fit, majority, learned, **extras)
