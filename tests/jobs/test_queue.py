"""The queue, with real processes. Small Python programs stand in for the work."""

import os
import shutil
import signal
import threading
import time
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest

from gatelab.backends.machine.eviction import evict
from gatelab.jobs.serving.sharing import occupant_lock
from gatelab.jobs.steps import progress
from gatelab.store.db.jobs import NewJob, add_job, curve_of, update_job
from gatelab.store.flocks import locked
from gatelab.store.lab.eviction import Evict
from queues import HOLD, Queue, note
from support import Lab, eventually, gate, last_text, probes

WORKER, SUPERVISOR, WORK = "queue.worker", "queue.supervisor", "-u -m gatelab.jobs.steps.work"


@pytest.fixture
def queue(lab):
    return Queue(lab)


def test_a_card_takes_one_job_across_labs_with_others_beside_it(queue, tmp_path):
    other = Queue(Lab(tmp_path / "other"))
    first = queue.add(HOLD, cards=["GPU-a"])
    queue.reaches(first, "running")
    second, beside = other.add("pass", cards=["GPU-a"]), other.add("pass")
    either = other.add("import os; print(os.environ['CUDA_VISIBLE_DEVICES'])", cards=["GPU-a", "GPU-b"])
    other.waits_for(second, f"GPU, held by job 1 (test t) of {queue.lab.root}")
    other.reaches(beside, "done")
    other.reaches(either, "done")
    assert other.lab("logs", either).out == "GPU-b\n"
    queue.release()
    other.reaches(second, "done")
    eventually(lambda: not other.lab.processes())  # the worker leaves when idle


def test_a_job_takes_all_of_its_cards_at_once_and_is_not_starved(queue):
    queue.reaches(queue.add(HOLD, cards=["GPU-a"]), "running")
    both = queue.add(
        "import os; " + note("both") + "; print(os.environ['CUDA_VISIBLE_DEVICES'])", cards=["GPU-b,GPU-a"]
    )
    later = queue.add(note("later"), cards=["GPU-b"])
    queue.waits_for(both, "GPU, held by job 1")
    queue.waits_for(later, "GPU, held by a job ahead")
    queue.release()
    queue.lab("wait", later)
    assert ((queue.lab.root / "order").read_text(), queue.lab("logs", both).out) == ("both later ", "GPU-b,GPU-a\n")


def test_a_job_takes_an_idle_card_before_that_of_what_is_served(queue):
    with locked(occupant_lock("GPU-a")):
        job = queue.add("import os; print(os.environ['CUDA_VISIBLE_DEVICES'])", cards=["GPU-a", "GPU-b"])
        queue.reaches(job, "done")
    assert queue.lab("logs", job).out == "GPU-b\n"


def test_priority_and_dependencies_decide_the_order(queue):
    first = queue.add(HOLD, cards=["cpu"])
    queue.reaches(first, "running")
    low = queue.add(note("low"), cards=["cpu"])
    child = queue.add(note("child"), after=[low], priority=9)
    queue.add(note("high"), cards=["cpu"], priority=5)
    queue.waits_for(child, f"waits for job {low}")
    queue.release()
    queue.lab("wait", child)
    assert (queue.lab.root / "order").read_text() == "high low child "


def test_retry_keeps_the_id_and_each_log_and_revives_dependants(queue):
    failing = queue.add("import os, sys; print(os.path.exists('release')); sys.exit(not os.path.exists('release'))")
    child = queue.add("pass", after=[failing])
    assert "status 1" in queue.lab("wait", failing, child, status=4).err
    assert queue.job(child).state == "cancelled"
    queue.release()
    queue.lab("retry", failing)
    assert [(job["id"], job["state"]) for job in queue.lab.jobs()] == [(failing, "done"), (child, "done")]
    assert (queue.lab("logs", failing, "--attempt", 1).out, queue.lab("logs", failing).out) == ("False\n", "True\n")


STUBBORN_TREE = """
import os, signal, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
if not os.fork():
    os.setsid()
    if os.fork(): os._exit(0)
    open('daemons', 'a').write(f'{os.getpid()} ')
time.sleep(100)
"""


