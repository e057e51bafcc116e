"""Ledgers, families and calibrations, and the way to each review."""

from typing import TYPE_CHECKING

from rich.text import Text
from textual.app import ComposeResult

from gatelab.console.exports.document import Document, Paragraph, number, percent
from gatelab.console.exports.reviews import review_document
from gatelab.console.exports.written import calibration_document
from gatelab.console.tui.background import Feed
from gatelab.console.tui.commands import open_form
from gatelab.console.tui.forms import Choice, Picker, ask_for
from gatelab.console.tui.pane import Pane
from gatelab.console.tui.views.preview import Preview
from gatelab.console.tui.views.review import ReviewScreen
from gatelab.console.tui.widgets.canvas import Page
from gatelab.console.tui.widgets.listing import Column, Listing
from gatelab.console.tui.widgets.text import passage
from gatelab.jobs.api.holdings import BLIND_READ, Holding, holdings
from gatelab.jobs.api.pulse import Pulse
from gatelab.jobs.families.family import FamilyReport
from gatelab.jobs.scoring.card import CalibrationCard

if TYPE_CHECKING:
    from gatelab.console.tui.app import Console

_COLUMNS = [Column("Name", 20), *map(Column, ("Kind", "Rows", "Kept", "Agreement", "Kappa", "To review"))]
_REVIEWS = {"ledger": "disputed", "family": "of a sample", BLIND_READ: "answers"}
_EMPTY = "There is no ledger, family or suite of written answers. Press e to add one."


def _cells(holding: Holding) -> list[str | Text]:
    report, figures = holding.report, ["-"] * 4
    if isinstance(report, FamilyReport):
        figures = [f"{report.rows:,}", percent(report.keep_rate), "-", "-"]
    elif report:
        kept = None if isinstance(report, CalibrationCard) or not report.rows else report.admitted / report.rows
        figures = [f"{report.rows:,}", percent(kept), percent(report.agreement), number(report.kappa, 2)]
    left = f"{holding.to_review:,} {_REVIEWS[holding.kind]}" if holding.to_review else "nothing"
    return [holding.name, holding.kind, *figures, Text("not ready", "yellow") if holding.problem else left]


def _document(holding: Holding) -> Document:
    """Counts only, since a vote or a name beside a row would end the blindness of its review."""
    if isinstance(holding.report, CalibrationCard):
        return calibration_document([holding.report])[1:]
    if holding.report:
        return review_document(holding.report)[1:]
    return [Paragraph(holding.problem or "Enter shows each answer alone, shuffled, and without its candidate's name.")]


class DataView(Pane):
    PLACE = "Data"
    main: Listing[Holding]

    def __init__(self, frame: Console) -> None:
        super().__init__(frame)
        self.main = Listing(_COLUMNS, _cells, lambda holding: holding.name, heading="Data", classes="snug")
        self.detail = self._about = Page()
        self._feed = Feed(self.lane(), self._show, self._refuse)

    def compose(self) -> ComposeResult:
        yield from (self.main, self._about)

    def poll(self, pulse: Pulse) -> None:
        self._feed.want(pulse.settled_results, holdings)

    def _show(self, found: list[Holding]) -> None:
        self.main.show(found, _EMPTY)
        self.moved()
        self.frame.show_bars()

    def _refuse(self, problem: str) -> None:
        self.main.show([], "It cannot be read.")
        self._about.show(passage(problem, "red"), heading="The lab has an error")

    def moved(self) -> None:
        holding = self.main.selected
        self._about.show(_document(holding) if holding else None, heading=holding.name if holding else "")

    def allows(self, action: str) -> bool:
        if not (holding := self.main.selected):
            return action not in ("review", "audit", "again", "label", "run", "export") and super().allows(action)
        return {
            "review": holding.to_review is not None,
            "audit": holding.to_review is not None and holding.kind != BLIND_READ,
            "again": holding.to_review is not None and holding.kind == "family",
            "label": bool(holding.people),
            "export": holding.kind != "calibration",
        }.get(action, super().allows(action))

    def do_review(self, audit: int | None = None, source: str | None = None, again: bool = False) -> None:
        if holding := self.main.selected:
            self.frame.open(ReviewScreen(self.frame, holding, audit, source, again))

    def do_again(self) -> None:
        self.do_review(again=True)

    def do_audit(self) -> None:
        def audit(typed: str) -> None:
            if typed.isdecimal() and int(typed):
                self.do_review(audit=int(typed))
            else:
                self.frame.complain(f"{typed!r} is not a number of rows. Give one from 1 up.")

        ask_for(self.frame, "Audit a sample", "Rows", audit, "20")

    def do_label(self) -> None:
        people = self.main.selected.people if self.main.selected else []
        if len(people) == 1:
            self.do_review(source=people[0])
        else:
            choices = [Choice(person, person) for person in people]
            self.frame.open(Picker(self.frame, "Label as", choices, lambda person: self.do_review(source=person)))

    def do_run(self) -> None:
        if holding := self.main.selected:
            self.frame.open(Preview(self.frame, [holding.name]))

    def do_export(self) -> None:
        if holding := self.main.selected:
            open_form(self.frame, "export", {"name": holding.name, "dir": f"exports/{holding.name}"})
