"""Jobs that start servers, as processes and in containers, and what is left when those die."""

import json
import shutil
from contextlib import closing
from unittest import mock

import gguf
import pytest

from gatelab.backends.conversion.plan import Prepared
from gatelab.backends.machine.weights import Weights
from gatelab.backends.models import Server
from gatelab.backends.protocol import Frame, Request
from gatelab.backends.servers.runtimes import Runtime
from gatelab.jobs.api.standalone import Exported
from gatelab.store.lab.models import ServerModel
from gatelab.store.records import Option
from real import program, server
from support import MODE, MODES, ROWS, choice_suite, eventually, gate, probes, unlike

GATE = gate(["m"], ["s.match >= 0%"])
STUCK = 'echo "the first line"; trap "echo asked to stop; exit 7" TERM; sleep 600 & wait'


def in_container(lab, weights, images, extra=""):
    probes(lab, 2, server("m", weights, f'engine = "podman"\nimage = {json.dumps(images)}\n{extra}'), GATE)


def evidence(lab):
    return [json.loads(path.read_text()) for path in sorted((lab.root / ".gatelab/logs").glob("*.json"))]


def test_prompts_on_one_model_share_one_start_and_an_export_starts_its_own(lab, tiny_gguf, tmp_path):
    lab.table("rows.csv", [{"input": f"row {n}", "target": MODES[n % 3]} for n in range(3)])
    lab.write("voice.md", "Be brief.")
    voiced = '[candidates.voiced]\nkind = "prompted"\nmodel = "m"\nsystem = "voice.md"'
    lab.declare(
        ROWS, MODE, server("m", tiny_gguf), voiced, choice_suite(), gate(["m", "voiced"], ["s.coverage >= 100%"])
    )
    card = lab.card()
    assert [entry["verdict"] for entry in card["candidates"].values()] == ["pass", "pass"]
    assert "on llama-server b" in card["provenance"]["weights"]["m"]
    assert (len(lab.jobs()), lab("logs").out.count("[gatelab] Starting"), lab.processes("llama-server")) == (1, 1, [])

    lab.card()
    lab.edit("--threads 1", "--threads 1 --flash-attn off")
    assert (len(lab.jobs()), lab("check", "--json").json["calls"]) == (1, 36)

    lab("export", "voiced", tmp_path / "out")
    with Exported(tmp_path / "out") as exported:
        assert exported.ask(["row 1"])[0].answer in MODES
    assert not list((tmp_path / "machine/launches").iterdir())


@pytest.mark.parametrize("options", [MODES, ["billing_address", "billing_refund", "cancellation"]])
def test_a_choice_that_ends_once_its_rest_is_forced_is_the_one_that_would_be_written(
    tiny_gguf, tmp_path, monkeypatch, options
):
    monkeypatch.setenv("GATELAB_LOG", str(tmp_path / "log"))
    spec = ServerModel(backend="llama-server", weights=str(tiny_gguf), flags=["--threads", "1"], concurrency=2)
    runtime = Runtime("", program("llama-server"))
    frames = [Frame(tuple(map(Option, order))) for order in (options, options[::-1])]
    requests = [Request(frame, f"{unlike(n)}\n{frame.names}") for n in range(4) for frame in frames]
    early, whole = {}, {}
    with closing(Server("m", Prepared(Weights(str(tiny_gguf), "", False)), spec, runtime).open()) as backend:
        backend.choose(requests, early.__setitem__)
        with mock.patch.object(backend, "stops_after", return_value=None):
            backend.choose(requests, whole.__setitem__)
    for index, reply in whole.items():
        assert early[index].text == reply.text in options
        assert early[index].probabilities == pytest.approx(reply.probabilities, abs=0.01)
    assert options != MODES or {reply.tokens_out for reply in early.values()} == {1}


