"""The lab's steps, and how each stands."""

from typing import TYPE_CHECKING

from rich.text import Text
from textual.app import ComposeResult

from gatelab.console.exports.steps import step_document, step_note
from gatelab.console.tui.background import Feed
from gatelab.console.tui.commands import Running, open_form
from gatelab.console.tui.pane import Pane
from gatelab.console.tui.views.preview import Preview
from gatelab.console.tui.widgets.canvas import Page
from gatelab.console.tui.widgets.listing import Column, Listing
from gatelab.console.tui.widgets.text import passage, state
from gatelab.jobs.api.overview import Step, steps
from gatelab.jobs.api.pulse import Pulse
from gatelab.store.lab.schema import Lab

if TYPE_CHECKING:
    from gatelab.console.tui.app import Console

_COLUMNS = [Column("Step", 24), Column("Kind"), Column("State"), Column("After", 20), Column("Note")]
_SHOWN_IN = {"gates": "Scorecards", "benches": "Models", "labels": "Data", "families": "Data", "calibrations": "Data"}
_ONLY_FOR = {"lock": ("gates",), "export": ("labels", "families", "train")}


def _cells(step: Step) -> list[str | Text]:
    return [step.name, step.kind, state(step.state), ", ".join(step.needs), step_note(step)]


class LabView(Pane):
    PLACE = "Lab"
    main: Listing[Step]

    def __init__(self, frame: Console) -> None:
        super().__init__(frame)
        self.main = Listing(_COLUMNS, _cells, lambda step: step.name, heading="Steps", classes="snug")
        self.detail = self._about = Page()
        self._steps = Feed(self.lane(), self._show, self._refuse)
        self._lab: Lab | None = None
        self._problem = ""

    def compose(self) -> ComposeResult:
        yield from (self.main, self._about)

    def poll(self, pulse: Pulse) -> None:
        edited, self._lab = pulse.lab is not self._lab, pulse.lab
        if pulse.problem and pulse.problem != self._problem:
            self._refuse(pulse.problem)
        self._steps.want(pulse.settled_results, steps, at_once=edited)

    def _show(self, found: list[Step]) -> None:
        self._problem, self.main.heading = "", "Steps"
        self.main.show(found, "lab.toml has nothing to run. Press e, and add a ledger, training, bench or gate.")
        self.moved()
        self.frame.show_bars()

    def _refuse(self, problem: str) -> None:
        self._problem, self.main.heading = problem, "Steps, before that error" if self.main.items else "Steps"
        self.main.show(self.main.items, "They cannot be read.")
        self.moved()

    def moved(self) -> None:
        if self._problem:
            self._about.show(passage(self._problem, "red"), Text("Press e to mend it."), heading="The lab has an error")
        elif step := self.main.selected:
            after = [other.name for other in self.main.items if step.name in other.needs]
            self._about.show(
                step_document(step, after), passage(step.definition, "dim"), heading=f"{step.name}: {step.state}"
            )
        else:
            self._about.show(heading="")

    def allows(self, action: str) -> bool:
        step = self.main.selected
        if action in _ONLY_FOR:
            return bool(step and step.section in _ONLY_FOR[action])
        return bool(step) if action in ("run", "run_fresh", "open") else super().allows(action)

    def do_run(self, fresh: bool = False) -> None:
        if step := self.main.selected:
            self.frame.open(Preview(self.frame, [step.name], fresh))

    def do_run_fresh(self) -> None:
        self.do_run(fresh=True)

    def do_open(self) -> None:
        if not (step := self.main.selected):
            return
        if step.job and (step.state == "failed" or step.section != "gates"):
            self.frame.go_to("Jobs", step.job)
        elif step.section in _SHOWN_IN:
            self.frame.go_to(_SHOWN_IN[step.section], step.name)
        elif step.state == "fresh":
            self.frame.open(Running(self.frame, ["run", step.name]))
        else:
            self.do_run()

    def do_lock(self) -> None:
        if step := self.main.selected:
            open_form(self.frame, "lock", {"gate": step.name})

    def do_export(self) -> None:
        if step := self.main.selected:
            open_form(self.frame, "export", {"name": step.name, "dir": f"exports/{step.name}"})
