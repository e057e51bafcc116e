"""Runs a whole lab again and again, from several commands at once, while its processes are killed at random.

The seed fixes the pauses and the draws. What is alive at each draw depends on the machine, so a failure leaves its lab
and the list of kills to read.
"""

import contextlib
import json
import os
import pty
import random
import re
import secrets
import select
import shutil
import sqlite3
import subprocess
import threading
import time
from collections import Counter

import psutil
import pytest

from gatelab.backends.servers.starting import free_port
from gatelab.store.content import digest, draw
from gatelab.store.flocks import is_held
from real import chat, http, server
from support import GATELAB, MODE, MODES, ROWS, Lab, choice_suite, completion, eventually, gate, last_text, unlike

KILLS_A_ROUND = 25
COMMANDS_AT_ONCE = 3
PATIENCE = 240
MARK = "GATELAB_SOAK"
ROLES = {
    "worker": r"-m gatelab\.jobs\.queue\.worker",
    "supervisor": r"-m gatelab\.jobs\.queue\.supervisor",
    "work": r"-u -m gatelab\.jobs\.steps\.work",
    "keeper": r"-m gatelab\.jobs\.serving\.keeper",
    "answerer": r"-m gatelab\.jobs\.serving\.answerer",
    "restorer": r"-m gatelab\.backends\.machine\.restoring",
    "server": r"^\S*llama-server .*--alias local",
    "container": r"^\S*llama-server .*--alias boxed",
    "attachment": r"podman start --attach",
    "console": r"bin/gatelab$",
    "command": r"bin/gatelab \w",
}
# What the manual says that a kill leads to. Such a job is retried, and any other failure is a fault.
KILLED = re.compile(r"killed 4 times|The server of \w+ died|(local|boxed) did not start")


def declare(lab, endpoint, weights, image, cluster):
    lab.table(
        "rows.csv",
        [
            {"input": f"{unlike(n)} is {MODES[n % 3]}", "target": MODES[n % 3], "split": "train" if n < 90 else "test"}
            for n in range(120)
        ],
    )
    # What a server has cached changes its rounding, and so a random model's near ties.
    exact = 'concurrency = 1\nflags = "--threads 1 --no-cache-prompt"'
    lab.declare(
        ROWS,
        MODE,
        *(endpoint.model(name, "concurrency = 2") for name in ("first", "second", "hosted")),
        server("local", weights, exact),
        server("boxed", weights, f'{exact}\ncontext = 512\nengine = "podman"\nimage = "{image}"'),
        '[labels.ledger]\ndata = "rows:train"\nchoice = "mode"\nsources = ["first", "second"]',
        '[train.tuned]\nkind = "words"\ndata = "ledger"\nchoice = "mode"',
        choice_suite("rows:test", extra="orders = 3"),
        '[evict.own]\nstop = "touch evicted"\nrestore = "rm -f evicted"',
        f'[evict.k3s]\nworkloads = ["deployment/chat", "pod/lone"]\nkubeconfig = "{cluster.config}"',
        gate(["tuned", "local", "boxed"], ["s.accuracy >= 80%"], control="hosted"),
    )


def timeless(text):
    """Read JSON without its dates, durations and run number."""
    text = re.sub(r"\d{4}-\d\d-\d\d", "", text)
    varies = re.compile(r"seconds|latency|gpu_minutes|^(locked_at|at|run)$")
    return json.loads(text, object_hook=lambda found: {key: found[key] for key in found if not varies.search(key)})


