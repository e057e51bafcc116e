"""The ledger: each row's blind votes, and its fate."""

import math
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Literal

from gatelab.jobs.candidates.base import Candidate
from gatelab.jobs.candidates.orders import in_orders
from gatelab.jobs.candidates.recorded import PersonCandidate, RecordedCandidate
from gatelab.jobs.plan.book import NOTHING, Answer, waits_of
from gatelab.jobs.steps.twins import TwinTally, write_twins
from gatelab.store.content import digest, draw
from gatelab.store.data.rows import Row
from gatelab.store.lab.references import refusal
from gatelab.store.records import top_option

if TYPE_CHECKING:
    from gatelab.jobs.plan.experiment import Experiment

Fate = Literal["admitted", "disputed", "unscored", "over_cap", "rejected"]
# No table can have these names.
SETTLER, AUDITOR = "(disputes)", "(audit)"


@dataclass
class Entry:
    row: Row
    votes: dict[str, Answer]
    fate: Fate
    label: str | None
    anchored: bool = False
    settled: bool = False
    audit: Answer | None = None

    @property
    def consensus(self) -> str | None:
        values = {vote.value for vote in self.votes.values()}
        return values.pop() if len(values) == 1 else None


class Ledger:
    def __init__(self, experiment: Experiment, name: str) -> None:
        self.name = name
        self.spec = experiment.lab.labels[name]
        self.question = experiment.question(self.spec.choice)
        self.sources = [experiment.candidate(source) for source in self.spec.sources]
        self.settler = PersonCandidate(SETTLER, experiment.book)
        self.auditor = PersonCandidate(AUDITOR, experiment.book)
        self.people = [source for source in self.sources if isinstance(source, PersonCandidate)]
        self.twins = TwinTally()
        self._experiment = experiment

        rows, self.waits = experiment.rows(self.spec.data, self.spec.choice)
        self._require_sound(rows)
        self.entries: list[Entry] = []
        self._label(rows)
        if self.spec.twins:
            # Parents are the agreed rows, or for now all that may turn out so.
            parents = rows if self.waits else [e.row._replace(target=e.label) for e in self.entries if e.label]
            twins, waits, self.twins = write_twins(experiment, self.spec, parents, rows, self.waits)
            self.waits |= waits
            self._label(twins)
        self._apply_cap()
        self._apply_audit()

    def _require_sound(self, rows: list[Row]) -> None:
        place = f"[labels.{self.name}]"
        anchors = self.waits or self.spec.twins or self.people or any(row.target for row in rows)
        if not anchors and self.spec.consensus_only_cap < 1:
            raise refusal(
                place,
                f"no row of {self.spec.data} has a target, so under the cap none could be admitted. Give some rows "
                "a target, or set `consensus_only_cap = 1` to rest on the sources' consensus alone.",
            )
        recorded = [
            part.name for source in self.sources for part in source.whole() if isinstance(part, RecordedCandidate)
        ]
        if self.spec.twins and recorded:
            raise refusal(place, f"{recorded[0]!r} is recorded, so it cannot label new rows. Drop it, or drop `twins`.")

    def _label(self, rows: list[Row]) -> None:
        # A source gets nothing of a row but its text, and the cells or id that its own answers are filed under.
        blind = [row._replace(target="", group="", split="") for row in rows]
        with self._experiment.book.later(self.waits):
            votes = [_unless_trained_on(source, blind, self._votes(source, blind)) for source in self.sources]
        self.waits |= NOTHING.union(*map(waits_of, votes))
        rulings = self.settler.choose(blind, self.question)
        for row, ruling, *cast in zip(rows, rulings, *votes, strict=True):
            self.entries.append(self._entry(row, dict(zip(self.spec.sources, cast, strict=True)), ruling))

    def _votes(self, source: Candidate, rows: list[Row]) -> list[Answer]:
        """Ask each row in its own seeded orders, so that no position favours one option throughout."""
        if not source.sees_order:
            return source.choose(rows, self.question)
        pool = in_orders(self.question)
        pool = pool if len(pool) >= self.spec.orders else in_orders(self.question, self.spec.orders)
        starts = [int(draw("order", row.input) * len(pool)) for row in rows]
        by_row: list[list[Answer]] = [[] for _ in rows]
        for number, question in enumerate(pool):
            indices = [index for index, start in enumerate(starts) if (number - start) % len(pool) < self.spec.orders]
            answers = source.choose([rows[index] for index in indices], question) if indices else []
            for index, answer in zip(indices, answers, strict=True):
                by_row[index].append(answer)
        return [_one_vote(answers) for answers in by_row]

    def _entry(self, row: Row, votes: dict[str, Answer], ruling: Answer) -> Entry:
        entry = Entry(row, votes, "disputed", None)
        if any(vote.cause for vote in votes.values()):
            entry.fate = "unscored"
        elif entry.consensus and row.target in ("", entry.consensus):
            entry.fate, entry.label, entry.anchored = "admitted", entry.consensus, bool(row.target or self.people)
        elif not ruling.cause:
            entry.fate, entry.label = "admitted" if ruling.value else "rejected", ruling.value
            entry.anchored = entry.settled = True
        return entry

    def _apply_cap(self) -> None:
        admitted = [entry for entry in self.entries if entry.fate == "admitted"]
        loose = sorted((entry for entry in admitted if not entry.anchored), key=lambda e: draw("cap", e.row.input))
        cap = self.spec.consensus_only_cap
        room = len(loose) if cap == 1 else math.floor((len(admitted) - len(loose)) * cap / (1 - cap) + 1e-9)
        # Each class is spread evenly along the queue, so any cut keeps the classes in proportion.
        sizes, seen = Counter(entry.label for entry in loose), Counter[str | None]()
        places = []
        for entry in loose:
            places.append((seen[entry.label] + 0.5) / sizes[entry.label])
            seen[entry.label] += 1
        for index in sorted(range(len(loose)), key=places.__getitem__)[room:]:
            loose[index].fate = "over_cap"

    def _apply_audit(self) -> None:
        entries = self.auditable
        for entry, audit in zip(entries, self.auditor.choose([e.row for e in entries], self.question), strict=True):
            if not audit.cause:
                entry.audit, entry.label = audit, audit.value
                entry.fate = "admitted" if audit.value else "rejected"

    @cached_property
    def auditable(self) -> list[Entry]:
        """The rows that the sources admitted, in the seeded order in which an audit samples them."""
        entries = [entry for entry in self.entries if entry.fate == "admitted" and not entry.settled]
        return sorted(entries, key=lambda entry: draw("audit", entry.row.input))

    @cached_property
    def admitted(self) -> list[Row]:
        return [entry.row._replace(target=entry.label or "") for entry in self.entries if entry.fate == "admitted"]

    @cached_property
    def content(self) -> str:
        """All that decides it, known before any model has voted."""
        experiment, rows = self._experiment, self._experiment.declared_rows(self.spec.data)
        asked = rows if self.waits else [entry.row for entry in self.entries]
        reviews = sorted(
            (person.name, row.input, answer.value or "")
            for person in (*self.people, self.settler, self.auditor)
            for row, answer in zip(asked, person.choose(asked, self.question), strict=True)
            if not answer.cause
        )
        twins = self.spec.twins
        return digest(
            self.spec.fingerprint("data", "choice", "sources", "twins"),
            experiment.rows_content(self.spec.data),
            self.question.text,
            self.question.options,
            [source.content(rows) for source in self.sources],
            twins and (twins.fingerprint("writer"), experiment.candidate(twins.writer).content(rows)),
            reviews,
        )


def _unless_trained_on(source: Candidate, rows: list[Row], votes: list[Answer]) -> list[Answer]:
    """A source that learned a row's label is not blind to it."""
    taught = {text for part in source.whole() if part.training for text in part.training.seen_texts()}
    sighted = Answer(cause="the source was trained on this row")
    return [
        sighted if row.known_by[0] in taught and not vote.waits else vote for row, vote in zip(rows, votes, strict=True)
    ]


def _one_vote(answers: list[Answer]) -> Answer:
    """Join a source's answers in several orders. A tie supports no option."""
    if waits := waits_of(answers):
        return Answer.pending(waits)
    if len(answers) == 1 or any(answer.cause for answer in answers):
        return max(answers, key=lambda answer: bool(answer.cause))
    support: dict[str, float] = {}
    for answer in answers:
        for name, share in (answer.probabilities or {answer.value: 1.0}).items() if answer.value else ():
            support[name] = support.get(name, 0.0) + share
    tied = not support or list(support.values()).count(max(support.values())) > 1
    return Answer(None if tied else top_option(support), calls=tuple(c for answer in answers for c in answer.calls))
