import threading
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import pytest

from gatelab.store.flocks import locked
from real import program, server
from support import eventually, gate, probes

COMMANDS = '[evict.own]\nstop = "echo stop >> events"\nrestore = "test ! -e jammed && echo restore >> events"\n'


def with_jobs(lab, weights, evict, script=""):
    """Two jobs on the card, whose server first runs a script."""
    lab.write("server", f'#!/bin/sh\necho start >> events\n{script}\nexec {program("llama-server")} "$@"\n')
    (lab.root / "server").chmod(0o755)
    models = [server(name, weights, f'program = "server"\ncontext = {size}') for name, size in (("a", 256), ("b", 512))]
    probes(lab, 1, *models, evict, gate(["a", "b"], ["s.match >= 0%"]))


def events(lab):
    return (lab.root / "events").read_text().split() if (lab.root / "events").exists() else []


@pytest.mark.parametrize(("script", "status"), [("", 0), ("exit 1", 4)])
def test_commands_evict_before_the_first_job_and_restore_after_the_last(lab, tiny_gguf, script, status):
    with_jobs(lab, tiny_gguf, COMMANDS, script)
    lab("run", status=status)
    assert events(lab) == ["stop", "start", "start", "restore"]


def test_nothing_is_evicted_for_a_job_that_needs_no_card(lab, endpoint):
    probes(lab, 1, endpoint.model(), COMMANDS, gate(["hosted"], ["s.match >= 0%"]))
    lab("run")
    assert events(lab) == []


def test_a_restore_that_fails_is_reported_and_tried_again(lab, tiny_gguf):
    with_jobs(lab, tiny_gguf, COMMANDS, "touch jammed; exit 1")
    assert "Could not restore" in lab("run", status=4).err
    (lab.root / "jammed").unlink()
    eventually(lambda: lab("jobs").err == "")
    assert (events(lab)[-1], events(lab).count("restore")) == ("restore", 1)


def test_commands_and_cancel_work_while_a_job_is_evicting(lab, tiny_gguf):
    with_jobs(
        lab, tiny_gguf, COMMANDS.replace("stop >> events", "stop >> events; until test -e gone; do sleep 0.1; done")
    )
    jobs = lab("run", "--detach", "--json").json["jobs"]
    eventually(lambda: events(lab) == ["stop"])
    try:
        for command in (["jobs"], ["cancel", *jobs]):
            assert lab.start(*command).wait(60) == 0
    finally:
        (lab.root / "gone").touch()
    eventually(lambda: events(lab) == ["stop", "restore"])
    assert [job["state"] for job in lab.jobs()] == ["cancelled"] * 2


@pytest.mark.long
def test_a_restore_that_hangs_holds_up_no_command_and_is_not_cut_short(lab, tiny_gguf):
    with_jobs(lab, tiny_gguf, COMMANDS.replace("test ! -e jammed", "until test -e reachable; do sleep 0.1; done"))
    try:
        assert "Still restoring" in lab("run").err
        with mock.patch("time.sleep", side_effect=AssertionError("it waited again")):
            assert "Still restoring" in lab("jobs").err
    finally:
        (lab.root / "reachable").touch()
    eventually(lambda: lab("jobs").err == "")
    assert events(lab) == ["stop", "start", "start", "restore"]


def test_a_crash_of_everything_is_mended_from_outside_the_lab(lab, tiny_gguf):
    with_jobs(lab, tiny_gguf, COMMANDS, "sleep 600")
    lab("run", "--detach")
    eventually(lambda: events(lab) == ["stop", "start"])
    assert len(lab("doctor", "--json").json["evicted"]) == 1
    lab.kill("gatelab.jobs")
    eventually(lambda: lab("doctor", "--json").json["evicted"] == [])
    assert (events(lab), lab.processes("sleep")) == (["stop", "start", "restore"], [])


