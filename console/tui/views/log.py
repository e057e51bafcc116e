"""A log that follows, scrolls and can be searched."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from rich.text import Text
from textual.app import ComposeResult

from gatelab.console.tui.background import Lane
from gatelab.console.tui.forms import ask_for
from gatelab.console.tui.pager import Pager, Window
from gatelab.console.tui.pane import Pane
from gatelab.console.tui.widgets.canvas import Canvas, Page
from gatelab.console.tui.widgets.text import passage
from gatelab.jobs.api.pulse import Pulse

if TYPE_CHECKING:
    from gatelab.console.tui.app import Console


class LogWindow(Canvas):
    """Its pager is moved only on its lane."""

    def __init__(self, lane: Lane) -> None:
        super().__init__("Log")
        self.pager: Pager | None = None
        self._lane = lane
        self._window = Window([], "")

    def follow(self, path: Path | None, heading: str) -> None:
        if path != (self.pager and self.pager.path):
            self.pager, self.heading, self._window = Pager(path) if path else None, heading, Window([], "")
            self.redraw()
            self.steer(lambda _: None)
        elif not self._lane.unfinished:
            self.steer(lambda _: None)

    def steer(self, change: Callable[[Pager], object]) -> None:
        if not (pager := self.pager):
            return
        size = max(self.extent.width - 1, 20), max(self.room, 1)

        def read() -> Window:
            pager.width, pager.height = size
            change(pager)
            return pager.window()

        def show(window: Window) -> None:
            if pager is self.pager and (window != self._window or pager.sought):
                self._window = window
                self.redraw()

        self._lane.run(read, show)

    def resized(self) -> None:
        self.steer(lambda _: None)

    def move(self, lines: int) -> None:
        self.steer(lambda pager: pager.scroll(lines))

    def draw(self, width: int, height: int) -> list[Text]:
        self.position = self._window.place
        rows = [Text(f" {row}") for row in self._window.rows[:height]]
        for row in rows if self.pager and self.pager.sought else ():
            row.highlight_words([self.pager.sought if self.pager else ""], "reverse", case_sensitive=False)
        return rows


class LogScreen(Pane):
    DEFAULT_CSS = "LogScreen > Page { max-height: 40%; }"
    PLACE = "Log"
    main: LogWindow

    def __init__(self, frame: Console, title: str, attempts: Sequence[Path], why: str = "") -> None:
        super().__init__(frame)
        self._title, self._attempts, self._why = title, attempts, why
        self._back = 0
        self._lane = self.lane()
        self.main = LogWindow(self._lane)
        self.detail = self._diagnosis = Page("Why it stopped", "snug")

    def compose(self) -> ComposeResult:
        yield from (self._diagnosis, self.main)

    def on_unmount(self) -> None:
        if self.main.pager:
            self.main.pager.stopped = True

    def poll(self, pulse: Pulse) -> None:
        self.show(self._attempts, self._why)

    def show(self, paths: Sequence[Path], why: str) -> None:
        self._attempts, self._why = paths, why
        attempt = f", attempt {len(paths) - self._back} of {len(paths)}" if len(paths) > 1 else ""
        self.main.follow(paths[-1 - self._back], f"Log of {self._title}{attempt}")
        self._diagnosis.display = bool(why) and not self._back
        self._diagnosis.show(passage(why, "red"))

    def allows(self, action: str) -> bool:
        if action in ("next", "previous"):
            return bool(self.main.pager and self.main.pager.sought)
        return len(self._attempts) > 1 if action == "attempt" else super().allows(action)

    def do_attempt(self) -> None:
        self._back = (self._back + 1) % len(self._attempts)
        self.show(self._attempts, self._why)

    def do_search(self) -> None:
        ask_for(self.frame, "Search the log", "Text", self._search_for)

    def _search_for(self, text: str) -> None:
        if pager := self.main.pager:
            pager.sought = text
            self._search(backwards=False)

    def _search(self, backwards: bool) -> None:
        def search(pager: Pager) -> None:
            missing = pager.sought and not pager.search(backwards)
            self._lane.tell(partial(self.frame.say, f"The log does not hold {pager.sought!r}." if missing else ""))

        self.frame.say("Searching...")
        self.main.steer(search)

    def do_next(self) -> None:
        self._search(backwards=False)

    def do_previous(self) -> None:
        self._search(backwards=True)

    def do_copy(self) -> None:
        path = str(self._attempts[-1 - self._back])
        self.frame.copy_to_clipboard(path)
        self.frame.say(f"Copied {path}")
