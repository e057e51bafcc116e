"""The parts of a scorecard that are about written answers and their judges."""

from collections import Counter
from collections.abc import Iterable

from gatelab.console.exports.document import (
    Bullets,
    Document,
    Heading,
    Paragraph,
    Table,
    number,
    percent,
    percent_between,
)
from gatelab.jobs.scoring.card import CalibrationCard, CandidateCard, Scorecard
from gatelab.store.lab.expansion import ON

NOT_VALID = "not valid"


def full_scorecard(card: Scorecard) -> Document:
    """Every candidate on every suite, in counts."""
    if all(suite.kind == "choice" for suite in card.suites.values()):
        return []
    titles = {"choice": "accuracy", "keyed": "match/partial/miss", "pairwise": "head to head"}
    headers = [f"{name} {titles[suite.kind]} ({suite.rows})" for name, suite in card.suites.items()]
    rows = [[name, *(_cell(card, entry, suite) for suite in card.suites)] for name, entry in card.candidates.items()]
    loops = [_loops(entry, card.suites) for entry in card.candidates.values()]
    if any(looped for looped, _ in loops):
        headers.append("looped")
        rows = [[*row, f"{looped}/{total}"] for row, (looped, total) in zip(rows, loops, strict=True)]
    excuses = dict.fromkeys(
        f"{suite} is not valid on the surface {name.partition(ON)[2]}: {reason.rstrip('.')}."
        for name, entry in card.candidates.items()
        for suite, reason in entry.not_valid.items()
    )
    return [Heading("Full scorecard"), Table(["Run", *headers], rows), *([Bullets(list(excuses))] if excuses else [])]


def _loops(entry: CandidateCard, suites: Iterable[str]) -> tuple[int, int]:
    """An unscored answer counts against the share, and is no loop."""
    figures = [entry.metrics[name] for suite in suites if (name := f"{suite}.looped") in entry.metrics]
    return sum(round((f.value or 0) * f.n) - f.unscored for f in figures), sum(figure.n for figure in figures)


def _cell(card: Scorecard, entry: CandidateCard, suite: str) -> str:
    kind, counts = card.suites[suite].kind, Counter(entry.counts.get(suite))
    if suite in entry.not_valid:
        return NOT_VALID
    if kind == "choice":
        return percent(entry.metrics[f"{suite}.accuracy"].value)
    if not counts:
        return "-"
    gaps = f", {counts['unscored']} unscored" if "unscored" in counts else ""
    if kind == "keyed":
        return f"{counts['match']}/{counts['partial']}/{counts['miss'] + counts['looped']}{gaps}"
    wins, losses, ties = counts["win"], counts["loss"], counts["tie"] + counts["split"]
    outcome = "won" if wins > losses else "lost" if losses > wins else "drew"
    tied = f", {ties} tied" if ties else ""
    return f"{outcome} {max(wins, losses)}-{min(wins, losses)} vs {entry.opponent}{tied}{gaps}"


def calibration_document(cards: Iterable[CalibrationCard], level: int = 2) -> Document:
    def row(card: CalibrationCard) -> list[str]:
        return [
            f"{card.judge} on {card.name}",
            str(card.rows),
            percent_between(card.agreement, card.agreement_low, card.agreement_high),
            ", ".join(map(percent, card.agreement_by_position)) or "-",
            percent(card.consistency),
            f"{number(card.kappa, 2)} ({number(card.kappa_low, 2)})",
            "yes" if card.counts else "no",
        ]

    cards = list(cards)
    headers = ["Judge", "Rows", "Agreement", "By position", "Consistency", "Kappa (floor)", "Counts"]
    notes = [f"{card.name}: {count} unscored, as {cause}." for card in cards for cause, count in card.unscored.items()]
    table: Document = [Heading("Judges against known labels", level), Table(headers, list(map(row, cards)))]
    return [*table, *([Paragraph(" ".join(notes))] if notes else [])] if cards else []
