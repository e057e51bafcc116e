"""From samples to figures, findings and comparisons."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

from gatelab.jobs.scoring.card import Comparison, Figure, Finding, Verdict
from gatelab.jobs.scoring.samples import Sample, Share, aligned
from gatelab.jobs.stats.intervals import ALPHA, Interval, rows_to_settle
from gatelab.store.lab.criteria import METRICS, Criterion, MetricName


class _Difference(Sample):
    """A candidate minus its opponent, on the same rows in the same order."""

    def __init__(self, own: Sample, theirs: Sample) -> None:
        self.own, self.theirs = own, theirs
        self.n, self.unscored, self.groups = min(own.n, theirs.n), own.unscored + theirs.unscored, own.groups

    def value(self, top: bool) -> float:
        return self.own.value(top) - self.theirs.value(not top)

    def interval(self, top: bool, alpha: float) -> Interval:
        return self.own.interval_over(self.theirs, top, alpha)


def differences(own: Sequence[Sample], theirs: Sequence[Sample]) -> list[_Difference]:
    return [_Difference(*pair) for pair in aligned(own, theirs)]


def _worst(metric: MetricName, values: Iterable[float]) -> float:
    return min(values) if metric.higher_is_better else max(values)


def worst_of(metric: MetricName, samples: Sequence[Sample]) -> int:
    values = [sample.value(not metric.higher_is_better) for sample in samples]
    return values.index(_worst(metric, values))


def figure(metric: MetricName, samples: Sequence[Sample]) -> Figure:
    """In the worst order, with unscored rows counted against."""
    if not all(sample.n for sample in samples):
        return Figure(None, None, None, 0, 0)
    sample, top = samples[worst_of(metric, samples)], not metric.higher_is_better
    return Figure(sample.value(top), *sample.interval(top, ALPHA), sample.n, sample.unscored)


def compare(metric: MetricName, own: Sequence[Sample], theirs: Sequence[Sample]) -> Comparison | None:
    by_order = differences(own, theirs)
    if not all(difference.n for difference in by_order):
        return None
    least, top = by_order[worst_of(metric, by_order)], not metric.higher_is_better
    comparison = Comparison(least.value(top), *least.interval(top, ALPHA), least.own.p_against(least.theirs, top))
    if (moved := least.own.moved(least.theirs, top)) is not None:
        gains = [-gain if top else gain for gain in moved]
        comparison.gained, comparison.lost = sum(gain > 1e-9 for gain in gains), sum(gain < -1e-9 for gain in gains)
    return comparison


def over_seeds(metric: MetricName, comparisons: Sequence[Comparison]) -> Comparison:
    """The seed that gains least need not be the one that is least sure, so each figure takes its own worst."""
    least = _worst(metric, (each.delta for each in comparisons))
    worst = next((each for each in comparisons if each.delta == least), comparisons[0])
    low, high = _worst(metric, (each.low for each in comparisons)), _worst(metric, (each.high for each in comparisons))
    return replace(worst, low=low, high=high, p=None if worst.p is None else max(each.p or 0 for each in comparisons))


def apply(criterion: Criterion, own: Sequence[Sample], control: Sequence[Sample], require_interval: bool) -> Finding:
    metric = criterion.metric
    samples = differences(own, control) if criterion.against_control else own
    finding = Finding(str(criterion), str(metric), "undecided", against_control=criterion.against_control)
    if not all(sample.n for sample in samples):
        finding.reason = "the bench has no such figure" if metric.base in METRICS["bench"] else "no rows measure it"
        return finding
    worst, top = samples[worst_of(metric, samples)], not metric.higher_is_better
    finding.value = worst.value(top)
    passes = criterion.holds(finding.value)
    if passes != criterion.holds(_worst(metric, (sample.value(not top) for sample in samples))):
        finding.reason = "answers are not read yet" if metric.base == "read" else "unscored rows could turn it"
        return finding

    # Every order must clear the bad side; on the good side any one may fall short, which has that many chances.
    alphas = {top: ALPHA, not top: ALPHA / len(samples)}
    low, high = (_worst(metric, (s.interval(side, alphas[side])[side] for s in samples)) for side in (False, True))
    finding.settled = criterion.holds(low) == criterion.holds(high) == passes
    if not finding.settled:
        upwards = criterion.threshold > finding.value
        _note_rows_needed(finding, criterion, worst, top, alphas[upwards], high if upwards else low)
    if require_interval and not finding.settled:
        finding.reason = "its interval holds the threshold"
    else:
        finding.verdict = "pass" if passes else "fail"
    return finding


def _note_rows_needed(
    finding: Finding, criterion: Criterion, sample: Sample, top: bool, alpha: float, end: float
) -> None:
    value = sample.value(top)
    if math.isclose(value, criterion.threshold, abs_tol=1e-12):
        return
    if isinstance(sample, Share):
        factor = rows_to_settle(value, criterion.threshold, alpha) / sample.effective_rows(top)
    else:
        factor = ((end - value) / (criterion.threshold - value)) ** 2
    if math.isfinite(factor) and factor > 1:
        finding.rows_to_settle = math.ceil(factor * sample.n)
        finding.groups_to_settle = math.ceil(factor * len(set(sample.groups))) if sample.groups else None


def overall(findings: Sequence[Finding]) -> Verdict:
    verdicts = {finding.verdict for finding in findings}
    return "fail" if "fail" in verdicts else "undecided" if "undecided" in verdicts or not verdicts else "pass"


def promotion_grounds(metric: MetricName, comparison: Comparison, margin: float | None) -> str | None:
    """Return "a gain" or "parity", or None where neither is shown."""
    least_gain = comparison.low if metric.higher_is_better else -comparison.high
    if comparison.p_holm is not None and comparison.p_holm <= ALPHA and least_gain > 0:
        return "a gain"
    return "parity" if margin is not None and least_gain > -margin else None
