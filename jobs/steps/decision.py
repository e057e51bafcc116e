"""A Decision's training step: its rows once leaks are left out, its key, and what came of it."""

from typing import TYPE_CHECKING

from gatelab.backends.local.decisions.manifest import Manifest
from gatelab.backends.machine.artifacts import made_artifact, require_intact
from gatelab.backends.machine.weights import local_weights
from gatelab.backends.models import DecisionModel
from gatelab.backends.protocol import Progress
from gatelab.jobs.plan.leaks import fit_for_training
from gatelab.jobs.steps.fits import Fit
from gatelab.jobs.steps.training import Training
from gatelab.jobs.steps.training_report import TrainingReport, link_report, reasons_counted
from gatelab.store.content import digest, fold
from gatelab.store.data.rows import Row, with_option_targets
from gatelab.store.errors import suggest
from gatelab.store.lab.fields import split_source
from gatelab.store.lab.references import refusal
from gatelab.store.lab.training import DecisionTable, EncoderSettings, TwoStage, Words
from gatelab.store.lab.variation import Varied

if TYPE_CHECKING:
    from gatelab.jobs.plan.experiment import Experiment


class DecisionTraining(Training):
    spec: DecisionTable

    def __init__(self, experiment: Experiment, fit: Fit, spec: DecisionTable) -> None:
        super().__init__(experiment, fit, spec)
        self.options = experiment.snapshot.options[spec.choice]
        self.base = None if isinstance(spec, Words) or not spec.base else experiment.snapshot.weights[spec.base]
        self.needs_card = self.base is not None
        self.reads_options = isinstance(spec, EncoderSettings) and spec.reads_options and self.base is not None
        self.examples: list[tuple[str, str]] = []
        self.model: DecisionModel | None = None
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
        self.waits = waits if self.model else experiment.book.train(self._work(), waits)

    def _require_sound_stages(self) -> None:
        names = [option.name for option in self.options]
        for option in self.spec.first if isinstance(self.spec, TwoStage) else ():
            if option not in names:
                raise refusal(f"[train.{self.name}] first", f"{option!r} is not an option. {suggest(option, names)}")

    def _examples(self, rows: list[Row]) -> list[tuple[str, str]]:
        self.rows, self.left_out = fit_for_training(self._experiment, self.spec.data, rows)
        examples = sorted((row.input, row.target) for row in self.rows)
        if len({fold(target) for _, target in examples}) < 2:
            why = reasons_counted(self.left_out)
            raise refusal(
                f"[train.{self.name}]",
                f"training needs rows of two options, and {self.spec.data} leaves {len(examples)} rows of "
                f"{len({target for _, target in examples})} ({len(rows)} rows{why and f', {why}'}). "
                "Give it more labelled rows.",
            )
        return examples

    def _content_of_one_fit(self) -> str:
        if not self._experiment.lab.derived(split_source(self.spec.data)[0]):
            return digest("trained", self._recipe, self.examples)
        declared = self._experiment.declared_rows(self.spec.data) + self.table_rows
        usable, _ = fit_for_training(self._experiment, self.spec.data, declared, needs_target=False)
        rows = sorted((row.input, fold(row.target)) for row in usable)
        return digest("trained", self._recipe, self._experiment.rows_content(self.spec.data), rows)

    def _run(self, progress: Progress) -> None:
        from gatelab.backends.local.decisions.step import fitting_step

        # Two tables with one recipe share a folder.
        with made_artifact(self.folder, self._remember) as folder:
            if folder:
                step = fitting_step(self.spec, self.base, self.options, self.examples)
                self._run_step(step, folder, progress)

    def report(self) -> TrainingReport:
        links = [link_report(link) for link in self.model.manifest.links] if self.model else []
        return self._report((option.name for option in self.options), links)
