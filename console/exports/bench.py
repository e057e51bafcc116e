"""A bench as a report."""

from typing import TYPE_CHECKING

from gatelab.console.exports.document import Bullets, Document, Heading, Paragraph, Table, counted, number

if TYPE_CHECKING:
    from gatelab.jobs.steps.benches import BenchReport, Spread


def spread_text(spread: Spread | None) -> str:
    if not spread:
        return "-"
    return number(spread.median) + (f" ({number(spread.low)} to {number(spread.high)})" if spread.n > 1 else "")


def bench_document(report: BenchReport, level: int = 1) -> Document:
    models = report.models.values()
    columns = {
        "Format": [model.format or "-" for model in models],
        "Decode tok/s": [spread_text(model.decode_tok_s) for model in models],
        "Ceiling": [number(model.ceiling_tok_s) for model in models],
        "First token, s": [spread_text(model.ttft_s) for model in models],
        "Prefill tok/s": [spread_text(model.prefill_tok_s) for model in models],
        "Memory GB": [number(model.memory_gb) for model in models],
        "Disk GB": [number(model.disk_gb) for model in models],
    }
    document: Document = [
        Heading(f"Bench {report.name}: {counted(report.tokens, 'token')}, {counted(report.repeats, 'repeat')}", level),
        _table(report, columns),
    ]
    if len(levels := sorted({streams for model in models for streams in model.sweep})) > 1:
        sweep = {f"{counted(n, 'stream')}, tok/s in all": [spread_text(m.sweep.get(n)) for m in models] for n in levels}
        document.append(_table(report, sweep))
    key = "Median (least to greatest). Decode is (n - 1) / (time of the last token - time of the first)."
    key += " The ceiling is the bandwidth over the bytes that a token reads." * any(m.ceiling_tok_s for m in models)
    notes = [
        f"{name}: {', '.join(filter(None, [model.runtime, model.card and f'on {model.card}', f'timed {model.date}']))}"
        + "".join(f"; {note}" for note in model.notes)
        + "."
        for name, model in report.models.items()
    ]
    return [*document, Paragraph(key), Bullets(notes)] if models else []


def _table(report: BenchReport, columns: dict[str, list[str]]) -> Table:
    shown = {title: cells for title, cells in columns.items() if set(cells) != {"-"}}
    return Table(["Model", *shown], [list(row) for row in zip(report.models, *shown.values(), strict=True)])
