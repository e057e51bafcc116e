"""A lab that any release left opens whole. `releases/make.py` saves one."""

import json
import re
import tarfile
from importlib.metadata import version

import pytest

from support import ROOT

# A release may word these anew, or count more of the work into the cost.
MAY_CHANGE = {"limitations", "grounds", "reasons", "cost"}


def require_all_of(then, now, where):
    """A release may say more than an earlier one did."""
    if isinstance(then, dict):
        assert then.keys() <= now.keys(), where
        for key in then.keys() - MAY_CHANGE:
            require_all_of(then[key], now[key], f"{where}.{key}")
    elif isinstance(then, list):
        for number, pair in enumerate(zip(then, now, strict=True)):
            require_all_of(*pair, f"{where}[{number}]")
    else:
        assert now == (pytest.approx(then) if isinstance(then, float) else then), where


def test_this_release_has_a_saved_lab():
    assert (ROOT / f"tests/releases/{version('gatelab')}.tar.xz").exists()


@pytest.mark.long
@pytest.mark.parametrize("saved", sorted(ROOT.glob("tests/releases/*.tar.xz")), ids=lambda path: path.name)
def test_a_saved_lab_opens_with_nothing_stale_and_says_the_same(lab, saved):
    with tarfile.open(saved) as archive:
        archive.extractall(lab.root.parent, filter="data")
    # A promotion by 0.1.0 holds its lab's full path, so that lab is opened as if it had always been here.
    for kept in lab.root.glob(".gatelab/snapshots/service-*"):
        kept.write_text(re.sub(r'"/[^"]*/lab/', f'"{lab.root}/', kept.read_text()))
    lock, said = (json.loads((lab.root / name).read_text()) for name in ("gates.lock", "said.json"))
    lab("pause")  # its endpoint is long gone
    assert {step["state"] for step in lab("status", "--json").json} == {"fresh"}
    assert lab("check", "--json").json["calls"] == 0
    for command, then in said.items():
        require_all_of(then, lab(*command.split(), "--json").json, command)
    assert lab("run", "--detach", "--json").json["jobs"] == []
    lab("wait")
    require_all_of(lock, json.loads((lab.root / "gates.lock").read_text()), "gates.lock")
    assert all(lab("logs", job["id"]).out for job in said["jobs"])

    lab("resume")
    for name in ("g", "tuned"):  # what is in service, and the training's own result
        assert lab("ask", name, "Order one more anvil for Monday.", "--json").json[0]["answer"] == "action"
