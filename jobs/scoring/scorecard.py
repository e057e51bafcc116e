"""Computes a gate's scorecard from its stored answers."""

from collections import Counter

from gatelab.jobs.candidates.compose import Composition
from gatelab.jobs.scoring import verdicts
from gatelab.jobs.scoring.card import CandidateCard, Comparison, Figure, Finding, Scorecard, SuiteCard
from gatelab.jobs.scoring.contest import Contest, Entrant
from gatelab.jobs.scoring.limitations import limitations
from gatelab.jobs.scoring.locks import family
from gatelab.jobs.scoring.provenance import cost, provenance
from gatelab.jobs.scoring.suites import Sitting, suite_rows
from gatelab.jobs.stats.paired import holm
from gatelab.jobs.steps.benches import BenchReport, bench_report
from gatelab.store.content import digest
from gatelab.store.data.rows import groups_of
from gatelab.store.db.runs import Run
from gatelab.store.lab.criteria import MetricName
from gatelab.store.lab.references import headline_metric
from gatelab.store.lab.schema import Lab
from gatelab.store.lockfile import BestLearned, LockFile


def scorecard(contest: Contest, lock: LockFile, run: Run) -> Scorecard:
    cards = contest.experiment.once(
        ("cards", contest.gate), lambda: {name: _candidate_card(contest, name) for name in contest.entrants}
    )
    gate_lock = lock.gates.get(contest.gate)
    promoted = gate_lock and gate_lock.in_service()
    if contest.primary:
        against_control = {name: card.versus_control.get(str(contest.primary)) for name, card in cards.items()}
        _correct(contest, lock, contest.control, against_control)
        _correct(contest, lock, contest.incumbent, {name: card.versus_service for name, card in cards.items()})
    for name, card in cards.items():
        card.in_service = card.content == promoted.content if promoted else name == contest.spec.control
        card.promotable, card.grounds = _standing(contest, card, promoted.content if promoted else None)
    return Scorecard(
        gate=contest.gate,
        control=contest.spec.control,
        in_service=promoted.candidate if promoted else contest.spec.control,
        primary=str(contest.primary) if contest.primary else None,
        provisional=not contest.complete,
        candidates=cards,
        suites={name: _suite_card(contest, sitting) for name, sitting in _any(contest).sittings.items()},
        benches={name: _bench_report(contest, name) for name in contest.spec.benches},
        limitations=limitations(contest, cards, lock),
        cost=cost(contest, run),
        provenance=provenance(contest, lock, run),
        amendments=gate_lock.amendments if gate_lock else [],
        promotions=gate_lock.promotions if gate_lock else [],
        best_learned=gate_lock.best_learned[-1] if gate_lock and gate_lock.best_learned else None,
    )


def _bench_report(contest: Contest, bench: str) -> BenchReport:
    timed = {name: entrant.timed[bench] for name, entrant in contest.entrants.items() if entrant.timed}
    return bench_report(bench, contest.experiment.lab.benches[bench], timed)


def _any(contest: Contest) -> Entrant:
    return next(iter(contest.entrants.values()))


def _suite_card(contest: Contest, sitting: Sitting) -> SuiteCard:
    rows = suite_rows(contest.experiment, sitting.suite).rows
    groups = groups_of(rows)
    return SuiteCard(
        sitting.spec.kind, len(rows), (groups and len(set(groups))) or None, len(sitting.orders), sitting.spec.in_sample
    )


def figures(entrant: Entrant, named: set[MetricName]) -> dict[str, Figure]:
    """Return the metrics that are named, and those others that say something of this candidate."""
    cascades = any(
        isinstance(part, Composition) and part.spec.unsure_below is not None for part in entrant.candidate.whole()
    )

    def applies(metric: MetricName) -> bool:
        if metric.base.endswith("_withheld"):
            return entrant.sittings[metric.suite].withheld is not None
        return (cascades or metric.base != "handed_on") and (metric.is_share or bool(entrant.samples[metric][0].n))

    return {
        str(metric): verdicts.figure(metric, samples)
        for metric, samples in entrant.samples.items()
        if metric in named or applies(metric)
    }


def plain_card(lab: Lab, entrant: Entrant, named: set[MetricName]) -> CandidateCard:
    """Return a card with figures and no verdict."""
    spec = lab.tables()[entrant.candidate.name]
    answers = [answer for sitting in entrant.sittings.values() for answer in sitting.every_answer]
    return CandidateCard(
        kind=getattr(spec, "kind", "prompted"),
        content=entrant.content,
        verdict="undecided",
        metrics=figures(entrant, named),
        pending=sum(sitting.pending for sitting in entrant.sittings.values()),
        unscored=dict(Counter(answer.cause for answer in answers if answer.cause)),
    )


