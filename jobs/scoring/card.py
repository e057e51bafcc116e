"""A scorecard as data. Its JSON is these fields."""

from dataclasses import dataclass, field
from typing import Any, Literal

from gatelab.jobs.steps.benches import BenchReport
from gatelab.store.lab.expansion import ON
from gatelab.store.lockfile import Amendment, BestLearned, Promotion

Verdict = Literal["pass", "fail", "undecided"]


@dataclass
class Figure:
    value: float | None
    low: float | None
    high: float | None
    n: int
    unscored: int


@dataclass
class Finding:
    """One criterion, applied to one candidate."""

    rule: str
    metric: str
    verdict: Verdict
    settled: bool = False
    value: float | None = None
    """The metric, or for a criterion against the control the difference from it."""
    against_control: bool = False
    rows_to_settle: int | None = None
    groups_to_settle: int | None = None
    reason: str | None = None


@dataclass
class Comparison:
    """A candidate's value minus its opponent's, in the order where it gains least."""

    delta: float
    low: float
    high: float
    p: float | None
    p_holm: float | None = None
    gained: int | None = None
    lost: int | None = None


@dataclass
class Spread:
    """A metric under each seed."""

    values: list[float]
    mean: float
    deviation: float


@dataclass
class CandidateCard:
    kind: str
    content: str
    verdict: Verdict
    metrics: dict[str, Figure]
    criteria: list[Finding] = field(default_factory=list)
    reasons: list[str] = field(default_factory=list)
    """Why it is undecided, whatever its criteria say."""
    pending: int = 0
    failed_fit: bool = False
    unscored: dict[str, int] = field(default_factory=dict)
    seeds: int = 1
    by_seed: dict[str, Spread] = field(default_factory=dict)
    """All else on the card is of the worst seed."""
    opponent: str | None = None
    versus_control: dict[str, Comparison] = field(default_factory=dict)
    """Against its opponent, which is the control unless the gate gives it another."""
    not_valid: dict[str, str] = field(default_factory=dict)
    """The suites that it does not sit, each with the reason."""
    counts: dict[str, dict[str, int]] = field(default_factory=dict)
    """For each suite of written answers, its rows by their mark."""
    versus_service: Comparison | None = None
    in_service: bool = False
    """By content: a candidate that has changed since its promotion is not."""
    promotable: bool = False
    grounds: str = ""


@dataclass
class CalibrationCard:
    name: str
    judge: str
    kind: str
    rows: int
    unscored: dict[str, int]
    agreement: float
    agreement_low: float
    agreement_high: float
    agreement_by_position: list[float]
    """With the answers as given, and swapped."""
    consistency: float | None
    kappa: float | None
    kappa_low: float | None
    counts: bool


@dataclass
class SuiteCard:
    kind: str
    rows: int
    groups: int | None
    orders: int
    in_sample: bool
    judge: str | None = None
    by: list[str] = field(default_factory=list)


@dataclass
class Cost:
    wall_seconds: float | None
    gpu_minutes: float
    model_seconds: float
    answers: int
    tokens_in: int
    tokens_out: int
    money: float | None


@dataclass
class Scorecard:
    gate: str
    control: str | None
    baselines: list[str]
    """The control, and those that entered only as an opponent. They do not decide the exit status."""
    in_service: str | None
    primary: str | None
    provisional: bool
    candidates: dict[str, CandidateCard]
    suites: dict[str, SuiteCard]
    benches: dict[str, BenchReport]
    """With its figures by candidate."""
    calibrations: dict[str, CalibrationCard]
    limitations: list[str]
    cost: Cost
    provenance: dict[str, Any]
    amendments: list[Amendment]
    promotions: list[Promotion]
    best_learned: BestLearned | None

    @property
    def challengers(self) -> dict[str, CandidateCard]:
        return {name: card for name, card in self.candidates.items() if name not in self.baselines}

    @property
    def exit_status(self) -> int:
        """A candidate must pass on each of its surfaces."""
        verdicts: dict[str, set[Verdict]] = {}
        for name, card in self.challengers.items():
            verdicts.setdefault(name.partition(ON)[0], set()).add(card.verdict)
        return 0 if {"pass"} in verdicts.values() else 1 if all("fail" in own for own in verdicts.values()) else 3
