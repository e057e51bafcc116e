"""The console's frame. It shows what `gatelab.jobs.api` reports, and holds no logic of its own.

It is painted before anything of a lab is imported, since imports are most of the time to a first paint.
"""

from collections.abc import Awaitable, Callable
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from textual import events
from textual.app import App, ComposeResult
from textual.widget import Widget

from gatelab.console.tui import status
from gatelab.console.tui.background import Lane
from gatelab.console.tui.driver import PromptDriver
from gatelab.console.tui.interpreter import Interpreter
from gatelab.console.tui.keys import ACTIONS, ANYWHERE, MOVING, VIEWS, Action
from gatelab.console.tui.pane import Pane
from gatelab.console.tui.widgets.bars import Bar
from gatelab.console.tui.widgets.canvas import Page
from gatelab.console.tui.widgets.text import passage

if TYPE_CHECKING:
    from gatelab.console.tui.anywhere import Anywhere
    from gatelab.jobs.api.pulse import Pulse
    from gatelab.jobs.api.workspace import Workspace

_PULSE_SECONDS = 0.5
_WHILE_TYPING = ("back", "quit")


class Console(App[None], inherit_bindings=False):
    TITLE = "gatelab"
    AUTO_FOCUS = None
    ENABLE_COMMAND_PALETTE = False
    HORIZONTAL_BREAKPOINTS = [(0, "narrow"), (140, "wide")]  # noqa: RUF012 - Textual's own annotation
    CSS = """
    Screen { overflow: hidden; }
    #body { layout: vertical; height: 1fr; layers: base dialog; }
    Screen > Page { max-height: 40%; }
    .narrow .beside { layout: vertical; }
    .wide .beside > Listing { margin-right: 2; }
    """

    def __init__(self, start: Path) -> None:
        # The terminal's own colours suit a light background too, and take the fewest bytes.
        super().__init__(driver_class=PromptDriver, ansi_color=True)
        self.theme = "ansi-dark"
        self.animation_level = "none"
        self.root = start.resolve()
        self.pulse: Pulse | None = None
        self.key = ""
        """The one that was pressed last."""
        self.view = VIEWS[0]
        self.views: dict[str, Pane] = {}
        self.stack: list[Pane] = []
        """The view, and what is open over it."""
        self._tabs, self._status, self._footer = Bar(), Bar(), Bar()
        self._body, self._message = Widget(id="body"), Page(classes="snug")
        self.anywhere: Anywhere | None = None
        self._typed_ahead: list[events.Key] = []
        self._mounting: list[Awaitable[object]] = []
        self.beat: Callable[[], None] = lambda: None

    def compose(self) -> ComposeResult:
        yield from (self._tabs, self._status, self._body, self._message, self._footer)

    def on_mount(self) -> None:
        self._interpreter = Interpreter()
        self.writes = self._watching = Lane(self.root, self.complain)
        """Whatever changes the lab goes through this, in order, and is finished before the console ends."""
        self.show_bars()
        self.call_after_refresh(
            self.writes.run, lambda: import_module("gatelab.console.tui.anywhere").Anywhere, self._loaded
        )

    def on_unmount(self) -> None:
        self._watching.close()
        self.writes.close(finish=True)
        self._interpreter.restore()

    def _loaded(self, anywhere: type[Anywhere]) -> None:
        self.anywhere = anywhere(self)
        self.anywhere.begin()
        self.call_later(self._take_keys)

    def enter_lab(self, root: Path) -> None:
        from gatelab.jobs.api.pulse import Watch

        self.writes.close()
        self.root, self.writes, watch = root, Lane(root, self.complain), Watch()
        self._watching = lane = Lane(root, self.complain, reopen=False)
        self.beat = lambda: None if lane.unfinished else lane.call(watch.pulse, self._pulsed)
        self.set_interval(_PULSE_SECONDS, self.beat)
        self.beat()

    def _pulsed(self, pulse: Pulse) -> None:
        before, self.pulse = self.pulse, pulse
        if not before and self.anywhere:
            self.anywhere.show(self.view)
            self.call_later(self._take_keys)
        if pulse.warnings and pulse.warnings != (before and before.warnings):
            self.complain("\n".join(pulse.warnings))
        for pane in self.stack:
            if pane.display:
                pane.poll(pulse)
        self.show_bars()
        self._interpreter.collect_if_quiet()

    def go_to(self, view: str, subject: str | int) -> None:
        if self.anywhere:
            self.anywhere.show(view)
            self.views[view].turn_to(subject)

    def change[T](self, work: Callable[[Workspace], T], then: Callable[[T], object] = lambda _: None) -> None:
        """Change the lab, and show the outcome without waiting for the next pulse."""
        self.writes.call(work, lambda outcome: (then(outcome), self.beat()))

    def say(self, text: str) -> None:
        """It stays until the next key."""
        self._message.show(text and passage(text, "bold"))

    def complain(self, text: str) -> None:
        self._message.show(passage(text, "bold red"))

    def open(self, pane: Pane) -> None:
        self.stack.append(pane)
        if not pane.is_attached:
            self._mounting.append(self._body.mount(pane))
        self._restack()

    def close(self, pane: Pane) -> None:
        if pane in self.stack[1:]:
            self.stack.remove(pane)
            pane.display = False
            pane.closed()
            pane.remove()
            self._restack()

    def replace_all(self, pane: Pane) -> None:
        """A view is only hidden, so that it keeps its place."""
        for other in self.stack:
            other.display = other is pane
            if other not in self.views.values():
                other.closed()
                other.remove()
        self.stack = []
        self.open(pane)

    def _restack(self) -> None:
        whole = next(pane for pane in reversed(self.stack) if not pane.has_class("dialog"))
        for pane in self.stack:
            pane.display = pane in (whole, self.stack[-1])
            if pane.display and self.pulse:
                pane.poll(self.pulse)
        self._body.refresh()
        self.screen.set_focus(None)
        if self.stack[-1].TAKES_TEXT and self.stack[-1].is_mounted:
            self.stack[-1].moved()
        self.show_bars()

    def actions_here(self) -> list[Action]:
        pane = self.stack[-1]
        shared = [*ACTIONS[MOVING], *ACTIONS[ANYWHERE]]
        if pane.TAKES_TEXT:
            shared = [action for action in shared if action.name in _WHILE_TYPING]
        return [*ACTIONS.get(pane.PLACE, ()), *shared]

    def show_bars(self) -> None:
        self._tabs.show(*status.tabs(self.view if self.pulse else "", self.root))
        self._status.show(status.machine(self.pulse, self.size.width))
        if pane := self.stack and self.stack[-1]:
            hinted = [action for action in self.actions_here() if action.hint and pane.allows(action.name)]
            self._footer.show(*status.footer(hinted, len(self.stack) > 1, pane.TAKES_TEXT), whole=True)
        else:
            self._footer.show([], status.hint("q", "quit "))

    def perform(self, action: Action) -> None:
        pane = self.stack[-1]
        if pane.allows(action.name):
            (getattr(pane, f"do_{action.name}", None) or getattr(self.anywhere, f"do_{action.name}"))()
        elif not pane.TAKES_TEXT:
            self.complain(f"Not here, or not yet: {action.title[0].lower()}{action.title[1:]}.")

    async def on_event(self, event: events.Event) -> None:
        # Textual passes a key along several widgets' queues, in which those typed ahead over a slow link can
        # overtake one another, or reach a pane that the one before has closed.
        if not isinstance(event, events.Key):
            await super().on_event(event)
        elif not self.stack and event.key in ("q", "ctrl+c"):
            self.exit()
        else:
            self._typed_ahead.append(event)
            await self._take_keys()

    async def _take_keys(self) -> None:
        while self._typed_ahead and self.stack and self.return_code is None:  # none counts after a q
            while self._mounting:
                await self._mounting.pop()
            event, pane = self._typed_ahead.pop(0), self.stack[-1]
            self.key = (event.is_printable and (event.character or "").strip()) or event.key
            self._interpreter.disturb()
            self.say("")
            if action := next((action for action in self.actions_here() if self.key in action.keys.split()), None):
                self.perform(action)
            else:
                await pane.type_in(event)
            self.show_bars()