def _candidate_card(contest: Contest, name: str) -> CandidateCard:
    entrant, control, lab = contest.entrants[name], contest.control, contest.experiment.lab
    named = {criterion.metric for criterion in contest.criteria} | ({contest.primary} if contest.primary else set())
    card = plain_card(lab, entrant, named)
    for criterion in contest.criteria:
        metric = criterion.metric
        if criterion.against_control and entrant is control:
            continue
        if not entrant.complete or (criterion.against_control and control and not control.complete):
            card.criteria.append(Finding(str(criterion), str(metric), "undecided", reason="answers are pending"))
        elif criterion.against_control and control and control.failed_fit:
            card.criteria.append(
                Finding(str(criterion), str(metric), "undecided", reason="the control is a failed fit")
            )
        elif metric not in entrant.samples:
            card.criteria.append(Finding(str(criterion), str(metric), "undecided", reason="no rows measure it"))
        else:
            theirs = control.samples[metric] if control else []
            card.criteria.append(
                verdicts.apply(criterion, entrant.samples[metric], theirs, contest.spec.require == "interval")
            )

    for training in entrant.trainings:
        for link in training.report().links:
            if not link.learned:
                card.failed_fit = True
                card.reasons.append(
                    f"failed fit: {training.name} gets {link.fit:.1%} of its training rows right at {link.link}, "
                    f"where the majority gets {link.majority:.1%}"
                )
    card.reasons += entrant.rows_seen()
    card.verdict = "undecided" if card.reasons else verdicts.overall(card.criteria)

    if control and entrant is not control and entrant.complete and control.complete:
        compared = named | {headline_metric(lab, suite) for suite in contest.spec.suites}
        for metric in (metric for metric in entrant.samples if metric in compared):
            if comparison := verdicts.compare(metric, entrant.samples[metric], control.samples[metric]):
                card.versus_control[str(metric)] = comparison
    incumbent, primary = contest.incumbent, contest.primary
    if primary and incumbent and incumbent.complete and entrant.complete and entrant is not incumbent:
        card.versus_service = verdicts.compare(primary, entrant.samples[primary], incumbent.samples[primary])
    return card


def _p_key(contest: Contest, opponent: Entrant) -> str:
    return digest(str(contest.primary), contest.rows, opponent.content)[:12]


def _correct(contest: Contest, lock: LockFile, opponent: Entrant | None, found: dict[str, Comparison | None]) -> None:
    """Apply Holm's correction over all that was ever tried. A try with no p-value on record counts as 1."""
    if not opponent:
        return
    key, p_values = _p_key(contest, opponent), dict[str, float]()
    for tried in family(contest, lock):
        p_values[tried.content] = tried.p_values.get(key, p_values.get(tried.content, 1.0))
    tested = {name: (c, c.p) for name, c in found.items() if c and c.p is not None}
    p_values |= {contest.entrants[name].content: p for name, (_, p) in tested.items()}
    for comparison, p in tested.values():
        comparison.p_holm = holm(p, list(p_values.values()))


def _standing(contest: Contest, card: CandidateCard, promoted: str | None) -> tuple[bool, str]:
    """Say whether a candidate may be promoted, and why."""
    then = contest.promoted.content if contest.promoted else None
    if card.in_service:
        return False, "it is in service"
    if card.verdict != "pass":
        return False, "it has not passed"
    if promoted != then:
        return False, "what is in service changed after this run"
    if not contest.promoted and not contest.control:
        return True, "it passed, and nothing is in service"
    if not contest.primary or not card.versus_service:
        return False, "it could not be compared with what is in service"
    if not contest.promoted and contest.control and contest.control.failed_fit:
        return False, "the control is a failed fit, so beating it shows nothing"
    grounds = verdicts.promotion_grounds(contest.primary, card.versus_service, contest.spec.margin)
    if grounds:
        return True, f"it passed and shows {grounds} on {contest.primary}"
    shown = "no gain" if contest.spec.margin is None else "neither a gain nor parity"
    return False, f"it passed but shows {shown} on {contest.primary}"


def record_results(contest: Contest, card: Scorecard, lock: LockFile) -> None:
    """Keep what later scorecards need: verdicts, p-values, and the best learned candidate."""
    gate_lock, primary = lock.gates[contest.gate], card.primary or ""
    gate_lock.verdicts = {name: candidate.verdict for name, candidate in card.candidates.items()}
    for name, candidate in card.challengers.items():
        results = [
            (contest.control, candidate.versus_control.get(primary)),
            (contest.incumbent, candidate.versus_service),
        ]
        for tried in (t for t in lock.tries if (t.rows, t.content) == (contest.rows, candidate.content)):
            tried.p_values |= {_p_key(contest, o): c.p for o, c in results if o and c and c.p is not None}
        value = candidate.metrics[primary].value if contest.primary else None
        if contest.primary and value is not None and name in contest.experiment.lab.train and not candidate.reasons:
            sign = 1 if contest.primary.higher_is_better else -1
            rivals = [
                best.value for best in gate_lock.best_learned if (best.metric, best.rows) == (primary, contest.rows)
            ]
            if all(sign * value > sign * rival for rival in rivals):
                gate_lock.best_learned.append(
                    BestLearned(
                        candidate=name, content=candidate.content, metric=primary, rows=contest.rows, value=value
                    )
                )
