"""Any command, from a form that is made of its own options.

It runs as a process of its own, so that it outlasts the console, and cannot differ from what a script gets.
"""

import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

import click
from rich.text import Text

from gatelab.console.cli.main import cli
from gatelab.console.cli.names import names_taken
from gatelab.console.exports.document import printable
from gatelab.console.tui.dialogs import Dialog, Question, command_line
from gatelab.console.tui.forms import Field, Form, Values
from gatelab.store.errors import LabError
from gatelab.store.lab.schema import Lab

if TYPE_CHECKING:
    from gatelab.console.tui.app import Console

# `review` reads the keyboard, and has screens of its own. The others are for a shell, an editor and systemd.
COMMANDS = {
    name: command for name, command in cli.commands.items() if name not in ("review", "completion", "schema", "worker")
}
_MOST_BYTES = 64 << 10
_POLL = 0.2
_YES = "yes"


def _parameters(name: str) -> dict[str, click.Parameter]:
    """By their labels. Nothing would end a --follow, and --json is for scripts."""
    return {
        (parameter.opts[-1] if isinstance(parameter, click.Option) else parameter.human_readable_name)
        .strip("[].")
        .lower(): parameter
        for parameter in COMMANDS[name].params
        if parameter.name not in ("follow", "as_json")
    }


def _choices(lab: Lab | None, command: str, parameter: click.Parameter) -> Sequence[str]:
    if isinstance(parameter, click.Option) and parameter.is_flag:
        return ["", _YES]
    if isinstance(parameter.type, click.Choice):
        return list(parameter.type.choices)
    return names_taken(lab, command, parameter)


def _arguments(name: str, values: Values) -> list[str]:
    options, positional = [], []
    for label, parameter in _parameters(name).items():
        if not (value := values.get(label)):
            continue
        several = (parameter.multiple or parameter.nargs < 0) and label != "texts"
        for word in value.replace(",", " ").split() if several else [value]:
            word = os.path.expanduser(word) if isinstance(parameter.type, click.Path) else word  # noqa: PTH111
            if not isinstance(parameter, click.Option):
                positional.append(word)
            elif parameter.is_flag:
                options += [label] * (word.lower() in (_YES, "y"))
            else:
                options += [label, word]
    dashed = any(word.startswith("-") for word in positional)
    return [name, *options, "--", *positional] if dashed else [name, *positional, *options]


def open_form(frame: Console, name: str, given: Values | None = None) -> None:
    lab, fields = frame.pulse.lab if frame.pulse else None, []
    for label, parameter in _parameters(name).items():
        choices = _choices(lab, name, parameter)
        only = choices[0] if len(choices) == 1 and parameter.required else ""
        fields.append(Field(label, (given or {}).get(label, only), getattr(parameter, "help", None) or "", choices))

    def run(form: Form | None, values: Values) -> None:
        frame.open(Running(frame, _arguments(name, values), form))

    about = " ".join((COMMANDS[name].help or "").split())
    if fields:
        frame.open(Form(frame, name, fields, run, lambda values: command_line(_arguments(name, values)), about))
    else:
        frame.open(Question(frame, f"{name}?", Text(about), command_line([name]), then=partial(run, None, {})))


class Running(Dialog):
    """Shows a command's output as it comes. After a refusal, its form is still behind it."""

    def __init__(self, frame: Console, arguments: list[str], form: Form | None = None, brief: bool = False) -> None:
        """A `brief` one closes itself if all went well."""
        super().__init__(frame, shlex.join(["gatelab", *arguments]), Text("Working. Esc leaves it to finish."))
        self._arguments, self._form, self._brief = arguments, form, brief

    def on_mount(self) -> None:
        self._lane = self.lane()
        self._lane.run(self._follow, self._ended)

    def _follow(self) -> tuple[int, str]:
        command = [sys.executable, "-P", "-u", "-m", "gatelab.console.cli.main", *self._arguments]
        environment = os.environ | {"COLUMNS": str(self.frame.size.width - 1)}
        with tempfile.TemporaryFile() as output:
            process = subprocess.Popen(
                command,
                cwd=self.frame.root,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
            while True:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(_POLL)
                start = max(os.fstat(output.fileno()).st_size - _MOST_BYTES, 0)
                said = os.pread(output.fileno(), _MOST_BYTES, start).decode(errors="replace").rstrip()
                if process.returncode is not None:
                    break
                self._lane.tell(partial(self._show, said, Text("Working. Esc leaves it to finish.", "dim")))
        self.frame.writes.tell(partial(self._ended_unseen, process.returncode, said))
        return process.returncode, said

    def _show(self, said: str, status: Text) -> None:
        self.main.show(said and Text(printable(said).expandtabs(4)), status)

    def _ended(self, outcome: tuple[int, str]) -> None:
        status, said = outcome
        self._show(said, Text(f"Ended with status {status}.", "red") if status else Text("Done.", "green"))
        if self._form and status != LabError.exit_status:
            self.frame.close(self._form)
        if self._brief and not status:
            self.frame.close(self)
            self.frame.say(said.rpartition("\n")[2])
        self.frame.beat()

    def _ended_unseen(self, status: int, said: str) -> None:
        if self not in self.frame.stack:
            tell = self.frame.complain if status else self.frame.say
            tell("\n".join([f"{self.main.heading} has ended.", *said.splitlines()[-4:]]))
