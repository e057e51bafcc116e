"""A page to read, and a question to answer."""

from collections.abc import Callable, Sequence
from shlex import join
from typing import TYPE_CHECKING

from rich.text import Text
from textual.app import ComposeResult

from gatelab.console.tui.pane import Pane
from gatelab.console.tui.widgets.canvas import Page, Part
from gatelab.console.tui.widgets.text import passage

if TYPE_CHECKING:
    from gatelab.console.tui.app import Console


def command_line(arguments: Sequence[str]) -> Text:
    return passage(f"$ {join(['gatelab', *arguments])}", "cyan")


class Reader(Pane):
    main: Page

    def __init__(self, frame: Console, heading: str, *parts: Part) -> None:
        super().__init__(frame)
        self.main = Page(heading, "snug" if self.has_class("dialog") else "", keys="j/k")
        self.main.show(*parts)

    def compose(self) -> ComposeResult:
        yield self.main


class Dialog(Reader):
    """It covers only as much of the view as it needs."""

    DEFAULT_CLASSES = "dialog"
    DEFAULT_CSS = "Dialog > Page.snug { max-height: 100%; }"


class Question(Dialog):
    PLACE = "Question"

    def __init__(self, frame: Console, heading: str, *parts: Part, then: Callable[[], object] | None) -> None:
        """Without `then`, it cannot yet be answered with yes."""
        super().__init__(frame, heading, *parts)
        self.then = then

    def allows(self, action: str) -> bool:
        return self.then is not None if action == "yes" else super().allows(action)

    def do_yes(self) -> None:
        self.frame.close(self)
        if self.then:
            self.then()
