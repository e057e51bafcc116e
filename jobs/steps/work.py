"""What a job's process does: work out what is still missing for its subject, and do that."""

import os
import sys
import traceback
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from sqlite_utils import Database

from gatelab.backends.machine.artifacts import require_as_made
from gatelab.backends.machine.garbage import collect_in_full_seldom
from gatelab.backends.protocol import Request
from gatelab.jobs.plan.book import NOTHING, Book, Need, Work
from gatelab.jobs.plan.experiment import Experiment
from gatelab.jobs.plan.goals import pursue
from gatelab.jobs.plan.snapshot import Snapshot
from gatelab.jobs.serving.sharing import Room
from gatelab.jobs.steps.allowance import RunAllowance
from gatelab.jobs.steps.asking import work_on_model
from gatelab.jobs.steps.progress import JobProgress
from gatelab.store.db.connection import connect, remember
from gatelab.store.db.jobs import get_job, update_job
from gatelab.store.db.runs import get_run
from gatelab.store.errors import LabError, WorkError
from gatelab.store.faults import in_brief
from gatelab.store.folder import LabFolder

_FIRST_ROUND = 16
# Each round scores the gate again, so they grow. A candidate is stopped at most about this much too late.
_ROUND_GROWTH = 1.25


def do_job(folder: LabFolder, db: Database, job_id: int) -> None:
    job = get_job(db, job_id)
    run = get_run(db, job.run or 0)
    snapshot = Snapshot.load(folder, run.snapshot)

    def missing(first_rows: int | None = None) -> Work | None:
        experiment = Experiment(snapshot, folder, Book(db, run.window, first_rows))
        pursue(experiment, run.goals)
        return experiment.book.missing.get(Need(job.subject, NOTHING))

    def in_rounds(streams: int) -> Iterator[dict[str, Request]]:
        rows = float(max(_FIRST_ROUND, streams))
        while (left := missing(int(rows))) and left.requests:
            yield left.requests
            rows *= _ROUND_GROWTH

    if not (work := missing()):
        print("Nothing is missing.")
        return
    memo = partial(remember, db)
    for weights in work.reads:
        weights.require_unchanged(memo)
        require_as_made(weights, memo)
    progress, limit = JobProgress(db, job_id), snapshot.lab.max_cost
    with Room(snapshot.lab.evict, folder.root, progress) as room:
        if work.model:
            allowance = None if limit is None else RunAllowance(db, run, job_id, limit)
            rounds = in_rounds if snapshot.fail_fast else lambda _streams: [work.requests]
            work_on_model(db, work, rounds, room, allowance, progress)
        elif work.conversion:
            from gatelab.backends.conversion.making import make

            if work.conversion.needs_memory:
                room.clear()
            make(work.conversion, progress, memo)
        elif work.task:
            if work.needs_card:
                room.clear()
            work.task(progress)


def main() -> int:
    folder, job_id = LabFolder(Path.cwd()), int(os.environ.pop("GATELAB_JOB"))
    db = connect(folder, create=False)
    try:
        do_job(folder, db, job_id)
    except LabError as error:
        print(error)
        update_job(db, job_id, error=str(error), status=error.exit_status)
        return error.exit_status
    except Exception as error:
        traceback.print_exc()
        update_job(db, job_id, error=in_brief(error, folder.root))
        return WorkError.exit_status
    return 0


if __name__ == "__main__":
    collect_in_full_seldom()
    status = main()
    sys.stdout.flush()
    # Tearing torch down takes a second, and all is committed.
    os._exit(status)
