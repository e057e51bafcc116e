"""Applies a gate's criteria to its entrants."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from gatelab.jobs.scoring import verdicts
from gatelab.jobs.scoring.card import Finding
from gatelab.jobs.scoring.entrant import Entrant
from gatelab.jobs.scoring.samples import aligned
from gatelab.store.lab.criteria import OUTCOMES, Criterion, MetricName
from gatelab.store.lab.expansion import ON

if TYPE_CHECKING:
    from gatelab.jobs.scoring.contest import Contest


def findings(contest: Contest, name: str, criteria: Iterable[Criterion]) -> list[Finding]:
    """Of those criteria that apply to it."""
    opponent, excused = contest.opponent(name), contest.spec.excused(name)
    return [
        _finding(contest, criterion, contest.entrants[name], opponent)
        for criterion in criteria
        if criterion.metric.suite not in excused
        and (opponent or not (criterion.against_control or criterion.metric.base in ("win_rate", *OUTCOMES)))
    ]


def _finding(contest: Contest, criterion: Criterion, entrant: Entrant, opponent: Entrant | None) -> Finding:
    metric, rival = criterion.metric, opponent if criterion.against_control else None
    pairs = [pair for pairing in entrant.against(rival, metric) for pair in aligned(*pairing)] if rival else []
    own = [own for own, _ in pairs] if rival else entrant.samples.get(metric)
    awaited = contest.calibrations_of(metric) and any(each.waits for each in contest.calibrations.values())
    if not entrant.complete or (rival and not rival.complete) or awaited:
        reason = "answers are pending"
    elif rival and rival.failed_fit:
        reason = "the control is a failed fit"
    elif not own:
        reason = "no rows measure it"
    elif not (reason := distrust(contest, metric)):
        return verdicts.apply(criterion, own, [theirs for _, theirs in pairs], contest.spec.require == "interval")
    return Finding(str(criterion), str(metric), "undecided", reason=reason)


def distrust(contest: Contest, metric: MetricName) -> str:
    failed = next((card for card in contest.calibrations_of(metric) or () if not card.counts), None)
    return f"the judge {failed.judge} is not shown to beat chance on {failed.name}" if failed else ""


def hopeless(all_stopped: Contest) -> set[str]:
    """Return the candidates that fail whatever their missing answers turn out to be, and that no other is set against.

    A missing answer is unscored here, and a criterion fails only if it does with all unscored rows in its favour.
    """
    entrants, needed = all_stopped.entrants, [all_stopped.incumbent, *map(all_stopped.opponent, all_stopped.entrants)]
    # Which answers a person reads depends on which there are.
    criteria = [criterion for criterion in all_stopped.criteria if criterion.metric.base != "read"]

    def fails(name: str) -> bool:
        sides = filter(None, [entrants[name], all_stopped.opponent(name)])
        trained = not any(training.waits for side in sides for training in side.trainings)
        return trained and verdicts.overall(findings(all_stopped, name, criteria)) == "fail"

    # It has to pass on all its surfaces.
    failed = {name.partition(ON)[0] for name in entrants if fails(name)}
    challengers = filter(all_stopped.spec.is_challenger, entrants)
    return {name for name in challengers if name.partition(ON)[0] in failed and entrants[name] not in needed}
