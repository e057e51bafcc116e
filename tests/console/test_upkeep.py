"""Completion in real shells, and the worker's systemd unit."""

import os
import shlex
import subprocess
import time
from pathlib import Path

import pytest

from real import program
from support import GATELAB, Lab, eventually, gate, probes

# Each loads the script as the manual says, and prints what Tab offers after `gatelab -C LAB gate v`.
TAB = {
    "bash": 'eval "$(gatelab completion bash)"; COMP_WORDS=(gatelab -C lab gate v); COMP_CWORD=4; '
    '_gatelab_completion gatelab; printf "%s\\n" "${COMPREPLY[@]}"',
    "zsh": 'compdef() { : }; compadd() { print -l ${(P)@[-1]} }; eval "$(gatelab completion zsh)"; '
    "words=(gatelab -C lab gate v); CURRENT=5; _gatelab_completion",
    "fish": "gatelab completion fish | source; complete --do-complete 'gatelab -C lab gate v'",
}


@pytest.mark.long
@pytest.mark.parametrize("shell", TAB)
def test_a_shell_completes_the_labs_names(replay, shell, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(GATELAB).parent}:{os.environ['PATH']}")
    monkeypatch.setenv("XDG_DATA_HOME", str(replay.root / "data"))

    def offered():
        ran = subprocess.run([program(shell), "-c", TAB[shell]], cwd=replay.root.parent, capture_output=True, text=True)
        assert "Traceback" not in ran.stderr
        return ran.stdout.split()

    gates = [line[7:-1] for line in (replay.root / "lab.toml").read_text().splitlines() if line.startswith("[gates.v")]
    assert sorted(offered()) == sorted(gates) != []
    replay.write("lab.toml", "[broken")
    assert offered() == []


@pytest.mark.long
def test_systemd_accepts_the_unit_whatever_the_folder_is_called(tmp_path, monkeypatch):
    lab = Lab(tmp_path / 'my "lab" 100% $HOME \\')
    lab.declare("")
    (unit := tmp_path / "gatelab.service").write_text(lab("worker", "--unit").out)
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(tmp_path))
    command = [program("systemd-analyze"), "--user", "verify", unit]
    verified = subprocess.run(command, capture_output=True, text=True)
    assert (verified.returncode, unit.name in verified.stderr) == (0, False), verified.stderr


@pytest.mark.long
def test_the_units_command_resumes_work_and_keeps_a_worker_until_it_is_stopped(lab, endpoint):
    probes(lab, 1, endpoint.model(), gate(["hosted"], ["s.match >= 0%"]))
    lab("pause")
    lab("run", "--detach")
    lab.kill()
    (lab.root / ".gatelab/locks/paused").unlink()
    line = next(line for line in lab("worker", "--unit").out.splitlines() if line.startswith("ExecStart="))
    resident = subprocess.Popen(shlex.split(line.removeprefix("ExecStart=")), cwd="/")
    try:
        eventually(lambda: endpoint.requests)
        lab("wait")
        (worker,) = lab.processes("queue.worker")
        time.sleep(5)  # by itself it leaves after three
        assert ([worker], worker.ppid()) == (lab.processes("queue.worker"), resident.pid)
        worker.kill()
        eventually(lambda: set(lab.processes("queue.worker")) - {worker})
    finally:
        resident.terminate()
        resident.wait()
    eventually(lambda: not lab.processes("queue.worker"))
