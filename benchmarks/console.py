"""Measures the console through a real terminal device: its first paint, its cost when idle, and how soon keys show."""

import argparse
import fcntl
import itertools
import math
import os
import pty
import re
import select
import statistics
import struct
import subprocess
import sys
import tempfile
import termios
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

from gatelab.jobs.api import running
from gatelab.jobs.api.workspace import Workspace
from gatelab.jobs.plan.goals import pursue
from gatelab.store.content import digest, draw
from gatelab.store.db.answers import store_reply
from gatelab.store.db.connection import transaction
from gatelab.store.db.jobs import NewJob, add_job, update_job
from gatelab.store.records import Reply

OPTIONS = ("exact", "action", "open")
ANSWERS_PER_ROW = 12  # two models, in six orders
LAB = """\
[data.rows]
path = "rows.csv"

[choices.mode]
question = "Which mode?"
options = ["exact", "action", "open"]

[models.old]
backend = "openai"
url = "http://127.0.0.1:9/v1"  # never asked, as every answer is stored
name = "old"

[models.new]
backend = "openai"
url = "http://127.0.0.1:9/v1"
name = "new"

[suites.held_out]
kind = "choice"
data = "rows"
choice = "mode"

[gates.release]
candidates = ["new"]
control = "old"
suites = ["held_out"]
criteria = ["held_out.accuracy >= 80%", "held_out.macro_f1 >= control - 2%"]
"""
GATELAB = [str(Path(sys.executable).with_name("gatelab"))]
EMPTY_APP = """\
from textual.app import App
from textual.widgets import Static
class Empty(App):
    def compose(self):
        yield Static("painted")
Empty().run()
"""
ESCAPES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")
VIEWS = {"1": "fresh", "2": "following", "3": "95% intervals", "4": "Can be served", "5": "no ledger"}
# Each key, and what is on the screen once it has been answered.
JOB_KEYS = [
    *[("2", "following"), ("j", " 2/"), ("G", r"job \d+ \("), ("g", "following"), ("\r", "Log of job")],
    *[
        ("g", "line 0:"),
        (" ", r"line \d\d:"),
        ("G", "following"),
        ("k", r"\d%"),
        ("/", "Search the log"),
        ("x", "Text: x"),
    ],
    *[
        ("\x1b", "Log of job|line"),
        ("q", "Jobs ─"),
        (":", "Actions and"),
        ("c", "Find: c"),
        ("\x1b", "line"),
        ("?", "Keys"),
    ],
    *[("q", "Jobs ─"), ("1", r"\[1 Lab\]"), ("4", r"\[4 Models\]"), ("5", r"\[5 Data\]")],
]
CARD_KEYS = [
    *[("3", "95% intervals"), ("j", "> new"), ("l", "macro_f1"), ("h", "accuracy"), ("\r", "Rows")],
    *[("", "wrong"), ("j", " 2/"), ("G", "right"), ("q", "95% intervals"), ("v", "Report"), ("q", "95% intervals")],
    ("k", "> old"),
]


def build_lab(root: Path, jobs: int, answers: int, log_bytes: int) -> None:
    rows = (f"Request {n}: {digest(n)},{OPTIONS[n % 3]}" for n in range(math.ceil(answers / ANSWERS_PER_ROW)))
    (root / "rows.csv").write_text("\n".join(["input,target", *rows]))
    (root / "lab.toml").write_text(LAB)
    workspace = Workspace(root)
    db, experiment = workspace.db, workspace.draft(workspace.freeze(["release"]))
    pursue(experiment, ["release"])
    requests = {key: request for work in experiment.book.missing.values() for key, request in work.requests.items()}
    with transaction(db):
        for key, request in requests.items():
            row = int(re.findall(r"Request (\d+)", request.text)[0])
            store_reply(db, key, Reply(OPTIONS[(row + (draw(key) < 0.15)) % 3], tokens_in=50, seconds=draw(key)))
        for number in range(jobs):
            job = add_job(db, NewJob(kind="ask", name=f"model-{number}", command=[], subject=str(number)))
            update_job(db, job, state="done", attempt=1, started=number + 1, finished=number + 9, done=50, total=50)
    running.submit(workspace, ["release"])
    workspace.close_finished_runs()
    block = "".join(f"line {n}: \x1b[32m[ok]\x1b[0m the server said something, 答案\n" for n in range(20_000)).encode()
    with workspace.folder.log(jobs, 1).open("wb") as log:
        while log.tell() < log_bytes:
            log.write(block)
        log.write(b"x" * (1 << 20) + b"\nthe needle\n" + block[:4000])
        os.fsync(log.fileno())


