"""A blind review, at one key a row."""

from functools import partial
from typing import TYPE_CHECKING

from rich.text import Text
from textual.app import ComposeResult

from gatelab.console.exports.document import counted
from gatelab.console.tui.forms import Choice, Picker
from gatelab.console.tui.pane import Pane
from gatelab.console.tui.widgets.canvas import Page
from gatelab.console.tui.widgets.text import fitted, line, passage
from gatelab.jobs.api import reviewing
from gatelab.jobs.api.holdings import BLIND_READ, Holding
from gatelab.jobs.api.reviewing import Item

if TYPE_CHECKING:
    from gatelab.console.tui.app import Console

_DIGITS = 9
# A ruling should rest on the whole text, so this is far above what a model writes.
_MOST_SHOWN = 40_000
_TITLES = {"ledger": "Disputes", "family": "Audit", BLIND_READ: "Blind read"}


class ReviewScreen(Pane):
    DEFAULT_CSS = """
    ReviewScreen > Page.snug { min-height: 7; max-height: 60%; }
    """
    PLACE = "Review"
    main: Page

    def __init__(self, frame: Console, holding: Holding, audit: int | None, source: str | None, again: bool) -> None:
        super().__init__(frame)
        self._holding = holding
        special = {"Rejected pairs": again, "Audit": audit, f"Labels by {source}": source}
        title = next(filter(special.get, special), _TITLES[holding.kind])
        self._title = f"{title} of {holding.name}"
        self.main = Page(self._title, "snug", keys="j/k")
        self.main.show(Text("Reading..."))
        self.detail = self._options = Page()
        self._items: list[Item] | None = None
        self._answered: list[bool] = []
        """For each row that is behind, whether it was answered or skipped."""
        read = partial(reviewing.items_to_review, name=holding.name, audit=audit, source=source, again=again)
        frame.writes.call(read, self._begin, lambda why: self.main.show(passage(why, "red")))

    def compose(self) -> ComposeResult:
        yield from (self.main, self._options)

    @property
    def _item(self) -> Item | None:
        left = (self._items or [])[len(self._answered) : len(self._answered) + 1]
        return left[0] if left else None

    def _begin(self, items: list[Item]) -> None:
        self._items = items
        self._show()
        self.frame.show_bars()

    def _show(self) -> None:
        if not (item := self._item):
            skipped = self._answered.count(False)
            tally = f"{counted(sum(self._answered), 'row')} answered and saved, and {skipped:,} skipped."
            self.main.show(Text(tally if self._items else "Nothing is left to review."), heading=f"{self._title}: done")
            self._options.show(heading="")
            return
        place = f"{len(self._answered) + 1:,} of {len(self._items or ()):,}"
        self.main.show(passage(item.text, most=_MOST_SHOWN), heading=f"{self._title}: {place}")
        options = item.question.options
        widest = min(max(line(option.name).cell_len for option in options[:_DIGITS]), 60) + 2
        lines = [
            Text.assemble(
                (f"{digit}  ", "bold cyan"), fitted(line(option.name, "bold"), widest), line(option.description)
            )
            for digit, option in enumerate(options[:_DIGITS], 1)
        ]
        lines += [Text(f"/  find any of the {len(options)} options")] * (len(options) > _DIGITS)
        self._options.show(Text("\n").join([passage(item.question.text), *lines]), heading="Your answer")

    def allows(self, action: str) -> bool:
        item = self._item
        return {
            "answer": bool(item),
            "skip": bool(item),
            "find": bool(item and len(item.question.options) > _DIGITS),
            "none": bool(item and item.may_fit_none),
            "undo": bool(self._answered),
        }.get(action, super().allows(action))

    def do_answer(self) -> None:
        if item := self._item:
            names = item.question.names
            if int(self.frame.key) <= len(names):
                self._record(names[int(self.frame.key) - 1])
            else:
                self.frame.complain(f"There are only {len(names)} options.")

    def do_find(self) -> None:
        if item := self._item:
            choices = [Choice(option.name, option.name, option.description) for option in item.question.options]
            self.frame.open(Picker(self.frame, "Options", choices, self._record))

    def do_none(self) -> None:
        self._record(None)

    def _record(self, option: str | None) -> None:
        if item := self._item:
            self.frame.change(partial(reviewing.record, item=item, option=option))
            self._answered.append(True)
            self._show()
            self.frame.say(f"Row {len(self._answered):,}: {option or 'none fits'}. u takes that back.")

    def do_skip(self) -> None:
        self._answered.append(False)
        self._show()

    def do_undo(self) -> None:
        if self._answered.pop() and (item := self._item):
            self.frame.change(partial(reviewing.take_back, item=item))
        self._show()

    def closed(self) -> None:
        # A gate's scorecard counts what was read once it has a new run, which asks no model.
        # A mere look makes none, since a run would lock the gate.
        if self._holding.kind == BLIND_READ and any(self._answered):
            self.frame.change(partial(reviewing.report_after_review, name=self._holding.name))
