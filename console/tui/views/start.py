"""Outside a lab: start one."""

import re
from importlib.resources import files
from typing import TYPE_CHECKING

from rich.text import Text
from textual.app import ComposeResult

from gatelab.console.tui.dialogs import command_line
from gatelab.console.tui.forms import Field, Form, Values
from gatelab.console.tui.pane import Pane
from gatelab.console.tui.widgets.canvas import Page
from gatelab.console.tui.widgets.listing import Column, Listing
from gatelab.console.tui.widgets.text import passage
from gatelab.jobs.api import starting
from gatelab.store.data.formats import TABLE_SUFFIXES
from gatelab.store.folder import LAB_FILE
from gatelab.store.text import users_path

if TYPE_CHECKING:
    from gatelab.console.tui.app import Console

_OWN = "your own file"

_COLUMNS = {
    "--input": "The column of the texts. Leave it empty to have it told from the file.",
    "--target": "The column of the labels. Leave it empty to have it told from the file.",
    "--group": "A column that makes rows related, such as a customer, if there is one.",
}


class Start(Pane):
    PLACE = "Start"
    main: Listing[tuple[str, str]]

    def __init__(self, frame: Console) -> None:
        super().__init__(frame)
        self.main = Listing([Column("From"), Column("What it asks")], list, str, heading="Start a lab")
        own = _OWN, "Does a small fine-tune beat a word count, on your table of texts and labels?"
        self.main.show([own, *((name, _question(name)) for name in starting.examples())])
        self._greeting = Page(classes="snug")
        self._greeting.show(
            Text("\nShould this candidate replace what is in service?", "bold"),
            passage(f"There is no lab.toml in {frame.root} or above it. A lab is a folder that holds one.\n"),
        )

    def compose(self) -> ComposeResult:
        yield from (self._greeting, self.main)

    def do_choose(self) -> None:
        if not self.main.selected:
            return
        name, root = self.main.selected[0], self.frame.root
        fields = [Field("folder", "my-lab" if name == _OWN else name, "Where the lab goes. It is made if need be.")]
        if name == _OWN:
            tables = sorted(path.name for path in root.glob("*") if path.suffix.lower() in TABLE_SUFFIXES)
            fields.insert(
                0, Field("--from", "".join(tables[:1]), "A table with a text and a label in each row.", tables)
            )
            fields += [Field(label, help=help) for label, help in _COLUMNS.items()]

        def command(values: Values) -> Text:
            options = {"--example": name} if name != _OWN else {k: v for k, v in values.items() if k != "folder" and v}
            return command_line(["init", values["folder"], *(word for pair in options.items() for word in pair)])

        def start(values: Values) -> starting.Started:
            folder = users_path(root, values["folder"])
            if name != _OWN:
                return starting.from_example(folder, name, reuse=True)
            inputs = [column.strip() for column in values["--input"].split(",") if column.strip()]
            table = users_path(root, values["--from"])
            return starting.from_table(folder, table, inputs, values["--target"] or None, values["--group"] or None)

        def accept(_: Form, values: Values) -> None:
            if not self.frame.writes.unfinished:
                self.frame.writes.run(lambda: start(values), self._started)

        self.frame.open(Form(self.frame, f"Start a lab from {name}", fields, accept, command))

    def _started(self, started: starting.Started) -> None:
        self.frame.enter_lab(started.folder.resolve())
        self.frame.say(" ".join([*started.notes, f"The lab is in {started.folder}. R shows what running it takes."]))


def _question(example: str) -> str:
    """An example's lab file opens with it."""
    opening = files("gatelab.examples").joinpath(example, LAB_FILE).read_text(encoding="utf-8").partition("\n")[0]
    return re.split(r"\. |(?<=\?) ", opening.removeprefix("# "))[0]
