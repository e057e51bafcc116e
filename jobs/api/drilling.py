"""The rows behind a scorecard's figure, and those on which two candidates differ."""

from collections import Counter
from dataclasses import dataclass, field
from itertools import product, zip_longest

from gatelab.jobs.plan.book import Answer, Book
from gatelab.jobs.scoring import reading
from gatelab.jobs.scoring.contest import Contest
from gatelab.jobs.scoring.entrant import Entrant
from gatelab.jobs.scoring.graders import LOOPED, has_looped
from gatelab.jobs.scoring.samples import Sample, Share, WinRate
from gatelab.jobs.scoring.suites import Sitting, counts_in, suite_rows
from gatelab.jobs.scoring.verdicts import differences, worst_of
from gatelab.store.data.datasets import Datasets
from gatelab.store.data.rows import Row
from gatelab.store.db.answers import last_answer_id
from gatelab.store.db.runs import Window
from gatelab.store.errors import LabError, suggest
from gatelab.store.lab.criteria import JUDGED, MetricName
from gatelab.store.lab.load import load_lab
from gatelab.store.lab.references import require_name
from gatelab.store.lab.written import WrittenSuite
from gatelab.store.lockfile import read_lock
from gatelab.store.records import Reply

UNSCORED, ABSTAINED, HELD_BACK, UNMARKED = "unscored", "abstained", "held back", "-"
_UNREAD = "(not shown until the blind read has seen this row)"
_SEALED, _SEALED_SINCE = "sealed", "(sealed since this run)"
_HANDED_ON, _FIRST = "handed on", "first option"
# A metric that counts these has them first, though they are not the worst.
_SOUGHT = {"handed_on": _HANDED_ON, "first_option": _FIRST, "coverage": ABSTAINED} | {
    mark: mark for mark in ("partial", "split", "tie")
}
_WORST_FIRST = ("wrong", ABSTAINED, LOOPED, "miss", "loss", reading.REJECT, UNSCORED, "partial", "split", "tie")


@dataclass
class Response:
    candidate: str
    answer: str
    outcome: str
    cause: str | None = None
    """Why it is unscored."""
    note: str = ""
    """What the metric counts it as, where its outcome does not say."""
    probabilities: dict[str, float] | None = None
    reasoning: str = ""
    evidence: str = ""
    judge: list[str] = field(default_factory=list)
    """The judge's reasoning, in each position that it was asked."""
    seconds: float | None = None
    cost: float | None = None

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
    counted: float | None = None
    """How many of those the figure counts, if it is a share. A row can count in part."""
    held_back: int = 0
    """For the blind read."""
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
    # Such marks are of a bout, so one side's are the other's too, and its own are of a bout with someone else.
    is_bout = held.experiment.lab.suites[named.suite].kind == "pairwise" and named.base in JUDGED
    unmarked = {other for name in names for other in names if is_bout and held.spec.opponent(name) == other}
    seeds, telling_order = _telling(named, [None if name in unmarked else held.entrants[name] for name in names])
    sittings = [entrant.seeds[seed].sittings[named.suite] for entrant, seed in zip(entrants, seeds, strict=True)]
    orders = sittings[0].orders if any(sitting.sees_order for sitting in sittings) else []
    order = order or telling_order + 1
    if order > max(len(orders), 1):
        raise LabError(f"There is no order {order}: {candidate} was asked in {max(len(orders), 1)}.")
    if not against and is_bout and (opponent := held.spec.opponent(candidate)):
        unmarked = {opponent}
        names += [opponent] * (named.suite in held.entrants[opponent].sittings)
    unread = _unread(held, named.suite)
    sides = [
        _responses(held, name, seed, named, order - 1, name not in unmarked)
        | {row_id: Response(name, _UNREAD, HELD_BACK) for row_id in unread}
        for name, seed in zip(names, [*seeds, 0], strict=False)
    ]
    cases = [
        Case(row.id, row.whole_prompt, row.target, row.group, [side[row.id] for side in sides])
        for row in sittings[0].rows
        if counts_in(sittings[0].spec, named, row) and all(row.id in side for side in sides)
    ]
    sealed = sealed_since(held)[named.suite]
    cases = [_blanked(case, number) if case.id in sealed else case for number, case in enumerate(cases, 1)]
    found = Behind(metric, names, bool(against), cases, len(cases), orders=orders, order=order)
    found.pending = max(sitting.pending for sitting in sittings)
    found.seed, found.seeds = seeds[0] + 1, 1 if candidate in unmarked else len(entrants[0].by_seed(named)) or 1
    found.held_back = sum(case.id in unread for case in cases)
    if against:
        found.cases = [case for case in cases if _differ(sittings[0], *case.responses)]
    else:
        found.counted = _counted(entrants[0].seeds[seeds[0]], named, order - 1, len(cases))
    found.cases.sort(key=lambda case: _rank(case.responses[0], named.base))
    if sittings[0].spec.kind == "choice" and not against:
        cells = Counter((c.key, c.responses[0].chosen) for c in found.cases if c.responses[0].outcome != _SEALED)
        for (key, chosen), count in sorted(cells.items()):
            found.confusion.setdefault(key, {})[chosen] = count
    return found


