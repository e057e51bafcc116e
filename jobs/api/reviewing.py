"""A person's part in a ledger: labelling as a source, settling disputes, and auditing what was admitted."""

from dataclasses import dataclass

from gatelab.jobs.api.workspace import Workspace
from gatelab.jobs.candidates.base import Question
from gatelab.jobs.candidates.orders import in_orders
from gatelab.jobs.steps.ledger import Ledger
from gatelab.jobs.steps.ledger_report import LedgerReport, ledger_report
from gatelab.store.content import draw
from gatelab.store.db.answers import store_reply
from gatelab.store.errors import LabError
from gatelab.store.lab.references import require_name
from gatelab.store.records import Reply


@dataclass(frozen=True)
class Item:
    """It shows no vote, target or group: every review is blind."""

    key: str
    text: str
    question: Question


def _ledger(workspace: Workspace, name: str) -> Ledger:
    require_name(name, "ledger", workspace.lab.labels)
    return workspace.draft(workspace.freeze([name])).ledger(name)


def items_to_review(workspace: Workspace, name: str, audit: int | None, source: str | None) -> list[Item]:
    """Return the rows that `source` has yet to label, or else those left of an audit, or else the disputes."""
    ledger = _ledger(workspace, name)
    if source:
        people = {person.name: person for person in ledger.people}
        person = people[require_name(source, f"person among the sources of {name}", people)]
        entries = [e for e in ledger.entries if e.votes[source].cause and not (ledger.waits and e.row.generated)]
    elif ledger.waits:
        raise LabError(f"The ledger {name!r} is not up to date. Run `gatelab label {name}` first.")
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


def record(workspace: Workspace, item: Item, option: str | None) -> None:
    """None says that no option fits. A later answer replaces an earlier one."""
    store_reply(workspace.db, item.key, Reply(option))


def report_after_review(workspace: Workspace, name: str) -> LedgerReport | None:
    ledger = _ledger(workspace, name)
    return None if ledger.waits else ledger_report(ledger)
