"""A lab that is moved or deleted at the worst moment. `test_faults` does so to whole runs."""

import os
import shutil
import sqlite3

import pytest

from gatelab.jobs.api import workspace
from gatelab.jobs.queue import client, worker
from gatelab.jobs.queue.mailbox import Mailbox
from gatelab.jobs.queue.outcomes import MOST_CRASHES
from gatelab.store.db.connection import connect
from gatelab.store.db.jobs import NewJob, add_job, get_job
from gatelab.store.errors import LabError
from gatelab.store.files import made_once
from queues import HOLD, Queue
from support import eventually, gate, probes


@pytest.mark.parametrize("work_is_queued", [False, True])
@pytest.mark.parametrize(("module", "step"), [(workspace, "connect"), (client, "post"), (workspace, "load_lab")])
def test_a_command_names_a_move_whichever_step_it_comes_before(
    lab, endpoint, monkeypatch, module, step, work_is_queued
):
    probes(lab, 1, endpoint.model(), gate(["hosted"], ["s.match >= 100%"]))
    if work_is_queued:
        lab("pause")
        lab("run", "--detach")
    old, go_on = lab.root, getattr(module, step)
    monkeypatch.setattr(module, step, lambda *arguments: (lab.move(), go_on(*arguments))[1])
    assert f"{old} was moved or deleted" in lab.refused("gate", "g")
    assert not old.exists()


@pytest.mark.parametrize(("name", "nth"), [("lab.db", 1), ("queue.db", 1), ("queue.db", 2)])
def test_a_worker_starts_though_its_lab_moves_as_it_opens_a_database(lab, monkeypatch, name, nth):
    lab.declare("")
    lab("pause")
    db = workspace.Workspace(lab.root).db
    job = add_job(db, NewJob(kind="test", name="t", subject="t", command=[]))
    opened, open_database = [], sqlite3.connect

    def then_moved(address, **options):
        connection = open_database(address, **options)
        opened.append(name in address)
        if opened[-1] and sum(opened) == nth:
            lab.move()
        return connection

    monkeypatch.chdir(lab.root)
    monkeypatch.setattr(sqlite3, "connect", then_moved)
    reading, writing = os.pipe()
    worker.Worker(Mailbox(reading)).launch_ready_jobs()
    os.close(reading)
    os.close(writing)
    assert (lab.root.name, "paused" in get_job(db, job).waiting) == ("moved", True)


def test_moves_do_not_count_as_kills(lab):
    queue = Queue(lab)
    job = queue.add(f"import os; open(os.path.basename(os.environ['GATELAB_LOG']), 'w')\n{HOLD}")
    for attempt in range(1, MOST_CRASHES + 1):
        eventually((lab.root / f"{job}.{attempt}.log").exists)
        lab.move(f"place-{attempt}")
    queue.release()
    queue.reaches(job, "done")
    assert queue.job(job).crashes == 0
    assert "Traceback" not in "".join(log.read_text() for log in lab.root.glob(".gatelab/logs/*"))


def test_a_job_does_not_bring_back_what_was_deleted(lab):
    folder = Queue(lab).workspace.folder
    shutil.rmtree(folder.state)
    with pytest.raises(LabError, match="Cannot open the lab"):
        connect(folder, create=False)
    with pytest.raises(FileNotFoundError), made_once(folder.artifact("key")):
        pass
    assert not folder.state.exists()
