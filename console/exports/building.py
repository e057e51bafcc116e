"""Reports on what a lab builds for training: corpora and families."""

from typing import TYPE_CHECKING

from gatelab.console.exports.document import Bullets, Document, Heading, Paragraph, Table, counted, percent
from gatelab.store.errors import listing

if TYPE_CHECKING:
    from gatelab.jobs.families.family import FamilyReport
    from gatelab.jobs.steps.refresh import CorpusReport


def corpus_document(report: CorpusReport) -> Document:
    text = f"It holds {counted(report.documents, 'document')}"
    if changes := report.changes:
        text += (
            f" in {counted(changes.chunks, 'chunk')}: {changes.added} new, {changes.changed} changed and "
            f"{changes.removed} removed. That took embedding {counted(changes.embedded, 'chunk')}."
        )
    else:
        text += ", and was up to date."
    notes = {
        "Documents left out for having an earlier one's URL": report.repeats,
        "Files left out for being of another kind": report.skipped,
        "Documents left out for being sealed rows": report.sealed,
        "No text was found in these, and any stored version stays": listing(report.empty),
        "Chunks whose end the embedder could not read (lower chunk_size)": changes.cut if changes else 0,
    }
    text += "".join(f" {note}: {count}." for note, count in notes.items() if count)
    return [Heading(f"Corpus {report.name}", 1), Paragraph(text)]


def family_document(report: FamilyReport) -> Document:
    splits = f" ({', '.join(f'{split} {count}' for split, count in report.splits.items())})" if report.splits else ""
    summary = (
        f"Kept {report.kept} of {counted(report.rows, 'row')}{splits}: a keep rate of {percent(report.keep_rate)}."
    )
    document: Document = [Heading(f"Family {report.name} ({report.kind})", 1), Paragraph(summary)]
    if report.rejected:
        document.append(Table(["Rejected because", "Rows"], [[why, str(n)] for why, n in report.rejected.items()]))
    notes = []
    if dashes := report.normalising:
        notes.append(
            f"Em-dashes for 1,000 words: {dashes.rate_before:.1f} before and {dashes.rate_after:.1f} after (median "
            f"{dashes.median_before:.1f} and {dashes.median_after:.1f}). Of {counted(dashes.above, 'row')} above the "
            f"threshold, {dashes.rewritten} were rewritten, and {dashes.refused} stay as they were."
        )
    if audit := report.audit:
        notes.append(
            f"A person read {counted(audit.rows, 'row')} and rejected {audit.wrong}: "
            f"{percent(audit.error_rate)} ({percent(audit.low)} to {percent(audit.high)})."
        )
    return [*document, Bullets(notes)] if notes else document
