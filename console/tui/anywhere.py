"""What can be done from any view. Importing this imports all of them, and the lab's API."""

import os
import shlex
import shutil
import subprocess
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from gatelab.console.tui.commands import COMMANDS, open_form
from gatelab.console.tui.dialogs import Reader
from gatelab.console.tui.forms import Choice, Picker
from gatelab.console.tui.keys import ACTIONS, ANYWHERE, MOVING, VIEWS, Action, key_reference
from gatelab.console.tui.pane import Pane
from gatelab.console.tui.views.data import DataView
from gatelab.console.tui.views.jobs import JobsView
from gatelab.console.tui.views.lab import LabView
from gatelab.console.tui.views.models import ModelsView
from gatelab.console.tui.views.preview import Preview
from gatelab.console.tui.views.scorecards import ScorecardsView
from gatelab.console.tui.views.start import Start
from gatelab.store.errors import LabError
from gatelab.store.folder import LAB_FILE, LabFolder

if TYPE_CHECKING:
    from gatelab.console.tui.app import Console

_VIEWS: dict[str, Callable[[Console], Pane]] = {
    view.PLACE: view for view in (LabView, JobsView, ScorecardsView, ModelsView, DataView)
}


class Anywhere:
    def __init__(self, frame: Console) -> None:
        self._frame = frame

    def begin(self) -> None:
        try:
            self._frame.enter_lab(LabFolder.find(self._frame.root).root)
        except LabError:
            self._frame.replace_all(Start(self._frame))

    def _in_a_lab(self) -> bool:
        if not self._frame.pulse:
            self._frame.complain("That needs a lab. Start one first.")
        return bool(self._frame.pulse)

    def do_show(self) -> None:
        self.show(VIEWS[int(self._frame.key) - 1])

    def show(self, view: str) -> None:
        if self._in_a_lab():
            frame = self._frame
            frame.view = view
            frame.views[view] = frame.views.get(view) or _VIEWS[view](frame)
            frame.replace_all(frame.views[view])

    def do_run_all(self) -> None:
        if self._in_a_lab():
            self._frame.open(Preview(self._frame, []))

    def do_edit(self) -> None:
        if not self._in_a_lab():
            return
        frame, path = self._frame, self._frame.root / LAB_FILE
        editor = os.environ.get("VISUAL") or os.environ.get("EDITOR") or ""
        try:
            command = shlex.split(editor)
        except ValueError:
            command = [editor]
        if not command or not shutil.which(command[0]):
            problem = f"Your editor, {editor}, was not found" if command else "$EDITOR is not set"
            frame.complain(f"{problem}. Set $EDITOR, or edit {path} in another window: changes show here at once.")
            return
        with frame.suspend():
            try:
                if ended := subprocess.call([*command, str(path)]):
                    frame.complain(f"{command[0]} ended with status {ended}.")
            except OSError as error:
                frame.complain(f"{command[0]} could not be started: {error.strerror}.")
        frame.beat()

    def do_help(self) -> None:
        here = self._frame.stack[-1].PLACE
        places = [here] * bool(here) + [ANYWHERE, MOVING]
        self._frame.open(Reader(self._frame, "Keys", key_reference(*places)))

    def do_palette(self) -> None:
        frame = self._frame
        here = frame.stack[-1].PLACE
        choices = [
            Choice(partial(self.show, view), f"{view}: go to that view", str(n)) for n, view in enumerate(VIEWS, 1)
        ]
        listed = {action.title for action in ACTIONS[ANYWHERE]}
        for place in dict.fromkeys([here or ANYWHERE, ANYWHERE, *VIEWS]):
            for action in ACTIONS[place]:
                if action.name not in ("show", "answer", "palette") and (
                    place == ANYWHERE or action.title not in listed
                ):
                    title = action.title if place == ANYWHERE else f"{place}: {action.title}"
                    choices.append(Choice(partial(self._perform, place, action), title, action.shown_keys[0]))
        for name, command in COMMANDS.items():
            choices.append(
                Choice(partial(open_form, frame, name), f"{name}: {command.get_short_help_str(70)}", "command")
            )
        frame.open(Picker(frame, "Actions and commands", choices, lambda chosen: chosen()))

    def _perform(self, place: str, action: Action) -> None:
        frame = self._frame
        if place in VIEWS and place != frame.stack[-1].PLACE:
            self.show(place)
            # What is selected there has not been seen yet.
            if frame.pulse and (" this" in action.title.lower() or not frame.stack[-1].allows(action.name)):
                frame.say(f"{action.title}: press {action.shown_keys[0]} here.")
                return
        if place in (ANYWHERE, frame.stack[-1].PLACE):
            frame.perform(action)

    def do_leave(self) -> None:
        if len(self._frame.stack) > 1:
            self._frame.close(self._frame.stack[-1])
        else:
            self.do_quit()

    def do_quit(self) -> None:
        for pane in self._frame.stack:
            pane.closed()
        self._frame.exit()
