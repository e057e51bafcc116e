"""A scorecard as a lab report: the verdict in plain words first, then the evidence."""

from collections.abc import Iterable

from gatelab.console.exports.bench import bench_document, spread_text
from gatelab.console.exports.document import (
    Bullets,
    Document,
    Heading,
    Paragraph,
    Table,
    counted,
    duration,
    number,
    percent,
    percent_between,
)
from gatelab.console.exports.written import calibration_document, full_scorecard
from gatelab.jobs.scoring.card import CandidateCard, Comparison, Figure, Finding, Scorecard
from gatelab.store.lab.criteria import HEADLINES, OUTCOMES, MetricName

_SHOWN_WHERE_THEY_APPLY = ("accuracy_withheld", "coverage_withheld", "handed_on", "read")
_MOST_WORTH_COUNTING = 99_999
_SHOWN_FOR_ORDERS = ("accuracy_mean", "order_range", "first_option")


def scorecard_document(card: Scorecard, with_provenance: bool = False) -> Document:
    document: Document = [Heading(f"Gate {card.gate}{' (provisional)' if card.provisional else ''}", 1)]
    document += [Paragraph(verdict_in_words(card)), _standings(card)]
    if notes := [f"{name}: {reason}." for name, entry in card.candidates.items() for reason in _reasons(entry)]:
        document.append(Bullets(notes))
    document += full_scorecard(card)
    document += _side_by_side(card) if card.benches else []
    for suite in card.suites:
        document += _suite(card, suite)
    document += _seeds(card)
    for bench in card.benches.values():
        document += bench_document(bench, level=2)
    document += [Heading("Criteria"), *_criteria(card), *_comparisons(card)]
    document += calibration_document(card.calibrations.values())
    if card.limitations:
        document += [Heading("Limitations"), Bullets(card.limitations)]
    document += _history(card)
    document += [Heading("Cost"), Paragraph(_cost(card))]
    return [*document, Heading("Provenance"), Bullets(_provenance(card))] if with_provenance else document


def _joined(names: Iterable[str]) -> str:
    *rest, last = names
    return f"{', '.join(rest)} and {last}" if rest else last


def _holder(card: Scorecard) -> str | None:
    changed = card.in_service in card.candidates and not card.candidates[card.in_service or ""].in_service
    return f"the earlier {card.in_service}" if changed else card.in_service


def verdict_in_words(card: Scorecard) -> str:
    if card.provisional:
        return "Answers are still missing, so nothing here is final. The figures cover only the rows answered so far."
    phrases = {"pass": "passed", "fail": "failed", "undecided": "could not be decided"}
    outcomes = {
        phrase: [name for name, entry in card.challengers.items() if entry.verdict == verdict]
        for verdict, phrase in phrases.items()
    }
    first = "; ".join(f"{_joined(names)} {phrase}" for phrase, names in outcomes.items() if names)
    ready = [name for name, entry in card.challengers.items() if entry.promotable]
    holder = _holder(card)
    stays = f"{holder} stays in service" if card.in_service else "nothing is in service"
    if ready:
        replacing = f"replace {holder}" if card.in_service else "go into service"
        command = f"gatelab promote {card.gate} {ready[0] if len(ready) == 1 else 'NAME'}"
        return f"In this gate, {first}. The evidence lets {' or '.join(ready)} {replacing}: run {command}."
    if passed := [name for name in outcomes["passed"] if not card.candidates[name].in_service]:
        return f"In this gate, {first}. Yet {stays} ({passed[0]}: {card.candidates[passed[0]].grounds})."
    return f"In this gate, {first}. So {stays}."


def _reasons(entry: CandidateCard) -> list[str]:
    undecided = [f"{f.rule} is undecided, as {f.reason}" for f in entry.criteria if f.reason and not entry.pending]
    return entry.reasons + undecided


def _standings(card: Scorecard) -> Table:
    def row(name: str, entry: CandidateCard) -> list[str]:
        roles = ["control" if name == card.control else "opponent"] * (name in card.baselines)
        roles += ["in service"] * entry.in_service
        met = sum(finding.verdict == "pass" for finding in entry.criteria)
        verdict = f"pending, {entry.pending} rows" if entry.pending else entry.verdict
        judged = [verdict, f"{met} of {len(entry.criteria)}"] if entry.criteria else ["-", "-"]
        return [name, entry.kind, *judged, ", ".join(roles) or ("may be promoted" if entry.promotable else "")]

    return Table(
        ["Candidate", "Kind", "Verdict", "Criteria met", "Standing"], [row(*item) for item in card.candidates.items()]
    )


