"""What the two lines at the top, and the one at the foot, say."""

import socket
from pathlib import Path
from typing import TYPE_CHECKING

from rich.text import Text

from gatelab.console.tui.keys import VIEWS, Action
from gatelab.console.tui.widgets.text import line, state

if TYPE_CHECKING:
    from gatelab.jobs.api.pulse import CardUse, Pulse

_ROOMY = 120


def tabs(view: str, root: Path) -> tuple[list[Text], Text]:
    names = [
        Text(f"[{digit} {name}]", "bold reverse") if name == view else Text(f" {digit} {name} ")
        for digit, name in enumerate(VIEWS, 1)
    ]
    place = line(root.name, "bold")
    place.truncate(24, overflow="ellipsis")
    return [Text().join(names)], place.append(" ")


def machine(pulse: Pulse | None, width: int) -> list[Text]:
    """What matters least comes last, where a narrow terminal cuts it."""
    host = line(socket.gethostname().partition(".")[0], "bold")
    host.truncate(width // 6, overflow="ellipsis")
    if not pulse:
        return [host]
    parts = [host, _worker(pulse, width >= _ROOMY), *map(_card, pulse.cards)]
    if served := pulse.served:
        parts.append(Text.assemble("serving ", line(served.name), " ", state(served.state)))
    return [Text.assemble((" │ ", "dim")).join(parts)]


def _worker(pulse: Pulse, roomy: bool) -> Text:
    busy = pulse.running or pulse.queued
    word, style = ("busy", "cyan") if pulse.worker and busy else ("starting", "yellow") if busy else ("idle", "")
    text = Text.assemble("worker ", ("PAUSED", "bold yellow") if pulse.paused else (word, style))
    return text.append(f": {pulse.running:,} running, {pulse.queued:,} queued") if busy and roomy else text


def _card(card: CardUse) -> Text:
    memory = f"{'GPU' if card.is_gpu else 'CPU'} {card.used_gb:.1f}/{card.total_gb:.0f} GB"
    return line(f"{memory}: {card.holder}" if card.holder else memory)


def hint(key: str, word: str) -> Text:
    return Text.assemble((key, "bold cyan"), f" {word}")


def footer(actions: list[Action], stacked: bool, typing: bool) -> tuple[list[Text], Text]:
    hints = [hint("1-9" if action.name == "answer" else action.shown_keys[0], action.hint) for action in actions]
    always = [] if typing else [hint("?", "keys")] if stacked else [hint(":", "find"), hint("?", "keys")]
    return hints, Text("  ").join([*always, hint("Esc", "back") if stacked else hint("q", "quit")]).append(" ")