def test_nothing_is_restored_while_killed_work_is_still_dying(lab, tiny_gguf):
    """Work that frees much memory holds its locks for a while after the kill, as this test does here."""
    with_jobs(lab, tiny_gguf, COMMANDS, "sleep 600")
    lab("run", "--detach")
    eventually(lambda: events(lab) == ["stop", "start"])
    [work] = {process for process in lab.processes("gatelab.jobs") if "GATELAB_JOB" in process.environ()}
    locks = [file.path for file in work.open_files() if "subject-" in file.path or "launches" in file.path]
    eventually(lambda: not lab.kill("gatelab.jobs"))
    with ExitStack() as held:
        for path in locks:
            held.enter_context(locked(Path(path)))
        assert (len(lab("doctor", "--json").json["evicted"]), events(lab)) == (1, ["stop", "start"])
    eventually(lambda: lab("doctor", "--json").json["evicted"] == [])
    assert (events(lab), lab.processes("sleep")) == (["stop", "start", "restore"], [])


@pytest.mark.long
def test_kubernetes_workloads_come_back_after_success_cancel_and_a_crash(
    lab, tiny_gguf, cluster, monkeypatch, tmp_path
):
    monkeypatch.setenv("KUBECACHEDIR", str(tmp_path / "kube-cache"))
    cluster.add_workloads()
    evict = f'[evict.k3s]\nworkloads = ["deployment/chat", "pod/lone"]\nkubeconfig = "{cluster.config}"\n'
    script = f"kubectl --kubeconfig={cluster.config} get pods -oname | wc -l >> events; test ! -e hold || sleep 600"
    with_jobs(lab, tiny_gguf, evict, script)

    (lab.root / "hold").touch()
    for end in ("cancel", "crash"):
        (lab.root / "events").unlink(missing_ok=True)
        jobs = lab("run", "--detach", "--json").json["jobs"]
        eventually(lambda: events(lab) == ["start", "0"])
        assert (cluster.get("deployment/chat")["spec"]["replicas"], cluster.get("pod/lone")) == (0, None)
        if end == "cancel":
            lab("cancel", *jobs)
        else:
            lab.kill("gatelab.jobs")
            eventually(lambda: lab("doctor", "--json").json["evicted"] == [])
        assert cluster.has_its_workloads()

    (lab.root / "hold").unlink()
    lab("wait")
    assert (events(lab)[2:], cluster.has_its_workloads()) == (["start", "0", "start", "0"], True)

    lab.edit('"pod/lone"', '"pod/absent"')
    assert "has no pod/absent" in lab("ask", "a", "Hello", status=4).err
    assert cluster.has_its_workloads()


@pytest.mark.long
def test_a_worker_that_stays_restores_while_its_jobs_wait_for_a_key(lab, tiny_gguf, endpoint, monkeypatch):
    """As under systemd after a restart. The judge needs the card, once the endpoint has answered."""
    go_on = threading.Event()
    endpoint.script = lambda body: go_on.wait(60) and "exact"
    models = server("a", tiny_gguf), server("b", tiny_gguf, "context = 512"), endpoint.model(extra='key_env = "KEY"')
    judged = '[suites.j]\nkind = "keyed"\ndata = "rows"\njudge = "b"\nreasoning = false'
    gates = gate(["a"], ["s.match >= 0%"]), gate(["hosted"], ["j.match >= 0%"], suites=["j"]).replace(".g]", ".h]")
    probes(lab, 1, *models, judged, COMMANDS, *gates)
    monkeypatch.setenv("KEY", "secret")
    lab("run", "--detach")
    monkeypatch.delenv("KEY")
    eventually(lambda: events(lab) == ["stop"] and endpoint.requests)
    eventually(lambda: not lab.kill("gatelab.jobs"))
    go_on.set()
    lab.start("worker")
    eventually(lambda: events(lab)[-1] == "restore")
    assert any("KEY" in (job["waiting"] or "") for job in lab.jobs())