@pytest.mark.parametrize(
    ("extra", "cut", "said"),
    [('flags = "--no-such-flag"', False, "has no flag --no-such-flag"), ("", True, "cut short or damaged")],
)
def test_a_failed_start_shows_its_cause_line_and_remedy(lab, tiny_gguf, extra, cut, said):
    (lab.root / "cut.gguf").write_bytes(tiny_gguf.read_bytes()[:-1000])
    probes(lab, 2, server("m", "cut.gguf" if cut else tiny_gguf, extra), GATE)
    error = lab("gate", "g", status=4).err
    assert said in error and "Log line: " in error and "Remedy: " in error


def test_a_server_that_dies_at_work_fails_the_job_and_loses_no_answer(lab, tiny_gguf):
    probes(lab, 300, server("m", tiny_gguf, "concurrency = 1"), GATE)
    lab("run", "--detach")
    eventually(lambda: lab.jobs()[0]["done"] > 1)
    lab.kill("llama-server")
    assert "The server of m died: It was killed from outside" in lab("wait", status=4).err
    assert 0 < lab("check", "--json").json["calls"] < 300


@pytest.mark.parametrize(
    ("table", "said"),
    [
        ('backend = "vllm"\nweights = "m.gguf"', "does not load GGUF"),
        ('backend = "vllm"\nweights = "TINY"\nquantize = "q4_k_m"', "does not load Q4_K_M"),
        ('backend = "vllm"\nweights = "TINY"\nprogram = "nowhere/vllm"', "neither a program nor a folder"),
        ('backend = "vllm"\nweights = "TINY"\nimage = "x"\ncontainer_flags = "--rm"', "takes its log with it"),
        ('backend = "vllm"\nweights = "TINY"\nflags = "--hf-token x"', "Set HF_TOKEN in your shell"),
        ('backend = "vllm"\nweights = "TINY"\nflags = "--host 0.0.0.0"', "leave out --host"),
        ('backend = "vllm"\nweights = "TINY"\nimage = "x"\nengine = "docker"', "needs a container engine"),
        ('backend = "llama-server"\nweights = "TINY"\nquantize = "Q4_KM"', "Did you mean"),
        ('backend = "llama-server"\nweights = "m.gguf"\nquantize = "NVFP4"', "not from a GGUF file"),
    ],
)
def test_what_cannot_be_served_is_refused_before_any_job(lab, tiny, table, said):
    lab.write("m.gguf", "GGUF")
    probes(lab, 2, "[models.m]\n" + table.replace("TINY", str(tiny)), GATE)
    assert said in lab.refused("run")


@pytest.mark.parametrize(
    "setting",
    [
        *(f'container_flags = "{flag}HF_TOKEN=hf_secret"' for flag in ("--env ", "--env=", "-e ", "-e", "-e=")),
        'env = { HF_TOKEN = "hf_secret" }',
    ],
)
def test_a_key_for_a_container_is_refused_with_the_way_to_pass_it(lab, setting):
    probes(lab, 2, f'[models.m]\nbackend = "vllm"\nweights = "w"\nimage = "x"\n{setting}', GATE)
    error = lab.refused("run")
    assert 'container_flags = "--env HF_TOKEN"' in error and "hf_secret" not in error


def test_a_key_passed_by_name_reaches_the_container_and_is_stored_nowhere(lab, tiny_gguf, podman, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "hf_secret")
    image = podman.image("counts", 'echo "its length is ${#MY_TOKEN}"; exit 1')
    in_container(lab, tiny_gguf, [image], 'container_flags = "--env MY_TOKEN --env MODE=a"')
    assert "its length is 9" in lab("gate", "g", status=4).err
    assert b"hf_secret" not in lab.stored_bytes()


