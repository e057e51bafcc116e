"""A disk, a folder or a file that goes wrong: the error names the cause and the remedy, and nothing is lost."""

import contextlib
import json
import shutil
import sqlite3
import subprocess
import threading
from collections import Counter
from itertools import product
from pathlib import Path
from unittest import mock

import pytest

from gatelab.backends.servers.starting import free_port
from gatelab.jobs.api import workspace
from real import program, server
from support import GATELAB, MINILM, MODE, MODES, ROWS, choice_suite, eventually, gate, last_text, probes, unlike

pytestmark = pytest.mark.long
ALL_MATCH = gate(["hosted"], ["s.match >= 100%"])


def held_after(endpoint, count):
    """Answer some requests, and hold the rest until the event is set."""
    go_on = threading.Event()
    endpoint.script = lambda body: (len(endpoint.requests) <= count or go_on.wait(60)) and last_text(body)
    return go_on


def times_asked(endpoint):
    return Counter(Counter(map(last_text, endpoint.requests)).values())


def decision_lab(lab, *parts):
    rows = [
        {"input": f"{MODES[n % 3]} {unlike(n)}", "target": MODES[n % 3], "split": "train" if n < 30 else "test"}
        for n in range(45)
    ]
    lab.table("rows.csv", rows)
    training = '[train.t]\nkind = "words"\ndata = "rows:train"\nchoice = "mode"'
    lab.declare(ROWS, MODE, training, choice_suite("rows:test"), gate(["t"], ["s.accuracy >= 50%"]), *parts)


def flip_a_byte(path):
    with path.open("r+b") as file:
        file.seek(-5, 2)
        byte = file.read(1)[0]
        file.seek(-5, 2)
        file.write(bytes([byte ^ 1]))


class Mounted:
    """Commands in a mount namespace of their own, where the lab's folder is what `mount` makes of it."""

    def __init__(self, lab, mount):
        script = f'{mount} && echo && cd "$1" && exec cat'
        command = [program("unshare"), "--map-root-user", "--mount", "sh", "-c", script, "-", lab.root]
        self.holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self.holder.stdout.readline()
        self._enter = ["nsenter", f"--target={self.holder.pid}", "--user", "--mount", "--preserve-credentials"]
        self._root = lab.root
        self.root = Path(f"/proc/{self.holder.pid}/root{lab.root}")

    def start(self, *arguments):
        command = [*self._enter, GATELAB, "-C", self._root, *arguments]
        return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)

    def __call__(self, *arguments):
        return ended(self.start(*arguments))


def ended(command):
    out, err = command.communicate(timeout=90)
    assert "Traceback" not in err, err
    return command.returncode, out + err


@pytest.fixture
def small_disk(lab):
    mounted = Mounted(lab, 'mount -t tmpfs -o size=16m small "$1"')
    yield mounted
    mounted.holder.communicate()


def fill(disk, leaving=0):
    with (disk.root / "filler").open("wb", buffering=0) as filler, contextlib.suppress(OSError):
        while True:
            filler.write(bytes(4096))
    with (disk.root / "filler").open("r+b") as filler:
        filler.truncate(filler.seek(0, 2) - leaving)


def test_a_disk_that_fills_up_stops_the_work_which_goes_on_once_there_is_room(lab, endpoint, small_disk):
    probes(lab, 300, endpoint.model(extra="concurrency = 1"), ALL_MATCH)
    shutil.copytree(lab.root, small_disk.root, dirs_exist_ok=True)
    go_on = held_after(endpoint, 20)
    following = small_disk.start("gate", "g")
    eventually(lambda: len(endpoint.requests) == 21)
    fill(small_disk)
    go_on.set()
    status, said = ended(following)
    assert (status, f"The disk that holds {lab.root} is full. Free some space." in said) == (4, True), said
    status, said = small_disk("gate", "g")
    assert (status in (2, 4), "full" in said) == (True, True), said
    (small_disk.root / "filler").unlink()
    assert small_disk("gate", "g")[0] == 0
    assert times_asked(endpoint) == {1: 299, 2: 1}


def test_a_checkpoint_that_does_not_fit_the_disk_says_so(lab, small_disk, tiny):
    lab.table("rows.csv", [{"input": unlike(n), "target": "yes"} for n in range(4)])
    lab.declare(ROWS, f'[train.t]\nkind = "lora"\nbase = "{tiny}"\ndata = "rows"\nrank = 1024')
    shutil.copytree(lab.root, small_disk.root, dirs_exist_ok=True)
    status, said = small_disk("train", "t")
    assert (status, f"The disk that holds {lab.root} is full." in said) == (4, True), said


