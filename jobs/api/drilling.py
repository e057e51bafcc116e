"""The rows behind a scorecard's figure, and those on which two candidates differ."""

from collections import Counter
from dataclasses import dataclass, field
from itertools import product, zip_longest

from gatelab.jobs.plan.book import Answer
from gatelab.jobs.scoring import reading
from gatelab.jobs.scoring.contest import Contest
from gatelab.jobs.scoring.entrant import Entrant
from gatelab.jobs.scoring.graders import LOOPED, has_looped
from gatelab.jobs.scoring.suites import Sitting, suite_rows, tag_of
from gatelab.store.data.rows import Row
from gatelab.store.errors import LabError, suggest
from gatelab.store.lab.criteria import MetricName
from gatelab.store.lab.generative import WrittenSuite
from gatelab.store.lab.references import require_name

UNSCORED, ABSTAINED = "unscored", "abstained"
_UNREAD = "(held back until the blind read has seen it)"
# A metric that counts these has them first, though they are not the worst.
_SOUGHT = (LOOPED, "partial", "split", "tie")
_WORST_FIRST = ("wrong", ABSTAINED, LOOPED, "miss", "loss", reading.REJECT, UNSCORED, "partial", "split", "tie")


@dataclass
class Response:
    candidate: str
    answer: str
    outcome: str
    cause: str | None = None
    """Why it is unscored."""
    probabilities: dict[str, float] | None = None
    reasoning: str = ""
    evidence: str = ""
    judge: list[str] = field(default_factory=list)
    """The judge's reasoning, in each position that it was asked."""
    seconds: float | None = None

    @property
    def chosen(self) -> str:
        """Its column in a confusion matrix."""
        return f"({self.outcome})" if self.outcome in (UNSCORED, ABSTAINED) else self.answer


@dataclass
class Case:
    id: str
    prompt: str
    key: str
    group: str
    responses: list[Response]


@dataclass
class Behind:
    metric: str
    candidates: list[str]
    compared: bool = False
    cases: list[Case] = field(default_factory=list)
    """The worst first."""
    of: int = 0
    """How many rows there are, before those on which two candidates agree are left out."""
    pending: int = 0
    orders: list[list[str]] = field(default_factory=list)
    order: int = 1
    seeds: int = 1
    seed: int = 1
    """Which of the first candidate's fits the figure comes from."""
    confusion: dict[str, dict[str, int]] = field(default_factory=dict)
    """The answers, by the rows' keys."""
    repeats: dict[str, list[float]] = field(default_factory=dict)
    """A bench has these, and no rows."""


def rows_behind(
    held: Contest, candidate: str, metric: str | None, against: str | None = None, order: int | None = None
) -> Behind:
    """Without `order`, in the one that the figure comes from. With `against`, only where the two differ."""
    names = [require_name(name, f"candidate of {held.gate}", held.entrants) for name in (candidate, against) if name]
    entrants = [held.entrants[name] for name in names]
    known = {str(name): name for entrant in held.entrants.values() for name in entrant.samples}
    if not (named := known.get(metric := metric or str(held.primary or next(iter(known))))):
        raise LabError(f"The gate {held.gate!r} has no metric {metric!r}. {suggest(metric, known)}")
    if named.suite in held.spec.benches:
        timed = {name: held.entrants[name].timed.get(named.suite) for name in names}
        return Behind(metric, names, repeats={name: t.figures[named.base] if t else [] for name, t in timed.items()})
    if excused := [name for name in names if named.suite not in held.entrants[name].sittings]:
        raise LabError(f"{named.suite} is not valid for {excused[0]}: {held.spec.excused(excused[0])[named.suite]}")
    seeds, telling_order = _telling(named, entrants)
    sittings = [entrant.seeds[seed].sittings[named.suite] for entrant, seed in zip(entrants, seeds, strict=True)]
    orders = sittings[0].orders if any(sitting.sees_order for sitting in sittings) else []
    order = order or telling_order + 1
    if order > max(len(orders), 1):
        raise LabError(f"There is no order {order}: {candidate} was asked in {max(len(orders), 1)}.")
    if not against and sittings[0].spec.kind == "pairwise" and (opponent := held.spec.opponent(candidate)):
        names += [opponent] * (named.suite in held.entrants[opponent].sittings)
    sides = [_responses(held, name, seed, named, order - 1) for name, seed in zip(names, [*seeds, 0], strict=False)]
    cases = [
        Case(row.id, row.whole_prompt, row.target, row.group, [side[row.id] for side in sides])
        for row in sittings[0].rows
        if _counts_in(held, row, named) and all(row.id in side for side in sides)
    ]
    found = Behind(metric, names, bool(against), cases, len(cases), max(s.pending for s in sittings), orders, order)
    found.seed, found.seeds = seeds[0] + 1, len(entrants[0].seeds)
    if against:
        found.cases = [case for case in cases if _differ(sittings[0], *case.responses)]
    found.cases.sort(key=_slowest_first if named.base == "latency_p95" else _worst_first)
    if named.base in _SOUGHT:
        found.cases.sort(key=lambda case: case.responses[0].outcome != named.base)
    if sittings[0].spec.kind == "choice" and not against:
        for (key, chosen), count in sorted(Counter((c.key, c.responses[0].chosen) for c in found.cases).items()):
            found.confusion.setdefault(key, {})[chosen] = count
    return found


