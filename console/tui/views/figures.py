"""A scorecard's figures as cells and as drawn intervals."""

from collections.abc import Callable

from rich.text import Text

from gatelab.console.exports.document import number, percent
from gatelab.console.exports.scorecard import figure_text
from gatelab.console.exports.written import NOT_VALID
from gatelab.console.tui.widgets.charts import Intervals, Span
from gatelab.console.tui.widgets.text import line, style_of
from gatelab.jobs.scoring.card import CandidateCard, Comparison, Figure, Finding, Scorecard
from gatelab.jobs.scoring.verdicts import overall
from gatelab.store.lab.criteria import HEADLINES, OUTCOMES, Criterion, MetricName
from gatelab.store.lab.expansion import ON


def deciding_metrics(card: Scorecard) -> list[str]:
    named = [card.primary, *(finding.metric for entry in card.candidates.values() for finding in entry.criteria)]
    return list(dict.fromkeys(filter(None, named)))


def metrics_in_order(card: Scorecard) -> list[str]:
    """Those that decide come first."""
    figures = [item for entry in card.candidates.values() for item in entry.metrics.items()]
    headlines = [f"{name}.{HEADLINES[suite.kind]}" for name, suite in card.suites.items()]
    measured = [metric for metric, figure in figures if figure.value is not None]
    return list(dict.fromkeys([*deciding_metrics(card), *headlines, *measured]))


def speller(metric: str) -> Callable[[float], str]:
    return percent if MetricName.parse(metric).is_share else number


def _findings(entry: CandidateCard, metric: str) -> list[Finding]:
    return [finding for finding in entry.criteria if finding.metric == metric]


def _verdict(findings: list[Finding]) -> str:
    return overall(findings) if findings else ""


def cell(entry: CandidateCard, metric: str, with_interval: bool) -> Text:
    figure = entry.metrics.get(metric)
    if not figure or figure.value is None:
        return line(NOT_VALID if metric.partition(".")[0] in entry.not_valid else "-", "dim")
    text = figure_text(metric, figure) if with_interval else speller(metric)(figure.value)
    if entry.pending:
        return line(f"~{text}", "italic yellow")
    verdict = _verdict(_findings(entry, metric))
    return line(f"{text} {verdict}", style_of(verdict))


def span(name: str, metric: str, figure: Figure | None, style: str) -> Span | None:
    if not figure or figure.value is None or figure.low is None or figure.high is None:
        return None
    return Span(name, figure.low, figure.value, figure.high, style, figure_text(metric, figure), (), None)


def _is_paired(finding: Finding) -> bool:
    """By its rule, since a finding that is pending does not say."""
    return Criterion.parse(finding.rule).against_control


def _limits(findings: list[Finding]) -> tuple[float, ...]:
    return tuple(Criterion.parse(finding.rule).threshold for finding in findings)


def _opponents_value(card: Scorecard, entry: CandidateCard, metric: str) -> float | None:
    """An opponent's own wins are of another bout, so they are nothing to measure against."""
    if not entry.opponent or MetricName.parse(metric).base in ("win_rate", *OUTCOMES):
        return None
    figure = card.candidates[entry.opponent].metrics.get(metric)
    return figure.value if figure else None


def _p_value(gain: Comparison) -> str:
    """The corrected one is what a promotion goes by."""
    if gain.p_holm is not None and gain.p_holm != gain.p:
        return f", Holm p {number(gain.p_holm, 2)}"
    return "" if gain.p is None else f", p {number(gain.p, 2)}"


def plots(card: Scorecard, metric: str) -> list[Intervals]:
    """A criterion against the control is decided by the paired difference, so that has a plot, which then leads."""
    levels, gains, rules = list[Span](), list[Span](), {False: dict[str, None](), True: dict[str, None]()}
    spell = speller(metric)

    def signed(gain: float) -> str:
        return f"{gain * 100:+.1f}" if spell is percent else number(gain)

    for name, entry in card.candidates.items():
        own = {paired: [f for f in _findings(entry, metric) if _is_paired(f) == paired] for paired in rules}
        for paired, findings in own.items():
            rules[paired] |= dict.fromkeys(finding.rule.removeprefix(metric).strip() for finding in findings)
        style = "yellow" if entry.pending else style_of(_verdict(own[False]))
        if level := span("~" * bool(entry.pending) + name, metric, entry.metrics.get(metric), style):
            levels.append(level._replace(limits=_limits(own[False]), control=_opponents_value(card, entry, metric)))
        if gain := entry.versus_control.get(metric):
            note = f"{signed(gain.delta)} ({signed(gain.low)} to {signed(gain.high)}){_p_value(gain)}"
            # On a surface, the control is on the same one.
            is_control = (entry.opponent or "").partition(ON)[0] == (card.control or "").partition(ON)[0]
            who, style = name if is_control else f"{name} vs {entry.opponent}", style_of(_verdict(own[True]))
            gains.append(Span(who, gain.low, gain.delta, gain.high, style, note, _limits(own[True]), 0.0))
    level_title, gain_title = (f"{metric} {' and '.join(rules[paired])}".strip() for paired in rules)
    gain_title += f": {'points' if spell is percent else 'difference'} from the control"
    drawn = [
        *([Intervals(level_title, levels, spell)] if levels else []),
        *([Intervals(gain_title, gains, signed)] if gains else []),
    ]
    return drawn[::-1] if rules[True] and not rules[False] else drawn
