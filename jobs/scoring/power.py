"""What a gate's rows can show at best, worked out before any answer."""

import math
from dataclasses import dataclass

from gatelab.jobs.scoring import verdicts
from gatelab.jobs.scoring.contest import Contest
from gatelab.jobs.scoring.samples import Even, Sample, Share, WinRate
from gatelab.jobs.scoring.suites import counts_in, suite_rows
from gatelab.jobs.stats.intervals import ALPHA, group_sizes, z_score
from gatelab.store.data.rows import Row, groups_of
from gatelab.store.lab.criteria import Criterion, MetricName

_POWER_Z = 0.8416  # for four times in five
# Typical of two sound classifiers; the real figures are known only after the run.
_DISCORDANT = 0.2
_CORRELATION = 0.2


@dataclass
class Reach:
    rule: str
    rows: int
    groups: int | None
    can_settle: bool | None
    """Whether the best possible result would settle a pass. None where rows do not decide that."""
    rows_needed: int | None = None
    groups_needed: int | None = None


@dataclass
class GainReach:
    metric: str
    possible: bool
    least_units: int
    """The fewest groups, or rows, that must gain for the corrected p to reach 0.05."""
    likely_found: float
    """About the smallest gain that is found four times in five."""


def _rows_for(contest: Contest, metric: MetricName) -> list[Row]:
    rows, spec = suite_rows(contest.experiment, metric.suite).rows, contest.experiment.lab.suites[metric.suite]
    if metric.base == "read":
        return rows[: getattr(spec, "read", None)]
    return [row for row in rows if counts_in(spec, metric, row)]


def reach(contest: Contest, criterion: Criterion) -> Reach:
    metric = criterion.metric
    if bench := contest.experiment.lab.benches.get(metric.suite):
        return Reach(str(criterion), bench.repeats, None, None)
    rows = _rows_for(contest, metric)
    groups = groups_of(rows)
    result = Reach(str(criterion), len(rows), len(set(groups)) if groups else None, None if rows else False)
    blind = metric.base == "order_range" and not any(e.candidate.sees_order for e in contest.entrants.values())
    if not rows or not metric.is_share or blind:
        return result
    # Against the control, the case that matters is a candidate that only matches it.
    best: Sample = Share.of([criterion.comparison.startswith(">")] * len(rows), groups)
    best = WinRate([1] * len(rows), groups) if metric.base == "win_rate" else best
    finding = verdicts.apply(criterion, [best], [Even() if metric.base == "win_rate" else best], require_interval=False)
    if finding.verdict == "pass":
        result.can_settle = finding.settled
        result.rows_needed, result.groups_needed = finding.rows_to_settle, finding.groups_to_settle
    return result


def gain_reach(contest: Contest, tries: int) -> GainReach | None:
    rows = _rows_for(contest, contest.primary) if contest.primary and contest.incumbent else []
    if not rows:
        return None
    sizes, alpha = group_sizes(len(rows), groups_of(rows)), ALPHA / max(tries, 1)
    least = math.ceil(math.log2(2 / alpha))
    design_effect = 1 + (sum(size**2 for size in sizes) / len(rows) - 1) * _CORRELATION
    found = (z_score(alpha) + _POWER_Z) * math.sqrt(_DISCORDANT * design_effect / len(rows))
    return GainReach(str(contest.primary), len(sizes) >= least, least, min(found, 1.0))