def test_cancel_ends_a_daemon_that_ignores_term(queue):
    job = queue.add(STUBBORN_TREE)
    eventually((queue.lab.root / "daemons").exists)
    queue.lab("cancel", job)
    assert queue.job(job).state == "cancelled"
    assert not queue.lab.processes("-u -c")
    assert "Cannot cancel" in queue.lab.refused("cancel", job)


def test_recovery_ends_what_a_killed_supervisor_left(queue):
    job = queue.add(STUBBORN_TREE, cards=["cpu"])
    daemon = int(eventually(lambda: (queue.lab.root / "daemons").exists() and (queue.lab.root / "daemons").read_text()))
    queue.lab.kill(SUPERVISOR)
    eventually(lambda: queue.job(job).attempt == 2)
    assert daemon not in [process.pid for process in queue.lab.processes()]


def test_a_job_finishes_without_its_worker_and_starts_the_next(queue):
    first = queue.add(HOLD)
    child = queue.add("pass", after=[first])
    queue.reaches(first, "running")
    eventually(lambda: queue.lab.processes(SUPERVISOR))
    assert queue.lab.kill(WORKER) == 1
    queue.release()
    queue.reaches(child, "done")
    assert queue.job(first).attempt == 1


def test_a_job_that_is_always_killed_fails_in_the_end(queue):
    job = queue.add("import os; os.kill(os.getpid(), 9)")
    assert "killed 4 times" in queue.lab("wait", job, status=4).err


def test_a_job_has_its_submitters_environment(queue, monkeypatch):
    monkeypatch.setenv("WHOSE", "worker's")
    queue.add(HOLD)
    monkeypatch.setenv("WHOSE", "submitter's " + "x" * 100_000)
    job = queue.add("import os; print(os.environ['WHOSE'][:11])")
    queue.reaches(job, "done")
    assert queue.lab("logs", job).out == "submitter's\n"


def stalling(endpoint, after):
    """Answer some requests, and hold the rest until the event is set."""
    go_on = threading.Event()

    def script(body):
        if len(endpoint.requests) > after:
            go_on.wait(60)
        return last_text(body)

    endpoint.script = script
    return go_on


@pytest.mark.parametrize("victim", [WORK, SUPERVISOR, ""], ids=["work", "supervisor", "everything"])
def test_after_a_kill_the_work_resumes_and_no_stored_answer_is_asked_again(lab, endpoint, victim):
    probes(lab, 30, endpoint.model(extra="concurrency = 1"), gate(["hosted"], ["s.match >= 100%"]))
    go_on = stalling(endpoint, after=12)
    lab("gate", "g", "--detach")
    eventually(lambda: len(endpoint.requests) == 13)
    provisional = lab("scorecard", "g", "--json").json
    assert provisional["provisional"]
    assert (provisional["candidates"]["hosted"]["verdict"], provisional["candidates"]["hosted"]["pending"]) == (
        "undecided",
        18,
    )
    doomed = lab.processes("-u -m gatelab.jobs.steps.work")
    assert lab.kill(victim)
    eventually(lambda: not set(doomed) & set(lab.processes()))
    go_on.set()
    lab("wait")
    assert Counter(Counter(map(last_text, endpoint.requests)).values()) == {1: 29, 2: 1}
    assert lab("scorecard", "g", "--json").json["candidates"]["hosted"]["verdict"] == "pass"


def test_closing_the_terminal_stops_nothing_and_a_second_command_joins_in(lab, endpoint):
    probes(lab, 10, endpoint.model(extra="concurrency = 1"), gate(["hosted"], ["s.match >= 100%"]))
    go_on = stalling(endpoint, after=3)
    with lab.start("gate", "g", start_new_session=True) as command:
        eventually(lambda: len(endpoint.requests) == 4)
        os.killpg(command.pid, signal.SIGHUP)
    lab("gate", "g", "--detach")
    go_on.set()
    lab("wait")
    assert [(job["state"], job["attempt"]) for job in lab.jobs()] == [("done", 1)]
    assert len(endpoint.requests) == 10


