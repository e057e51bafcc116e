"""The other reports: ledgers, trainings, checks, quick looks and jobs."""

import time
from typing import TYPE_CHECKING

from gatelab.console.exports.document import (
    Bullets,
    Document,
    Heading,
    Paragraph,
    Table,
    counted,
    duration,
    number,
    percent,
    percent_between,
)
from gatelab.console.exports.scorecard import figure_text
from gatelab.jobs.scoring.card import Figure
from gatelab.store.db.jobs import Job
from gatelab.store.errors import listing

if TYPE_CHECKING:
    from gatelab.jobs.api.checking import Check, GateCheck
    from gatelab.jobs.api.errands import Look
    from gatelab.jobs.scoring.power import Reach
    from gatelab.jobs.steps.ledger_report import Agreement, LedgerReport
    from gatelab.jobs.steps.training import LinkReport, SweepReport, TrainingReport


def ledger_document(report: "LedgerReport", brief: bool = False) -> Document:
    def row(name: str, part: "Agreement") -> list[str]:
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


def training_document(report: "TrainingReport") -> Document:
    left_out = ", ".join(f"{count} {reason}" for reason, count in report.left_out.items() if count)
    summary = f"Trained on {counted(report.rows, 'row')}." + (f" Left out: {left_out}." if left_out else "")
    lines = [_link(link, len(report.links) > 1) for link in report.links]
    if lora := report.lora:
        lines += [f"Too long: {listing(lora.too_long)}."] if lora.too_long else []
        lines.append(
            f"{lora.completion_tokens:,} of its {lora.tokens:,} tokens carry a loss, which by epoch was "
            f"{', '.join(map(number, lora.loss_by_epoch))}. That is no evidence of quality. Training took "
            f"{duration(lora.seconds)} and {lora.memory_peak / (1 << 30):.2f} GB, in {lora.dtype}"
            f"{' with gradient checkpointing' * lora.gradient_checkpointing}."
        )
    if others := report.other_seeds:
        failed = sum(other.failed_fit for other in others)
        lines.append(
            f"That is the first of {len(others) + 1} seeds.{f' Of the others, {failed} FAILED TO FIT.' * bool(failed)}"
        )
    heading = Heading(f"Training {report.name} ({report.kind})", 1)
    return [heading, *(_sweep(report.sweep) if report.sweep else ()), Paragraph(" ".join([summary, *lines]))]


def _sweep(sweep: "SweepReport") -> Document:
    rows = [
        [
            arm.name,
            ", ".join(f"{key} = {value}" for key, value in arm.settings.items()),
            figure_text(sweep.metric, Figure(arm.value, arm.low, arm.high, sweep.rows, 0)),
            ", ".join(["chosen"] * (arm.name == sweep.chosen) + [f"{arm.unscored} unscored"] * bool(arm.unscored)),
        ]
        for arm in sweep.arms
    ]
    return [Table(["Arm", "Settings", f"{sweep.metric} ({counted(sweep.rows, 'row')})", ""], rows)] * bool(rows)


def _link(link: "LinkReport", named: bool) -> str:
    subject = f"The link {link.link}" if named else "It"
    text = f"{subject} fits {percent(link.fit)} of its rows, against {percent(link.majority)} for the majority"
    text += (
        "." if link.learned else ": a FAILED FIT, which says nothing of the design. Try more epochs, layers or rows."
    )
    if link.memory_peak and link.memory_estimate:
        extent = f"the top {counted(link.layers_trained, 'layer')}" if link.layers_trained else "the whole encoder"
        peak, estimate = (f"{size / (1 << 30):.2f} GB" for size in (link.memory_peak, link.memory_estimate))
        text += f" Training {extent} took {peak} (estimated: {estimate})."
    return text


def check_document(check: "Check") -> Document:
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


def _gate_check(name: str, gate: "GateCheck") -> Document:
    def verdict(reach: "Reach") -> str:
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


def look_document(look: "Look") -> Document:
    rows = [[m.partition(".")[2], figure_text(m, figure), str(figure.n)] for m, figure in look.metrics.items()]
    notes = [f"{count} answers are unscored: {cause}." for cause, count in look.unscored.items()]
    notes += [f"Note: {warning}." for warning in look.warnings]
    title = f"{look.candidate} on {look.suite}: a look, not a verdict"
    return [Heading(title, 1), Table(["Metric", "Value (95%)", "Rows"], rows), *([Bullets(notes)] if notes else [])]


JOB_HEADERS = ["Id", "Job", "State", "Progress", "Time", "Note"]


def job_cells(job: Job) -> list[str]:
    progress = f"{job.done:,}/{job.total:,}" if job.total else ""
    elapsed = duration((job.finished or time.time()) - job.started) if job.started and job.state != "queued" else ""
    return [str(job.id), f"{job.kind} {job.name}", job.state, progress, elapsed, job_note(job)]


def job_note(job: Job) -> str:
    if job.state == "running":
        return "cancelling" if job.cancel else job.note
    return ((job.waiting if job.state == "queued" else job.error) or "").partition("\n")[0]
