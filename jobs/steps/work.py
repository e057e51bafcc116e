"""What a job's process does: work out what is still missing for its subject, and do that."""

import os
import shutil
import sys
import time
import traceback
from collections import Counter
from functools import partial
from pathlib import Path

from sqlite_utils import Database

from gatelab.backends.machine.weights import Weights
from gatelab.jobs.plan.book import NOTHING, Book, Need, Work
from gatelab.jobs.plan.experiment import Experiment
from gatelab.jobs.plan.goals import pursue
from gatelab.jobs.plan.snapshot import Snapshot
from gatelab.jobs.steps.training import Training
from gatelab.store.db.answers import store_reply
from gatelab.store.db.connection import connect, remember
from gatelab.store.db.jobs import get_job, update_job
from gatelab.store.db.runs import get_run
from gatelab.store.errors import LabError, WorkError
from gatelab.store.files import locked, staged_folder
from gatelab.store.folder import LabFolder
from gatelab.store.records import Reply

_PROGRESS_EVERY = 0.2
_LOG_EVERY = 5.0


class _Progress:
    def __init__(self, db: Database, job_id: int) -> None:
        self._db = db
        self._job_id = job_id
        self._saved = 0.0
        self._logged = time.monotonic()

    def __call__(self, done: int, total: int, note: str, kept: bool = False) -> None:
        """`kept` says that this progress outlives a crash, so earlier crashes no longer count against the job."""
        now = time.monotonic()
        if now - self._saved > _PROGRESS_EVERY or done in (0, 1, total):
            self._saved = now
            update_job(self._db, self._job_id, done=done, total=total, note=note)
            if kept:
                update_job(self._db, self._job_id, crashes=0)
        if now - self._logged > _LOG_EVERY:
            self._logged = now
            print(f"{done} of {total} {note}".strip())


def _ask(db: Database, work: Work, progress: _Progress) -> None:
    assert work.model
    keys, total = list(work.requests), len(work.requests)
    print(f"Asking {work.name}. Answers missing: {total}.")
    progress(0, total, "loading")
    if isinstance(weights := getattr(work.model, "weights", None), Weights):
        weights.require_unchanged(partial(remember, db))
    causes = Counter[str | None]()

    def keep(index: int, reply: Reply) -> None:
        store_reply(db, keys[index], reply)
        causes[reply.cause] += 1
        progress(causes.total(), total, "", kept=True)

    work.model.open().ask(list(work.requests.values()), keep)
    print(f"Answers stored: {causes.total()}.")
    for cause, count in causes.items():
        if cause:
            print(f"{count} unscored: {cause}")


def _train(db: Database, training: Training, progress: _Progress) -> None:
    from gatelab.backends.local.decisions.fitting import fit_decision

    left_out = ", ".join(f"{count} {reason}" for reason, count in training.left_out.items() if count) or "none"
    print(f"Training {training.name} on {len(training.examples)} rows. Left out: {left_out}.")
    progress(0, 1, "loading")
    if training.base:
        training.base.require_unchanged(partial(remember, db))
    # Two tables with one recipe share a folder.
    with locked(training.folder.with_name(f".{training.folder.name}-lock")):
        if not training.folder.exists():
            for leftover in training.folder.parent.glob(f".{training.folder.name}.*"):
                shutil.rmtree(leftover)
            with staged_folder(training.folder) as folder:
                fit_decision(training.spec, training.base, training.options, training.examples, folder, progress)


def do_job(folder: LabFolder, db: Database, job_id: int) -> None:
    job = get_job(db, job_id)
    run = get_run(db, job.run or 0)
    experiment = Experiment(Snapshot.load(folder, run.snapshot), folder, Book(db, run.window))
    pursue(experiment, run.goals)
    need = Need("train" if job.kind == "train" else "ask", job.subject, NOTHING)
    if need not in experiment.book.missing:
        print("Nothing is missing.")
    elif need.step == "train":
        _train(db, experiment.training(job.name), _Progress(db, job_id))
    else:
        _ask(db, experiment.book.missing[need], _Progress(db, job_id))


def main() -> int:
    folder, job_id = LabFolder(Path.cwd()), int(os.environ.pop("GATELAB_JOB"))
    db = connect(folder)
    try:
        do_job(folder, db, job_id)
    except LabError as error:
        print(error)
        update_job(db, job_id, error=str(error), status=error.exit_status)
        return error.exit_status
    except Exception as error:
        traceback.print_exc()
        update_job(db, job_id, error=f"{type(error).__name__}: {str(error)[:500]}")
        return WorkError.exit_status
    return 0


if __name__ == "__main__":
    status = main()
    sys.stdout.flush()
    # Tearing torch down takes a second, and all is committed.
    os._exit(status)
