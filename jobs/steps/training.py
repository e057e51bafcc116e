"""A training step: its rows once leaks are left out, its key, and what came of it."""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING

from gatelab.backends.local.decisions.manifest import Link, Manifest
from gatelab.backends.machine.weights import local_weights
from gatelab.backends.models import DecisionModel
from gatelab.jobs.plan.leaks import unlike_held_out
from gatelab.jobs.stats.intervals import wilson
from gatelab.store.content import digest, fold
from gatelab.store.data.datasets import group_key
from gatelab.store.data.rows import Row, with_option_targets
from gatelab.store.db.connection import remember
from gatelab.store.errors import suggest
from gatelab.store.lab.fields import split_source
from gatelab.store.lab.models import Place
from gatelab.store.lab.references import refusal, underlying_data
from gatelab.store.lab.schema import EncoderSettings, TwoStage, Words

if TYPE_CHECKING:
    from gatelab.jobs.plan.experiment import Experiment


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
class TrainingReport:
    name: str
    kind: str
    rows: int
    left_out: dict[str, int]
    unlearned_options: list[str]
    links: list[LinkReport]
    failed_fit: bool
    folder: str


class Training:
    def __init__(self, experiment: "Experiment", name: str) -> None:
        self.name = name
        self.spec = spec = experiment.lab.train[name]
        self.options = experiment.snapshot.options[spec.choice]
        self.base = None if isinstance(spec, Words) or not spec.base else experiment.snapshot.weights[spec.base]
        self.needs_card = self.base is not None
        self.reads_options = isinstance(spec, EncoderSettings) and spec.reads_options and self.base is not None
        self.examples: list[tuple[str, str]] = []
        self.left_out: dict[str, int] = {}
        self.model: DecisionModel | None = None
        self._experiment = experiment
        self._recipe = (
            spec.fingerprint("data", "choice", "base", "table", *Place.model_fields),
            self.base and self.base.content,
            self.options,
        )
        listed = [
            Row(operation.name, text, operation.option, fold(operation.name), place=operation.place)
            for operation in experiment.snapshot.operations.get(name, [])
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
        if not waits and self.folder.exists():
            weights = local_weights(self.folder, partial(remember, experiment.book.db))
            self.model = DecisionModel(name, weights, Manifest.read(self.folder))
        own_torch = not (spec.image or spec.python)
        self.waits = waits if self.model else experiment.book.train(name, self.base, own_torch, waits)

    def _require_sound_stages(self) -> None:
        names = [option.name for option in self.options]
        for option in self.spec.first if isinstance(self.spec, TwoStage) else ():
            if option not in names:
                raise refusal(f"[train.{self.name}] first", f"{option!r} is not an option. {suggest(option, names)}")

    def _usable(self, rows: list[Row]) -> tuple[list[Row], list[Row]]:
        """Return the rows that are of no held-out group, and those of them that resemble no held-out row."""
        experiment = self._experiment
        own = experiment.lab.data[underlying_data(experiment.lab, self.spec.data)]
        drawn_out = {group for dataset in experiment.snapshot.data.values() for group in dataset.drawn_out_groups}
        groups = {row.group: row for row in rows if row.group}
        held_groups = {name for name, row in groups.items() if group_key(own, row) in drawn_out}
        free = [row for row in rows if row.group not in held_groups]
        return free, unlike_held_out(experiment, self.spec.data, free, spare_own_splits=False)

    def _examples(self, rows: list[Row]) -> list[tuple[str, str]]:
        labelled = [row for row in rows if row.target]
        free, usable = self._usable(labelled)
        self.left_out = {
            "without a target": len(rows) - len(labelled),
            "of a held-out group": len(labelled) - len(free),
            "resembling a held-out row": len(free) - len(usable),
        }
        examples = sorted((row.input, row.target) for row in usable)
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
        ledger = split_source(self.spec.data)[0] in self._experiment.lab.labels
        if not ledger:
            return digest("trained", self._recipe, self.examples)
        usable = self._usable(self._experiment.declared_rows(self.spec.data) + self.table_rows)[1]
        rows = sorted((row.input, fold(row.target)) for row in usable)
        return digest("trained", self._recipe, self._experiment.rows_content(self.spec.data), rows)

    def report(self) -> TrainingReport:
        links = [_link_report(link) for link in self.model.manifest.links] if self.model else []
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
        )


def _link_report(link: Link) -> LinkReport:
    fit, majority = link.correct / link.rows, link.majority / link.rows
    learned = fit == 1 or wilson(fit, link.rows).low > majority
    extras = link.model_dump(include={"rows_cut", "layers_trained", "memory_estimate", "memory_peak"})
    return LinkReport(link.label, link.rows, fit, majority, learned, **extras)
