"""The Jobs view, and logs."""

import threading

from gatelab.console.tui.pager import Pager
from gatelab.jobs.api.workspace import Workspace
from gatelab.jobs.queue import client
from gatelab.store.db.jobs import NewJob
from support import gate, last_text, probes

TRAIN = """
import os, time, pathlib
from gatelab.jobs.steps.progress import JobProgress
from gatelab.store.db.connection import connect
from gatelab.store.folder import LabFolder
progress = JobProgress(connect(LabFolder(pathlib.Path.cwd())), int(os.environ["GATELAB_JOB"]))
for step in (1, 2, 3):
    progress(step, 10, f"epoch 1 of 1, loss {4 - step}.0")
    time.sleep(0.21)
while not os.path.exists("go"): time.sleep(0.02)
print("the needle [/x] \\x1b[31m[bold]答案", "y" * (1 << 20), "buried", sep="")
print(*(f"filler {n}" for n in range(100)), sep="\\n")
raise SystemExit("ValueError: LoRA rank 32 is greater than max_lora_rank 16.")
"""


def add(lab, program, name, **fields):
    workspace = Workspace(lab.root)
    with client.submitting(workspace.folder, workspace.db) as submission:
        submission.add(NewJob(kind="train", name=name, subject=name, command=["-c", program], **fields))


def test_cancel_retry_and_see_the_scorecard_fill_in(lab, endpoint, console):
    probes(lab, 10, endpoint.model(extra="concurrency = 1"), gate(["hosted"], ["s.match >= 90%"]))
    go_on = threading.Event()
    endpoint.script = lambda body: (len(endpoint.requests) <= 4 or go_on.wait(60)) and last_text(body)

    @console
    async def _(user):
        await user.does("2", "No jobs yet")
        await user.does("R", "ask hosted +10")
        await user.does("y", r"Answers missing: 10\.", "running .*/10", "worker busy")
        await user.does("3", "PROVISIONAL +6 answers pending", r"hosted pending +~100\.0%")
        await user.does("2c", r"Cancel job 1 \(ask hosted\)\?")
        await user.does("y", "ask hosted +cancelled")
        go_on.set()
        await user.does("t", r"Answers missing: 6\.")
        await user.does("3", "In this gate, hosted passed")
        assert "PROVISIONAL" not in user.screen


def test_pause_and_move_to_the_front(lab, console):
    lab.declare("")

    @console
    async def _(user):
        await user.does("2p", "worker PAUSED")
        for name in ("first", "second"):
            add(lab, f"open('order', 'a').write('{name} ')", name, cards=["GPU-a"])
        await user.sees(r"(?s)first +queued +the queue is paused.*second +queued")
        await user.does("jf", r"(?s)> 2 +train second.*train first")
        await user.does("p", "first +done", "second +done")
        await user.does("/fir\n", r"/fir 1/1", r"> 1 +train first")

    assert (lab.root / "order").read_text() == "second first "


def test_a_loss_curve_then_a_failure_with_its_diagnosis_above_a_log_that_is_searched(lab, console):
    lab.declare("")
    add(lab, TRAIN, "t")

    @console
    async def _(user):
        await user.does("2", "3/10", r"/s, about .* left; its\s+loss\s+went\s+from\s+3\s+to\s+1", "3│█")
        await user.does("\n", "Log of job 1")
        (lab.root / "go").touch()
        await user.sees(r"(?s)Cause: The adapter's rank, 32.*Remedy.*following.*filler 99")
        await user.does("/NEEDLE\n", r"the needle \[/x\] \[bold\]答案y")
        await user.does("/buried\n", "yburied")
        await user.does("/absent\n", "does not hold 'absent'")
        await user.does("G", "following", "filler 99")


def test_the_pager_scrolls_by_rows_keeps_its_place_and_searches_both_ways(tmp_path):
    log = tmp_path / "log"
    pager = Pager(log)
    pager.width, pager.height, pager.sought = 10, 2, "É"
    assert (pager.window().rows, pager.search()) == ([], False)
    log.write_bytes("é one\r\n10%\r20%\r\n0123456789abc\n\né two\n".encode() + b"\xff last")
    assert (pager.window().rows, pager.window().place) == (["é two", "\ufffd last"], "following")
    pager.scroll(-3)
    with log.open("a") as file:
        file.write("\nmore\n")
    assert pager.window().rows == ["0123456789", "abc"]
    pager.scroll(-1)
    assert pager.window().rows == ["20%", "0123456789"]
    found = [pager.search(backwards) and pager.window().rows[0] for backwards in (False, False, True)]
    assert found == ["é two", "é one", "é two"]
    pager.scroll(5)
    assert pager.window().place == "following"


def test_a_move_under_the_console_is_named(lab, console):
    lab.declare("")

    @console
    async def _(user):
        await user.does("2", "No jobs yet")
        lab.move()
        await user.sees(moved := r"was\s+moved\s+or\s+deleted")
        await user.does("3", rf"(?s){moved}.*{moved}")  # in the view, and on the line for messages
        assert "gatelab init" not in user.screen
