"""The jobs, and the selected one's reasons, curve and log."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from rich.text import Text
from textual.app import ComposeResult

from gatelab.console.exports.document import duration, number
from gatelab.console.exports.jobs import job_cells
from gatelab.console.tui.background import Feed
from gatelab.console.tui.dialogs import Question, command_line
from gatelab.console.tui.pane import Pane
from gatelab.console.tui.views.log import LogScreen, LogWindow
from gatelab.console.tui.widgets.canvas import Page
from gatelab.console.tui.widgets.charts import Curve, bar
from gatelab.console.tui.widgets.listing import Column, Listing
from gatelab.console.tui.widgets.text import passage, state
from gatelab.jobs.api import queue
from gatelab.jobs.api.pulse import Pulse
from gatelab.jobs.api.workspace import Workspace
from gatelab.store.db.jobs import ACTIVE, Job
from gatelab.store.folder import LabFolder

if TYPE_CHECKING:
    from gatelab.console.tui.app import Console

_COLUMNS = [
    *(Column("Id"), Column("Job", 26), Column("State"), Column("Progress"), Column("Time")),
    *(Column("Rate", room=110), Column("Left"), Column("Note")),
]
_STATES = {"cancel": ACTIVE, "retry": ("failed", "cancelled"), "front": ("queued",)}


class _Details(NamedTuple):
    job: int
    why: str
    losses: list[float]


def _rate(job: Job) -> str:
    if not job.rate or job.state != "running":
        return ""
    return f"{number(job.rate)}/s" if job.rate >= 1 else f"{duration(1 / job.rate)} each"


def _cells(job: Job) -> list[str | Text]:
    job_id, name, standing, progress, elapsed, note = job_cells(job)
    if job.total and job.state == "running":
        progress = f"{bar(job.done, job.total, 6)} {progress}"
    left = "" if job.seconds_left is None else duration(job.seconds_left)
    return [job_id, name, state(standing), progress, elapsed, _rate(job), left, note]


class JobsView(Pane):
    DEFAULT_CSS = """
    JobsView > Listing.snug { max-height: 40%; }
    JobsView > Page { max-height: 40%; }
    """
    PLACE = "Jobs"
    main: Listing[Job]

    def __init__(self, frame: Console) -> None:
        super().__init__(frame)
        self.main = Listing(
            _COLUMNS, _cells, lambda job: job.id, lambda job: f"{job.label} {job.state}", "Jobs", "snug"
        )
        self._list, self._jobs = queue.JobList(), Feed(self.lane(reopen=False), self._show_jobs)
        self._details, self._known = Feed(self.lane(reopen=False), self._show_details), _Details(0, "", [])
        self.detail = self._about = Page("Job", "snug")
        self._about.display = False
        self._log = LogWindow(self.lane())
        self._steered = False

    def compose(self) -> ComposeResult:
        yield from (self.main, self._about, self._log)

    def poll(self, pulse: Pulse) -> None:
        self._jobs.want(
            (pulse.writes, self._list.is_whole, bool(self.main.items)), self._list.read, at_once=not pulse.running
        )
        self.main.retitle("Jobs: the queue is PAUSED, and p resumes it" if pulse.paused else "Jobs")
        self.moved()

    def _show_jobs(self, jobs: list[Job]) -> None:
        self.main.show(jobs, "No jobs yet. Press R to run all that is stale.")
        # Until a key moves it, the cursor goes where the work is.
        if not self._steered and (running := [job for job in self.main.items if job.state == "running"]):
            self.main.select(running[0].id)
        self.moved()
        self.frame.show_bars()

    def _move(self, lines: int) -> None:
        self._steered = True
        super()._move(lines)

    def turn_to(self, subject: str | int) -> None:
        self._steered = bool(subject)
        super().turn_to(subject)

    def moved(self) -> None:
        job = self.main.selected
        self._log.display = bool(job and job.attempt)
        self._log.follow(LabFolder(self.frame.root).log(job.id, job.attempt) if job else None, "Log")
        if job:
            mark = job.id, job.state, job.attempt, job.kind == "train" and job.done
            self._details.want(mark, partial(self._read_details, job), at_once=True)
        self._describe(job)

    @staticmethod
    def _read_details(job: Job, workspace: Workspace) -> _Details:
        return _Details(job.id, queue.why_it_failed(workspace, job), queue.loss_curve(workspace, job))

    def _show_details(self, details: _Details) -> None:
        self._known = details
        self._describe(self.main.selected)

    def _describe(self, job: Job | None) -> None:
        self._about.display = job is not None
        if not job:
            return
        _, why, losses = self._known if self._known.job == job.id else _Details(job.id, job.error or "", [])
        left = job.seconds_left is not None and f"about {duration(job.seconds_left)} left"
        facts: list[object] = [job.note, _rate(job), left] if job.state == "running" else []
        facts += [job.state == "queued" and job.waiting]
        facts += [job.attempt > 1 and f"attempt {job.attempt}", job.priority and f"priority {job.priority}"]
        said = ", ".join(fact for fact in [job.state, *facts] if isinstance(fact, str) and fact)
        said += f"; its loss went from {number(losses[0])} to {number(losses[-1])}" if len(losses) > 1 else ""
        curve = Curve(losses, max(self.frame.size.height // 6, 3)) if len(losses) > 1 else None
        self._about.show(passage(why, "red") if why else passage(said), curve, heading=job.label)

    def allows(self, action: str) -> bool:
        job = self.main.selected
        if action == "log":
            return bool(job and job.attempt)
        return bool(job and job.state in _STATES[action]) if action in _STATES else super().allows(action)

    def do_log(self) -> None:
        if job := self.main.selected:
            self._steered = True
            self.frame.open(_JobLog(self.frame, job))

    def do_cancel(self) -> None:
        if job := self.main.selected:
            parts = (
                passage("Its stored answers are kept, and t queues it again."),
                command_line(["cancel", str(job.id)]),
            )
            cancel = partial(self.frame.change, partial(queue.cancel, job_id=job.id))
            self.frame.open(Question(self.frame, f"Cancel {job.label}?", *parts, then=cancel))

    def do_retry(self) -> None:
        if job := self.main.selected:
            self.frame.change(partial(queue.retry, job_id=job.id))

    def do_front(self) -> None:
        if job := self.main.selected:
            told = f"Now at the front: {job.label}, with whatever it waits for."
            self.frame.change(partial(queue.move_to_front, job_id=job.id), lambda _: self.frame.say(told))

    def do_pause(self) -> None:
        if pulse := self.frame.pulse:
            self.frame.change(partial(queue.set_paused, paused=not pulse.paused))


class _JobLog(LogScreen):
    """The job can fail, or start again, while its log is read."""

    def __init__(self, frame: Console, job: Job) -> None:
        super().__init__(frame, job.label, self._logs(LabFolder(frame.root), job))
        self._job = job.id
        self._outcome = Feed[tuple[list[Path], str]](self.lane(reopen=False), lambda found: self.show(*found))

    @staticmethod
    def _logs(folder: LabFolder, job: Job) -> list[Path]:
        return [folder.log(job.id, attempt) for attempt in range(1, job.attempt + 1)]

    def _read(self, workspace: Workspace) -> tuple[list[Path], str]:
        job = queue.find_job(workspace, self._job)
        return self._logs(workspace.folder, job), queue.why_it_failed(workspace, job)

    def poll(self, pulse: Pulse) -> None:
        self._outcome.want(pulse.standing, self._read)
        super().poll(pulse)
