"""The rows behind a figure."""

from collections import Counter
from functools import partial
from typing import TYPE_CHECKING

from rich.text import Text
from textual.app import ComposeResult
from textual.containers import Horizontal

from gatelab.console.exports.drilling import (
    behind_summary,
    behind_title,
    case_parts,
    confusion_document,
    outcome_of,
    said_of,
)
from gatelab.console.tui.background import Lane
from gatelab.console.tui.dialogs import Reader
from gatelab.console.tui.forms import Choice, Picker
from gatelab.console.tui.pane import Pane
from gatelab.console.tui.widgets.canvas import Page
from gatelab.console.tui.widgets.listing import Column, Listing
from gatelab.console.tui.widgets.text import line, passage, style_of
from gatelab.jobs.api.drilling import Behind, Case, Response, rows_behind
from gatelab.jobs.scoring.contest import Contest

if TYPE_CHECKING:
    from gatelab.console.tui.app import Console

_BESIDE_THE_LIST = 1500


def _words(case: Case) -> str:
    return " ".join([case.id, case.prompt, case.key, case.group, *(f"{r.answer} {said_of(r)}" for r in case.responses)])


def _spelt_out(case: Case, most: int | None = None) -> Text:
    parts = [
        Text.assemble(line(f"{title}:", "bold cyan"), " ", passage(text, most=most)) for title, text in case_parts(case)
    ]
    return Text("\n").join(parts)


class RowsScreen(Pane):
    DEFAULT_CSS = "RowsScreen > Page.snug { max-height: 45%; }"
    PLACE = "Rows"
    main: Listing[Case]

    def __init__(
        self, frame: Console, lane: Lane, held: Contest, candidate: str, metric: str, against: str | None
    ) -> None:
        """`lane` is the one that made `held`."""
        super().__init__(frame)
        self.main = Listing([], self._cells, lambda case: case.id, _words, "Rows, the worst first")
        self._summary = Page(f"{candidate}, on {metric}", "snug", keys="m")
        self.detail = self._case = Page()
        self._behind = Behind(metric, [candidate])
        self._lane, self._read = lane, partial(rows_behind, held, candidate, metric, against)
        self._load(None)

    def compose(self) -> ComposeResult:
        yield from (self._summary, Horizontal(self.main, self._case, classes="beside"))

    def _load(self, order: int | None) -> None:
        self._lane.run(partial(self._described, order), self._show, self._refuse)

    def _described(self, order: int | None) -> tuple[Behind, str]:
        return (behind := self._read(order)), behind_summary(behind)

    def _refuse(self, why: str) -> None:
        self._summary.show(passage(why))
        self.main.display = False

    def _show(self, found: tuple[Behind, str]) -> None:
        self._behind, summary = behind, _ = found
        self._summary.show(passage(summary), confusion_document(behind), heading=behind_title(behind))
        sides = [Column(name, 26) for name in behind.candidates[: 1 + behind.compared]]
        self.main.columns = [Column("Id", 12), *sides, Column("Key", 16), Column("Prompt")]
        self.main.display = not behind.repeats
        self._keep(("all", ""))
        self.frame.show_bars()

    def _cells(self, case: Case) -> list[str | Text]:
        def said(response: Response) -> Text:
            chosen = f": {response.answer}" if response.outcome == "wrong" else ""
            return line(said_of(response) + chosen, style_of(response.outcome))

        return [case.id, *map(said, case.responses[: 1 + self._behind.compared]), case.key, case.prompt]

    def moved(self) -> None:
        case = self.main.selected
        self._case.show(_spelt_out(case, _BESIDE_THE_LIST) if case else None, heading=f"Row {case.id}" if case else "")

    def allows(self, action: str) -> bool:
        if action == "order":
            return len(self._behind.orders) > 1
        if action in ("outcome", "filter", "matrix"):
            return bool(self._behind.confusion if action == "matrix" else self._behind.cases)
        return bool(self.main.selected) if action in ("read", "copy") else super().allows(action)

    def do_order(self) -> None:
        self._load(self._behind.order % len(self._behind.orders) + 1)

    def _kinds(self, case: Case) -> list[tuple[str, str]]:
        cell = [("cell", f"key {case.key}, answer {case.responses[0].chosen}")] if self._behind.confusion else []
        return [("all", ""), ("outcome", outcome_of(self._behind, case)), *cell]

    def do_outcome(self) -> None:
        counts = Counter(kind for case in self._behind.cases for kind in self._kinds(case))
        kinds = sorted(counts, key=lambda kind: (kind[0] == "cell", -counts[kind]))
        choices = [Choice(kind, kind[1] or "all", f"{counts[kind]:,}") for kind in kinds]
        self.frame.open(Picker(self.frame, "Show only", choices, self._keep))

    def _keep(self, kind: tuple[str, str]) -> None:
        cases = self._behind.cases
        self.main.heading = f"Rows: {kind[1]}" if kind[1] else "Rows, the worst first"
        self.main.show([case for case in cases if kind in self._kinds(case)] if kind[1] else cases, "There is none.")
        self.moved()

    def do_matrix(self) -> None:
        self.frame.open(Reader(self.frame, behind_title(self._behind), confusion_document(self._behind)))

    def do_read(self) -> None:
        if case := self.main.selected:
            self.frame.open(Reader(self.frame, f"Row {case.id}", _spelt_out(case)))

    def do_copy(self) -> None:
        if case := self.main.selected:
            self.frame.copy_to_clipboard("\n\n".join(f"{title}:\n{text}" for title, text in case_parts(case)))
            self.frame.say(f"Sent row {case.id} to the terminal's clipboard. `gatelab rows --json` prints it too.")