def figure_text(metric: str, figure: Figure | None) -> str:
    if figure is None or figure.value is None:
        return "-"
    if not MetricName.parse(metric).is_share:
        return f"{number(figure.value)} ({number(figure.low)} to {number(figure.high)})"
    if figure.low == figure.high:
        return percent(figure.value)
    return percent_between(figure.value, figure.low, figure.high)


def _side_by_side(card: Scorecard) -> Document:
    """What each candidate gives, and what it takes."""
    quality = [f"{name}.{HEADLINES[suite.kind]}" for name, suite in card.suites.items()]
    bench, rows = next(iter(card.benches.values())), []
    for name, entry in card.candidates.items():
        timed = bench.models.get(name)
        cost = [spread_text(timed.decode_tok_s), number(timed.memory_gb)] if timed else ["-", "-"]
        figures = [figure_text(metric, entry.metrics.get(metric)) for metric in quality]
        rows.append([name, (timed and timed.format) or "-", *figures, *cost])
    return [Heading("Quality, speed and memory"), Table(["Candidate", "Format", *quality, "tok/s", "Memory GB"], rows)]


def _suite(card: Scorecard, suite: str) -> Document:
    facts = card.suites[suite]
    entries = card.candidates.values()

    def any_figure(name: str) -> list[Figure]:
        return [entry.metrics[f"{suite}.{name}"] for entry in entries if f"{suite}.{name}" in entry.metrics]

    headline = HEADLINES[facts.kind]
    names = [headline, *(OUTCOMES if facts.kind == "pairwise" else ())]
    named = [card.primary or "", *(finding.metric for entry in entries for finding in entry.criteria)]
    names += [metric.removeprefix(f"{suite}.") for metric in named if metric.startswith(f"{suite}.")]
    names += _SHOWN_FOR_ORDERS if any(figure.high for figure in any_figure("order_range")) else ()
    names += ["coverage"] if any((figure.value or 0) < 1 for figure in any_figure("coverage") if figure.n) else []
    names += ["looped"] if any(round((f.value or 0) * f.n) > f.unscored for f in any_figure("looped")) else []
    names = list(dict.fromkeys([*names, *filter(any_figure, _SHOWN_WHERE_THEY_APPLY)]))
    rows = [
        [candidate, *(figure_text(f"{suite}.{name}", entry.metrics.get(f"{suite}.{name}")) for name in names)]
        for candidate, entry in card.candidates.items()
    ]
    unscored = [getattr(entry.metrics.get(f"{suite}.{headline}"), "unscored", 0) for entry in entries]
    if any(unscored):
        names.append("unscored")
        rows = [[*row, str(count)] for row, count in zip(rows, unscored, strict=True)]
    size = counted(facts.rows, "row") + (f" in {counted(facts.groups, 'group')}" if facts.groups else "")
    size += f", {counted(facts.orders, 'order')}" if facts.orders else ""
    size += f", judged by {facts.judge}" if facts.judge else ""
    return [
        Heading(f"Suite {suite}: {size}{', in-sample' if facts.in_sample else ''} (95% intervals)"),
        Table(["Candidate", *names], [row for row in rows if set(row[1:]) - {"-", "0"}]),
        *(_by_tag(card, f"{suite}.{headline}.{column}.", column) for column in facts.by),
    ]


def _by_tag(card: Scorecard, prefix: str, column: str) -> Table:
    found = {name: [m for m in entry.metrics if m.startswith(prefix)] for name, entry in card.candidates.items()}
    metrics = sorted({metric for own in found.values() for metric in own})
    entries = {name: card.candidates[name] for name, own in found.items() if own}
    rows = [[m.removeprefix(prefix), *(figure_text(m, e.metrics.get(m)) for e in entries.values())] for m in metrics]
    return Table([f"{prefix.split('.')[1]} by {column}", *entries], rows)


def _seeds(card: Scorecard) -> Document:
    rows = []
    for name, entry in card.candidates.items():
        for metric, spread in entry.by_seed.items():
            spelt = percent if MetricName.parse(metric).is_share else number
            ends = f"{spelt(min(spread.values))} to {spelt(max(spread.values))}"
            rows.append([name, metric, str(entry.seeds), spelt(spread.mean), spelt(spread.deviation), ends])
    table = Table(["Candidate", "Metric", "Seeds", "Mean", "Deviation", "Range"], rows, key_columns=2)
    return [Heading("Seeds"), table, Paragraph("Every other figure, and each verdict, is the worst seed's.")] * bool(
        rows
    )


