"""What a run will do, before it is queued."""

from functools import partial
from typing import TYPE_CHECKING

from rich.text import Text

from gatelab.console.exports.document import Paragraph, counted
from gatelab.console.exports.previews import check_document
from gatelab.console.tui.dialogs import Question, command_line
from gatelab.console.tui.widgets.text import passage
from gatelab.jobs.api import checking, running
from gatelab.jobs.api.workspace import Workspace

if TYPE_CHECKING:
    from gatelab.console.tui.app import Console


class Preview(Question):
    def __init__(self, frame: Console, names: list[str], fresh: bool = False) -> None:
        self._names, self._fresh = names, fresh
        self._command = command_line(["run", *names, *["--fresh"] * fresh])
        heading = f"Run {', '.join(names) or 'all that is stale'}?"
        super().__init__(frame, heading, self._command, Text("Working out what that takes..."), then=None)
        self.lane().call(self._check, self._show, lambda why: self.main.show(self._command, passage(why, "red")))

    def _check(self, workspace: Workspace) -> checking.Check:
        return checking.check(workspace, running.goals_for(workspace.lab, self._names), self._fresh)

    def _show(self, check: checking.Check) -> None:
        locking = [name for name, gate in check.gates.items() if not gate.locked]
        note = locking and passage(f"This locks {', '.join(locking)}: a later change goes on the record.", "bold")
        # A check opens with a heading and the data, and on a small screen the plan must come first.
        plan = check_document(check)[2:]
        # A check calls only jobs stale, and the Lab view a gate too, if it has yet to be scored.
        plan[:1] = plan[:1] if check.stale else [Paragraph("No job is needed: all that it takes is stored.")]
        self.main.show(self._command, note or None, plan)
        self.then = partial(self.frame.change, self._submit, self._queued)
        self.frame.show_bars()

    def _submit(self, workspace: Workspace) -> int:
        return len(running.jobs_of(workspace, running.submit(workspace, self._names, self._fresh)))

    def _queued(self, jobs: int) -> None:
        self.frame.say(
            f"Queued {counted(jobs, 'job')}. Press 2 to watch." if jobs else "Up to date, with no job needed."
        )
