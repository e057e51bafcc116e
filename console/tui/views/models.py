"""What is served and what could be, the benches, and what has worked on this box."""

from functools import partial
from itertools import groupby
from statistics import median
from typing import TYPE_CHECKING

from rich.console import Group
from rich.text import Text
from textual.app import ComposeResult

from gatelab.console.exports.document import Document, number
from gatelab.console.exports.machine import served_text, starts_document
from gatelab.console.tui.background import Feed
from gatelab.console.tui.commands import Running, open_form
from gatelab.console.tui.dialogs import Question, command_line
from gatelab.console.tui.pane import Pane
from gatelab.console.tui.views.log import LogScreen
from gatelab.console.tui.views.preview import Preview
from gatelab.console.tui.views.prompt import PromptBox
from gatelab.console.tui.widgets.canvas import Page, Part
from gatelab.console.tui.widgets.charts import Plot, SideBySide
from gatelab.console.tui.widgets.listing import Column, Listing
from gatelab.console.tui.widgets.text import line, passage, state
from gatelab.jobs.api import models, serving
from gatelab.jobs.api.models import Servable, Speed
from gatelab.jobs.api.pulse import Pulse
from gatelab.store.lab.schema import Lab

if TYPE_CHECKING:
    from gatelab.console.tui.app import Console

_COLUMNS = [Column("Name", 24), Column("Served"), Column("Kind"), Column("From")]


def _plot(speed: Speed) -> Plot:
    caption = f"{number(median(speed.rates))} tok/s" if speed.rates else "not timed yet"
    caption += f", live {len(speed.rates)}/{speed.repeats}" * speed.live
    return Plot(speed.model, caption, speed.rates, speed.repeats, "yellow" if speed.live else "cyan")


class ModelsView(Pane):
    DEFAULT_CSS = """
    ModelsView > Listing.snug { max-height: 35%; }
    ModelsView > Page.snug { max-height: 25%; }
    """
    PLACE = "Models"
    main: Listing[Servable]

    def __init__(self, frame: Console) -> None:
        super().__init__(frame)
        self.main = Listing(_COLUMNS, self._cells, lambda each: each.name, heading="Can be served", classes="snug")
        self._serving = Page(classes="snug")
        self.detail = self._below = Page("On this box")
        self._lab: Lab | None = None
        self._served: serving.Served | None = None
        self._stored: list[Speed] = []
        self._plots: list[Part] = []
        self._starts: Document = []
        quick = self.lane(reopen=False)
        self._stored_feed = Feed(self.lane(), self._keep_speeds, self._refuse)
        self._live_feed, self._starts_feed = Feed(quick, self._show_speeds), Feed(quick, self._show_starts)

    def compose(self) -> ComposeResult:
        yield from (self._serving, self.main, self._below)

    def _cells(self, each: Servable) -> list[str | Text]:
        served = self.frame.pulse and self.frame.pulse.served
        standing = served.state if served and (served.name, served.lab) == (each.name, self.frame.root) else ""
        return [each.name, state(standing), each.kind, each.source]

    def poll(self, pulse: Pulse) -> None:
        served = pulse.served
        said = served_text(served) if served else "Nothing is served. Press s to serve what is selected."
        said += f" It is of the lab in {served.lab}." if served and served.lab != self.frame.root else ""
        self._serving.show(passage(said, "red" if served and served.state == "failed" else ""))
        if pulse.lab is not self._lab or not pulse.lab:
            self._lab = pulse.lab
            self.main.show(
                models.servable(pulse.lab) if pulse.lab else [],
                pulse.problem or "The lab has no model. Press e to add one.",
            )
        if served != self._served:
            self._served = served
            self.main.redraw()
        self._stored_feed.want(pulse.settled_results, models.speeds)
        self._live_feed.want((pulse.writes, self._stored), partial(models.with_live_rates, stored=self._stored))
        self._starts_feed.want((pulse.standing, served), lambda _: starts_document(models.starts()))

    def _keep_speeds(self, stored: list[Speed]) -> None:
        self._stored = stored
        self._live_feed.want(stored, partial(models.with_live_rates, stored=stored), at_once=True)

    def _refuse(self, problem: str) -> None:
        self._below.show(passage(problem, "red"), self._starts)

    def _show_speeds(self, speeds: list[Speed]) -> None:
        height = max(self.frame.size.height // 6, 3)
        self._plots = [
            Group(line(f"Bench {bench}: decode speed in each repeat", "bold"), SideBySide([*map(_plot, own)], height))
            for bench, own in groupby(sorted(speeds, key=lambda speed: speed.bench), lambda speed: speed.bench)
        ]
        self._show_starts(self._starts)

    def _show_starts(self, starts: Document) -> None:
        self._starts = starts
        self._below.show(*self._plots, starts)

    def allows(self, action: str) -> bool:
        if action in ("prompt", "stop"):
            return bool(self.frame.pulse and self.frame.pulse.served)
        if action == "bench":
            return bool(self._lab and self._lab.benches)
        return bool(self.main.selected) if action.startswith("serve") else super().allows(action)

    def turn_to(self, subject: str | int) -> None:
        """A bench has no row."""

    def do_serve(self) -> None:
        if chosen := self.main.selected:
            self.frame.open(Running(self.frame, ["serve", chosen.name], brief=True))

    def do_serve_with(self) -> None:
        if chosen := self.main.selected:
            open_form(self.frame, "serve", {"name": chosen.name})

    def do_stop(self) -> None:
        if served := self.frame.pulse and self.frame.pulse.served:
            parts = passage(f"Its clients at {served.url} lose it."), command_line(["stop"])
            stop = partial(self.frame.open, Running(self.frame, ["stop"], brief=True))
            self.frame.open(Question(self.frame, f"Stop serving {served.name}?", *parts, then=stop))

    def do_prompt(self) -> None:
        self.frame.open(PromptBox(self.frame))

    def do_bench(self) -> None:
        if lab := self._lab:
            names = [name for name, bench in lab.benches.items() if bench.models]
            names += [name for name, gate in lab.gates.items() if gate.benches]
            self.frame.open(Preview(self.frame, names, fresh=all(speed.rates for speed in self._stored)))

    def do_log(self) -> None:
        served = self.frame.pulse and self.frame.pulse.served
        why = served.detail if served and served.state == "failed" else ""
        self.frame.writes.run(
            serving.served_log, lambda log: self.frame.open(LogScreen(self.frame, "what was last served", [log], why))
        )
