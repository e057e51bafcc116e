"""A ledger as a report."""

from typing import TYPE_CHECKING

from gatelab.console.exports.document import (
    Bullets,
    Document,
    Heading,
    Paragraph,
    Table,
    counted,
    number,
    percent,
    percent_between,
)

if TYPE_CHECKING:
    from gatelab.jobs.steps.ledger_report import Agreement, LedgerReport


def ledger_document(report: LedgerReport, brief: bool = False) -> Document:
    def row(name: str, part: Agreement) -> list[str]:
        ends = part.agreement_low, part.agreement_high
        agreement = "-" if part.agreement is None else percent_between(part.agreement, *ends)
        return [name, str(part.rows), agreement, number(part.kappa), str(part.admitted)]

    document: Document = [
        Heading(f"Ledger {report.name}", 1),
        Paragraph(
            f"{report.admitted} of {counted(report.rows, 'row')} admitted, "
            f"{report.consensus_only} of them on consensus alone. "
            f"{report.disputed} disputed, {report.unscored} unscored, {report.over_cap} over the cap. "
            f"The sources agree on {percent(report.agreement)}, with a kappa of {number(report.kappa)}."
        ),
    ]
    if brief:
        return document
    parts = {"all": report} | (report.by_origin if report.twins else {})
    rows = [row(*item) for item in parts.items()] + [row(f"any says {n}", part) for n, part in report.by_class.items()]
    document.append(Table(["Rows", "Count", "Agreement", "Kappa", "Admitted"], rows))
    notes = [
        f"{name} matches the table's target on {percent(source.matches_target)} of the rows that have one."
        for name, source in report.sources.items()
        if source.matches_target is not None
    ]
    notes += [
        f"{name}: {n} unscored, {cause}." for name, s in report.sources.items() for cause, n in s.unscored.items()
    ]
    if len(report.pairs) > 1:
        notes += [
            f"{' and '.join(p.sources)} agree on {percent(p.agreement)}, kappa {number(p.kappa, 4)}."
            for p in report.pairs
        ]
    if twins := report.twins:
        notes.append(
            f"Of {twins.asked} twins, {twins.kept} were kept; {twins.duplicates} repeated a row, "
            f"and {twins.unscored} were unscored."
        )
    if report.settled:
        notes.append(f"A person settled {counted(report.settled, 'dispute')}.")
    if audit := report.audit:
        notes.append(
            f"An audit found {audit.wrong} of {audit.rows} admitted rows wrong: an error rate of "
            f"{percent(audit.error_rate)} ({percent(audit.low)} to {percent(audit.high)})."
        )
    return [*document, Bullets(notes)] if notes else document
