"""What every view, screen and dialog has in common."""

from typing import TYPE_CHECKING, ClassVar

from textual import events
from textual.widget import Widget

from gatelab.console.tui.background import Lane
from gatelab.console.tui.widgets.canvas import FAR, Canvas
from gatelab.console.tui.widgets.listing import Listing

if TYPE_CHECKING:
    from gatelab.console.tui.app import Console
    from gatelab.jobs.api.pulse import Pulse


class Pane(Widget):
    DEFAULT_CSS = """
    Pane { layout: vertical; height: 1fr; }
    Pane.dialog { layer: dialog; dock: bottom; height: auto; max-height: 100%; }
    Pane Listing.snug { max-height: 50%; }
    """
    PLACE: ClassVar[str] = ""
    """Its part of `keys.ACTIONS`."""
    TAKES_TEXT: ClassVar[bool] = False
    main: Canvas
    """What the keys for moving move."""
    detail: Canvas | None = None

    def __init__(self, frame: Console) -> None:
        super().__init__()
        self.frame = frame
        self._lanes: list[Lane] = []

    def lane(self, reopen: bool = True) -> Lane:
        self._lanes.append(Lane(self.frame.root, self.frame.complain, reopen))
        return self._lanes[-1]

    def on_unmount(self) -> None:
        for lane in self._lanes:
            lane.close()

    def poll(self, pulse: Pulse) -> None:
        """Called twice a second while it is in view."""

    def closed(self) -> None:
        """Called when it is left, before the console goes on."""

    def turn_to(self, subject: str | int) -> None:
        """Put the cursor on a name or a job, now or once it is listed."""
        if isinstance(self.main, Listing):
            self.main.await_item(subject)
            self.moved()

    def moved(self) -> None:
        """Called when the cursor may be on something else."""

    async def type_in(self, event: events.Key) -> None:
        """Take a key that no action has."""

    def allows(self, action: str) -> bool:
        if action == "filter":
            return isinstance(self.main, Listing)
        return self.detail is not None or not action.startswith("detail_")

    def _move(self, lines: int) -> None:
        self.main.move(lines)
        self.moved()

    def do_down(self) -> None:
        self._move(1)

    def do_up(self) -> None:
        self._move(-1)

    def do_page_down(self) -> None:
        self._move(max(self.main.room - 1, 1))

    def do_page_up(self) -> None:
        self._move(-max(self.main.room - 1, 1))

    def do_start(self) -> None:
        self._move(-FAR)

    def do_end(self) -> None:
        self._move(FAR)

    def do_detail_down(self) -> None:
        if self.detail:
            self.detail.move(max(self.detail.room // 2, 1))

    def do_detail_up(self) -> None:
        if self.detail:
            self.detail.move(-max(self.detail.room // 2, 1))

    def do_filter(self) -> None:
        from gatelab.console.tui.forms import ask_for

        ask_for(self.frame, "Filter", "Words", self._seek)

    def _seek(self, words: str) -> None:
        if isinstance(self.main, Listing):
            self.main.seek(words)
            self.moved()

    def do_back(self) -> None:
        if isinstance(self.main, Listing) and self.main.sought and not self.TAKES_TEXT:
            self._seek("")
        else:
            self.frame.close(self)