def _telling(metric: MetricName, entrants: list[Entrant]) -> tuple[list[int], int]:
    """Return each one's seed and the order that are the worst, or in which the first of two gains least."""
    top, gains = not metric.higher_is_better, dict[tuple[tuple[int, ...], int], float]()
    for seeds in product(*(enumerate(entrant.by_seed(metric)) for entrant in entrants)):
        numbers, (own, *others) = zip(*seeds, strict=True)
        for order in range(max(map(len, (own, *others)))):
            mine, *theirs = (samples[order % len(samples)] for samples in (own, *others))
            if all(sample.n for sample in (mine, *theirs)):
                gains[numbers, order] = mine.value(top) - sum(other.value(not top) for other in theirs)
    numbers, order = (max if top else min)(gains, key=gains.__getitem__, default=((0,) * len(entrants), 0))
    return list(numbers), order


def _counts_in(held: Contest, row: Row, metric: MetricName) -> bool:
    if metric.option is None:
        return True
    if held.experiment.lab.suites[metric.suite].kind == "choice" and metric.base != "accuracy":
        return row.target == metric.option
    column, _, tag = metric.option.partition(".")
    return tag_of(row, column) == tag


def _responses(held: Contest, name: str, seed: int, metric: MetricName, order: int) -> dict[str, Response]:
    sitting = held.entrants[name].seeds[seed].sittings[metric.suite]
    by_order = (metric.base.endswith("_withheld") and sitting.withheld) or sitting.answers
    pairs = list(zip(sitting.rows, by_order[order % len(by_order)], strict=True))
    found = {row.id: _response(name, row, answer) for row, answer in pairs}
    if not isinstance(spec := sitting.spec, WrittenSuite):
        return found
    for (row, answer), mark in zip_longest(pairs, sitting.marks or ()):
        response = found[row.id]
        response.outcome = LOOPED if has_looped(answer, spec) else UNSCORED if answer.cause else "-"
        if mark:
            response.outcome = LOOPED if metric.base == response.outcome == LOOPED else mark.value or UNSCORED
            response.cause = mark.cause
            response.judge = [text for call in mark.calls if (text := call.stored.reply.reasoning)]
    named = any(criterion.metric == MetricName(metric.suite, "read") for criterion in held.criteria)
    sample = reading.rows_to_read(spec, suite_rows(held.experiment, metric.suite).rows)
    pairs = [pair for pair in pairs if pair[0].id in sample]
    for (row, answer), ruling in zip(pairs, reading.accepted(held.experiment.book, spec, pairs), strict=True):
        # Whoever saw an answer under its candidate's name could no longer read it blind.
        if (spec.read or named) and not seed and ruling is None and reading.needs_reading(spec, answer):
            found[row.id] = Response(name, _UNREAD, found[row.id].outcome)
        if metric.base == "read":
            found[row.id].outcome = UNSCORED if ruling is None else reading.ACCEPT if ruling else reading.REJECT
    return {row.id: found[row.id] for row, _ in pairs} if metric.base == "read" else found


def _response(name: str, row: Row, answer: Answer) -> Response:
    scored = ABSTAINED if answer.value is None else "right" if answer.value == row.target else "wrong"
    times = [call.stored.reply.seconds or 0 for call in answer.calls]
    return Response(
        name,
        answer.written,
        UNSCORED if answer.cause else scored,
        answer.cause,
        answer.probabilities,
        answer.reasoning,
        answer.evidence,
        seconds=sum(times) or None,
    )


def _differ(sitting: Sitting, first: Response, second: Response) -> bool:
    if sitting.spec.kind == "choice":
        return first.chosen != second.chosen
    # A baseline has no outcome of its own, and against it a tie is no difference.
    return len({"tie" if each.outcome in ("-", "split") else each.outcome for each in (first, second)}) > 1


def _worst_first(case: Case) -> int:
    outcome = case.responses[0].outcome
    return _WORST_FIRST.index(outcome) if outcome in _WORST_FIRST else len(_WORST_FIRST)


def _slowest_first(case: Case) -> float:
    return -(case.responses[0].seconds or 0)
