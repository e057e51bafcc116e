"""A lab's queue, with small Python programs for jobs."""

from gatelab.jobs.api.workspace import Workspace
from gatelab.jobs.queue import client
from gatelab.store.db.jobs import NewJob, get_job
from support import eventually

HOLD = "import os, time\nwhile not os.path.exists('release'): time.sleep(0.02)"


class Queue:
    def __init__(self, lab):
        lab.declare("")
        self.lab, self.workspace = lab, Workspace(lab.root)
        self._count = 0

    def add(self, *programs, **fields):
        with client.submitting(self.workspace.folder, self.workspace.db) as submission:
            for program in programs:
                self._count += 1
                job = {"kind": "test", "name": "t", "subject": str(self._count), "command": ["-c", program]}
                job_id = submission.add(NewJob(**job | fields))
        return job_id

    def job(self, job_id):
        return get_job(self.workspace.db, job_id)

    def reaches(self, job_id, state):
        eventually(lambda: self.job(job_id).state == state)

    def waits_for(self, job_id, words):
        eventually(lambda: words in (self.job(job_id).waiting or ""))
        assert self.job(job_id).state == "queued"

    def release(self):
        (self.lab.root / "release").touch()


def note(word):
    return f"open('order', 'a').write('{word} ')"
