"""A training as a report."""

from typing import TYPE_CHECKING

from gatelab.console.exports.document import Document, Heading, Paragraph, Table, counted, duration, number, percent
from gatelab.console.exports.scorecard import figure_text
from gatelab.jobs.scoring.card import Figure
from gatelab.jobs.steps.training_report import reasons_counted
from gatelab.store.errors import listing

if TYPE_CHECKING:
    from gatelab.jobs.steps.training_report import LinkReport, SweepReport, TrainingReport


def training_document(report: TrainingReport) -> Document:
    left_out = reasons_counted(report.left_out)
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


def _sweep(sweep: SweepReport) -> Document:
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


def _link(link: LinkReport, named: bool) -> str:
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