class Round:
    """One lab, from nothing to its scorecard."""

    def __init__(self, lab, weights, port, chance):
        self.lab, self.weights, self.port, self.chance = lab, str(weights), port, chance
        self.faults, self.kills, self.asked = set(), [], Counter()
        self._commands, self._console, self._terminal = [], None, None
        self._answers_seen, self._jobs_seen = set(), set()

    def query(self, statement, *values):
        address = f"{(self.lab.root / '.gatelab/lab.db').as_uri()}?mode=rw"
        with contextlib.closing(sqlite3.connect(address, uri=True, timeout=60)) as db:
            return db.execute(statement, values).fetchall()

    def answer(self, body):
        """Each reply carries its request's name into the database, so that a repeat can be looked up there."""
        name = digest(body)
        self.asked[name] += 1
        if self.query("select 1 from answers where instr(reply, ?)", name):
            self.faults.add(f"a stored answer was asked again: {last_text(body)}")
        time.sleep(0.15 * bool(self.chance))
        reply = completion(re.search(r" is (\w+)", last_text(body))[1] if draw(name) < 0.85 else "open")
        reply["choices"][0]["message"]["reasoning_content"] = name
        return reply

    def processes(self):
        """Only this soak's, by role: those that inherited its mark, and those in a container that read its weights."""
        found = {}
        for process in psutil.process_iter(["environ", "cmdline"]):
            line, environment = " ".join(process.info["cmdline"] or ()), process.info["environ"] or {}
            if (
                line
                and process.pid != os.getpid()
                and (environment.get(MARK) == os.environ[MARK] or self.weights in line)
            ):
                role = next((role for role, pattern in ROLES.items() if re.search(pattern, line)), "other")
                found.setdefault(role, []).append((process, environment))
        return found

    def look(self):
        found = self.processes()
        # By attempt, as a fork looks like its parent for a moment. One that has ended since the listing is no overlap.
        attempts = {(env["GATELAB_JOB"], env["GATELAB_ATTEMPT"]) for p, env in found.get("work", []) if is_alive(p)}
        if len(attempts) > len(dict(attempts)):
            self.faults.add(f"a job ran twice at once: {attempts}")
        if len(servers := [p.pid for p, _ in found.get("server", []) + found.get("container", []) if is_alive(p)]) > 1:
            self.faults.add(f"two servers were on the one card: {servers}")
        if len(self.query("select 1 from jobs where state = 'running' and cards != '[]'")) > 1:
            self._two_on_a_card(attempts)
        self._answers_seen.update(self.query("select id, key, reply from answers"))
        self._jobs_seen.update(self.query("select id, subject from jobs"))

    def _two_on_a_card(self, attempts):
        on_card = {str(job) for (job,) in self.query("select id from jobs where cards != '[]'")}
        if len(on_card & dict(attempts).keys()) > 1:
            self.faults.add(f"two jobs were on the one card: {attempts}")

    @contextlib.contextmanager
    def watched(self):
        stop = threading.Event()

        def watch():
            while not stop.wait(0.2):
                self.look()
                while self._terminal and select.select([self._terminal], [], [], 0)[0]:
                    try:
                        os.read(self._terminal, 1 << 16)
                    except OSError:  # the console was killed
                        break

        (watcher := threading.Thread(target=watch)).start()
        try:
            yield
            assert watcher.is_alive()
        finally:
            stop.set()
            watcher.join()

    def keep_busy(self):
        self._commands = [command for command in self._commands if command.poll() is None]
        commands = [["run"], ["gate", "g"], ["label", "ledger"], ["train", "tuned"], ["run", "--detach"], ["wait"]]
        commands += [["serve", "local", "--port", str(self.port)]] * 2 + [["scorecard", "g"], ["lock", "g"]]
        commands += [["retry", str(job)] for (job,) in self.query("select id from jobs where state = 'failed'")]
        self._require_only_kills_failed()
        while len(self._commands) < COMMANDS_AT_ONCE:
            with (self.lab.root / "commands.log").open("ab") as log:
                command = [GATELAB, *self.chance.choice(commands)]
                self._commands.append(subprocess.Popen(command, cwd=self.lab.root, stdout=log, stderr=log))
        if not self._console or self._console.poll() is not None:
            self._open_console()
        with contextlib.suppress(OSError):
            os.write(self._terminal, self.chance.choice([b"1R", b"y", b"2", b"3"]))

    def _open_console(self):
        ours, theirs = pty.openpty()
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
        self._console = subprocess.Popen(["setsid", "--ctty", GATELAB], cwd=self.lab.root, **streams)
        os.close(theirs)
        if self._terminal:
            os.dup2(ours, self._terminal)  # under the same number, which the watcher is reading
            os.close(ours)
        else:
            self._terminal = ours

    def _require_only_kills_failed(self):
        for job, error in self.query("select id, error from jobs where state = 'failed'"):
            if not KILLED.search(error):
                self.faults.add(f"job {job} failed: {error}")

    def kill_one(self, so_far):
        """The role that has been killed least is waited for a little, since some live only for moments."""
        roles = sorted(self.chance.sample([*ROLES, "everything"], len(ROLES) + 1), key=so_far.__getitem__)
        deadline = time.monotonic() + self.chance.uniform(0, 3)
        while roles[0] not in (found := self.processes()) and time.monotonic() < deadline:
            time.sleep(0.1)
        role = next(role for role in roles if role in found or role == "everything")
        if role == "everything":  # of gatelab's own, as its servers are then left for it to find
            victims = [each for role in found.keys() - {"other", "server", "container"} for each in found[role]]
        else:
            victims = [self.chance.choice(found[role])]
        if sum(kill(process) for process, _ in victims):
            so_far[role] += 1
            self.kills.append(role)
            print(time.strftime("%T"), "killed", role, *(process.pid for process, _ in victims))

    def is_finished(self):
        states = {state for (state,) in self.query("select state from jobs")}
        return states == {"done"} and len(self.query("select distinct name from jobs")) >= 6

    def finish(self):
        """The commands are left to end by themselves. Then nothing but `wait` and `retry` may be needed."""
        if self._console:
            self._console.kill(), self._console.wait()
        for command in self._commands:
            command.wait(PATIENCE)
        self.lab("wait", status=None)
        self._require_only_kills_failed()
        for (job,) in self.query("select id from jobs where state = 'failed'"):
            if self.query("select 1 from jobs where id = ? and state = 'failed'", job):
                self.lab("retry", job)
        self.lab("wait")
        assert {job["state"] for job in self.lab.jobs()} == {"done"}
        assert self.lab("check", "--json").json["calls"] == 0
        self.lab("serve", "local", "--port", self.port)
        # A server that was killed a moment ago has yet to be missed.
        eventually(
            lambda: http(self.port, "/v1/chat/completions", {"messages": [{"role": "user", "content": "Hi"}]})[0] == 200
        )
        assert chat(self.port, "Hello")["model"] == "local"
        self.lab("stop")

    def outcome(self):
        stored = self.query("select id, key, reply from answers")
        assert self._answers_seen <= set(stored), "a stored answer was lost"
        assert self._jobs_seen <= set(self.query("select id, subject from jobs")), "a job was lost"
        assert self.query("pragma integrity_check") == [("ok",)]
        replies = [(key, json.loads(reply)) for _, key, reply in stored]
        answers = [(key, reply.get("text")) for key, reply in replies if not reply.get("transient")]
        assert len(answers) == len(dict(answers)), "an answer was stored twice"
        assert sum("reasoning" in reply for _, reply in replies) == len(self.asked)
        card = self.lab("scorecard", "g", "--json").out
        return dict(answers), timeless(card), timeless((self.lab.root / "gates.lock").read_text())

    def require_nothing_left(self, home, podman, cluster):
        if self._terminal:
            os.close(self._terminal)
        eventually(lambda: not self.processes(), 60)
        assert podman.containers() == []
        files = [path for folder in (home, self.lab.root) for path in folder.rglob("*") if path.is_file()]
        assert [path for path in files if is_held(path)] == []
        assert [*home.glob("launches/*.json"), *home.glob("evicted/*.json"), *self.lab.root.glob("evicted")] == []
        assert cluster.has_its_workloads()
        logs = [path for path in files if path.suffix == ".log"]
        assert [log for log in logs if re.search(rb"Traceback|\[Errno|database is", log.read_bytes())] == []


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return bool(process.cmdline())
    return False