def test_a_container_that_dies_at_once_leaves_its_log_and_a_diagnosis(lab, tiny_gguf, podman):
    script = "echo first line; echo \"unknown model architecture: 'gemma4'\" >&2; echo failed to load model; exit 3"
    image = podman.image("old", script)
    podman("create", "--name", "gatelab-of-a-stranger", image)
    in_container(lab, tiny_gguf, [image])
    error = lab("gate", "g", status=4).err
    assert "older than the architecture gemma4" in error and "Remedy: Upgrade" in error
    assert lab("logs").out.count("\nfirst line\n") == 1
    (saved,) = evidence(lab)
    assert (saved["exit_code"], saved["oom_killed"], saved["image"]) == (3, False, image)
    assert "sha256:" in saved["image_digest"] and "--rm" not in saved["command"] and "llama-server" in saved["command"]
    assert podman.containers() == ["gatelab-of-a-stranger"]


def test_an_engines_own_complaint_is_the_likeliest_line(lab, tiny_gguf, podman):
    in_container(lab, tiny_gguf, [podman.image("any")], 'container_flags = "--no-such-flag"')
    lab.write("signatures.toml", "[not yet closed")
    error = lab("gate", "g", status=4).err
    assert "Likeliest line: Error: unknown flag: --no-such-flag\n" in error and "is not valid TOML" in error


def test_images_are_tried_in_turn_and_what_worked_goes_first_next_time(lab, tiny_gguf, podman):
    old, new = podman.image("old", "echo Exec format error; exit 1"), podman.image("new")
    in_container(lab, tiny_gguf, [old, new])
    lab.write("signatures.toml", "[not yet closed")
    assert new in lab.card()["provenance"]["weights"]["m"]
    starts = [
        (s["runtime"], s["architecture"], s["quantisation"], not s["cause"])
        for s in lab("doctor", "--json").json["starts"]
    ]
    assert starts == [(new, "llama", "F32", True), (old, "llama", "F32", False)]
    lab("ask", "m", "another text", status=None)
    assert (old in lab("logs").out, podman.containers()) == (False, [])


@pytest.mark.parametrize("end", ["cancel", "time-out", "kill"])
def test_however_a_job_ends_its_containers_log_and_end_are_saved_before_it_goes(lab, tiny_gguf, podman, end):
    in_container(lab, tiny_gguf, [podman.image("stuck", STUCK)], "start_timeout = 2" * (end == "time-out"))
    lab("run", "--detach")
    eventually(lambda: "\nthe first line" in lab("logs", 1).out)
    if end == "cancel":
        lab("cancel", 1)
    elif end == "kill":
        lab.kill("gatelab.jobs"), lab.kill("--attach")
        assert len(podman.containers()) == 1
        lab("doctor")
    else:
        assert "still not ready after 2 s" in lab("wait", status=4).err
    (saved,) = evidence(lab)
    assert (saved["exit_code"], saved["stopped_by_gatelab"], podman.containers()) == (7, True, [])
    log = (lab.root / ".gatelab/logs/1.1.log").read_text()
    assert (log.count("\nthe first line\n"), log.count("\nasked to stop\n")) == (1, 1)


@pytest.mark.long
def test_a_container_that_its_engine_will_not_stop_is_removed_with_its_log(lab, tiny_gguf, podman, monkeypatch):
    in_container(lab, tiny_gguf, [podman.image("stuck", STUCK)], "start_timeout = 2")
    lab.write("podman", f'#!/bin/sh\ntest "$1" = stop && exit 125\nexec {program("podman")} "$@"\n')
    (lab.root / "podman").chmod(0o755)
    monkeypatch.setenv("PATH", str(lab.root), prepend=":")
    assert "still not ready after 2 s" in lab("run", status=4).err
    assert (len(evidence(lab)), podman.containers(), lab("jobs").err) == (1, [], "")
    assert "\nthe first line\n" in lab("logs", 1).out


def test_a_server_that_listens_but_writes_nothing_is_not_ready(lab, tiny_gguf):
    overflowed = gguf.GGUFReader(shutil.copy(tiny_gguf, lab.root / "m.gguf"), "r+")
    next(tensor for tensor in overflowed.tensors if tensor.name == "output_norm.weight").data[:] = float("nan")
    overflowed.data.flush()
    probes(lab, 2, server("m", "m.gguf"), GATE)
    assert "computes nothing of use" in lab("gate", "g", status=4).err