def sealed_since(held: Contest) -> dict[str, set[str]]:
    """Return the ids of each suite's rows that the run saw, and that the lab as it stands now seals."""
    experiment, folder = held.experiment, held.experiment.folder
    seals = Datasets(folder.root, load_lab(folder.root), read_lock(folder)).seals
    return {
        suite: {row.id for row in suite_rows(experiment, suite).rows if seals.hold(row)} for suite in held.spec.suites
    }


def _blanked(case: Case, number: int) -> Case:
    """Even its id goes, which under a metric of one option would tell its key."""
    responses = [Response(response.candidate, "", _SEALED) for response in case.responses]
    return Case(f"({_SEALED} {number})", _SEALED_SINCE, "", "", responses)


def _telling(metric: MetricName, entrants: list[Entrant | None]) -> tuple[list[int], int]:
    """Return each one's seed and the order that are the worst, or in which the first of two gains least.

    One that is None, or has no such figure, gets its first seed.
    """
    by_seed = [entrant.by_seed(metric) if entrant else [] for entrant in entrants]
    samples: dict[tuple[tuple[int, ...], int], Sample] = {}
    for numbers in product(*(range(len(each) or 1) for each in by_seed)) if any(by_seed) else ():
        own, *other = (each[number] for each, number in zip(by_seed, numbers, strict=True) if each)
        by_order = differences(own, *other) if other else own
        samples |= {(numbers, order): sample for order, sample in enumerate(by_order) if sample.n}
    numbers, order = [*samples][worst_of(metric, [*samples.values()])] if samples else ((0,) * len(entrants), 0)
    return list(numbers), order


def _counted(entrant: Entrant, metric: MetricName, order: int, rows: int) -> float | None:
    samples = next(iter(entrant.by_seed(metric)), None)
    if not samples or not isinstance(sample := samples[order % len(samples)], Share | WinRate):
        return None
    # While an opponent's own bout is pending, fewer rows are listed than the figure has.
    return round(sample.value(not metric.higher_is_better) * rows, 9) if 0 < rows == sample.n else None


def _unread(held: Contest, suite: str) -> set[str]:
    """Return the ids of the rows on which the blind read has yet to see someone's answer.

    All of such a row would tell whose that answer is: a mark, the judge's words, another seed's answer, or a rival's.
    """
    spec = held.experiment.lab.suites[suite]
    is_named = any(criterion.metric == MetricName(suite, "read") for criterion in held.criteria)
    if not isinstance(spec, WrittenSuite) or not (spec.read or is_named):
        return set()
    sample, unread = reading.rows_to_read(spec, suite_rows(held.experiment, suite).rows), set[str]()
    # As the rulings stand now, or an earlier run's rows would be held back for ever.
    book = Book(db := held.experiment.book.db, Window(last_answer_id(db)))
    for sitting in (entrant.sittings[suite] for entrant in held.entrants.values() if suite in entrant.sittings):
        unread |= sample - {
            row.id
            for row, answer, ruling in reading.rulings(held.experiment, sitting, spec, book)
            if ruling is not None or not reading.needs_reading(spec, answer)
        }
    return unread


