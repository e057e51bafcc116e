"""One candidate's answers to one suite."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress

from gatelab.jobs.candidates.base import Candidate, Question
from gatelab.jobs.candidates.orders import in_orders
from gatelab.jobs.plan.book import NOTHING, Answer, Waits, waits_of
from gatelab.jobs.plan.experiment import Experiment, Rows
from gatelab.jobs.scoring.graders import grades, outcomes, pattern_of
from gatelab.jobs.scoring.judges import Judge
from gatelab.store.content import draw, fold
from gatelab.store.data.rows import Row
from gatelab.store.errors import LabError
from gatelab.store.lab.criteria import PER_OPTION, MetricName
from gatelab.store.lab.gates import ChoiceSuite, Suite
from gatelab.store.lab.written import KeyedSuite

STOPPED = "not asked, as it could no longer pass"


@dataclass
class Sitting:
    suite: str
    spec: Suite
    rows: list[Row]
    """Those that have all their answers, which once nothing waits is every row."""
    orders: list[list[str]]
    answers: list[list[Answer]]
    """By order, then by row. A candidate that cannot see the order has one list."""
    withheld: list[list[Answer]] | None
    marks: list[Answer] | None
    """Of written answers, each one's grade, or its outcome against the opponent."""
    sees_order: bool
    pending: int
    waits: Waits

    @cached_property
    def every_answer(self) -> list[Answer]:
        return [answer for in_order in (*self.answers, *(self.withheld or ())) for answer in in_order]


def suite_rows(experiment: Experiment, suite: str) -> Rows:
    def read() -> Rows:
        spec = experiment.lab.suites[suite]
        rows, waits = experiment.rows(spec.data, spec.choice if isinstance(spec, ChoiceSuite) else None)
        grader = spec.grader if isinstance(spec, KeyedSuite) else None
        for row in () if waits else rows:
            for column in spec.by:
                row.cell(column, f"[suites.{suite}]")
            if grader == "pattern":
                pattern_of(row)
        if unkeyed := None if waits or grader == "declines" else next((row for row in rows if not row.target), None):
            raise LabError(
                f"{unkeyed.place} (id {unkeyed.id}) has no target, so [suites.{suite}] cannot score it. "
                "Fill it in, or name the right column with `target`."
            )
        return Rows(rows, waits)

    return experiment.once(("suite rows", suite), read)


def tag_of(row: Row, column: str) -> str:
    return fold((row.cells or {}).get(column, "")) or "none"


def counts_in(spec: Suite, metric: MetricName, row: Row) -> bool:
    """A metric may cover only the rows of one option, or of one tag."""
    if metric.option is None:
        return True
    if spec.kind == "choice" and metric.base in PER_OPTION:
        return row.target == metric.option
    column, _, tag = metric.option.partition(".")
    return tag_of(row, column) == tag


def judge_of(experiment: Experiment, suite: str) -> Judge | None:
    spec = experiment.lab.suites[suite]
    return None if isinstance(spec, ChoiceSuite) or not spec.judge else Judge(experiment, spec, spec.kind)


def suite_questions(experiment: Experiment, spec: ChoiceSuite) -> list[Question]:
    return in_orders(replace(experiment.question(spec.choice), decoding=spec.decoding()), spec.orders)


def sit(
    experiment: Experiment,
    candidate: Candidate,
    suite: str,
    limit: int | None = None,
    opponent: Candidate | None = None,
    stopped: bool = False,
) -> Sitting:
    """If it is `stopped`, the answers that it lacks are unscored, and are not asked for."""
    opponent = opponent if experiment.lab.suites[suite].kind == "pairwise" else None
    key = "sitting", candidate, suite, limit, opponent, stopped
    return experiment.once(key, lambda: _sit(experiment, candidate, suite, limit, opponent, stopped))


def _sit(
    experiment: Experiment,
    candidate: Candidate,
    suite: str,
    limit: int | None,
    opponent: Candidate | None,
    stopped: bool,
) -> Sitting:
    rows, waits = suite_rows(experiment, suite)
    if limit:
        rows = sorted(rows, key=lambda row: draw("sample", row.input))[:limit]
    return answer_rows(experiment, candidate, suite, rows, waits, opponent, stopped)


def answer_rows(
    experiment: Experiment,
    candidate: Candidate,
    suite: str,
    rows: list[Row],
    row_waits: Waits,
    opponent: Candidate | None,
    stopped: bool = False,
) -> Sitting:
    spec, judge = experiment.lab.suites[suite], judge_of(experiment, suite)
    orders, withheld, marks = [], [], []
    with experiment.book.later(row_waits), experiment.book.wanting(not stopped):
        if isinstance(spec, ChoiceSuite):
            questions = suite_questions(experiment, spec)
            orders = [question.names for question in questions]
            asked = questions if candidate.sees_order else questions[:1]
            answers = [candidate.choose(rows, question) for question in asked]
            if not spec.in_sample and candidate.operations() & {row.group for row in rows}:
                withheld = [candidate.choose(rows, replace(question, withheld=True)) for question in asked]
        else:
            answers = [candidate.generate(rows, spec.decoding())]
            if isinstance(spec, KeyedSuite):
                marks = [grades(spec, judge, candidate.name, rows, answers[0])]
            elif judge and opponent:
                theirs = opponent.generate(rows, spec.decoding())
                marks = [outcomes(spec, judge, (candidate.name, opponent.name), rows, answers[0], theirs)]
    waits = row_waits.union(*map(waits_of, answers + withheld + marks))
    pending = 0
    if stopped and not row_waits:
        waits, unasked = NOTHING, Answer(cause=STOPPED)
        answers, withheld, marks = (
            [[unasked if answer.waits else answer for answer in each] for each in lists]
            for lists in (answers, withheld, marks)
        )
    elif waits:
        by_row = zip(*answers, *withheld, *marks, strict=True)
        complete = [not row_waits and not any(answer.waits for answer in of_row) for of_row in by_row]
        rows, pending = list(compress(rows, complete)), complete.count(False)
        answers, withheld, marks = (
            [list(compress(each, complete)) for each in lists] for lists in (answers, withheld, marks)
        )
    marked = marks[0] if marks else None
    return Sitting(suite, spec, rows, orders, answers, withheld or None, marked, candidate.sees_order, pending, waits)
