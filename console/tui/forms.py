"""Panes that take typing."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from rich.text import Text
from textual import events
from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import HorizontalGroup
from textual.widgets import Input, Label

from gatelab.console.exports.document import printable
from gatelab.console.tui.pane import Pane
from gatelab.console.tui.widgets.canvas import Page, Part
from gatelab.console.tui.widgets.listing import Column, Listing
from gatelab.console.tui.widgets.text import line, passage
from gatelab.store.errors import listing

if TYPE_CHECKING:
    from gatelab.console.tui.app import Console

Values = dict[str, str]
_EDITS = {key: binding.action for binding in Binding.make_bindings(Input.BINDINGS) for key in binding.key.split(",")}


@dataclass
class Field:
    label: str
    value: str = ""
    help: str = ""
    choices: Sequence[str] = ()


class _Box(Input):
    def _on_paste(self, event: events.Paste) -> None:
        """Input keeps only the first line, and a pasted prompt often has several."""
        self.replace(" ".join(printable(event.text.replace("\r", "\n")).split()), *self.selection)
        event.prevent_default().stop()


class Typing(Pane):
    DEFAULT_CSS = """
    Typing Label { padding: 0 1; text-style: bold; }
    Typing _Box, Typing _Box:focus { width: 1fr; background-tint: transparent; }
    Typing _Box:ansi > .input--cursor { text-style: reverse; background: ansi_default; color: ansi_default; }
    Typing _Box > .input--selection { text-style: underline; background: ansi_default; color: ansi_default; }
    """
    PLACE = "Form"
    TAKES_TEXT = True

    def __init__(self, frame: Console, fields: Sequence[Field]) -> None:
        super().__init__(frame)
        self.fields = fields
        self.boxes = [_Box(printable(field.value), compact=True, select_on_focus=False) for field in fields]
        self.current = 0
        for box in self.boxes:
            box.cursor_blink = False

    @property
    def box(self) -> Input:
        return self.boxes[self.current]

    def field_rows(self) -> ComposeResult:
        width = max(len(field.label) for field in self.fields)
        for field, box in zip(self.fields, self.boxes, strict=True):
            yield HorizontalGroup(Label(f"{field.label:>{width}}:", markup=False), box)

    def on_mount(self) -> None:
        self.box.select_all()
        self.moved()

    def moved(self) -> None:
        self.screen.set_focus(self.box)
        self.changed()

    def changed(self) -> None:
        pass

    def on_input_changed(self) -> None:
        self.changed()

    async def type_in(self, event: events.Key) -> None:
        if event.is_printable and event.character:
            self.box.replace(event.character, *self.box.selection)
        elif event.key in _EDITS:
            await self.box.run_action(_EDITS[event.key])
        self.changed()

    def allows(self, action: str) -> bool:
        if action == "suggest":
            return bool(self.fields[self.current].choices)
        return len(self.fields) > 1 or action not in ("up", "down")


class Form(Typing):
    """It stays open until `then` closes it, so that a refusal costs no typing."""

    DEFAULT_CLASSES = "dialog"

    def __init__(
        self,
        frame: Console,
        heading: str,
        fields: Sequence[Field],
        then: Callable[[Form, Values], object],
        preview: Callable[[Values], Part] | None = None,
        about: str = "",
    ) -> None:
        super().__init__(frame, fields)
        self._then, self._preview = then, preview
        self.main = Page(heading, "snug")
        self.main.show(about and passage(about))
        self._below = Page(classes="snug")

    def compose(self) -> ComposeResult:
        yield from (self.main, *self.field_rows(), self._below)

    @property
    def values(self) -> Values:
        return {field.label: box.value.strip() for field, box in zip(self.fields, self.boxes, strict=True)}

    def changed(self) -> None:
        field = self.fields[self.current]
        choices = listing(filter(None, field.choices))
        help = " ".join(filter(None, [field.help, choices and f"Tab: {choices}."]))
        if self._preview:
            self._below.show(passage(f"\n{help}", "dim"), self._preview(self.values))

    def _move(self, lines: int) -> None:
        self.current = (self.current + lines) % len(self.fields)
        self.box.select_all()
        self.moved()

    def do_suggest(self) -> None:
        choices, typed = list(self.fields[self.current].choices), self.box.value
        begun = [choice for choice in choices if choice.startswith(typed)]
        self.box.value = (
            choices[(choices.index(typed) + 1) % len(choices)] if typed in choices else (begun or choices)[0]
        )
        self.box.action_end()
        self.changed()

    def do_accept(self) -> None:
        self._then(self, self.values)


def ask_for(frame: Console, heading: str, label: str, then: Callable[[str], object], value: str = "") -> None:
    def accept(form: Form, values: Values) -> None:
        frame.close(form)
        then(values[label])

    frame.open(Form(frame, heading, [Field(label, value)], accept))


@dataclass
class Choice[T]:
    value: T
    title: str
    note: str = ""


class Picker[T](Typing):
    DEFAULT_CLASSES = "dialog"
    DEFAULT_CSS = "Picker > Listing.snug { max-height: 100%; }"
    main: Listing[Choice[T]]

    def __init__(self, frame: Console, heading: str, choices: Sequence[Choice[T]], then: Callable[[T], object]) -> None:
        super().__init__(frame, [Field("Find")])
        self._choices, self._then = choices, then
        self._typed: str | None = None
        self.main = Listing([Column("", 66), Column("")], self._cells, id, heading=heading, classes="snug")
        self.main.most_lines = max(frame.size.height // 2, 1)

    @staticmethod
    def _cells(choice: Choice[T]) -> list[Text]:
        return [line(choice.title), line(choice.note, "dim")]

    def compose(self) -> ComposeResult:
        yield from (self.main, *self.field_rows())

    def changed(self) -> None:
        if (typed := self.box.value.casefold().strip()) != self._typed:
            self._typed = typed
            found = [
                c for c in self._choices if all(word in f"{c.title} {c.note}".casefold() for word in typed.split())
            ]
            # A name that is typed out comes before the titles that only mention it.
            found.sort(key=lambda c: bool(typed) and typed != c.title.casefold().partition(":")[0])
            self.main.show(found, "Nothing matches.")
            self.main.select(None)

    def allows(self, action: str) -> bool:
        return action != "suggest"

    def do_accept(self) -> None:
        if choice := self.main.selected:
            self.frame.close(self)
            self._then(choice.value)
