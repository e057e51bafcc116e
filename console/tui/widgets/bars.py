"""A line that is always in view."""

from rich.text import Text

from gatelab.console.tui.widgets.canvas import Canvas
from gatelab.console.tui.widgets.text import spread


class Bar(Canvas):
    DEFAULT_CSS = "Bar { height: 1; }"

    def __init__(self) -> None:
        super().__init__()
        self._left: list[Text] = []
        self._right = Text()
        self._whole = False

    def show(self, left: list[Text], right: Text | None = None, whole: bool = False) -> None:
        """With `whole`, a part that does not fit is left out rather than cut."""
        if (left, right or Text()) != (self._left, self._right):
            self._left, self._right, self._whole = left, right or Text(), whole
            self.redraw()

    def draw(self, width: int, height: int) -> list[Text]:
        left = Text()
        for part in self._left:
            longer = Text.assemble(left, "  " if left else " ", part)
            if not self._whole or longer.cell_len + self._right.cell_len < width:
                left = longer
        return [spread(left, self._right, width)]
