"""Grades a sitting, and gives each metric as one sample for each option order."""

from collections.abc import Callable, Sequence

from gatelab.jobs.plan.book import Answer
from gatelab.jobs.plan.experiment import Experiment
from gatelab.jobs.scoring.graders import LOOPED, has_looped
from gatelab.jobs.scoring.reading import rulings
from gatelab.jobs.scoring.samples import MacroF1, OrderRange, Sample, Share, Spending, WinRate
from gatelab.jobs.scoring.suites import Sitting, tag_of
from gatelab.jobs.stats.intervals import Groups
from gatelab.store.data.rows import groups_of
from gatelab.store.lab.criteria import PER_TAG
from gatelab.store.lab.gates import ChoiceSuite
from gatelab.store.lab.written import KeyedSuite, PairwiseSuite, WrittenSuite

Metrics = dict[str, Sequence[Sample]]
_COUNTED = {
    "keyed": {"match": ("match",), "partial": ("partial",), "miss": ("miss", LOOPED)},
    "pairwise": {"win": ("win",), "tie": ("tie", "split"), "loss": ("loss",), "split": ("split",)},
}
_NETS: dict[str | None, int] = {"win": 1, "tie": 0, "split": 0, "loss": -1}


def measure(sitting: Sitting) -> Metrics:
    groups, spec = groups_of(sitting.rows), sitting.spec
    graded = _choice(sitting, groups) if isinstance(spec, ChoiceSuite) else _written(sitting, spec, groups)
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
    for suffix, indices in list(_slices(sitting).items())[1:]:
        own_groups = groups and [groups[index] for index in indices]
        metrics[f"accuracy{suffix}"] = [Share.of([hits[index] for index in indices], own_groups) for hits in outcomes]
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


def _written(sitting: Sitting, spec: KeyedSuite | PairwiseSuite, groups: Groups) -> Metrics:
    loops = [True if has_looped(a, spec) else None if a.cause else False for a in sitting.answers[0]]
    marks = sitting.marks
    if isinstance(spec, KeyedSuite) and marks is not None:
        loops = [
            None if mark.cause and loop is None else mark.value == LOOPED
            for mark, loop in zip(marks, loops, strict=True)
        ]
    metrics: Metrics = {}
    for suffix, indices in _slices(sitting).items() if marks is not None else ():
        own, own_groups = [(marks or [])[index] for index in indices], groups and [groups[index] for index in indices]
        if spec.kind == "pairwise":
            metrics[f"win_rate{suffix}"] = [WinRate([_NETS.get(mark.value) for mark in own], own_groups)]
        for name, among in _COUNTED[spec.kind].items():
            if not suffix or name in PER_TAG[spec.kind]:
                metrics[name + suffix] = [Share.of([None if m.cause else m.value in among for m in own], own_groups)]
        if isinstance(spec, KeyedSuite) and not spec.judge:  # a grader gives none
            metrics[f"partial{suffix}"] = [Share.of([False] * len(own), own_groups)]
    return metrics | {"looped": [Share.of(loops, groups)]}


def _slices(sitting: Sitting) -> dict[str, list[int]]:
    """Return all rows, and those of each tag, by what that adds to a metric's name."""
    tagged: dict[str, list[int]] = {}
    for column in sitting.spec.by:
        for index, row in enumerate(sitting.rows):
            tagged.setdefault(f".{column}.{tag_of(row, column)}", []).append(index)
    return {"": list(range(len(sitting.rows)))} | dict(sorted(tagged.items()))


def blind_read(experiment: Experiment, sitting: Sitting, spec: WrittenSuite) -> list[Sample]:
    read = rulings(experiment, sitting, spec)
    return [Share.of([ruling for _, _, ruling in read], groups_of([row for row, _, _ in read]))]


def _seconds(answer: Answer) -> float | None:
    return _total([call.stored.reply.seconds for call in answer.calls])


def _cost(answer: Answer) -> float | None:
    total = _total([call.cost for call in answer.calls])
    return total and total * 1000


def _total(amounts: list[float | None]) -> float | None:
    return None if not amounts or None in amounts else sum(filter(None, amounts))
