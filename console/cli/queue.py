"""Commands on the queue."""

import time

import click

from gatelab.console.cli.common import emit_json, following, json_option, open_lab, report, say
from gatelab.console.exports.document import Paragraph, Table, printable

_SHOWN = 50
_JSON_FIELDS = (
    *("id", "kind", "name", "state", "waiting", "error", "done", "total", "attempt", "priority", "after"),
    *("submitted", "started", "finished", "rate", "seconds_left"),
)


@click.command()
@json_option
def jobs(as_json: bool) -> None:
    """List the jobs, and why any of them waits."""
    from gatelab.console.exports.jobs import JOB_HEADERS, job_cells
    from gatelab.jobs.api.queue import list_jobs

    found = list_jobs(open_lab(), None if as_json else _SHOWN)
    table = Table(JOB_HEADERS, [job_cells(job) for job in found], key_columns=len(JOB_HEADERS))
    report(
        [{field: getattr(job, field) for field in _JSON_FIELDS} for job in found],
        as_json,
        lambda: [table if found else Paragraph("No jobs yet. `gatelab run` queues what is stale.")],
    )


@click.command()
@click.argument("job_id", metavar="[ID]", type=int, required=False)
@click.option("--attempt", type=int, help="An earlier attempt than the last.")
@click.option("-f", "--follow", is_flag=True, help="Go on printing until the job ends.")
@click.option("--served", is_flag=True, help="The log of what was last served, in place of a job's.")
def logs(job_id: int | None, attempt: int | None, follow: bool, served: bool) -> None:
    """Print a job's log; without an id, the latest job's."""
    from gatelab.console.tail import Tail
    from gatelab.jobs.api import queue
    from gatelab.store.db.jobs import ACTIVE

    if served:
        _print_served_log(follow)
        return
    workspace = open_lab()
    job = queue.find_job(workspace, job_id)
    if not job.attempt and not follow:
        say(f"There is no log, as {job.label} has not started.")
    tail = Tail()
    while True:
        ended = not follow or job.state not in ACTIVE
        for line in tail.read(queue.log_path(workspace, job, attempt), to_the_end=ended):
            click.echo(printable(line))
        if ended:
            return
        time.sleep(0.3)
        queue.resume(workspace)
        job = queue.find_job(workspace, job.id)


def _print_served_log(follow: bool) -> None:
    from gatelab.console.tail import Tail
    from gatelab.jobs.api import serving

    tail, ended = Tail(), False
    while not ended:
        ended = not (follow and serving.served())
        for line in tail.read(serving.served_log(), to_the_end=ended):
            click.echo(printable(line))
        time.sleep(0 if ended else 0.3)


@click.command()
@click.argument("job_ids", metavar="[ID]...", type=int, nargs=-1)
def wait(job_ids: tuple[int, ...]) -> None:
    """Follow these jobs, or all unfinished ones, to their end."""
    from gatelab.jobs.api import queue

    workspace = open_lab()
    ids = [queue.find_job(workspace, job_id).id for job_id in job_ids] or queue.jobs_to_wait_for(workspace)
    with following() as watch:
        queue.follow(workspace, ids, watch)


@click.command()
@click.argument("job_ids", metavar="ID...", type=int, nargs=-1, required=True)
def cancel(job_ids: tuple[int, ...]) -> None:
    """Stop jobs, and every process that they started."""
    from gatelab.jobs.api import queue

    for job in queue.cancel_and_wait(open_lab(), list(job_ids)):
        say(f"{job.label}: {job.state}")


@click.command()
@click.argument("job_id", metavar="ID", type=int)
@click.option("--detach", is_flag=True, help="Return once it is queued.")
@json_option
def retry(job_id: int, detach: bool, as_json: bool) -> None:
    """Queue a failed or cancelled job again, with those that waited for it."""
    from gatelab.jobs.api import queue

    workspace = open_lab()
    ids = queue.retry(workspace, job_id)
    if not detach:
        with following() as watch:
            queue.follow(workspace, ids, watch)
    if as_json:
        emit_json({"jobs": ids})


@click.command()
@click.argument("job_id", metavar="ID", type=int)
def front(job_id: int) -> None:
    """Move a queued job, and those that it waits for, to the front."""
    from gatelab.jobs.api import queue

    say(f"Now at the front: job {', '.join(map(str, queue.move_to_front(open_lab(), job_id)))}.")


@click.command()
def pause() -> None:
    """Start no more jobs. Those that run go on."""
    from gatelab.jobs.api import queue

    queue.set_paused(open_lab(), True)
    say("The queue is paused. Running jobs go on, and `gatelab resume` starts the others.")


@click.command()
def resume() -> None:
    """Let a paused queue start jobs again."""
    from gatelab.jobs.api import queue

    queue.set_paused(open_lab(), False)
    say("The queue goes on.")
