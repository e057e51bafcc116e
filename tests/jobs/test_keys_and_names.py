"""Keys reach only the programs that need them, and a folder's name is only ever a name."""

import contextlib
import shutil
import sys
import threading

import psutil
import pytest

from gatelab.backends.servers.starting import free_port
from real import chat, server
from support import MODE, MODES, ROWS, Lab, choice_suite, gate, unlike

pytestmark = pytest.mark.long
CANARY = "canary-5ec2e7"


@contextlib.contextmanager
def command_lines():
    """Collect those of this process's descendants. A worker stays one, as it was started from here."""
    seen, stop = set(), threading.Event()

    def watch():
        while not stop.wait(0.02):
            for process in psutil.Process().children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    seen.add(" ".join(process.cmdline()))

    (watcher := threading.Thread(target=watch)).start()
    try:
        yield seen
    finally:
        stop.set()
        watcher.join()


@pytest.fixture
def lab(tmp_path):
    made = Lab(tmp_path / '-a b\'s "lab" $(touch ran) `touch ran`; *?[x] #%20 {y},z=é')
    yield made
    made("stop")
    made.kill()


def test_a_whole_lab_in_an_odd_folder_runs_nothing_of_its_name_and_keeps_no_key(
    lab, endpoint, tiny_gguf, podman, monkeypatch, tmp_path
):
    for name in ("SOME_KEY", "HF_TOKEN", "PASSED_TOKEN"):
        monkeypatch.setenv(name, f"{CANARY}-{name}")
    # It is passed on to steps in containers, whose pip finds all that it needs installed and so asks no index.
    monkeypatch.setenv("PIP_INDEX_URL", endpoint.url.replace("//", f"//me:{CANARY}@"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    shutil.copy(tiny_gguf, lab.root / "$(touch ran) m.gguf")
    rows = [{"input": f"$(touch ran) {unlike(n)}", "target": MODES[n % 3], "split": "ab"[n % 2]} for n in range(6)]
    lab.table("rows.csv", rows)
    boxed = f'engine = "podman"\nimage = "{podman.image("any")}"\ncontainer_flags = "--env PASSED_TOKEN"'
    training = 'kind = "words"\ndata = "rows:a"\nchoice = "mode"'
    lab.declare(
        ROWS + 'held_out = ["b"]',
        MODE,
        endpoint.model("by_name", 'key_env = "SOME_KEY"'),
        endpoint.model("by_command", 'key_command = "printenv HF_TOKEN"'),
        server("local", "$(touch ran) m.gguf", 'quantize = "Q8_0"'),
        server("boxed", "$(touch ran) m.gguf", boxed),
        f'[train.beside]\n{training}\npython = "{sys.executable}"',
        f'[train.inside]\n{training}\npython = "{sys.executable}"\n{boxed}',
        '[evict.own]\nstop = "touch evicted"\nrestore = "mv evicted restored"',
        choice_suite("rows:b", extra="orders = 1"),
        gate(["by_name", "by_command", "local", "boxed", "beside", "inside"], ["s.coverage >= 100%"]),
    )
    with command_lines() as seen:
        said = [lab("run"), lab("promote", "g", "by_name", "--override", "a test")]
        said += [lab("serve", "g", "--port", port := free_port()), lab("doctor", "--json")]
        chat(port, "Hello")
        said += [lab("export", name, lab.root / f"out-{name}") for name in ("g", "by_name", "by_command", "boxed")]
        said += [lab("scorecard", "g", "--format", form) for form in ("md", "json", "junit")]
    assert set(endpoint.keys) == {f"Bearer {CANARY}-SOME_KEY", f"Bearer {CANARY}-HF_TOKEN"}
    for program in ("steps.work", "serving.answerer", "elsewhere.inside", "llama-server", "podman start"):
        assert any(program in line for line in seen), program
    assert [text for text in (*seen, *map(repr, said)) if CANARY in text] == []
    kept = [
        file
        for folder in (lab.root, tmp_path / "machine", tmp_path / "cache")
        for file in folder.rglob("*")
        if file.is_file()
    ]
    assert [file for file in kept if CANARY.encode() in file.read_bytes()] == []
    assert (list(tmp_path.rglob("ran")), (lab.root / "restored").exists()) == ([], True)


def test_a_key_among_a_clusters_variables_is_refused(lab):
    lab.declare(f'[ray]\naddress = "ray://127.0.0.1:1"\nruntime_env = {{ env_vars = {{ HF_TOKEN = "{CANARY}" }} }}')
    error = lab.refused("check")
    assert ("HF_TOKEN would be stored" in error, CANARY in error) == (True, False)
