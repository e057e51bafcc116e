"""The console. It shows what `gatelab.jobs.api` reports, and holds no logic of its own."""

import socket
from typing import ClassVar

from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.widgets import ContentSwitcher, Footer, Static

from gatelab.console.tui.background import Background
from gatelab.console.tui.jobs import JobsView
from gatelab.console.tui.scorecards import ScorecardView
from gatelab.jobs.api import queue, running
from gatelab.jobs.api.workspace import Workspace

_REFRESH_SECONDS = 0.5


class Console(App[None]):
    TITLE = "gatelab"
    CSS = """
    #status { height: 1; background: $panel; padding: 0 1; }
    ContentSwitcher { height: 1fr; }
    """
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("1", "show('jobs')", "Jobs"),
        Binding("2", "show('scorecard')", "Scorecard"),
        Binding("r", "run", "Run", tooltip="gatelab run: queue all that is stale"),
        Binding("question_mark", "toggle_help", "Help"),
        Binding("q", "quit", "Quit", tooltip="The jobs go on"),
    ]

    def __init__(self, workspace: Workspace) -> None:
        super().__init__()
        self.workspace = workspace
        self.background = Background(self, workspace.folder.root)
        self.animation_level = "none"
        self._status = ""

    def compose(self) -> ComposeResult:
        yield Static(id="status", markup=False)
        with ContentSwitcher(initial="jobs"):
            yield JobsView(self.workspace, self.background, id="jobs")
            yield ScorecardView(self.workspace, self.background, id="scorecard")
        yield Footer(show_command_palette=False)

    def on_mount(self) -> None:
        self.action_show("jobs")
        self.set_interval(_REFRESH_SECONDS, self._refresh_view)

    def on_unmount(self) -> None:
        self.background.close()

    @property
    def _view(self) -> JobsView | ScorecardView:
        main = self.screen_stack[0]
        return (
            main.query_one(JobsView)
            if main.query_one(ContentSwitcher).current == "jobs"
            else main.query_one(ScorecardView)
        )

    def _refresh_view(self) -> None:
        queue.resume(self.workspace)
        worker = "running" if queue.worker_is_running(self.workspace) else "idle"
        status = f"gatelab  {self.workspace.folder.root.name} on {socket.gethostname()}  worker: {worker}"
        if status != self._status:
            self._status = status
            self.screen_stack[0].query_one("#status", Static).update(status)
        self._view.poll()

    def action_show(self, view: str) -> None:
        self.query_one(ContentSwitcher).current = view
        self._view.take_focus()
        self._refresh_view()

    def action_run(self) -> None:
        def submit(workspace: Workspace) -> int:
            return len(running.jobs_of(workspace, running.submit(workspace, [])))

        self.background.call(
            submit, lambda count: self.notify(f"Jobs queued: {count}." if count else "Nothing is stale.")
        )

    def action_toggle_help(self) -> None:
        if self.screen.query("HelpPanel"):
            self.action_hide_help_panel()
        else:
            self.action_show_help_panel()