class Terminal:
    def __init__(self, descriptor: int, process: subprocess.Popen[bytes]) -> None:
        self._descriptor, self.process = descriptor, psutil.Process(process.pid)

    def read(self, seconds: float) -> bytes:
        return os.read(self._descriptor, 1 << 16) if select.select([self._descriptor], [], [], seconds)[0] else b""

    def drain(self, seconds: float) -> int:
        end, received = time.perf_counter() + seconds, 0
        while (left := end - time.perf_counter()) > 0:
            received += len(self.read(left))
        return received

    def press(self, keys: str, expected: str) -> float:
        """Return the seconds until what is expected has been drawn."""
        started, received = time.perf_counter(), b""
        os.write(self._descriptor, keys.encode())
        while not re.search(expected, shown := ESCAPES.sub("", received.decode(errors="replace"))):
            if time.perf_counter() - started > 600:
                raise SystemExit(f"After {keys!r}, {expected!r} never showed:\n{shown[-4000:]}")
            received += self.read(1)
        return time.perf_counter() - started

    def cpu_seconds(self) -> float:
        return sum(self.process.cpu_times()[:2])

    def settle(self) -> None:
        """Long enough for the garbage of a report to have been collected, which is part of making it."""
        while True:
            before = self.cpu_seconds()
            self.drain(4)
            if self.cpu_seconds() - before < 0.15:
                return


@contextmanager
def terminal(command: list[str], folder: Path, size: tuple[int, int]) -> Iterator[Terminal]:
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", size[1], size[0], 0, 0))
    environment = os.environ | {"TERM": "xterm-256color", "COLUMNS": str(size[0]), "LINES": str(size[1])}
    process = subprocess.Popen(
        command, cwd=folder, env=environment, stdin=theirs, stdout=theirs, stderr=theirs, start_new_session=True
    )
    os.close(theirs)
    try:
        yield Terminal(ours, process)
    finally:
        process.kill()
        process.wait()
        os.close(ours)


def first_paint(root: Path, size: tuple[int, int], repeats: int) -> None:
    apps = {"gatelab": (GATELAB, "Scorecards"), "empty": ([sys.executable, "-P", "-c", EMPTY_APP], "painted")}
    seconds: dict[str, list[float]] = {name: [] for name in apps}
    for _, (name, (command, painted)) in itertools.product(range(repeats + 1), apps.items()):
        with terminal(command, root, size) as screen:
            seconds[name].append(screen.press("", painted))
    ours, empty = (statistics.median(taken[1:]) for taken in seconds.values())
    print(
        f"First paint: {ours * 1000:.0f} ms, and an empty app's {empty * 1000:.0f} ms: {ours / empty:.2f} times (1.5)"
    )


def timed_keys(screen: Terminal, keys: list[tuple[str, str]], taken: dict[str, list[float]]) -> None:
    for (key, expected), (following, _) in zip(keys, [*keys[1:], keys[0]], strict=True):
        seconds = screen.press(key, expected)
        if key:
            taken.setdefault(f"{key!r} to {expected!r}", []).append(seconds * 1000)
        if following:
            screen.drain(0.1)


def report_keys(when: str, taken: dict[str, list[float]]) -> None:
    every, slowest = sorted(itertools.chain(*taken.values())), max(taken, key=lambda name: max(taken[name]))
    print(
        f"{len(every)} keys {when}: median {statistics.median(every):.0f} ms, 95% within "
        f"{every[int(0.95 * len(every))]:.0f} ms, slowest {every[-1]:.0f} ms (100), which was {slowest}"
    )


def in_use(root: Path, size: tuple[int, int], repeats: int, idle: float) -> None:
    with terminal(GATELAB, root, size) as screen:
        opened = screen.press("", "worker")
        print(
            f"It takes keys after {opened:.2f} s, and shows the steps after {opened + screen.press('', 'fresh'):.1f} s"
        )
        screen.settle()
        screen.press("3", "Scoring")
        busy: dict[str, list[float]] = {}
        for _ in range(repeats):
            timed_keys(screen, JOB_KEYS, busy)
        report_keys("on opening each view, from the moment that the gate begins to be scored", busy)
        for key, shown in VIEWS.items():
            screen.press(key, shown)
            screen.settle()
            before, sent = screen.cpu_seconds(), screen.drain(idle)
            share = (screen.cpu_seconds() - before) / idle
            print(f"Idle in view {key}: {share:.1%} of a core (2%), {sent / idle:.0f} bytes a second (1,000)")
        quiet: dict[str, list[float]] = {}
        for _ in range(repeats):
            timed_keys(screen, JOB_KEYS + CARD_KEYS, quiet)
        report_keys("at rest", quiet)
        screen.press("2\rg", "line 0:")
        print(f"A search through the whole log: {screen.press('/needle' + chr(13), 'the needle'):.1f} s")
        print(f"Memory: {screen.process.memory_info().rss >> 20} MB")


def main(jobs: int, answers: int, log_mb: int, size: str, repeats: int, idle: float) -> None:
    columns, lines = map(int, size.split("x"))
    with tempfile.TemporaryDirectory(prefix="gatelab-console-") as folder:
        root = Path(folder, "lab")
        root.mkdir()
        os.environ["GATELAB_HOME"] = str(Path(folder, "machine"))
        build_lab(root, jobs, answers, log_mb << 20)
        print(f"{jobs:,} jobs, {answers:,} answers in one gate, a log of {log_mb:,} MB, at {size}")
        first_paint(root, (columns, lines), 3 * repeats)
        in_use(root, (columns, lines), repeats, idle)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=f"{__doc__} The limits are in brackets.")
    parser.add_argument("--jobs", type=int, default=10_000)
    parser.add_argument("--answers", type=int, default=1_000_000)
    parser.add_argument("--log-mb", type=int, default=1024)
    parser.add_argument("--size", default="80x24")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--idle", type=float, default=8, help="seconds in each view")
    main(**vars(parser.parse_args()))
