"""A ledger in figures."""

from collections import Counter
from dataclasses import dataclass
from itertools import combinations

from gatelab.jobs.stats.agreement import cohen_kappa, mean_kappa
from gatelab.jobs.stats.intervals import share_interval
from gatelab.jobs.steps.ledger import Entry, Ledger
from gatelab.jobs.steps.twins import TwinTally
from gatelab.store.data.rows import groups_of


@dataclass
class Agreement:
    rows: int
    admitted: int
    agreement: float | None
    """Of the rows that every source answered, those on which all say the same."""
    agreement_low: float | None
    agreement_high: float | None
    kappa: float | None


@dataclass
class Pair:
    sources: tuple[str, str]
    rows: int
    agreement: float | None
    kappa: float | None


@dataclass
class SourceReport:
    matches_target: float | None
    unscored: dict[str, int]


@dataclass
class Audit:
    rows: int
    wrong: int
    error_rate: float
    low: float
    high: float


@dataclass
class LedgerReport(Agreement):
    name: str
    disputed: int
    unscored: int
    consensus_only: int
    over_cap: int
    settled: int
    rejected: int
    by_class: dict[str, Agreement]
    """Over the rows that any source put in the class. Its kappa is of the class against the rest."""
    by_origin: dict[str, Agreement]
    pairs: list[Pair]
    sources: dict[str, SourceReport]
    twins: TwinTally | None
    audit: Audit | None


def ledger_report(ledger: Ledger) -> LedgerReport:
    entries, names = ledger.entries, ledger.spec.sources
    fates = Counter(entry.fate for entry in entries)
    origins = {"original": False, "generated": True} if ledger.spec.twins else {"original": False}
    return LedgerReport(
        **vars(_agreement(entries)),
        name=ledger.name,
        disputed=fates["disputed"],
        unscored=fates["unscored"],
        consensus_only=sum(entry.fate == "admitted" and not entry.anchored for entry in entries),
        over_cap=fates["over_cap"],
        settled=sum(entry.settled for entry in entries),
        rejected=fates["rejected"],
        by_class={option: _class_agreement(entries, option) for option in ledger.question.names},
        by_origin={key: _agreement([e for e in entries if e.row.generated == made]) for key, made in origins.items()},
        pairs=[_pair(entries, first, second) for first, second in combinations(names, 2)],
        sources={name: _source(entries, name) for name in names},
        twins=ledger.twins if ledger.spec.twins else None,
        audit=_audit([entry for entry in entries if entry.audit]),
    )


def _mean(outcomes: list[bool]) -> float | None:
    return sum(outcomes) / len(outcomes) if outcomes else None


def _ballots(entries: list[Entry]) -> list[list[str | None]]:
    return [[vote.value for vote in entry.votes.values()] for entry in entries if entry.fate != "unscored"]


def _agreement(entries: list[Entry]) -> Agreement:
    scored = [entry for entry in entries if entry.fate != "unscored"]
    agreed = [entry.consensus is not None for entry in scored]
    low, high = share_interval(agreed, groups_of([entry.row for entry in scored])) if scored else (None, None)
    admitted = sum(entry.fate == "admitted" for entry in entries)
    kappa = mean_kappa(list(zip(*_ballots(entries), strict=True)))
    return Agreement(len(entries), admitted, _mean(agreed), low, high, kappa)


def _class_agreement(entries: list[Entry], option: str) -> Agreement:
    report = _agreement([entry for entry in entries if any(vote.value == option for vote in entry.votes.values())])
    report.admitted = sum(entry.fate == "admitted" and entry.label == option for entry in entries)
    report.kappa = mean_kappa([[vote == option for vote in votes] for votes in zip(*_ballots(entries), strict=True)])
    return report


def _pair(entries: list[Entry], first: str, second: str) -> Pair:
    both = [entry.votes for entry in entries if not (entry.votes[first].cause or entry.votes[second].cause)]
    one, other = [votes[first].value for votes in both], [votes[second].value for votes in both]
    agreed = [a is not None and a == b for a, b in zip(one, other, strict=True)]
    return Pair((first, second), len(both), _mean(agreed), cohen_kappa(one, other))


def _source(entries: list[Entry], name: str) -> SourceReport:
    matches = [e.votes[name].value == e.row.target for e in entries if e.row.target and not e.row.generated]
    return SourceReport(_mean(matches), dict(Counter(cause for e in entries if (cause := e.votes[name].cause))))


def _audit(entries: list[Entry]) -> Audit | None:
    # The sample is drawn row by row, so its rows are independent whatever their groups.
    wrong = [entry.label != entry.consensus for entry in entries]
    return Audit(len(wrong), sum(wrong), sum(wrong) / len(wrong), *share_interval(wrong, None)) if wrong else None
