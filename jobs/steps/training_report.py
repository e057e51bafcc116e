"""A training in figures."""

from dataclasses import dataclass, field
from typing import Any

from gatelab.backends.local.decisions.manifest import Link
from gatelab.jobs.stats.intervals import wilson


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
    other_seeds: list[TrainingReport] = field(default_factory=list)


def link_report(link: Link) -> LinkReport:
    fit, majority = link.correct / link.rows, link.majority / link.rows
    learned = fit == 1 or wilson(fit, link.rows).low > majority
    extras = link.model_dump(include={"rows_cut", "layers_trained", "memory_estimate", "memory_peak"})
    return LinkReport(link.label, link.rows, fit, majority, learned, **extras)


def reasons_counted(left_out: dict[str, int]) -> str:
    return ", ".join(f"{count} {reason}" for reason, count in left_out.items() if count)