def test_a_full_disk_leaves_no_half_of_a_new_lab_or_a_lock(lab, small_disk):
    decision_lab(lab)
    shutil.copytree(lab.root, small_disk.root, dirs_exist_ok=True)
    for leaving in (0, 8, 40, 100, 200):
        fill(small_disk, leaving << 10)
        status, said = small_disk("run")
        assert (status in (2, 4), "full" in said, "aside" in said) == (True, True, False), said
    (small_disk.root / "filler").unlink()
    assert small_disk("gate", "g")[0] == 0
    assert (small_disk.root / ".gatelab/.gitignore").read_text() == "*\n"


@pytest.mark.parametrize("has_run", [False, True])
def test_a_read_only_lab_is_refused_untouched(replay, has_run):
    if has_run:
        replay("run")
    before = sorted(replay.root.rglob("*"))
    read_only = Mounted(replay, 'mount --bind -o ro "$1" "$1"')
    try:
        for command in ("run", "jobs"):
            status, said = read_only(command)
            assert (status, "read-only" in said, "aside" in said) == (2, True, False), said
    finally:
        read_only.holder.communicate()
    assert sorted(replay.root.rglob("*")) == before


def test_a_lock_that_cannot_be_written_stops_the_run_before_anything_is_asked(lab, endpoint):
    probes(lab, 2, endpoint.model(), ALL_MATCH)
    lab("check")
    lab.root.chmod(0o555)
    # As a plain user, whom permissions bind.
    command = [program("unshare"), "--map-user=1000", GATELAB, "-C", lab.root, "run"]
    status, said = ended(subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True))
    lab.root.chmod(0o755)
    assert (status, f"{lab.root}/gates.lock was refused: it is read-only" in said) == (2, True), said
    assert (endpoint.requests, lab.jobs()) == ([], [])


@pytest.mark.parametrize("fault", [KeyboardInterrupt, OSError(28, "No space left on device")])
def test_verdicts_reach_the_lock_though_the_command_that_closed_the_run_did_not_end(replay, fault):
    replay("run", "--detach")
    with mock.patch.object(workspace, "record_results", side_effect=fault):
        assert replay("wait", status=None).status != 0
    replay("wait")
    assert json.loads((replay.root / "gates.lock").read_text())["gates"]["v85"]["verdicts"]["tuned"] == "fail"


def test_wait_finishes_a_run_whose_ledger_another_command_has_moved(lab, endpoint):
    go_on, lost = threading.Event(), [unlike(0)]

    def script(body):
        if body["model"] == "slow":
            go_on.wait(60)
        return (503, {}, {}) if any(text in last_text(body) for text in lost) else last_text(body).split()[1]

    endpoint.script = script
    ledger = '[labels.l]\ndata = "rows:train"\nchoice = "mode"\nsources = ["a", "b"]'
    decision_lab(lab, *(endpoint.model(name, "retries = 0") for name in ("a", "b", "slow")), ledger)
    lab.edit('"words"\ndata = "rows:train"', '"words"\ndata = "l"')
    lab.edit('["t"]', '["t", "slow"]')
    lab("gate", "g", "--detach")
    eventually(lambda: [job["name"] for job in lab.jobs() if job["state"] != "done"] == ["slow"], 90)
    lost.clear()
    lab("label", "l")
    following = lab.start("wait", text=True)
    while "(ask slow): running" not in (line := following.stderr.readline()):
        assert line
    go_on.set()
    assert ended(following)[0] == 0
    assert [job["kind"] for job in lab.jobs()].count("train") == 2
    assert not lab("scorecard", "g", "--json").json["provisional"]


def test_a_lab_that_moves_under_its_jobs_goes_on_in_its_new_place(lab, endpoint, tiny_gguf, monkeypatch):
    shutil.copy(tiny_gguf, lab.root / "m.gguf")
    hosted = endpoint.model(extra='concurrency = 1\nkey_env = "SOME_KEY"')
    judged = '[suites.j]\nkind = "keyed"\ndata = "rows"\njudge = "m"\nreasoning = false'
    probes(lab, 8, hosted, server("m", "m.gguf"), judged, gate(["hosted"], ["s.match >= 100%"], suites=["s", "j"]))
    go_on, old = held_after(endpoint, 3), lab.root
    monkeypatch.setenv("SOME_KEY", "secret")
    following = lab.start("gate", "g", text=True)
    monkeypatch.delenv("SOME_KEY")
    eventually(lambda: len(endpoint.requests) == 4)
    lab.move()
    status, said = ended(following)
    assert (status, f"{old} was moved or deleted" in said) == (2, True), said
    eventually(lambda: len(endpoint.requests) == 5)  # with no command to prompt it
    go_on.set()
    lab("wait")
    assert (lab.card()["candidates"]["hosted"]["verdict"], times_asked(endpoint)) == ("pass", {1: 7, 2: 1})
    assert ([job["state"] for job in lab.jobs()], old.exists()) == (["done", "done"], False)


