"""Rows as files: JSON Lines, which is exact, and CSV, which is safe to open in a spreadsheet."""

import csv
import io
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gatelab.jobs.steps.ledger import Entry

Record = dict[str, Any]
_FORMULA = re.compile(r"(?![+-]?\d+\.?\d*$)\s*[=+@-]")


def to_csv(records: Sequence[Record]) -> str:
    output = io.StringIO()
    writer = csv.writer(output, lineterminator="\n")
    for cells in (list(records[0]), *(record.values() for record in records)) if records else ():
        writer.writerow(f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell for cell in cells)
    return output.getvalue()


def ledger_record(entry: "Entry") -> Record:
    row = entry.row
    votes = {
        f"vote_{source}": f"unscored: {vote.cause}" if vote.cause else vote.value or "abstain"
        for source, vote in entry.votes.items()
    }
    return {
        "id": row.id,
        "input": row.input,
        "label": entry.label if entry.fate == "admitted" else None,
        "fate": entry.fate,
        "anchored": entry.anchored,
        "settled": entry.settled,
        "audited": entry.audit is not None,
        "origin": "generated" if row.generated else "original",
        "own_target": row.target or None,
        "group": row.group or None,
        "split": row.split or None,
    } | votes
