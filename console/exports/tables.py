"""Rows as files: JSON Lines, which is exact, and CSV, which is safe to open in a spreadsheet."""

import csv
import io
import json
import re
from collections.abc import Sequence
from itertools import zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gatelab.store.files import staged_folder, write_json_lines

if TYPE_CHECKING:
    from gatelab.jobs.families.family import Family
    from gatelab.jobs.scoring.contest import Contest
    from gatelab.jobs.steps.ledger import Entry

Record = dict[str, Any]
_FORMULA = re.compile(r"(?![+-]?\d+\.?\d*$)\s*[=+@-]")


def to_csv(records: Sequence[Record]) -> str:
    output = io.StringIO()
    writer = csv.writer(output, lineterminator="\n")
    for cells in (list(records[0]), *(record.values() for record in records)) if records else ():
        writer.writerow(_inert(cell) if isinstance(cell, str) else cell for cell in cells)
    return output.getvalue()


def _inert(cell: str) -> str:
    # The writer would not quote a bare carriage return, so what follows would start a row. A spreadsheet skips NUL.
    cell = cell.replace("\r\n", "\n").replace("\r", "\n").replace("\0", "")
    return f"'{cell}" if _FORMULA.match(cell) else cell


def write_tables(folder: Path, tables: dict[str, list[Record]]) -> None:
    with staged_folder(folder.resolve()) as staging:
        for name, records in tables.items():
            (staging / f"{name}.csv").write_text(to_csv(records), encoding="utf-8")
            write_json_lines(staging / f"{name}.jsonl", records)


def family_tables(family: Family) -> dict[str, list[Record]]:
    """The kept rows stand apart, so that their file imports as it is."""
    kept, rejected = list[Record](), list[Record]()
    for draft in family.drafts:
        row = draft.row
        prompt = [{"role": role, "content": text} for role, text in (*row.earlier, ("user", row.input))]
        record = {"id": row.id, "prompt": json.dumps(prompt, ensure_ascii=False) if row.earlier else row.input}
        record |= {"completion": row.target, "group": row.group, "split": row.split}
        if draft.rejected:
            rejected.append(record | {"reason": draft.rejected, "detail": draft.detail})
        else:
            kept.append(record)
    return {family.name: kept, f"{family.name}-rejected": rejected}


def answer_tables(held: Contest) -> dict[str, list[Record]]:
    """One for each suite, with every answer and what its judge said."""
    tables: dict[str, list[Record]] = {suite: [] for suite in held.spec.suites}
    for name, entrant in held.entrants.items():
        for suite, sitting in entrant.sittings.items():
            for number, answers in enumerate(sitting.answers):
                order = ", ".join(sitting.orders[number]) if sitting.orders and sitting.sees_order else None
                for row, answer, mark in zip_longest(sitting.rows, answers, sitting.marks or ()):
                    record: Record = {"candidate": name, "id": row.id, "prompt": row.whole_prompt, "key": row.target}
                    record |= {"answer": answer.written, "unscored": answer.cause or (mark and mark.cause)}
                    if sitting.orders:
                        record["order"] = order
                    else:
                        reasons = [call.stored.reply.reasoning for call in mark.calls] if mark else []
                        record |= {"mark": mark and mark.value, "judge": "\n\n".join(filter(None, reasons))}
                        record |= {"opponent": held.spec.opponent(name)} if sitting.spec.kind == "pairwise" else {}
                    tables[suite].append(record)
    return tables


def ledger_record(entry: Entry) -> Record:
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
