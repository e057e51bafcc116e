import os
import shutil
from pathlib import Path

import pytest

from support import ROOT, Endpoint, Lab

pytest_plugins = ["real"]

# Two tests run at once, and torch's threads spin when they share cores.
os.environ["OMP_NUM_THREADS"] = "1"


def pytest_addoption(parser):
    parser.addoption("--kills", type=int, default=15, help="How many kills the soak makes.")
    parser.addoption("--seed", type=int, default=0, help="Seeds the soak's choices.")


@pytest.fixture(autouse=True)
def own_machine_state(tmp_path, monkeypatch):
    monkeypatch.setenv("GATELAB_HOME", str(tmp_path / "machine"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    # No test may reach this machine's own Docker or cluster.
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/no-docker")
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "no-cluster"))


@pytest.fixture
def lab(tmp_path):
    made = Lab(tmp_path / "lab")
    yield made
    made.kill()


@pytest.fixture
def replay(lab):
    shutil.copytree(ROOT / "tests/replay", lab.root, dirs_exist_ok=True)
    return lab


@pytest.fixture
def endpoint():
    made = Endpoint()
    yield made
    made.close()


@pytest.fixture
def public_data():
    if not os.environ.get("GATELAB_DATA"):
        pytest.skip("GATELAB_DATA does not name the folder of public data sets")
    return Path(os.environ["GATELAB_DATA"])


@pytest.fixture
def two_threads():
    import torch

    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)
