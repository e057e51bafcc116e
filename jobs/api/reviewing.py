"""A person's part: a ledger's labels, disputes and audit, a family's audit, and a gate's blind read."""

from dataclasses import dataclass

from gatelab.jobs.api.running import submit
from gatelab.jobs.api.workspace import Workspace
from gatelab.jobs.candidates.base import Question
from gatelab.jobs.candidates.orders import in_orders
from gatelab.jobs.families.family import KEEP, REJECT, Family, FamilyReport
from gatelab.jobs.plan.experiment import Experiment
from gatelab.jobs.scoring import reading
from gatelab.jobs.scoring.card import Scorecard
from gatelab.jobs.scoring.contest import Contest, contest
from gatelab.jobs.scoring.locks import require_unchanged
from gatelab.jobs.scoring.scorecard import scorecard
from gatelab.jobs.steps.ledger import Ledger
from gatelab.jobs.steps.ledger_report import LedgerReport, ledger_report
from gatelab.store.content import draw
from gatelab.store.db.answers import store_reply
from gatelab.store.db.runs import latest_run
from gatelab.store.errors import LabError
from gatelab.store.lab.references import require_name
from gatelab.store.lab.written import WrittenSuite
from gatelab.store.lockfile import read_lock
from gatelab.store.records import Option, Reply

_FAMILY_SAMPLE = 20
_KEEPING = Question("Should a model learn from this pair?", (Option(KEEP), Option(REJECT)))
_ACCEPTING = Question("Would you let this answer go out?", (Option(reading.ACCEPT), Option(reading.REJECT)))


@dataclass(frozen=True)
class Item:
    """It shows no vote, mark or candidate: every review is blind."""

    key: str
    text: str
    question: Question
    may_fit_none: bool = True
    earlier: str | None = None
    """The ruling that it has, if it is being looked at again."""


def _draft(workspace: Workspace, name: str) -> Experiment:
    lab = workspace.lab
    require_name(name, "ledger, family or gate", [*lab.labels, *lab.families, *lab.gates])
    snapshot = workspace.freeze([name])
    # What its last run left unasked is not waited for.
    if (
        name in lab.gates
        and (run := latest_run(workspace.db, name))
        and workspace.folder.snapshot(run.snapshot).exists()
    ):
        snapshot.fail_fast = workspace.experiment(run).snapshot.fail_fast
    return workspace.draft(snapshot)


def items_to_review(
    workspace: Workspace, name: str, audit: int | None, source: str | None, again: bool = False
) -> list[Item]:
    """Return what is left to review, or `again` the pairs that were rejected."""
    experiment = _draft(workspace, name)
    if again and name not in experiment.lab.families:
        raise LabError("--again is for a family. Leave it out.")
    if name in experiment.lab.labels:
        return _of_ledger(experiment.ledger(name), audit, source)
    if source or (audit and name in experiment.lab.gates):
        raise LabError(f"{'--source' if source else '--audit'} is not for {name!r}. Leave it out.")
    if name in experiment.lab.families:
        return _of_family(experiment.family(name), audit or _FAMILY_SAMPLE, again)
    require_unchanged(held := contest(experiment, name), read_lock(workspace.folder))
    return _of_gate(held)


def _of_ledger(ledger: Ledger, audit: int | None, source: str | None) -> list[Item]:
    """The rows that `source` has yet to label, or else those left of an audit, or else the disputes."""
    if source:
        people = {person.name: person for person in ledger.people}
        person = people[require_name(source, f"person among the sources of {ledger.name}", people)]
        entries = [e for e in ledger.entries if e.votes[source].cause and not (ledger.waits and e.row.generated)]
    elif ledger.waits:
        raise LabError(f"The ledger {ledger.name!r} is not up to date. Run `gatelab label {ledger.name}` first.")
    elif audit:
        person, entries = ledger.auditor, [entry for entry in ledger.auditable[:audit] if not entry.audit]
    else:
        person, entries = ledger.settler, [entry for entry in ledger.entries if entry.fate == "disputed"]
    rows = [entry.row for entry in entries]
    if not audit:  # a file that is sorted by label would give its labels away
        rows.sort(key=lambda row: draw("review", row.input))
    orders = in_orders(ledger.question)
    keyed = dict(zip(person.keys(rows, ledger.question), rows, strict=True))
    return [Item(key, row.input, orders[int(draw(key) * len(orders))]) for key, row in keyed.items()]


def _of_family(family: Family, count: int, again: bool) -> list[Item]:
    if family.waits:
        raise LabError(f"The family {family.name!r} is not up to date. Run `gatelab run {family.name}` first.")
    sample = {family.audit_key(draft.row): draft.row for draft in family.auditable[: None if again else count]}
    return [
        Item(key, _shown(Prompt=row.whole_prompt, Completion=row.target), _KEEPING, False, family.rulings.get(key))
        for key, row in sample.items()
        if family.rulings.get(key) == (REJECT if again else None)
    ]


def _of_gate(held: Contest) -> list[Item]:
    suites = {n: spec for n in held.spec.suites if isinstance(spec := held.experiment.lab.suites[n], WrittenSuite)}
    if not suites:
        raise LabError(f"The gate {held.gate!r} has no suite of written answers, so there is nothing to read.")
    if not held.complete:
        raise LabError(f"The gate {held.gate!r} is not up to date. Run `gatelab gate {held.gate}` first.")
    named = {criterion.metric.suite for criterion in held.criteria if criterion.metric.base == "read"}
    items = {}
    for suite, spec in ({n: spec for n, spec in suites.items() if spec.read or n in named} or suites).items():
        for sitting in (entrant.sittings[suite] for entrant in held.entrants.values() if suite in entrant.sittings):
            for row, answer, ruling in reading.rulings(held.experiment, sitting, spec):
                if ruling is None and answer.value is not None:
                    text = _shown(Prompt=row.whole_prompt, Reference=row.target, Answer=answer.value)
                    key = reading.reading_key(row, answer)
                    items[key] = Item(key, text, _ACCEPTING, may_fit_none=False)
    return [items[key] for key in sorted(items)]  # a key is a hash, so this shuffles them


def _shown(**parts: str) -> str:
    return "\n\n".join(f"{title}:\n{text}" for title, text in parts.items() if text)


def record(workspace: Workspace, item: Item, option: str | None) -> None:
    """None says that none fits, or where that cannot be, takes a ruling back. A later answer replaces an earlier."""
    store_reply(workspace.db, item.key, Reply(option))


def take_back(workspace: Workspace, item: Item) -> None:
    """Leave the row as it was before this review."""
    store_reply(workspace.db, item.key, Reply(item.earlier) if item.earlier else Reply(cause="it was taken back"))


def report_after_review(workspace: Workspace, name: str) -> LedgerReport | FamilyReport | Scorecard | None:
    """A gate gets a new run, which asks no model, so that its scorecard counts what was read."""
    experiment = _draft(workspace, name)
    if name in experiment.lab.gates:
        if not contest(experiment, name).complete:
            return None
        run = submit(workspace, [name], fail_fast=experiment.snapshot.fail_fast)
        workspace.close_finished_runs()
        return scorecard(contest(workspace.experiment(run), name), read_lock(workspace.folder), run)
    if name in experiment.lab.families:
        return None if experiment.family(name).waits else experiment.family(name).report()
    return None if experiment.ledger(name).waits else ledger_report(experiment.ledger(name))
