"""The rows behind a figure, and a gate's history, as reports."""

from collections import Counter
from datetime import datetime
from typing import TYPE_CHECKING

from gatelab.console.exports.document import Document, Heading, Paragraph, Table, counted, number, percent
from gatelab.console.exports.scorecard import figure_text
from gatelab.store.lab.criteria import MetricName

if TYPE_CHECKING:
    from gatelab.jobs.api.drilling import Behind, Case, Response
    from gatelab.jobs.api.history import PastRun

_MOST_CLASSES = 8
_MOST_PROBABILITIES = 5


def behind_title(behind: Behind) -> str:
    who, pending = " against ".join(behind.candidates), counted(behind.pending, "row")
    return f"{who}, on {behind.metric}{f' (provisional: {pending} pending)' if behind.pending else ''}"


def outcome_of(behind: Behind, case: Case) -> str:
    return "/".join(map(said_of, case.responses[: 1 + behind.compared]))


def said_of(response: Response) -> str:
    return f"{response.outcome} ({response.note})" if response.note else response.outcome


def _how_it_counts(behind: Behind, counts: Counter[str]) -> str:
    if behind.counted is None:
        return ""
    base = MetricName.parse(behind.metric).base
    ways = {
        "as the mean over all orders": base in ("accuracy_mean", "first_option"),
        "with a tie or a split as half": base == "win_rate" and bool(counts["tie"] or counts["split"]),
        "with the unscored held against it": bool(counts["unscored"]),
    }
    rows = f"{behind.counted:,.2f}".rstrip("0").removesuffix(".")
    share = f" {percent(behind.counted / behind.of)} is {rows} of {behind.of:,}"
    return ", ".join([share, *filter(ways.get, ways)]) + "."


def behind_summary(behind: Behind) -> str:
    if behind.repeats:
        return "\n".join(
            f"{name}, in each repeat: {', '.join(map(number, each)) or 'not timed'}"
            for name, each in behind.repeats.items()
        )
    counts = Counter(outcome_of(behind, case) for case in behind.cases)
    size = f"They differ on {len(behind.cases):,} of {behind.of:,}" if behind.compared else counted(behind.of, "row")
    text = (
        f"{size}{':' if counts else ''} {', '.join(f'{n:,} {outcome}' for outcome, n in counts.items())}".strip() + "."
    )
    text += _how_it_counts(behind, counts) if behind.of else ""
    if behind.held_back:
        text += f" The blind read has yet to see {counted(behind.held_back, 'row')}."
    text += f" Fit {behind.seed}, the worst of {behind.seeds}." * (behind.seeds > 1)
    if len(behind.orders) > 1:
        text += f" Order {behind.order} of {len(behind.orders)}: {', '.join(behind.orders[behind.order - 1][:4])}"
        text += "..." if len(behind.orders[0]) > 4 else "."
    return text


def confusion_document(behind: Behind) -> Document:
    """With many classes a matrix cannot be read, so the commonest mix-ups stand for it."""
    if not (matrix := behind.confusion):
        return []
    chosen = {answer for row in matrix.values() for answer in row}
    answers = [*matrix, *sorted(chosen - matrix.keys(), key=lambda answer: (answer.startswith("("), answer))]
    if len(answers) <= _MOST_CLASSES:
        rows = [[key, *(str(row.get(answer, ".")) for answer in answers)] for key, row in matrix.items()]
        return [Table(["Key \\ answer", *answers], rows)]
    mixed = Counter({(key, answer): n for key, row in matrix.items() for answer, n in row.items() if answer != key})
    rows = [[*pair, str(count)] for pair, count in mixed.most_common(_MOST_CLASSES)]
    return [Table(["Key", "Mistaken for", "Rows"], rows, key_columns=3)] if rows else []


def case_parts(case: Case) -> list[tuple[str, str]]:
    """Return each part's title and text."""
    parts = [(f"Prompt{f' (group {case.group})' if case.group else ''}", case.prompt), ("Key", case.key)]
    parts += [part for response in case.responses for part in _response_parts(response)]
    for response in case.responses:
        sides = [f", with {response.candidate} as {side}" for side in "AB"]
        about = sides if len(response.judge) == len(sides) else [f", on {response.candidate}"] * len(response.judge)
        parts += [(f"The judge{each}", text) for each, text in zip(about, response.judge, strict=True)]
    return [(title, text) for title, text in parts if text]


def _response_parts(response: Response) -> list[tuple[str, str]]:
    shares = Counter(response.probabilities or {}).most_common(_MOST_PROBABILITIES)
    facts: list[object] = [response.outcome.strip("-"), response.note, response.cause]
    facts += [response.seconds and f"{number(response.seconds * 1000)} ms"]
    facts += [response.cost and f"cost {number(response.cost * 1000)} per 1,000"]
    noted = ", ".join(fact for fact in facts if isinstance(fact, str) and fact)
    return [
        (f"{response.candidate}{f' ({noted})' if noted else ''}", response.answer or "(no answer)"),
        ("Its probabilities", ", ".join(f"{option} {percent(share)}" for option, share in shares)),
        ("Its reasoning", response.reasoning),
        ("Its evidence", response.evidence),
    ]


def behind_document(behind: Behind, most: int) -> Document:
    document: Document = [Heading(behind_title(behind), 1), Paragraph(behind_summary(behind))]
    document += confusion_document(behind)
    for case in behind.cases[:most]:
        document += [
            Heading(f"Row {case.id}"),
            Paragraph("\n".join(f"{title}: {text}" for title, text in case_parts(case))),
        ]
    more = len(behind.cases) - most
    return [*document, Paragraph(f"And {more:,} more. Raise --limit, or use --json.")] if more > 0 else document


def run_date(past: PastRun) -> str:
    return datetime.fromtimestamp(past.at).strftime("%Y-%m-%d %H:%M")


def run_changes(past: PastRun) -> str:
    return ", ".join(["unfinished"] * past.provisional + past.changed)


def history_document(runs: list[PastRun]) -> Document:
    document: Document = []
    for past in runs:
        rows = [
            [name, verdict, figure_text(past.metric, past.figures.get(name))] for name, verdict in past.verdicts.items()
        ]
        document.append(Heading(f"Run {past.run}, {run_date(past)}"))
        document += [Paragraph(f"Changed: {changes}.")] if (changes := run_changes(past)) else []
        document += [Table(["Candidate", "Verdict", past.metric], rows)] if rows else []
    return document
