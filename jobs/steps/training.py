"""What the training of a Decision and of a LoRA have in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

from gatelab.backends.machine.weights import Weights
from gatelab.backends.protocol import Progress
from gatelab.jobs.plan.book import Waits, Work
from gatelab.jobs.steps.fits import Fit
from gatelab.jobs.steps.training_report import LinkReport, TrainingReport, reasons_counted
from gatelab.store.data.rows import Row
from gatelab.store.db.connection import remember
from gatelab.store.lab.training import DecisionTable, Lora

if TYPE_CHECKING:
    from gatelab.backends.elsewhere.steps import Step
    from gatelab.jobs.plan.experiment import Experiment


class Training(ABC):
    base: Weights | None
    folder: Path
    waits: Waits

    def __init__(self, experiment: Experiment, fit: Fit, spec: DecisionTable | Lora) -> None:
        self.name, self.fit, self.spec = fit.name, fit, spec
        self.rows: list[Row] = []
        self.left_out: dict[str, int] = {}
        self._experiment, self._remember = experiment, partial(remember, experiment.book.db)

    @abstractmethod
    def _content_of_one_fit(self) -> str: ...

    @abstractmethod
    def _run(self, progress: Progress) -> None: ...

    @abstractmethod
    def report(self) -> TrainingReport: ...

    @cached_property
    def content(self) -> str:
        """All that decides what it learns, known before a ledger is labelled or a family is written."""
        return self.fit.content or self._content_of_one_fit()

    def seen_texts(self) -> list[str]:
        return [*(text for row in self.rows for text in row.exposes), *self.fit.seen_texts()]

    def _work(self) -> Work:
        def task(progress: Progress) -> None:
            left_out = reasons_counted(self.left_out) or "none"
            print(f"Training {self.fit.label} on {len(self.rows)} rows. Left out: {left_out}.")
            progress(0, 1, "loading")
            self._run(progress)

        reads, own_torch = [self.base] if self.base else [], not (self.spec.image or self.spec.python)
        needs_card = bool(reads) and not self._experiment.lab.cluster_for(self.spec)
        return Work("train", self.fit.label, needs_card, reads=reads, uses_torch=own_torch, task=task)

    def _run_step(self, step: Step, out: Path, progress: Progress) -> None:
        if cluster := self._experiment.lab.cluster_for(self.spec):
            from gatelab.backends.cluster.remote import run_on_cluster

            # The node downloads a hub model itself.
            reads = [Path(self.base.location)] if self.base and not self.base.on_hub else []
            run_on_cluster(replace(step, reads=reads), cluster, bool(self.base), out, progress)
        else:
            from gatelab.backends.elsewhere.steps import run_step

            run_step(step, self.spec, out, progress)

    def _report(self, options: Iterable[str], links: list[LinkReport]) -> TrainingReport:
        taught = {row.target for row in self.rows}
        return TrainingReport(
            name=self.name,
            kind=self.spec.kind,
            rows=len(self.rows),
            left_out=dict(self.left_out),
            unlearned_options=[option for option in options if taught and option not in taught],
            links=links,
            failed_fit=not all(link.learned for link in links),
            folder=str(self.folder.relative_to(self._experiment.folder.root)),
            sweep=self.fit.sweep.report() if self.fit.sweep else None,
        )