def _criteria(card: Scorecard) -> Document:
    def cell(finding: Finding | None) -> str:
        if not finding or finding.settled or finding.value is None:
            return finding.verdict if finding else "-"
        if finding.metric.partition(".")[0] in card.benches:
            return f"{finding.verdict}, not settled"
        needed = finding.groups_to_settle or finding.rows_to_settle
        size = (
            "many" if not needed or needed > _MOST_WORTH_COUNTING else f"{needed}{'g' * bool(finding.groups_to_settle)}"
        )
        return f"{finding.verdict}, ~{size}"

    findings = {name: {finding.rule: finding for finding in entry.criteria} for name, entry in card.candidates.items()}
    rules = dict.fromkeys(rule for name in card.challengers for rule in findings[name])
    rows = [[rule, *(cell(own.get(rule)) for own in findings.values())] for rule in rules]
    key = Paragraph("~N: not settled, as the interval holds the threshold. About N rows (g: groups) would settle it.")
    return [Table(["Criterion", *findings], rows), *([key] if any("~" in c for row in rows for c in row[1:]) else [])]


def _comparisons(card: Scorecard) -> Document:
    def table(opponent: str, metric: str, found: dict[str, Comparison | None]) -> Document:
        is_share, rows = MetricName.parse(metric).is_share, []
        for name, each in found.items():
            if each:
                ends = (each.delta, each.low, each.high)
                delta, low, high = (f"{end * 100:+.1f}" if is_share else number(end) for end in ends)
                moved = "-" if each.gained is None else f"{each.gained}/{each.lost}"
                rows.append([name, f"{delta} ({low} to {high})", moved, number(each.p), number(each.p_holm)])
        headers = ["Candidate", "Difference, points" if is_share else "Difference", "Won/lost", "p", "p (Holm)"]
        return [Heading(f"Against {opponent}, on {metric}"), Table(headers, rows)] if rows else []

    headlines = [f"{name}.{HEADLINES[suite.kind]}" for name, suite in card.suites.items() if not suite.in_sample]
    relative = [f.metric for entry in card.candidates.values() for f in entry.criteria if f.against_control]
    document: Document = []
    for metric in dict.fromkeys(filter(None, [card.primary, *relative, *headlines])):
        found = {name: entry.versus_control.get(metric) for name, entry in card.challengers.items()}
        for opponent in dict.fromkeys(entry.opponent for entry in card.challengers.values()):
            own = {name: each for name, each in found.items() if card.candidates[name].opponent == opponent}
            document += table(f"the control, {opponent}" if opponent == card.control else str(opponent), metric, own)
    if card.primary and any(not promotion.rolled_back for promotion in card.promotions):
        found = {name: entry.versus_service for name, entry in card.challengers.items()}
        document += table(f"what is in service, {_holder(card)}", card.primary, found)
    return document


def _history(card: Scorecard) -> Document:
    amendments = [
        f"{amendment.at[:10]}: {amendment.reason} ({'; '.join(amendment.changes)}). Verdicts before: "
        f"{', '.join(f'{name} {verdict}' for name, verdict in amendment.verdicts_before.items()) or 'none'}."
        for amendment in card.amendments
    ]
    service = [
        f"{promotion.at[:10]}: {promotion.candidate} was promoted; {promotion.grounds}."
        + (f" Rolled back on {promotion.rolled_back[:10]}." if promotion.rolled_back else "")
        for promotion in card.promotions
    ]
    if best := card.best_learned:
        service.append(
            f"The best learned candidate is {best.candidate} ({best.content[:8]}, {best.at[:10]}), "
            f"with {percent(best.value)} on {best.metric}."
        )
    sections = {"Amendments": amendments, "History": service}
    return [block for title, items in sections.items() if items for block in (Heading(title), Bullets(items))]


def _cost(card: Scorecard) -> str:
    cost = card.cost
    wall = "" if cost.wall_seconds is None else f"The runs that it was part of took {duration(cost.wall_seconds)}. "
    wall += (
        f"Their jobs held a GPU for {number(cost.gpu_minutes)} minutes. " if cost.gpu_minutes else "No job held a GPU. "
    )
    money = "" if cost.money is None else f", and cost {number(cost.money)} at the prices set"
    return (
        f"{wall}The figures rest on {counted(cost.answers, 'stored answer')}, which took "
        f"{duration(cost.model_seconds)} of model time, "
        f"{cost.tokens_in:,} tokens in and {cost.tokens_out:,} out{money}."
    )


def _provenance(card: Scorecard) -> list[str]:
    def spelt(value: object) -> str:
        return ", ".join(f"{key} {inner}" for key, inner in value.items()) if isinstance(value, dict) else str(value)

    lines = []
    for key, value in card.provenance.items():
        title = key.replace("_", " ").capitalize()
        if isinstance(value, dict) and key != "versions":
            lines += [f"{title} of {name}: {spelt(inner)}" for name, inner in value.items()]
        elif value:
            lines.append(f"{title}: {spelt(value)}")
    return lines
