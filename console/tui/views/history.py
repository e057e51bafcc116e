"""A gate's runs, and how each candidate has moved across them."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from rich.text import Text
from textual.app import ComposeResult

from gatelab.console.exports.drilling import run_changes, run_date
from gatelab.console.tui.pane import Pane
from gatelab.console.tui.views import figures
from gatelab.console.tui.widgets.canvas import Page
from gatelab.console.tui.widgets.charts import Intervals
from gatelab.console.tui.widgets.listing import Column, Listing
from gatelab.console.tui.widgets.text import passage, style_of
from gatelab.jobs.api.history import PastRun, history

if TYPE_CHECKING:
    from gatelab.console.tui.app import Console

_COLUMNS = [Column("Run"), Column("When"), Column("Passed", 24), Column("Changed since the run before")]


def _cells(past: PastRun) -> list[str | Text]:
    passed = ", ".join(name for name, verdict in past.verdicts.items() if verdict == "pass")
    return [str(past.run), run_date(past), passed or "none", run_changes(past)]


class HistoryScreen(Pane):
    PLACE = "History"
    main: Listing[PastRun]

    def __init__(self, frame: Console, gate: str, metric: str | None, scorecard_of: Callable[[int], Pane]) -> None:
        super().__init__(frame)
        self.main = Listing(_COLUMNS, _cells, lambda past: past.run, run_changes, f"Runs of {gate}", "snug")
        self.detail = self._plot = Page()
        self._scorecard_of = scorecard_of
        self.lane().call(partial(history, gate=gate, metric=metric), self._show, self._refuse)

    def compose(self) -> ComposeResult:
        yield from (self.main, self._plot)

    def _refuse(self, why: str) -> None:
        self.main.show([])
        self._plot.show(passage(why, "red"))

    def _show(self, runs: list[PastRun]) -> None:
        self.main.show(runs)
        self.frame.show_bars()
        if not (metric := next((past.metric for past in runs if past.figures), None)):
            return
        spans = [
            figures.span(f"{name}, run {past.run}", metric, past.figures[name], style_of(past.verdicts[name]))
            for name in dict.fromkeys(name for past in runs for name in past.figures)
            for past in reversed(runs)
            if name in past.figures and past.metric == metric
        ]
        if drawn := list(filter(None, spans)):
            self._plot.show(Intervals(metric, drawn, figures.speller(metric)), heading="95% intervals")

    def allows(self, action: str) -> bool:
        return bool(self.main.selected) if action == "open" else super().allows(action)

    def do_open(self) -> None:
        if past := self.main.selected:
            self.frame.open(self._scorecard_of(past.run))
