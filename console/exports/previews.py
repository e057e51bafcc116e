"""Reports that decide nothing: a check, and a quick look."""

from typing import TYPE_CHECKING

from gatelab.console.exports.document import Bullets, Document, Heading, Paragraph, Table, counted, number
from gatelab.console.exports.scorecard import figure_text

if TYPE_CHECKING:
    from gatelab.jobs.api.checking import Check, GateCheck
    from gatelab.jobs.api.trying import Look
    from gatelab.jobs.scoring.power import Reach


def check_document(check: Check) -> Document:
    data = [
        f"{name}: {counted(part.rows, 'open row')}"
        + (f" ({', '.join(f'{split} {count}' for split, count in part.splits.items())})" if part.splits else "")
        + (f", and {part.sealed} sealed" if part.sealed else "")
        for name, part in check.data.items()
    ]
    document: Document = [Heading("The lab is valid", 1), Bullets(data)]
    if check.stale:
        rows = [
            [
                f"{job.kind} {job.name}",
                f"{job.calls:,}" if job.calls else "-",
                "no price set" if job.cost is None else number(job.cost),
                ", ".join(job.after),
            ]
            for job in check.stale
        ]
        total = f"Ahead: up to {counted(check.calls, 'call')}, at a cost of about {number(check.cost)}."
        document += [Heading("Stale"), Table(["Job", "Calls", "Cost", "After"], rows), Paragraph(total)]
    else:
        document.append(Paragraph("Nothing is stale."))
    for name, gate in check.gates.items():
        document += _gate_check(name, gate)
    return document


def _gate_check(name: str, gate: GateCheck) -> Document:
    def verdict(reach: Reach) -> str:
        if reach.can_settle is not False:
            return "yes" if reach.can_settle else "-"
        if reach.groups_needed:
            return f"too small: needs {reach.groups_needed} groups, {reach.rows_needed} rows"
        return f"too small: needs {reach.rows_needed} rows" if reach.rows_needed else "no" if reach.rows else "no rows"

    rows = [[r.rule, f"{r.rows}/{r.groups}" if r.groups else str(r.rows), verdict(r)] for r in gate.criteria]
    size = "Rows/groups" if any(reach.groups for reach in gate.criteria) else "Rows"
    notes = list(gate.warnings)
    if gain := gate.gain:
        notes.append(
            f"A gain on {gain.metric} will usually be missed below about {gain.likely_found * 100:.0f} points."
            if gain.possible
            else f"No gain on {gain.metric} can be shown: that takes at least {gain.least_units} groups or rows."
        )
    title = f"Gate {name} ({'locked' if gate.locked else 'not locked yet'})"
    return [
        Heading(title),
        Table(["Criterion", size, "Could a pass be settled?"], rows),
        *([Bullets(notes)] if notes else []),
    ]


def look_document(look: Look) -> Document:
    rows = [[m.partition(".")[2], figure_text(m, figure), str(figure.n)] for m, figure in look.metrics.items()]
    notes = [f"{count} answers are unscored: {cause}." for cause, count in look.unscored.items()]
    notes += [f"Note: {warning}." for warning in look.warnings]
    title = f"{look.candidate} on {look.suite}: a look, not a verdict"
    return [Heading(title, 1), Table(["Metric", "Value (95%)", "Rows"], rows), *([Bullets(notes)] if notes else [])]
