"""The queue's order holds whatever changes while the worker is half-way through it. The tests drive the worker."""

import os

import pytest

from gatelab.jobs.queue import worker
from gatelab.jobs.queue.mailbox import Mailbox, create_mailbox
from gatelab.store.flocks import locked
from queues import HOLD, Queue, note
from support import eventually

CARD = ["GPU-a"]


class DrivenQueue(Queue):
    def __init__(self, lab, monkeypatch):
        super().__init__(lab)
        self._monkeypatch = monkeypatch
        self.worker = None

    def go_round(self, before, meanwhile):
        """`meanwhile` happens as the worker comes to the job `before`, or with None, to any job."""
        happened, get_job = [], worker.get_job

        def late(db, job_id):
            if before in (job_id, None) and not happened:
                happened.append(meanwhile())
            return get_job(db, job_id)

        with self._monkeypatch.context() as patch:
            patch.setattr(worker, "get_job", late)
            self.worker.launch_ready_jobs()
        assert happened

    def order(self):
        def all_done():
            self.worker.launch_ready_jobs()
            return all(job["state"] == "done" for job in self.lab.jobs())

        eventually(all_done)
        return (self.lab.root / "order").read_text().split()

    def finish(self, job_id):
        self.release()
        self.reaches(job_id, "done")


@pytest.fixture
def queue(lab, monkeypatch):
    made = DrivenQueue(lab, monkeypatch)
    folder = made.workspace.folder
    monkeypatch.chdir(lab.root)
    with locked(folder.flock("worker")):
        mailbox = create_mailbox(folder)
        made.worker = worker.Worker(Mailbox(mailbox))
        yield made
        lab.kill()
        os.close(mailbox)


def test_resuming_gives_no_card_to_a_job_further_back(queue):
    queue.lab("pause")
    _, behind = (queue.add(note(word), cards=CARD) for word in ("ahead", "behind"))
    queue.go_round(behind, lambda: queue.lab("resume"))
    assert queue.order() == ["ahead", "behind"]


def test_a_job_moved_just_before_resuming_goes_first(queue):
    queue.lab("pause")
    _, moved = (queue.add(note(word), cards=CARD) for word in ("other", "moved"))
    queue.go_round(None, lambda: (queue.lab("front", moved), queue.lab("resume")))
    assert queue.order() == ["moved", "other"]


def test_pausing_holds_at_once(queue):
    started, held = (queue.add("pass") for _ in range(2))
    queue.go_round(held, lambda: queue.lab("pause"))
    assert (queue.job(started).attempt, queue.job(held).attempt) == (1, 0)


@pytest.mark.parametrize("started_earlier", [False, True])
def test_a_card_goes_to_the_job_at_the_front_as_the_one_that_it_needs_ends(queue, started_earlier):
    other = queue.add(note("other"), cards=CARD)
    needed = queue.add(HOLD, cards=CARD)
    queue.lab("front", queue.add(note("front"), cards=CARD, after=[needed]))
    if started_earlier:
        queue.worker.launch_ready_jobs()
    queue.go_round(other, lambda: queue.finish(needed))
    assert queue.order() == ["front", "other"]


def test_a_free_place_goes_to_the_job_that_is_next(queue, monkeypatch):
    monkeypatch.setattr(worker, "_MOST_AT_ONCE", 1)
    running = queue.add(HOLD)
    _, behind = (queue.add(note(word)) for word in ("ahead", "behind"))
    queue.go_round(behind, lambda: queue.finish(running))
    assert queue.order() == ["ahead", "behind"]


def test_a_job_starts_in_the_place_that_its_lab_has_just_moved_to(queue):
    job = queue.add("import os; open('order', 'w').write(os.environ['GATELAB_LOG'])", cards=CARD)
    queue.go_round(job, queue.lab.move)
    assert queue.order() == [str(queue.lab.root / ".gatelab/logs/1.1.log")]
    assert queue.job(job).attempt == 1


def test_a_pause_moves_with_the_lab(queue):
    job = queue.add("pass")
    queue.go_round(job, lambda: (queue.lab("pause"), queue.lab.move()))
    assert "paused" in queue.job(job).waiting
