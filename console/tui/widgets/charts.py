"""Charts in block characters, which need no colour and no special font."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from statistics import fmean
from typing import NamedTuple

from rich.console import Console, ConsoleOptions, RenderResult
from rich.text import Text

from gatelab.console.exports.document import number
from gatelab.console.tui.widgets.text import abridged, fitted, line

_EIGHTHS = " ▁▂▃▄▅▆▇█"
_AXIS = 7
_PLOT = 24
INTERVAL_KEY = "95% intervals   ● value   │ threshold   : control"


def bar(done: int, total: int, width: int) -> str:
    filled = min(width * done // total, width)
    return "■" * filled + "·" * (width - filled)


def _columns(values: Sequence[float], low: float, high: float, height: int) -> list[str]:
    """Top line first. The lowest value still shows."""
    levels = [1 + round((value - low) / ((high - low) or 1) * (8 * height - 1)) for value in values]
    return ["".join(_EIGHTHS[max(min(level - 8 * y, 8), 0)] for level in levels) for y in reversed(range(height))]


def _axis(low: float, high: float, height: int) -> list[Text]:
    top, bottom = (number(end, 3 if end >= 0.01 else 1) for end in (high, low))
    labels = [top, *[""] * (height - 2), bottom]
    return [Text.assemble((f"{label:>{_AXIS - 1}}│", "dim")) for label in labels]


@dataclass
class Curve:
    values: list[float]
    height: int

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        count, width = len(self.values), max(options.max_width - _AXIS, 1)
        starts = [x * count // width for x in range(width + 1)]
        values = [fmean(self.values[starts[x] : max(starts[x + 1], starts[x] + 1)]) for x in range(width)]
        scale = min(values), max(values), self.height
        for label, drawn in zip(_axis(*scale), _columns(values, *scale), strict=True):
            yield label.append(drawn, "cyan")


class Plot(NamedTuple):
    title: str
    caption: str
    values: list[float]
    slots: int
    style: str


@dataclass
class SideBySide:
    """Bars from zero, all on one scale."""

    plots: list[Plot]
    height: int

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        high = max((value for plot in self.plots for value in plot.values), default=0)
        across = max((options.max_width - _AXIS) // _PLOT, 1)
        for first in range(0, len(self.plots), across):
            lines = _axis(0, high, self.height) if high else []
            lines += [Text(" " * _AXIS), Text(" " * _AXIS)]
            for plot in self.plots[first : first + across]:
                each = (_PLOT - 2) // plot.slots
                bars = _columns(plot.values[-_PLOT + 2 :], 0, high, self.height) if high else []
                wide = ["".join(cell * (each - 1) + " " if each > 1 else cell for cell in row) for row in bars]
                drawn = [*(Text(row, plot.style) for row in wide), line(plot.title, "bold"), line(plot.caption)]
                for whole, part in zip(lines, drawn, strict=True):
                    whole.append(" ").append(fitted(part, _PLOT - 1))
            yield from lines


class Span(NamedTuple):
    name: str
    low: float
    value: float
    high: float
    style: str
    note: str
    limits: tuple[float, ...]
    control: float | None


@dataclass
class Intervals:
    """A line for each interval, with its thresholds and the value of its control."""

    title: str
    spans: list[Span]
    spell: Callable[[float], str] = field(compare=False)

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        notes = max(len(span.note) for span in self.spans)
        room = options.max_width - notes - 4
        names = min(max(line(span.name).cell_len for span in self.spans), max(room // 2, 8))
        width = max(min(room - names, 100), 10)
        marks = [mark for span in self.spans for mark in (span.low, span.value, span.high, *span.limits)]
        marks += [span.control for span in self.spans if span.control is not None]
        low, high = (end(filter(math.isfinite, marks), default=0) for end in (min, max))

        def place(value: float) -> int:
            return round((max(min(value, high), low) - low) / ((high - low) or 1) * (width - 1))

        yield line(self.title, "bold")
        for span in self.spans:
            cells = [(" ", "")] * width
            start, end = place(span.low), place(span.high)
            cells[start : end + 1] = [("━", span.style)] * (end + 1 - start)
            if span.control is not None:
                cells[place(span.control)] = ":", "cyan"
            for limit in span.limits:
                cells[place(limit)] = "│", "bold"
            cells[place(span.value)] = "●", span.style
            runs = [(drawn * len(list(run)), style) for (drawn, style), run in groupby(cells)]
            yield Text.assemble(abridged(span.name, names), "  ", *runs, "  ", (span.note, span.style))
        left, right = self.spell(low), self.spell(high)
        yield Text(f"{' ' * (names + 2)}{left}{right:>{max(width - len(left), 0)}}", "dim", no_wrap=True)
