"""Reports on the machine: what it serves, and what it can."""

from typing import TYPE_CHECKING

from gatelab.console.exports.document import Bullets, Document, Heading, Paragraph, Table

if TYPE_CHECKING:
    from gatelab.backends.servers.history import Start
    from gatelab.jobs.api.machine import CardReport, Checkup
    from gatelab.jobs.api.serving import Served


def served_text(served: Served | None) -> str:
    if not served:
        return "Nothing is served. `gatelab serve NAME` starts a model or a candidate."
    if served.state == "ready":
        return f"{served.name} is served at {served.url}{served.detail and f' by {served.detail}'}."
    return f"{served.name}, for {served.url}: {', '.join(filter(None, [served.state, served.detail.rstrip('.')]))}."


def _card(card: CardReport) -> str:
    text = f"{card.name}: {card.free_gb:.1f} of {card.total_gb:.1f} GB free"
    text += ", in memory that it shares with the system" if card.unified else ""
    text += f", {card.bandwidth:.0f} GB/s" if card.bandwidth else ""
    return text + (f". Held by {', '.join(card.holders)}." if card.holders else ".")


def checkup_document(checkup: Checkup) -> Document:
    cards = [*map(_card, checkup.gpus)] or ["No NVIDIA GPU was found, so models run on the CPU."]
    disks = [f"Disk of the {name}: {disk.free_gb:.0f} GB free, at {disk.path}." for name, disk in checkup.disks.items()]
    runtimes = [
        f"{name}: {tool.found or 'missing'}.{f' {tool.remedy}.' if tool.remedy else ''}"
        for name, tool in checkup.runtimes.items()
    ]
    state = [served_text(checkup.served), *(f"Evicted for now: {what}." for what in checkup.evicted), *checkup.problems]
    return [
        Heading("This machine", 1),
        Bullets([*cards, _card(checkup.cpu), *disks]),
        Heading("Runtimes"),
        Bullets(runtimes),
        Heading("Serving"),
        Bullets(state),
        *starts_document(checkup.starts),
    ]


def starts_document(starts: list[Start]) -> Document:
    rows = [
        [s.architecture, s.quantisation, f"{s.runtime} {s.version}".strip(), s.cause or "served", s.at[:10], s.card]
        for s in starts
    ]
    if len(cards_seen := {start.card for start in starts}) == 1:
        rows = [row[:-1] for row in rows]
    headers = ["Architecture", "Format", "Image or version", "Outcome", "Date", "Card"]
    return [
        Heading(f"What has worked on {next(iter(cards_seen)) if len(cards_seen) == 1 else 'this machine'}"),
        Table(headers[: len(rows[0])], rows, key_columns=len(rows[0]))
        if rows
        else Paragraph("No model has been tried on vLLM or llama-server yet."),
    ]