@pytest.mark.parametrize("what", [".", ".gatelab"])
def test_deleting_a_lab_ends_its_jobs(lab, endpoint, what):
    probes(lab, 8, endpoint.model(extra="concurrency = 1"), ALL_MATCH)
    go_on = held_after(endpoint, 0)
    lab("run", "--detach")
    eventually(lambda: endpoint.requests)
    running = lab.processes()
    with lab.at_a_standstill():
        shutil.rmtree(lab.root / what)
    eventually(lambda: not any(each.is_running() and each.status() != "zombie" for each in running))
    go_on.set()
    assert len(endpoint.requests) == 1


def test_a_moved_lab_keeps_its_results_its_corpus_and_what_it_promoted(lab, endpoint):
    (lab.root / "notes").mkdir()
    lab.write("notes/one.md", "The office opens at nine.")
    corpus = f'[corpora.notes]\npath = "notes"\nembedder = "{MINILM}"'
    informed = '[candidates.informed]\nkind = "prompted"\nmodel = "hosted"\nretrieve = "notes"'
    decision_lab(
        lab, endpoint.model(), corpus, informed, gate(["informed"], ["s.accuracy >= 0%"]).replace(".g]", ".h]")
    )
    lab("run")
    for promoted in (["g", "t"], ["h", "informed"]):
        lab("promote", *promoted, "--override", "the first")
    cards, asked = [lab("scorecard", name, "--json").json for name in "gh"], len(endpoint.requests)
    lab.move()
    assert [lab("scorecard", name, "--json").json for name in "gh"] == cards
    assert (lab("run", "--detach", "--json").json["jobs"], len(endpoint.requests)) == ([], asked)
    assert lab("ask", "g", "action now", "--json").json[0]["answer"] == "action"
    lab("ask", "h", "When does it open?")
    assert "opens at nine" in json.dumps(endpoint.requests[-1])


def test_a_promoted_server_finds_the_files_of_its_flags_in_a_moved_lab(lab, tiny_gguf):
    lab.write("chat.jinja", "{% for message in messages %}{{ message.content }}{% endfor %}")
    flags = 'flags = "--threads 1 --chat-template-file chat.jinja"'
    probes(lab, 1, server("m", tiny_gguf, flags), gate(["m"], ["s.match >= 0%"]))
    lab("run")
    lab("promote", "g", "m", "--override", "the first")
    lab.move()
    lab("ask", "g", "Hello", status=None)
    assert {job["state"] for job in lab.jobs()} == {"done"}


def test_a_database_with_a_damaged_page_is_named_and_starting_again_keeps_the_record(lab):
    decision_lab(lab)
    lab("run")
    lab("promote", "g", "t", "--override", "the first")
    eventually(lambda: not lab.processes())
    path, lock = lab.root / ".gatelab/lab.db", (lab.root / "gates.lock").read_text()
    with contextlib.closing(sqlite3.connect(path)) as db:
        db.execute("pragma wal_checkpoint(truncate)")
        ((page,),) = db.execute("select rootpage from sqlite_master where name = 'answers'")
    subprocess.run(["dd", "if=/dev/zero", f"of={path}", "bs=4096", "count=1", f"seek={page - 1}", "conv=notrunc"])
    for command in (["run"], ["scorecard", "g"], ["check"]):
        assert "is damaged: database disk image is malformed. Restore it, or move" in lab.refused(*command)
    assert (lab.root / "gates.lock").read_text() == lock
    for file in path.parent.glob("lab.db*"):
        file.rename(lab.root / file.name)
    assert (lab.card()["in_service"], [job["kind"] for job in lab.jobs()]) == ("t", ["ask"])


def test_a_damaged_decision_is_never_scored_and_is_made_again(lab):
    decision_lab(lab)
    figures = lab.card()["candidates"]["t"]["metrics"]["s.accuracy"]
    (weights,) = lab.root.glob(".gatelab/artifacts/*/*/words.safetensors")
    whole = weights.read_bytes()
    commands = ["run"], ["scorecard", "g"], ["ask", "t", "text"], ["export", "t", lab.root / "out"]
    for damage, command in product((flip_a_byte, lambda file: file.write_bytes(b""), Path.unlink), commands):
        weights.write_bytes(whole)
        damage(weights)
        assert f"{weights} is damaged or missing. Restore it, or delete {weights.parents[1]}" in lab.refused(*command)
    shutil.rmtree(weights.parents[1])
    assert lab.card()["candidates"]["t"]["metrics"]["s.accuracy"] == figures


