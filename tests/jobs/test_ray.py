"""Training on a real Ray cluster of a head and two workers.

Ray looks for cloud metadata, so it runs only where there is no network but loopback: see `just test-ray`.
"""

import os
import secrets
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest

from gatelab.backends.servers.starting import free_port
from real import require
from support import ROOT, Lab, eventually, unlike
from variation import SWEEP, declare

RAY = Path(sys.executable).with_name("ray")
QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_health_check_period_ms": "500", "RAY_health_check_initial_delay_ms": "0"}


class Cluster:
    def __init__(self, hidden):
        self.nodes, self._hidden, self._port = [], hidden, free_port()
        self.folder, client = tempfile.TemporaryDirectory(dir="/tmp"), free_port()
        self.table = f'[ray]\naddress = "ray://127.0.0.1:{client}"\n'
        head = f"--head --port={self._port} --ray-client-server-port={client} --temp-dir={self.folder.name}"
        self._start(f"{head} --num-cpus=0 --include-dashboard=false --disable-usage-stats")
        eventually(lambda: listens(client), 90)

    def add_worker(self):
        return self._start(f"--address=127.0.0.1:{self._port} --num-cpus=1")

    def _start(self, flags):
        """A node sees neither the lab nor gatelab's code."""
        hiding = "".join(f"mount -t tmpfs none {folder} && " for folder in self._hidden)
        command = (
            f"{hiding} exec {RAY} start --block --node-ip-address=127.0.0.1 --object-store-memory=200000000 {flags}"
        )
        environment = os.environ | QUIET | {"TMPDIR": self.folder.name}
        self.nodes.append(
            subprocess.Popen(
                ["unshare", "--mount", "sh", "-c", command], env=environment, cwd="/", stdout=subprocess.DEVNULL
            )
        )
        return self.nodes[-1]

    def runners(self):
        found = (
            child for node in self.nodes if node.poll() is None for child in psutil.Process(node.pid).children(True)
        )
        return [child for child in found if child.is_running() and child.name().startswith("ray::Runner")]

    def lose(self, node):
        with suppress(psutil.NoSuchProcess):
            for process in [psutil.Process(node.pid), *psutil.Process(node.pid).children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        node.wait()


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture
def cluster(lab, monkeypatch):
    if {name for name, facts in psutil.net_if_stats().items() if facts.isup} != {"lo"}:
        pytest.fail("Ray is tested only where loopback is the only network. Run `just test-ray`.")
    monkeypatch.setenv("RAY_AUTH_MODE", "token")
    monkeypatch.setenv("RAY_AUTH_TOKEN", secrets.token_hex(32))
    made = Cluster([lab.root, ROOT / "backends", ROOT / "store"])
    yield made
    for node in made.nodes:
        made.lose(node)
    made.folder.cleanup()


def figures(found):
    cards = found["gates"]["g"]["candidates"]
    del cards["t"]["metrics"]["s.latency_p95"]
    return found["train"]["t"]["sweep"], cards


@pytest.mark.ray
@pytest.mark.timeout(900)
def test_a_sweep_gives_the_local_scorecard_though_a_node_is_lost(lab, cluster, tmp_path):
    declare(local := Lab(tmp_path / "local"), SWEEP)
    declare(lab, SWEEP, cluster.table)
    doomed = cluster.add_worker()
    lab("run", "--detach")
    eventually(cluster.runners, 240)
    cluster.lose(doomed)
    cluster.add_worker()
    assert figures(lab("run", "--json").json) == figures(local("run", "--json").json)
    logs = "".join(lab("logs", job["id"]).out for job in lab.jobs() if job["kind"] == "train")
    assert "on the cluster is gone" in logs
    assert {job["state"] for job in lab.jobs()} == {"done"}
    held = b"".join(file.read_bytes() for file in Path(cluster.folder.name).rglob("*") if file.is_file())
    assert unlike(68).encode() not in held  # a sealed row


@pytest.mark.ray
@pytest.mark.timeout(900)
def test_a_cancelled_lora_frees_its_node_and_a_retry_resumes(lab, cluster):
    import transformers

    declare(lab, "", cluster.table)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=64, **sizes)).save_pretrained(lab.root / "lm")
    transformers.AutoTokenizer.from_pretrained(lab.root / "encoder", eos_token="[SEP]").save_pretrained(lab.root / "lm")
    lab.edit('kind = "encoder"\nbase = "encoder"', 'kind = "lora"\nbase = "lm"\nepochs = 40\nbatch_size = 1')
    lab.edit('"rows:train"\nchoice = "mode"', '"rows:train"')
    cluster.add_worker()
    lab("train", "t", "--detach")
    eventually(lambda: list(lab.root.glob(".gatelab/artifacts/*/checkpoint.safetensors")), 240)
    eventually(lambda: "loss" in lab("jobs").out)
    lab("cancel", 1)
    eventually(lambda: not cluster.runners(), 10)
    lab("retry", 1)
    lab("wait")
    assert "Resuming after step" in lab("logs", 1).out
    assert len(lab("train", "t", "--json").json["lora"]["losses"]) == 40 * 45


def test_an_unreachable_cluster_is_a_clear_error_and_loses_no_job(lab):
    require(find_spec("ray"), "ray")
    declare(lab, "", f'[ray]\naddress = "ray://127.0.0.1:{free_port()}"\n')
    lab.edit('kind = "encoder"\nbase = "encoder"', 'kind = "words"')
    assert "cannot be used: [Errno 111] Connection refused" in lab("run", status=4).err
    assert [job["state"] for job in lab.jobs()] == ["failed", "cancelled"]
    lab.write("lab.toml", (lab.root / "lab.toml").read_text().partition("[ray]")[0])
    lab("gate", "g")
