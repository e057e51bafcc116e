"""A LoRA's training step: its pairs once leaks are left out, its key, and what came of it."""

import shutil
from functools import cached_property
from itertools import batched
from statistics import mean
from typing import TYPE_CHECKING, cast

from gatelab.backends.local.decisions.manifest import Link
from gatelab.backends.local.lora.step import CHECKPOINT, Example, Job, Trained, train
from gatelab.backends.machine.artifacts import made_artifact, require_intact
from gatelab.backends.machine.weights import Weights, local_weights
from gatelab.backends.protocol import Progress
from gatelab.jobs.candidates.orders import in_orders
from gatelab.jobs.candidates.prompted import choice_wording
from gatelab.jobs.plan.book import NOTHING
from gatelab.jobs.plan.leaks import fit_for_training
from gatelab.jobs.plan.own_models import base_of
from gatelab.jobs.steps.fits import Fit
from gatelab.jobs.steps.progress import JobProgress
from gatelab.jobs.steps.training import Training
from gatelab.jobs.steps.training_report import LoraReport, TrainingReport, link_report, reasons_counted
from gatelab.store.content import digest, draw
from gatelab.store.data.rows import Row
from gatelab.store.lab.fields import split_source
from gatelab.store.lab.references import refusal
from gatelab.store.lab.training import Lora, LoraSettings

if TYPE_CHECKING:
    from gatelab.jobs.plan.experiment import Experiment


class LoraTraining(Training):
    spec: Lora
    base: Weights

    def __init__(self, experiment: Experiment, fit: Fit, spec: Lora) -> None:
        super().__init__(experiment, fit, spec)
        name = fit.name
        self.base = experiment.snapshot.weights[base_of(experiment.lab, name)]
        self._question = experiment.question(spec.choice) if spec.choice else None
        self._thinking = getattr(experiment.lab.model(name), "thinking", None)
        self._settings = LoraSettings(**spec.model_dump(include=set(LoraSettings.model_fields), exclude_defaults=True))
        asked = self._question and (self._question.text, self._question.options)
        self._recipe = "lora", self._settings.fingerprint("memory"), self.base.content, self._thinking, asked

        sources = {source: experiment.rows(source, spec.choice) for source in spec.data}
        self.waits = NOTHING.union(*(waits for _, waits in sources.values()))
        if not self.waits:
            self._take({source: rows for source, (rows, _) in sources.items()})
        self.waits |= fit.waits
        self.folder = experiment.folder.artifact(digest(self._recipe, self._examples))
        require_intact(self.folder, self._remember)
        self._trained = Trained.read(self.folder) if not self.waits and self.folder.exists() else None
        if not self._trained:
            self.waits = experiment.book.train(self._work(), self.waits, self.content)

    def _take(self, sources: dict[str, list[Row]]) -> None:
        for source, rows in sources.items():
            usable, left_out = fit_for_training(self._experiment, source, rows)
            self.rows += usable
            self.left_out |= {reason: self.left_out.get(reason, 0) + count for reason, count in left_out.items()}
        # The order of a file, or of its sources, changes nothing.
        self.rows.sort(key=lambda row: (row.input, row.target, row.earlier))
        if not self.rows:
            why = reasons_counted(self.left_out)
            raise refusal(
                f"[train.{self.name}]",
                f"{', '.join(sources)} leaves no row to train on ({why or 'none was kept'}). Give it more rows.",
            )

    @cached_property
    def _examples(self) -> list[Example]:
        orders = in_orders(self._question) if self._question else []
        examples = []
        for row in self.rows:
            (system, exchanges), text = row.chat, row.input
            if orders:  # each row in an order of its own, so that a position teaches nothing
                system, put = choice_wording(orders[int(draw("order", text) * len(orders))], system, False)
                text = put(text)
            examples.append(Example(system, exchanges, text, row.target))
        return examples

    def _content_of_one_fit(self) -> str:
        experiment, sources = self._experiment, []
        for source in self.spec.data:
            derived = experiment.lab.derived(split_source(source)[0])
            rows = experiment.declared_rows(source)
            usable, _ = fit_for_training(experiment, source, rows, needs_target=not derived)
            pairs = sorted((row.input, row.target, row.earlier) for row in usable)
            sources.append(digest(derived and experiment.rows_content(source), pairs))
        return digest(self._recipe, sorted(sources))

    @cached_property
    def weights(self) -> Weights:
        """Until it is trained they only stand in, so that what follows from them can be planned."""
        files = local_weights(self.folder, self._remember).content if self._trained else ""
        return Weights(str(self.folder), files or f"untrained {self.content}", on_hub=False, recipe=self.content)

    def _run(self, progress: Progress) -> None:
        from gatelab.backends.elsewhere.steps import OUR_LIBRARIES, TORCH_LIBRARIES, Step, within_reach

        checkpoints = self.folder.with_name(f"checkpoint-{self.folder.name}")
        checkpoint, saved = checkpoints / CHECKPOINT, [0]

        def report(done: int, total: int, note: str) -> None:
            saved.append(checkpoint.stat().st_mtime_ns if checkpoint.exists() else 0)
            kept = len(saved) > 2 and saved[-1] != saved[-2]
            cast(JobProgress, progress)(done, total, note, kept)

        with made_artifact(self.folder, self._remember) as folder:
            if folder:
                checkpoints.mkdir(exist_ok=True)
                base, reads = within_reach(self.base, self.spec)
                options = self._question.names if self._question else []
                job = Job(self._settings, base, self.base, self._examples, options, self._thinking, checkpoints)
                needs = (*OUR_LIBRARIES, *TORCH_LIBRARIES)
                step = Step(train, {"job": job}, reads, needs, writes=[checkpoints], ours_will_do=True)
                self._run_step(step, folder, report)
        shutil.rmtree(checkpoints, ignore_errors=True)

    def report(self) -> TrainingReport:
        trained, links = self._trained, []
        if trained and trained.fit:
            rows, correct, majority = trained.fit
            links = [link_report(Link(branches=[], rows=rows, correct=correct, majority=majority))]
        report = self._report(self._question.names if self._question else [], links)
        if trained:
            report.rows -= len(trained.too_long)
            report.left_out[f"over {trained.max_length} tokens"] = len(trained.too_long)
            steps = trained.steps_per_epoch
            report.lora = LoraReport(
                too_long=[f"{self.rows[index].place} (id {self.rows[index].id})" for index in trained.too_long],
                loss_by_epoch=[mean(epoch) for epoch in batched(trained.losses, steps, strict=False)],
                **trained.model_dump(exclude={"too_long", "max_length", "steps_per_epoch", "fit"}),
            )
        return report
