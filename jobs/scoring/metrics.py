"""Grades a sitting, and gives each metric as one sample for each option order."""

from collections.abc import Callable, Sequence

from gatelab.jobs.plan.book import Answer
from gatelab.jobs.scoring.samples import MacroF1, OrderRange, Sample, Share, Spending
from gatelab.jobs.scoring.suites import Sitting
from gatelab.jobs.stats.intervals import Groups
from gatelab.jobs.stats.repetition import repetition
from gatelab.store.content import fold
from gatelab.store.data.rows import groups_of
from gatelab.store.lab.schema import KeyedSuite

Metrics = dict[str, Sequence[Sample]]


def measure(sitting: Sitting) -> Metrics:
    groups = groups_of(sitting.rows)
    graded = _keyed(sitting, sitting.spec, groups) if isinstance(sitting.spec, KeyedSuite) else _choice(sitting, groups)
    return graded | {
        "handed_on": [_share(answers, lambda answer: answer.handed_on, groups) for answers in sitting.answers],
        "latency_p95": [Spending([_seconds(answer) for answer in answers], 0.95) for answers in sitting.answers],
        "cost_per_1k": [Spending([_cost(answer) for answer in answers], None) for answers in sitting.answers],
    }


def _share(answers: Sequence[Answer], test: Callable[[Answer], bool], groups: Groups) -> Share:
    return Share.of([None if answer.cause else test(answer) for answer in answers], groups)


def _choice(sitting: Sitting, groups: Groups) -> Metrics:
    targets = [row.target for row in sitting.rows]

    def right(answers: list[Answer]) -> list[bool | None]:
        return [None if a.cause else a.value == target for a, target in zip(answers, targets, strict=True)]

    def coverage(by_order: list[list[Answer]]) -> list[Share]:
        return [_share(answers, lambda answer: answer.value is not None, groups) for answers in by_order]

    outcomes = [right(answers) for answers in sitting.answers]
    accuracy = [Share.of(in_order, groups) for in_order in outcomes]
    in_every_order = sitting.answers if sitting.sees_order else sitting.answers * len(sitting.orders)
    first = [
        Share.of([None if answer.cause else answer.value == order[0] for answer in answers], groups)
        for order, answers in zip(sitting.orders, in_every_order, strict=True)
    ]
    metrics: Metrics = {
        "accuracy": accuracy,
        "macro_f1": [
            MacroF1(targets, [a.value for a in answers], [i for i, a in enumerate(answers) if a.cause], share)
            for answers, share in zip(sitting.answers, accuracy, strict=True)
        ],
        "accuracy_mean": [Share.mean_of(accuracy)],
        "order_range": [OrderRange(accuracy, measured=len(accuracy) > 1 or not sitting.sees_order)],
        "first_option": [Share.mean_of(first)],
        "coverage": coverage(sitting.answers),
        "accuracy_withheld": [Share.of(right(a), groups) for a in sitting.withheld] if sitting.withheld else accuracy,
        "coverage_withheld": coverage(sitting.withheld or sitting.answers),
    }
    rows_of: dict[str, list[int]] = {option: [] for option in sorted(sitting.orders[0])}
    for index, target in enumerate(targets):
        rows_of[target].append(index)
    for option, indices in rows_of.items():
        own_groups = groups and [groups[index] for index in indices]
        recalled = [[in_order[index] for index in indices] for in_order in outcomes]
        metrics[f"recall.{option}"] = [Share.of(hits, own_groups) for hits in recalled]
        metrics[f"miss.{option}"] = [
            Share.of([None if h is None else not h for h in hits], own_groups) for hits in recalled
        ]
    return metrics


def exact_match(answer: str, key: str) -> bool:
    """Letter case, spacing and a closing full stop do not count."""
    return fold(answer).removesuffix(".") == fold(key).removesuffix(".")


def _keyed(sitting: Sitting, spec: KeyedSuite, groups: Groups) -> Metrics:
    def grade(answer: Answer, key: str) -> str | None:
        if answer.value is not None and exact_match(answer.value, key):
            return "match"
        # A loop usually runs until it is cut off, and is a miss all the same.
        written = answer.value or (answer.cause and answer.calls and answer.calls[-1].stored.reply.text) or ""
        if repetition(written) > spec.loop_threshold:
            return "looped"
        return None if answer.cause else "miss"

    grades = [grade(answer, row.target) for answer, row in zip(sitting.answers[0], sitting.rows, strict=True)]

    def share(*among: str) -> list[Share]:
        return [Share.of([None if grade is None else grade in among for grade in grades], groups)]

    partial = [Share.of([False] * len(grades), groups)]  # the exact grader gives none
    return {"match": share("match"), "partial": partial, "miss": share("miss", "looped"), "looped": share("looped")}


def _seconds(answer: Answer) -> float | None:
    return _total([call.stored.reply.seconds for call in answer.calls])


def _cost(answer: Answer) -> float | None:
    total = _total([call.cost for call in answer.calls])
    return total and total * 1000


def _total(amounts: list[float | None]) -> float | None:
    return None if not amounts or None in amounts else sum(filter(None, amounts))
