"""The jobs, and the log of the one that is selected."""

from functools import partial
from pathlib import Path
from typing import ClassVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical
from textual.widgets import DataTable, RichLog, Static

from gatelab.console.exports.document import printable
from gatelab.console.exports.reports import JOB_HEADERS, job_cells, job_note
from gatelab.console.exports.terminal import styled
from gatelab.console.tail import Tail
from gatelab.console.tui.background import Background
from gatelab.console.tui.confirm import Confirm
from gatelab.jobs.api import queue
from gatelab.jobs.api.workspace import Workspace
from gatelab.store.db.jobs import ACTIVE, Job

_NEWEST = 200
_LOG_BYTES = 64 << 10
_LINE_CHARACTERS = 2000
# Fixed where a cell changes: a table that is drawn before it has widened a column keeps the clipped cell.
_WIDTHS = {"State": 9, "Progress": 19, "Time": 6, "Note": 120}
_BAR = 7


class _JobTable(DataTable[Text]):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("j", "cursor_down", "Down", show=False),
        Binding("k", "cursor_up", "Up", show=False),
    ]


class JobsView(Vertical):
    DEFAULT_CSS = """
    JobsView DataTable { height: auto; max-height: 50%; overflow-x: hidden; }
    JobsView #selected { background: $panel; padding: 0 1; max-height: 4; }
    JobsView RichLog { height: 1fr; overflow-x: hidden; }
    """
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("c", "cancel", "Cancel", tooltip="gatelab cancel ID"),
        Binding("t", "retry", "Retry", tooltip="gatelab retry ID"),
    ]

    def __init__(self, workspace: Workspace, background: Background, id: str) -> None:
        super().__init__(id=id)
        self._workspace = workspace
        self._background = background
        self._table = _JobTable(cursor_type="row")
        self._caption = Static(id="selected", markup=False)
        self._log = RichLog(max_lines=2000, wrap=True, min_width=20)
        self._tail = Tail(_LOG_BYTES)
        self._shown_log: Path | None = None
        self._jobs: dict[int, Job] = {}
        self._cells: dict[int, list[str]] = {}
        for header in JOB_HEADERS:
            self._table.add_column(header, key=header, width=_WIDTHS.get(header))

    def compose(self) -> ComposeResult:
        yield from (self._table, self._caption, self._log)

    def take_focus(self) -> None:
        self._table.focus()

    @property
    def _selected(self) -> Job | None:
        return self._jobs.get(list(self._cells)[self._table.cursor_row]) if self._cells else None

    def poll(self) -> None:
        was_empty = not self._cells
        for job in queue.list_jobs(self._workspace, _NEWEST):
            self._jobs[job.id] = job
            self._show_row(job)
        if was_empty and self._cells:
            states = [job.state for job in self._jobs.values()]
            self._table.move_cursor(row=states.index("running") if "running" in states else len(states) - 1)
        self._show_selected()

    def _show_row(self, job: Job) -> None:
        cells = job_cells(job)
        if job.total and job.state == "running" and _BAR + len(cells[3]) < _WIDTHS["Progress"]:
            filled = _BAR * job.done // job.total
            cells[3] = f"{'█' * filled}{'·' * (_BAR - filled)} {cells[3]}"
        cells[-1] = cells[-1][: _WIDTHS["Note"]]
        if job.id not in self._cells:
            self._table.add_row(*map(styled, cells), key=str(job.id))
        for header, before, now in zip(JOB_HEADERS, self._cells.get(job.id, cells), cells, strict=True):
            if before != now:
                self._table.update_cell(str(job.id), header, styled(now))
        if self._cells.get(job.id, cells)[2] != cells[2]:
            self.refresh_bindings()
        self._cells[job.id] = cells

    def _show_selected(self) -> None:
        job = self._selected
        caption = "No jobs yet. Press r to run all that is stale."
        if job:
            caption = f"Log of {job.label}" + (f", attempt {job.attempt}" if job.attempt > 1 else "")
            caption += f": {job_note(job)}" if job.state != "running" and job_note(job) else ""
            path = queue.log_path(self._workspace, job)
            if path != self._shown_log:
                self._shown_log = path
                self._log.clear()
            for line in self._tail.read(path, to_the_end=job.state not in ACTIVE):
                self._log.write(Text(printable(line[:_LINE_CHARACTERS])), scroll_end=self._log.is_vertical_scroll_end)
        if printable(caption) != self._caption.content:
            self._caption.update(printable(caption))

    def on_data_table_row_highlighted(self) -> None:
        self._show_selected()
        self.refresh_bindings()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        states = {"cancel": ACTIVE, "retry": ("failed", "cancelled")}
        return action not in states or bool(self._selected and self._selected.state in states[action])

    def action_cancel(self) -> None:
        if job := self._selected:

            def cancel(confirmed: bool | None) -> None:
                if confirmed:
                    self._background.call(partial(queue.cancel, job_id=job.id), lambda _: self.poll())

            self.app.push_screen(Confirm(f"Cancel {job.label}? Its stored answers are kept."), cancel)

    def action_retry(self) -> None:
        if job := self._selected:
            self._background.call(partial(queue.retry, job_id=job.id), lambda _: self.poll())