def test_a_key_stays_off_the_disk_and_after_a_crash_the_job_asks_for_it(lab, endpoint, monkeypatch, tmp_path):
    probes(lab, 5, endpoint.model(extra='key_env = "SOME_KEY"\nconcurrency = 1'), gate(["hosted"], ["s.match >= 1"]))
    assert "SOME_KEY" in lab.refused("gate", "g")
    assert not (lab.root / "gates.lock").exists()
    go_on = stalling(endpoint, after=2)
    monkeypatch.setenv("SOME_KEY", "s3cr3t-value")
    lab("gate", "g", "--detach")
    eventually(lambda: len(endpoint.requests) == 3)
    assert not lab.processes("s3cr3t")
    monkeypatch.delenv("SOME_KEY")
    lab.kill()
    go_on.set()
    eventually(lambda: "SOME_KEY" in (lab.jobs()[0]["waiting"] or ""))
    monkeypatch.setenv("SOME_KEY", "s3cr3t-value")
    lab("wait")
    assert set(endpoint.keys) == {"Bearer s3cr3t-value"}
    assert b"s3cr3t" not in lab.stored_bytes()


def test_a_running_job_keeps_the_rows_that_were_submitted(lab, endpoint):
    probes(lab, 6, endpoint.model(extra="concurrency = 1"), gate(["hosted"], ["s.match >= 100%"]))
    endpoint.script = lambda body: time.sleep(0.05) or last_text(body)
    lab("gate", "g", "--detach")
    lab.edit("probe", "edited", "rows.csv")
    lab("wait")
    assert sorted(map(last_text, endpoint.requests)) == [f"probe {n}" for n in range(6)]


def test_a_copy_of_a_running_lab_leaves_the_original_alone(queue, tmp_path):
    job = queue.add(HOLD)
    eventually(lambda: queue.lab.processes("-u -c"))
    with queue.lab.at_a_standstill():
        copy = Lab(Path(shutil.copytree(queue.lab.root, tmp_path / "copy")))
    (copy.root / "release").touch()
    copy("wait", job)
    assert (queue.job(job).state, queue.job(job).attempt) == ("running", 1)
    finished = queue.add("pass")
    queue.reaches(finished, "done")
    queue.lab("cancel", job, finished)
    assert queue.job(job).state == "cancelled"


def test_a_paused_queue_starts_nothing_and_a_job_moves_to_the_front_with_what_it_needs(queue):
    running = queue.add(HOLD)
    queue.reaches(running, "running")
    queue.lab("pause")
    first, needed = (queue.add(note(word), cards=["GPU-a"]) for word in ("first", "needed"))
    last = queue.add(note("last"), cards=["GPU-a"], after=[needed])
    queue.release()
    queue.reaches(running, "done")
    queue.waits_for(first, "paused")
    assert f"job {needed}, {last}" in queue.lab("front", last).err
    assert "it is done" in queue.lab.refused("front", running)
    queue.lab("resume")
    queue.lab("wait", first, last)
    assert (queue.lab.root / "order").read_text() == "needed last first "


def test_progress_keeps_a_rate_without_the_loading_and_a_curve_that_resumes(queue, monkeypatch):
    db = queue.workspace.db
    job = add_job(db, NewJob(kind="train", name="t", subject="t", command=[]))
    update_job(db, job, state="running")
    clock = iter([0, 0, 100, 102, 104, 200, 200])
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    report = progress.JobProgress(db, job)
    report(0, 10, "loading")
    for step in (1, 2, 3):
        report(step, 10, f"epoch 1 of 1, loss {4 - step}.0")
    assert (queue.job(job).rate, queue.job(job).seconds_left) == (0.5, 14)
    assert (curve_of(db, job, "loss"), curve_of(db, job, "loss", most=2)) == ([3, 2, 1], [3, 1.5])
    progress.JobProgress(db, job)(2, 10, "loss 2.5")
    assert (curve_of(db, job, "loss"), queue.job(job).rate) == ([3, 2.5], None)


def test_what_was_evicted_is_restored_while_the_queue_is_paused(queue):
    running = queue.add(HOLD, cards=["GPU-a"])
    waiting = queue.add("pass", cards=["GPU-a"])
    queue.reaches(running, "running")
    evict("own", Evict(stop="true", restore="touch restored"), queue.lab.root)
    queue.lab("pause")
    assert not (queue.lab.root / "restored").exists()
    queue.release()
    eventually((queue.lab.root / "restored").exists)
    queue.waits_for(waiting, "paused")
