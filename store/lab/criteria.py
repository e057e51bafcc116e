"""The grammar of a gate's criteria, and the metrics that they can name."""

import math
import operator
import re
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal

from gatelab.store.errors import LabError, suggest

_COSTS = ("latency_p95", "cost_per_1k")
METRICS = {
    "choice": (
        *("accuracy", "macro_f1", "accuracy_mean", "order_range", "first_option", "coverage"),
        *("accuracy_withheld", "coverage_withheld", "handed_on", *_COSTS),
    ),
    "keyed": ("match", "partial", "miss", "looped", "read", *_COSTS),
    "pairwise": ("win_rate", "win", "tie", "loss", "split", "looped", "read", *_COSTS),
    "bench": ("decode_tok_s", "ttft_s", "prefill_tok_s", "throughput_tok_s", "memory_gb", "disk_gb"),
}
PER_OPTION = ("recall", "miss")
PER_TAG = {
    "choice": ("accuracy",),
    "keyed": ("match", "partial", "miss"),
    "pairwise": ("win_rate", "win", "tie", "loss"),
}
HEADLINES = {"choice": "accuracy", "keyed": "match", "pairwise": "win_rate"}
OUTCOMES = ("win", "tie", "loss", "split")
JUDGED = ("match", "partial", "miss", "win_rate", *OUTCOMES)
_LOWER_IS_BETTER = (
    *("miss", "looped", "order_range", "first_option", "handed_on", "coverage_withheld", *_COSTS),
    *("ttft_s", "memory_gb", "disk_gb", "loss", "split"),
)
_CAN_BE_PRIMARY = (
    "accuracy",
    "macro_f1",
    "accuracy_mean",
    "coverage",
    "recall",
    "miss",
    "match",
    "looped",
    "win_rate",
    "read",
)

_NUMBER = r"(?:\d+\.?\d*|\.\d+)\s*%?"
_CRITERION = re.compile(
    rf"(?P<metric>[^<>=]+)(?P<comparison>[<>]=?)\s*"
    rf"(?:(?P<number>{_NUMBER})|control\s*(?:(?P<sign>[+-])\s*(?P<offset>{_NUMBER}))?)",
    re.ASCII,
)
_COMPARISONS = {">=": operator.ge, ">": operator.gt, "<=": operator.le, "<": operator.lt}


@dataclass(frozen=True)
class MetricName:
    suite: str
    base: str
    option: str | None = None

    @classmethod
    def parse(cls, text: str) -> "MetricName":
        parts = text.strip().split(".", 2)
        if len(parts) < 2:
            raise LabError(f"{text.strip()!r} is not a metric. Write SUITE.METRIC, as in held_out.accuracy.")
        return cls(*parts)

    def __str__(self) -> str:
        return f"{self.suite}.{self.within_suite}"

    @property
    def within_suite(self) -> str:
        return self.base if self.option is None else f"{self.base}.{self.option}"

    @property
    def is_share(self) -> bool:
        return self.base not in (*_COSTS, *METRICS["bench"])

    @property
    def higher_is_better(self) -> bool:
        return self.base not in _LOWER_IS_BETTER

    @property
    def can_be_primary(self) -> bool:
        """Whether it has a paired test."""
        return self.base in _CAN_BE_PRIMARY and not self.is_pattern

    @property
    def is_pattern(self) -> bool:
        return (self.option or "").rpartition(".")[2] == "*"

    def check(self, suite_kind: str, tags: Sequence[str]) -> None:
        valid = [*METRICS[suite_kind], *(f"{base}.OPTION" for base in PER_OPTION if suite_kind == "choice")]
        valid += [f"{base}.{tag}.VALUE" for base in PER_TAG.get(suite_kind, ()) for tag in tags]
        shape = self.base if self.option is None else f"{self.base}.OPTION"
        if self.base in PER_TAG.get(suite_kind, ()) and "." in (self.option or ""):
            shape = f"{self.base}.{(self.option or '').partition('.')[0]}.VALUE"
        if shape not in valid:
            what = "bench" if suite_kind == "bench" else f"{suite_kind} suite"
            raise LabError(f"a {what} has no metric {self.within_suite!r}. {suggest(shape, valid)}")


@dataclass(frozen=True)
class Criterion:
    metric: MetricName
    comparison: str
    threshold: float
    """A level, or with `against_control` the difference from the control."""
    against_control: bool
    bound: str
    """The right-hand side as it was written."""

    @classmethod
    def parse(cls, text: str) -> "Criterion":
        match = _CRITERION.fullmatch(text.strip())
        if not match:
            raise LabError(
                f"cannot read {text!r}. Write a criterion as 'held_out.accuracy >= 90%' "
                "or 'held_out.accuracy >= control - 2%'."
            )
        metric = MetricName.parse(match["metric"])
        written = match["number"] or match["offset"] or "0"
        if not metric.is_share and "%" in written:
            raise LabError(f"in {text!r}, {metric.base} is not a share. Give a plain number.")
        size = parse_share(written) if metric.is_share else float(written)
        if math.isinf(size):
            raise LabError(f"in {text[:60]!r}, the number is too large.")
        bound = text.strip()[match.end("comparison") :].strip()
        return cls(metric, match["comparison"], -size if match["sign"] == "-" else size, not match["number"], bound)

    def __str__(self) -> str:
        return f"{self.metric} {self.comparison} {self.bound}"

    @property
    def canonical(self) -> str:
        """The same for 0.9 and 90%."""
        size = f"{abs(self.threshold) * 100:.10g}%" if self.metric.is_share else f"{abs(self.threshold):.10g}"
        bound = f"control {'-' if self.threshold < 0 else '+'} {size}" if self.against_control else size
        return f"{self.metric} {self.comparison} {bound}"

    def holds(self, value: float) -> bool:
        # 1 - 49/50 must count as 2%.
        if math.isclose(value, self.threshold, abs_tol=1e-12):
            value = self.threshold
        return bool(_COMPARISONS[self.comparison](value, self.threshold))


def parse_share(written: str | float) -> float:
    """Read 0.9 or "90%"."""
    text = str(written).strip()
    if isinstance(written, str) and not re.fullmatch(_NUMBER, text, re.ASCII):
        raise LabError(f'{text!r} is not a share. Write it as 0.02 or "2%".')
    share = float(Decimal(text.removesuffix("%").strip()) / 100) if text.endswith("%") else float(written)
    if not 0 <= share <= 1:
        raise LabError(f"{text} is not a share between 0 and 1. For a percentage, write it with a % sign.")
    return share
