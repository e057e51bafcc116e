"""Computes a gate's scorecard from its stored answers."""

import math
from collections import Counter
from statistics import fmean, stdev

from gatelab.jobs.candidates.compose import Composition
from gatelab.jobs.plan.experiment import Experiment
from gatelab.jobs.scoring import verdicts
from gatelab.jobs.scoring.card import CandidateCard, Comparison, Figure, Scorecard, Spread, SuiteCard
from gatelab.jobs.scoring.contest import Contest
from gatelab.jobs.scoring.entrant import Entrant
from gatelab.jobs.scoring.findings import distrust, findings
from gatelab.jobs.scoring.limitations import limitations
from gatelab.jobs.scoring.locks import family
from gatelab.jobs.scoring.provenance import cost, provenance
from gatelab.jobs.scoring.suites import Sitting, suite_questions, suite_rows
from gatelab.jobs.stats.paired import holm
from gatelab.jobs.steps.benches import BenchReport, bench_report
from gatelab.store.content import digest
from gatelab.store.data.rows import groups_of
from gatelab.store.db.runs import Run
from gatelab.store.lab.criteria import MetricName
from gatelab.store.lab.expansion import ON
from gatelab.store.lab.gates import ChoiceSuite
from gatelab.store.lab.references import headline_metric
from gatelab.store.lab.schema import Lab
from gatelab.store.lockfile import BestLearned, LockFile


