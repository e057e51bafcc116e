"""A box to try the served model in."""

import time
from functools import partial
from typing import TYPE_CHECKING

from rich.console import Group
from rich.text import Text
from textual.app import ComposeResult

from gatelab.console.exports.document import duration
from gatelab.console.exports.machine import served_text
from gatelab.console.tui.forms import Field, Typing
from gatelab.console.tui.widgets.canvas import FAR, Page
from gatelab.console.tui.widgets.text import passage
from gatelab.jobs.api.models import prompt_served
from gatelab.jobs.api.pulse import Pulse
from gatelab.jobs.api.workspace import Workspace
from gatelab.store.errors import LabError

if TYPE_CHECKING:
    from gatelab.console.tui.app import Console

_SHOW_EVERY = 0.1
_KEPT = 3


class PromptBox(Typing):
    PLACE = "Prompt box"
    main: Page

    def __init__(self, frame: Console) -> None:
        super().__init__(frame, [Field("Prompt")])
        self.main = Page("Try", keys="Up/Down")
        self.main.show(Text("Each prompt is sent alone, to the port, and nothing is stored.", "dim"))
        self._lane = self.lane()
        self._earlier: list[Group] = []
        self._left = False

    def compose(self) -> ComposeResult:
        yield from (self.main, *self.field_rows())

    def on_unmount(self) -> None:
        self._left = True

    def poll(self, pulse: Pulse) -> None:
        self.main.retitle(served_text(pulse.served))

    def allows(self, action: str) -> bool:
        return not (action == "accept" and self._lane.unfinished)

    def do_accept(self) -> None:
        if text := self.box.value.strip():
            self.box.value = ""
            self._show(text, "", "waiting")
            self._lane.call(partial(self._ask, text), partial(self._answered, text), partial(self._refused, text))

    def _ask(self, text: str, workspace: Workspace) -> tuple[str, str]:
        pieces: list[str] = []
        started = shown = time.monotonic()

        def hear(piece: str) -> None:
            nonlocal shown
            if self._left:
                raise LabError("Nobody is listening.")
            pieces.append(piece)
            if time.monotonic() - shown > _SHOW_EVERY:
                shown = time.monotonic()
                self._lane.tell(partial(self._show, text, "".join(pieces), "writing"))

        prompt_served(workspace, text, hear)
        return "".join(pieces) or "(no answer)", f"answered in {duration(time.monotonic() - started)}"

    def _show(self, text: str, answer: str, note: str) -> Group:
        exchange = Group(passage(f"> {text}", "bold"), passage(answer), Text(note, "dim"))
        self.main.show(*self._earlier, exchange)
        self.main.move(FAR)
        self.frame.show_bars()
        return exchange

    def _answered(self, text: str, outcome: tuple[str, str]) -> None:
        self._earlier = [*self._earlier, self._show(text, *outcome)][-_KEPT:]

    def _refused(self, text: str, why: str) -> None:
        self.box.value = self.box.value or text
        self.box.action_end()
        self.main.show(*self._earlier, passage(why, "red"))
        self.main.move(FAR)
