"""What the commands share: opening the lab, following jobs, and printing."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import click

from gatelab.console.exports.document import Document, printable

if TYPE_CHECKING:
    from gatelab.jobs.api.workspace import Workspace
    from gatelab.store.db.jobs import Job

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
_PLAIN_EVERY = 15.0


def open_lab() -> Workspace:
    from gatelab.jobs.api.workspace import Workspace

    context = click.get_current_context()
    workspace = Workspace(context.obj)
    context.with_resource(workspace.folder.explaining_a_move())
    context.call_on_close(lambda: warn(workspace.problems))
    return workspace


def warn(problems: list[str]) -> None:
    for problem in problems:
        say(f"Warning: {problem}")


def say(text: str) -> None:
    click.echo(printable(text), err=True)


def emit_json(value: object) -> None:
    from pydantic_core import to_json

    click.echo(to_json(value, indent=2, inf_nan_mode="null", ensure_ascii=True).decode())


def emit(document: Document) -> None:
    from rich.console import Console

    from gatelab.console.exports.terminal import Rendered

    Console(width=None if sys.stdout.isatty() or "COLUMNS" in os.environ else 120).print(Rendered(document))


def report(value: object, as_json: bool, document: Callable[[], Document]) -> None:
    if as_json:
        emit_json(value)
    else:
        emit(document())


@contextmanager
def following() -> Iterator[Callable[[list[Job]], None]]:
    """Yield a watcher that shows progress on standard error: bars on a terminal, and plain lines elsewhere."""
    watcher = _Bars() if sys.stderr.isatty() else _Lines()
    try:
        yield watcher.show
    except KeyboardInterrupt:
        watcher.close()
        say("The jobs go on. `gatelab wait` follows them, and `gatelab cancel ID` stops one.")
        raise click.exceptions.Exit(130) from None
    finally:
        watcher.close()


class _Lines:
    def __init__(self) -> None:
        self._shown: dict[int, tuple[object, float]] = {}

    def show(self, jobs: list[Job]) -> None:
        from gatelab.console.exports.jobs import job_cells

        for job in jobs:
            status, now = (job.state, job.waiting), time.monotonic()
            before, when = self._shown.get(job.id, (("queued", None), now))
            if status != before or (job.state == "running" and now - when > _PLAIN_EVERY):
                self._shown[job.id] = status, now
                details = job_cells(job)[2 : 5 if job.error else 6]
                say(f"{job.label}: {', '.join(filter(None, details))}")

    def close(self) -> None:
        pass


class _Bars:
    def __init__(self) -> None:
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TaskID, TextColumn
        from rich.table import Column

        def text(field: str, ratio: int | None = None) -> TextColumn:
            column = Column(no_wrap=True, overflow="ellipsis", ratio=ratio)
            return TextColumn(f"{{task.fields[{field}]}}", markup=False, table_column=column)

        columns = text("name"), BarColumn(12), text("progress"), text("elapsed"), text("note", ratio=1)
        self._progress = Progress(*columns, console=Console(stderr=True), refresh_per_second=2, expand=True)
        self._tasks: dict[int, TaskID] = {}

    def show(self, jobs: list[Job]) -> None:
        from gatelab.console.exports.jobs import job_cells

        for job in jobs:
            _, name, state, progress, elapsed, note = job_cells(job)
            note = printable(state if job.finished else note or state)
            fields: dict[str, Any] = {"name": name, "progress": progress, "elapsed": elapsed, "note": note}
            if job.id not in self._tasks:
                self._tasks[job.id] = self._progress.add_task("", **fields)
                self._progress.start()
            total = job.total or 1
            self._progress.update(
                self._tasks[job.id], total=total, completed=total if job.state == "done" else job.done, **fields
            )

    def close(self) -> None:
        if self._tasks:
            self._progress.stop()
            self._tasks = {}