def scorecard(contest: Contest, lock: LockFile, run: Run) -> Scorecard:
    cards = contest.experiment.once(
        ("cards", contest.gate), lambda: {name: _candidate_card(contest, name) for name in contest.entrants}
    )
    gate_lock = lock.gates.get(contest.gate)
    promoted = lock.promoted_at(contest.gate)
    if contest.primary:
        primary = str(contest.primary)
        _correct(
            contest, lock, {n: (contest.opponent(n), card.versus_control.get(primary)) for n, card in cards.items()}
        )
        _correct(contest, lock, {name: (contest.incumbent, card.versus_service) for name, card in cards.items()})
    for name, card in cards.items():
        card.in_service = card.content == promoted.content if promoted else name == contest.spec.control
        card.promotable, card.grounds = _standing(contest, cards, name, promoted.content if promoted else None)
    return Scorecard(
        gate=contest.gate,
        control=contest.spec.control,
        baselines=[name for name in cards if not contest.spec.is_challenger(name)],
        in_service=promoted.candidate if promoted else contest.spec.control,
        primary=str(contest.primary) if contest.primary else None,
        provisional=not contest.complete,
        candidates=cards,
        suites={name: _suite_card(contest.experiment, name) for name in contest.spec.suites},
        benches={name: _bench_report(contest, name) for name in contest.spec.benches},
        calibrations={name: each.card() for name, each in contest.calibrations.items() if not each.waits},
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


def _suite_card(experiment: Experiment, suite: str) -> SuiteCard:
    spec, rows = experiment.lab.suites[suite], suite_rows(experiment, suite).rows
    groups = len(set(groups_of(rows) or ())) or None
    if isinstance(spec, ChoiceSuite):
        return SuiteCard(
            spec.kind, len(rows), groups, len(suite_questions(experiment, spec)), spec.in_sample, None, spec.by
        )
    return SuiteCard(spec.kind, len(rows), groups, 0, spec.in_sample, spec.judge, spec.by)


def figures(entrant: Entrant, named: set[MetricName]) -> dict[str, Figure]:
    """Return the metrics that are named, and those others that say something of this candidate."""
    cascades = any(
        isinstance(part, Composition) and part.spec.unsure_below is not None for part in entrant.candidate.whole()
    )

    def applies(metric: MetricName) -> bool:
        if metric.base == "read":
            sample, spec = entrant.samples[metric][0], entrant.sittings[metric.suite].spec
            return bool(getattr(spec, "read", None) or (sample.n and sample.value(False)))
        if metric.base.endswith("_withheld"):
            return entrant.sittings[metric.suite].withheld is not None
        return (cascades or metric.base != "handed_on") and (metric.is_share or bool(entrant.samples[metric][0].n))

    return {
        str(metric): verdicts.figure(metric, samples)
        for metric, samples in entrant.samples.items()
        if metric in named or applies(metric)
    }


def _by_seed(entrant: Entrant, metric: MetricName) -> list[float]:
    return [verdicts.figure(metric, samples).value or 0 for samples in entrant.by_seed(metric)]


def _of_worst_seed(lab: Lab, entrant: Entrant, suite: str) -> Sitting:
    values = _by_seed(entrant, headline_metric(lab, suite))
    return entrant.seeds[values.index(min(values))].sittings[suite]


def plain_card(lab: Lab, entrant: Entrant, named: set[MetricName]) -> CandidateCard:
    """Return a card with figures and no verdict."""
    spec = lab.tables()[entrant.candidate.name]
    answers = [answer for sitting in entrant.every_sitting for answer in sitting.every_answer]
    marked = {
        suite: _of_worst_seed(lab, entrant, suite) for suite, s in entrant.sittings.items() if s.marks is not None
    }
    for sitting in marked.values():
        answers += [mark for mark, own in zip(sitting.marks or (), sitting.answers[0], strict=True) if not own.cause]
    return CandidateCard(
        kind=getattr(spec, "kind", "prompted"),
        content=entrant.content,
        verdict="undecided",
        metrics=figures(entrant, named),
        pending=sum(sitting.pending for sitting in entrant.every_sitting),
        seeds=len(entrant.seeds),
        unscored=dict(Counter(answer.cause for answer in answers if answer.cause)),
        counts={suite: dict(Counter(m.value or "unscored" for m in s.marks or ())) for suite, s in marked.items()},
    )


def _candidate_card(contest: Contest, name: str) -> CandidateCard:
    entrant, opponent, lab = contest.entrants[name], contest.opponent(name), contest.experiment.lab
    named = {criterion.metric for criterion in contest.criteria} | ({contest.primary} if contest.primary else set())
    card = plain_card(lab, entrant, named)
    card.opponent, card.not_valid = contest.spec.opponent(name), contest.spec.excused(name)
    card.criteria = findings(contest, name, contest.criteria)

    for training in entrant.trainings:
        for link in training.report().links:
            if not link.learned:
                card.failed_fit = True
                card.reasons.append(
                    f"failed fit: {training.fit.label} gets {link.fit:.1%} of its training rows right"
                    f"{link.link and f' at {link.link}'}, where the majority gets {link.majority:.1%}"
                )
    card.reasons += entrant.rows_seen()
    card.verdict = "undecided" if card.reasons else verdicts.overall(card.criteria)

    compared = named | {headline_metric(lab, suite) for suite in contest.spec.suites}
    for metric in (metric for metric in entrant.samples if metric in compared):
        if comparison := _comparison(metric, entrant, opponent):
            card.versus_control[str(metric)] = comparison
        if entrant.complete and len(entrant.by_seed(metric)) > 1 and entrant.samples[metric][0].n:
            values = _by_seed(entrant, metric)
            card.by_seed[str(metric)] = Spread(
                values, fmean(values), stdev(values) if math.isfinite(sum(values)) else math.inf
            )
    # A baseline has met nobody in a pairwise suite.
    if contest.primary in entrant.samples and contest.primary and entrant is not contest.incumbent:
        card.versus_service = _comparison(contest.primary, entrant, contest.incumbent, bool(contest.promoted))
    return card


def _comparison(
    metric: MetricName, entrant: Entrant, other: Entrant | None, in_service: bool = False
) -> Comparison | None:
    # Answers that were never asked for would make a p-value small, and so ease Holm's correction for the others.
    whole = entrant.complete and not entrant.cut_short
    pairings = entrant.against(other, metric, in_service) if other and other.complete and whole else []
    found = [comparison for pairing in pairings if (comparison := verdicts.compare(metric, *pairing))]
    return verdicts.over_seeds(metric, found) if found else None


def _p_key(contest: Contest, opponent: Entrant) -> str:
    return digest(str(contest.primary), contest.rows, opponent.content)[:12]


def _correct(contest: Contest, lock: LockFile, found: dict[str, tuple[Entrant | None, Comparison | None]]) -> None:
    """Apply Holm's correction over all that was ever tried. A try with no p-value on record counts as 1."""
    tested = {name: (o, c, c.p) for name, (o, c) in found.items() if o and c and c.p is not None}
    for opponent, comparison, p in tested.values():
        key, p_values = _p_key(contest, opponent), dict[str, float]()
        for tried in family(contest, lock):
            p_values[tried.content] = tried.p_values.get(key, p_values.get(tried.content, 1.0))
        p_values |= {contest.entrants[name].content: other for name, (_, _, other) in tested.items()}
        comparison.p_holm = holm(p, list(p_values.values()))


def _standing(contest: Contest, cards: dict[str, CandidateCard], name: str, promoted: str | None) -> tuple[bool, str]:
    """Say whether a candidate may be promoted, and why."""
    card, (plain, _, surface) = cards[name], name.partition(ON)
    then = contest.promoted.content if contest.promoted else None
    if card.in_service:
        return False, "it is in service"
    if name not in (*contest.spec.candidates, contest.spec.control):
        return False, "it entered only as an opponent"
    if card.verdict != "pass":
        return False, "it has not passed"
    if surface and surface != contest.spec.surfaces[0]:
        return False, f"what goes into service is {plain}{ON}{contest.spec.surfaces[0]}"
    if short := next(
        (n for n, other in cards.items() if n.partition(ON)[0] == plain and other.verdict != "pass"), None
    ):
        return False, f"{short} has not passed"
    if promoted != then:
        return False, "what is in service changed after this run"
    if not contest.promoted and not contest.control:
        return True, "it passed, and nothing is in service"
    if not contest.primary or not card.versus_service:
        return False, "it could not be compared with what is in service"
    if not contest.promoted and contest.control and contest.control.failed_fit:
        return False, "the control is a failed fit, so beating it shows nothing"
    if reason := distrust(contest, contest.primary):
        return False, reason
    grounds = verdicts.promotion_grounds(contest.primary, card.versus_service, contest.spec.margin)
    if grounds == "parity" and contest.calibrations_of(contest.primary) == []:
        return False, "it passed, but a judge that was never calibrated cannot show parity"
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
            (contest.opponent(name), candidate.versus_control.get(primary)),
            (contest.incumbent, candidate.versus_service),
        ]
        for tried in (t for t in lock.tries if (t.rows, t.content) == (contest.rows, candidate.content)):
            tried.p_values |= {_p_key(contest, o): c.p for o, c in results if o and c and c.p is not None}
        value = candidate.metrics[primary].value if primary in candidate.metrics else None
        if (
            contest.primary
            and value is not None
            and name in contest.experiment.lab.train
            and contest.primary.base != "win_rate"
            and not (candidate.reasons or contest.entrants[name].cut_short)
        ):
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
