"""A family of training pairs: each row's fate, and the reason for it."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from gatelab.jobs.families.punctuation import Normalising, normalise
from gatelab.jobs.families.writing import Draft, write
from gatelab.jobs.plan.book import NOTHING
from gatelab.jobs.stats.intervals import wilson
from gatelab.jobs.steps.ledger_report import Audit
from gatelab.store.content import bare_words, digest, draw
from gatelab.store.data.rows import Row
from gatelab.store.data.seals import Seals
from gatelab.store.db.answers import replies_under
from gatelab.store.lab.families import Phrasings, Questions, Template

if TYPE_CHECKING:
    from gatelab.jobs.plan.experiment import Experiment

KEEP, REJECT = "keep", "reject"


@dataclass
class FamilyReport:
    name: str
    kind: str
    rows: int
    kept: int
    keep_rate: float | None
    rejected: dict[str, int]
    splits: dict[str, int]
    normalising: Normalising | None
    audit: Audit | None


class Family:
    def __init__(self, experiment: Experiment, name: str) -> None:
        self.name = name
        self.spec = spec = experiment.lab.families[name]
        self.normalising: Normalising | None = None
        self._experiment = experiment
        started = experiment.starting_rows(name)
        if isinstance(spec, Template):
            self.drafts, self.waits = [Draft(row, rejected) for row, rejected in started], NOTHING
        else:
            self.drafts, self.waits = write(experiment, name, spec, [row for row, _ in started])
        if not self.waits:
            self._reject_repeats()
        if spec.normalise:
            drafts = self.drafts if self.waits else [draft for draft in self.drafts if not draft.rejected]
            self.normalising, self.waits = normalise(experiment, spec.normalise, drafts, self.waits)
        # Held-out rows are a gate's probes, which are nobody's to pick over.
        held_out = experiment.held_out_splits(name)
        to_learn = [draft for draft in self.drafts if not draft.rejected and draft.row.split not in held_out]
        self.auditable = sorted(to_learn, key=lambda draft: draw("audit", draft.row.id))
        for draft in self.auditable:
            if self.rulings and self.rulings.get(self.audit_key(draft.row)) == REJECT:
                draft.rejected = "a person rejected it"

    def _reject_repeats(self) -> None:
        seen, seals = set[object](), Seals(self._experiment.snapshot.sealed)
        for draft in self.drafts:
            # One question with two different answers would teach neither.
            same_answer = None if isinstance(self.spec, Questions | Phrasings) else draft.row.target
            if draft.row.input in seals or draft.row.target in seals:
                draft.row, draft.rejected, draft.detail = (
                    draft.row._replace(input="", target=""),
                    "it repeats a sealed row",
                    "",
                )
            elif not draft.rejected:
                pair = draft.row.earlier, bare_words(draft.row.input), same_answer
                draft.rejected = "it repeats an earlier row" if pair in seen else None
                seen.add(pair)

    def _audit_prefix(self, origin: str) -> str:
        return f"audit {digest(self.spec.kind, origin)} "

    def audit_key(self, row: Row) -> str:
        """By what the pair says and came from, so that renaming the family loses nobody's work."""
        return self._audit_prefix(row.origin) + digest(row.input, row.target)

    @cached_property
    def rulings(self) -> dict[str, str | None]:
        """A person's, on any family, as they stood at submission."""
        book = self._experiment.book
        return {key: reply.text for key, reply in replies_under(book.db, "audit ", book.window.since).items()}

    @cached_property
    def admitted(self) -> list[Row]:
        return [draft.row for draft in self.drafts if not draft.rejected]

    def content(self, rows: list[Row]) -> str:
        """All else that decides what comes of these starting rows, known before any model has written."""
        experiment, spec = self._experiment, self.spec
        helpers = [experiment.candidate(r.target).content(rows) for r in spec.references() if r.role == "candidate"]
        rejected, brief = (
            [key for key, ruling in self.rulings.items() if ruling == REJECT],
            getattr(spec, "brief", None),
        )
        own = {self._audit_prefix(row.origin or row.input) for row in rows} if rejected else set()
        return digest(
            spec.fingerprint("data", "writer", "judge", "brief", "normalise"),
            spec.normalise and spec.normalise.above,
            brief and experiment.snapshot.texts[brief],
            helpers,
            sorted((row.id, [row.cell(column, self.name) for column in spec.columns()]) for row in rows)
            if not isinstance(spec, Template)
            else None,
            sorted(key for key in rejected if key[: key.rindex(" ") + 1] in own),
        )

    def report(self) -> FamilyReport:
        rulings = [self.rulings.get(self.audit_key(draft.row)) for draft in self.auditable]
        read, wrong = sum(map(bool, rulings)), rulings.count(REJECT)
        return FamilyReport(
            name=self.name,
            kind=self.spec.kind,
            rows=len(self.drafts),
            kept=len(self.admitted),
            keep_rate=len(self.admitted) / len(self.drafts) if self.drafts else None,
            rejected=dict(Counter(draft.rejected for draft in self.drafts if draft.rejected).most_common()),
            splits=dict(Counter(row.split for row in self.admitted if row.split)),
            normalising=self.normalising,
            audit=Audit(read, wrong, wrong / read, *wilson(wrong / read, read)) if read else None,
        )
