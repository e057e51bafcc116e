"""Widgets that draw only what is in view, and send only the lines that changed."""

from collections.abc import Sequence

from rich.console import RenderableType
from rich.style import Style
from rich.text import Text
from textual.geometry import Region, Size
from textual.strip import Strip
from textual.widget import Widget

from gatelab.console.exports.document import Document, printable
from gatelab.console.exports.terminal import Rendered
from gatelab.console.tui.widgets.text import fitted

FAR = 10**12
"""A move of this many lines goes to the start or the end."""
Part = Document | RenderableType


class Canvas(Widget):
    DEFAULT_CSS = """
    Canvas { height: 1fr; width: 1fr; }
    Canvas.snug { height: auto; }
    """

    def __init__(self, heading: str = "", classes: str = "") -> None:
        """A heading is drawn in a rule above it. The class `snug` makes it as tall as its content."""
        super().__init__(classes=classes)
        self.heading = heading
        self.position = ""
        self.extent = Size()
        """The size that it was last drawn at."""
        self._strips: list[Strip] = []
        self._asked_for = 0
        self._plain = Style()

    def draw(self, width: int, height: int) -> Sequence[Text | Strip]:
        raise NotImplementedError

    def lines_wanted(self, width: int) -> int:
        return 1

    def move(self, lines: int) -> None:
        pass

    @property
    def room(self) -> int:
        return max(self.extent.height - bool(self.heading), 0)

    def get_content_height(self, container: Size, viewport: Size, width: int) -> int:
        self._asked_for = self.lines_wanted(width) + bool(self.heading)
        return self._asked_for

    def on_mount(self) -> None:
        # Textual drops a Resize if anything asks for a size between a change and the next layout.
        self.screen.screen_layout_refresh_signal.subscribe(self, self._laid_out_again, immediate=True)

    def _laid_out_again(self, _: object) -> None:
        if self.outer_size != self.extent:
            self.refresh()

    def render_lines(self, crop: Region) -> list[Strip]:
        if self.outer_size != self.extent:
            self.extent = self.outer_size
            self._strips = self._drawn()
            self.resized()
        return super().render_lines(crop)

    def resized(self) -> None:
        pass

    def retitle(self, heading: str) -> None:
        if heading != self.heading:
            self.heading = heading
            self.redraw()

    def redraw(self) -> None:
        if not self.is_attached:
            return
        width, before = self.extent.width, self._strips
        if self.has_class("snug") and (not width or self.lines_wanted(width) + bool(self.heading) != self._asked_for):
            self.refresh(layout=True)
        self._strips = self._drawn()
        for y in range(self.extent.height):
            if before[y : y + 1] != self._strips[y : y + 1]:
                self.refresh(Region(0, y, width, 1))

    def _drawn(self) -> list[Strip]:
        if not (width := self.extent.width):
            return []
        lines = self.draw(width, self.room)
        strips = [
            Strip(fitted(each, width).render(self.app.console)) if isinstance(each, Text) else each
            for each in ([self._rule(width), *lines] if self.heading else lines)
        ]
        self._plain = self.rich_style
        return [strip.adjust_cell_length(width).apply_style(self._plain) for strip in strips]

    def _rule(self, width: int) -> Text:
        right = f" {self.position} ─" if self.position else ""
        left = Text.assemble(("─ ", "dim"), (printable(self.heading[:400]).replace("\n", " "), "bold"), " ")
        left.truncate(max(width - len(right), 1), overflow="ellipsis")
        return left.append("─" * (width - left.cell_len - len(right)) + right, "dim")

    def render_line(self, y: int) -> Strip:
        return self._strips[y] if y < len(self._strips) else Strip.blank(self.extent.width, self._plain)


class Page(Canvas):
    """Documents, texts and charts, one below the other."""

    def __init__(self, heading: str = "", classes: str = "", keys: str = "J/K") -> None:
        """`keys` are those that scroll it, which its heading names when there is more."""
        super().__init__(heading, classes)
        self._keys = keys
        self._parts: list[Part] = []
        self._laid_out: dict[int, list[Strip]] = {}
        self._top = 0

    def show(self, *parts: Part | None, heading: str | None = None) -> None:
        """Another heading means another subject, which is read from its start."""
        shown, heading = [part for part in parts if part], self.heading if heading is None else heading
        if (shown, heading) != (self._parts, self.heading):
            self._top = self._top if heading == self.heading else 0
            self._parts, self._laid_out, self.heading = shown, {}, heading
            self.redraw()

    def _lines(self, width: int) -> list[Strip]:
        if width not in self._laid_out:
            console, lines = self.app.console, list[Strip]()
            options = console.options.update(width=max(width - 1, 10), height=None, markup=False, highlight=False)
            for part in self._parts:
                drawn = console.render_lines(Rendered(part) if isinstance(part, list) else part, options, pad=False)
                lines += [Strip([])] * bool(lines) + [Strip.join([Strip.blank(1), Strip(each)]) for each in drawn]
            self._laid_out[width] = lines
        return self._laid_out[width]

    def lines_wanted(self, width: int) -> int:
        return len(self._lines(width))

    def draw(self, width: int, height: int) -> list[Strip]:
        lines = self._lines(width)
        self._top = max(min(self._top, len(lines) - height), 0)
        self.position = f"{self._keys} {self._top + height}/{len(lines)}" if len(lines) > height else ""
        return lines[self._top : self._top + height]

    def move(self, lines: int) -> None:
        self._top += lines
        self.redraw()