def _responses(
    held: Contest, name: str, seed: int, metric: MetricName, order: int, marked: bool
) -> dict[str, Response]:
    """Each outcome is what the metric makes of the row."""
    sitting = held.entrants[name].seeds[seed].sittings[metric.suite]
    by_order = (metric.base.endswith("_withheld") and sitting.withheld) or sitting.answers
    pairs = list(zip(sitting.rows, by_order[order % len(by_order)], strict=True))
    found = {row.id: _response(name, row, answer) for row, answer in pairs}
    if not isinstance(spec := sitting.spec, WrittenSuite):
        for row, answer in pairs:
            if metric.base == "handed_on" and answer.handed_on and not answer.cause:
                found[row.id].note = _HANDED_ON
            elif metric.base == "first_option" and answer.value == sitting.orders[order][0]:
                found[row.id].note = _FIRST
        return found
    # A keyed suite's mark says whether it looped; a bout's does not.
    marks = sitting.marks if marked and (spec.kind == "keyed" or metric.base != LOOPED) else None
    for (row, answer), mark in zip_longest(pairs, marks or ()):
        response = found[row.id]
        response.outcome = UNMARKED
        if metric.base == LOOPED and has_looped(answer, spec):
            response.outcome = LOOPED
        if mark:
            response.outcome, response.cause = mark.value or UNSCORED, mark.cause
            response.judge = [text for call in mark.calls if (text := _judges_words(call.stored.reply, spec.kind))]
        if metric.base == LOOPED and response.outcome != LOOPED:
            response.outcome, response.cause = UNSCORED if answer.cause else "no loop", answer.cause
    if metric.base != "read":
        return found
    rulings = {row.id: ruling for row, _, ruling in reading.rulings(held.experiment, sitting, spec)}
    for row_id, ruling in rulings.items():
        found[row_id].outcome = UNSCORED if ruling is None else reading.ACCEPT if ruling else reading.REJECT
    return {row_id: found[row_id] for row_id in rulings}


def _judges_words(reply: Reply, kind: str) -> str:
    """A bout's mark comes of two picks, and a split says nothing of which way they went."""
    pick = f"It picked {reply.text}." if kind == "pairwise" and reply.text and not reply.cause else ""
    return " ".join(filter(None, [pick, reply.reasoning]))


def _response(name: str, row: Row, answer: Answer) -> Response:
    scored = ABSTAINED if answer.value is None else "right" if answer.value == row.target else "wrong"
    times = [call.stored.reply.seconds or 0 for call in answer.calls]
    return Response(
        name,
        answer.written,
        UNSCORED if answer.cause else scored,
        answer.cause,
        probabilities=answer.probabilities,
        reasoning=answer.reasoning,
        evidence=answer.evidence,
        seconds=sum(times) or None,
        cost=sum(call.cost or 0 for call in answer.calls) or None,
    )


def _differ(sitting: Sitting, first: Response, second: Response) -> bool:
    if sitting.spec.kind == "choice":
        return first.chosen != second.chosen
    # An opponent has no mark of its own, and against it a tie is no difference.
    return len({"tie" if each.outcome in (UNMARKED, "split") else each.outcome for each in (first, second)}) > 1


def _rank(response: Response, base: str) -> tuple[bool, float]:
    """The worst first."""
    if base in ("latency_p95", "cost_per_1k"):
        return False, -((response.seconds if base == "latency_p95" else response.cost) or 0)
    place = _WORST_FIRST.index(response.outcome) if response.outcome in _WORST_FIRST else len(_WORST_FIRST)
    return _SOUGHT.get(base) not in (response.outcome, response.note), place