def test_a_damaged_copy_of_what_is_in_service_is_refused(lab):
    decision_lab(lab)
    lab("run")
    lab("promote", "g", "t", "--override", "the first")
    flip_a_byte(next(lab.root.glob(".gatelab/artifacts/service-*/t/*/words.safetensors")))
    assert "has changed since it was promoted" in lab("ask", "g", "text", status=4).err


def test_a_damaged_lora_or_converted_file_is_never_loaded(lab, tiny, tiny_gguf):
    lab.table("rows.csv", [{"input": unlike(n), "target": "yes"} for n in range(2)])
    lora = '[train.t]\nkind = "lora"\nbase = "base"\ndata = "rows"\nepochs = 1'
    base = f'[models.base]\nbackend = "transformers"\nweights = "{tiny}"'
    lab.declare(ROWS, base, lora, server("m", tiny_gguf, 'quantize = "Q8_0"'))
    lab("train", "t")
    lab("ask", "m", "Hello", status=None)
    for name, pattern in (("t", "adapter_model.safetensors"), ("m", "model.gguf")):
        (file,) = lab.root.glob(f".gatelab/artifacts/*/{pattern}")
        flip_a_byte(file)
        for command in (
            ["ask", name, "Again"],
            ["export", name, lab.root / "out"],
            ["serve", name, "--port", free_port()],
        ):
            refused = lab(*command, status=None)
            assert (refused.status in (2, 4), f"{file} is damaged" in refused.err) == (True, True), refused
    shutil.rmtree(file.parent)
    lab("export", "m", lab.root / "out")


@pytest.mark.parametrize("damage", [lambda text: text[:-9], lambda text: text.replace('"probe 1"', '"probe 7"')])
def test_a_damaged_snapshot_gives_no_scorecard_and_the_next_run_mends_it(lab, endpoint, damage):
    probes(lab, 3, endpoint.model(), ALL_MATCH)
    endpoint.script = last_text
    lab("run")
    (snapshot,) = lab.root.glob(".gatelab/snapshots/*")
    snapshot.write_text(damage(snapshot.read_text()))
    assert f"{snapshot} is missing or damaged" in lab.refused("scorecard", "g")
    lab("run")
    assert (lab("scorecard", "g", "--json").json["candidates"]["hosted"]["verdict"], len(endpoint.requests)) == (
        "pass",
        3,
    )


def test_queued_jobs_use_the_rows_prompt_and_code_that_were_submitted(lab, endpoint):
    lab.write("voice.md", "As submitted.")
    lab.write("own.py", "def decide(text): return 'exact'")
    voiced = '[candidates.voiced]\nkind = "prompted"\nmodel = "hosted"\nsystem = "voice.md"'
    decision_lab(lab, endpoint.model(), voiced, '[candidates.own]\nkind = "python"\nfunction = "own.py:decide"')
    lab.edit('["t"]', '["t", "voiced", "own"]')
    lab("pause")
    lab("run", "--detach")
    lab.edit("submitted", "edited", "voice.md")
    lab.edit("'exact'", "None", "own.py")
    lab.edit(",open,", ",action,", "rows.csv")
    lab("resume")
    lab("wait")
    found = lab("scorecard", "g", "--json").json["candidates"]
    accuracies = {name: round(entry["metrics"]["s.accuracy"]["value"], 2) for name, entry in found.items()}
    assert (accuracies, "edited" in json.dumps(endpoint.requests)) == ({"t": 1, "voiced": 0.33, "own": 0.33}, False)
    assert "--amend" in lab.refused("gate", "g")


def test_weights_or_documents_that_change_under_a_queued_job_stop_it(lab, tiny_gguf):
    weights = Path(shutil.copy(tiny_gguf, lab.root / "m.gguf"))
    lab.write("note.md", "As submitted.")
    corpus = f'[corpora.notes]\npath = "note.md"\nembedder = "{MINILM}"'
    probes(lab, 2, server("m", "m.gguf"), corpus, gate(["m"], ["s.match >= 0%"]))
    lab("pause")
    lab("run", "--detach")
    flip_a_byte(weights)
    lab.write("note.md", "As edited.")
    lab("resume")
    lab("wait", status=4)
    assert ["changed after this job was queued. Run the command again" in job["error"] for job in lab.jobs()] == [
        True
    ] * 2