def kill(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        process.kill()
        return True
    return False


@pytest.mark.long
def test_kills_change_nothing(request, tmp_path, endpoint, tiny_gguf, podman, cluster, monkeypatch):
    wanted, chance = request.config.getoption("kills"), random.Random(request.config.getoption("seed"))
    weights, image, port = shutil.copy(tiny_gguf, tmp_path), podman.image("server"), free_port()
    cluster.add_workloads()
    monkeypatch.setenv("KUBECACHEDIR", str(tmp_path / "kube-cache"))
    monkeypatch.setenv(MARK, secrets.token_hex(8))
    kills, repeats = Counter(), Counter()

    def play(name, most_kills):
        played = Round(Lab(tmp_path / name), weights, port, chance if most_kills else None)
        declare(played.lab, endpoint, weights, image, cluster)
        endpoint.script = played.answer
        try:
            played.lab("run", "--detach")
            with played.watched():
                while len(played.kills) < most_kills and not played.is_finished():
                    played.keep_busy()
                    time.sleep(chance.uniform(0, 3))
                    played.kill_one(kills)
                played.finish()
            assert played.faults == set()
            played.require_nothing_left(tmp_path / "machine", podman, cluster)
            repeats.update(asked=len(played.asked), again=played.asked.total() - len(played.asked))
            return played.outcome()
        finally:
            for group in played.processes().values():
                for process, _ in group:
                    kill(process)

    undisturbed = play("undisturbed", 0)
    while kills.total() < wanted:
        disturbed = play(f"after-{kills.total()}", min(KILLS_A_ROUND, wanted - kills.total()))
        for found, expected in zip(disturbed, undisturbed, strict=True):
            assert found == expected
    print(f"{kills.total()} kills: {dict(kills)}.")
    print(
        f"Of {repeats['asked']} requests to the endpoint, {repeats['again']} were in flight at a kill and went again."
    )
