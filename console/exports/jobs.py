"""A job as cells of a table."""

import time

from gatelab.console.exports.document import duration
from gatelab.store.db.jobs import Job

JOB_HEADERS = ["Id", "Job", "State", "Progress", "Time", "Note"]


def job_cells(job: Job) -> list[str]:
    progress = f"{job.done:,}/{job.total:,}" if job.total else ""
    elapsed = duration((job.finished or time.time()) - job.started) if job.started and job.state != "queued" else ""
    return [str(job.id), f"{job.kind} {job.name}", job.state, progress, elapsed, job_note(job)]


def job_note(job: Job) -> str:
    if job.state == "running":
        return "cancelling" if job.cancel else job.note
    return ((job.waiting if job.state == "queued" else job.error) or "").partition("\n")[0]
