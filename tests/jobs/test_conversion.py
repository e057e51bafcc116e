"""Merging, converting and quantising, and steps in other environments."""

import json
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
import transformers

from gatelab.backends.conversion.making import make
from gatelab.backends.conversion.plan import prepare
from gatelab.backends.machine.artifacts import require_intact
from gatelab.backends.machine.facts import facts_of
from gatelab.backends.machine.weights import local_weights
from gatelab.backends.servers.starting import free_port
from gatelab.store.errors import LabError, WorkError
from gatelab.store.lab.models import Place
from real import chat, hub, random_adapter, require_llama_cpp, server
from support import MINILM, MODE, MODES, ROWS, SMOLLM, gate, probes, unlike


def merged(base, adapter, artifacts):
    tuned = local_weights(adapter, lambda key, compute: compute())
    (step,) = prepare(hub(str(base)), tuned, None, gguf=False, merge=True, artifacts=artifacts, place=Place()).steps
    make(step, lambda *_: None)
    return step.folder


def test_a_merge_computes_what_the_adapter_does_and_keeps_the_bases_files(tiny, tmp_path):
    base = shutil.copytree(tiny, tmp_path / "base")
    for name in ("processor_config.json", "preprocessor_config.json", ".hashes.json"):
        (base / name).write_text('{"size": 7}')
    tuned = random_adapter(base, tmp_path / "adapter", lora_alpha=64)
    folder = merged(base, tmp_path / "adapter", tmp_path / "made")
    require_intact(folder, lambda key, compute: compute())
    model, tokens = transformers.AutoModelForCausalLM.from_pretrained(folder), torch.tensor([[5, 80, 900, 3000]])
    with tuned.disable_adapter():
        untuned = tuned(tokens).logits
    wanted = tuned(tokens).logits
    assert (model(tokens).logits - wanted).abs().mean() < (untuned - wanted).abs().mean() / 10
    assert (model.dtype, {file.name for file in base.iterdir()}) == (torch.bfloat16, {f.name for f in folder.iterdir()})
    assert transformers.AutoTokenizer.from_pretrained(folder).chat_template


def test_an_adapter_of_another_base_is_not_merged_into_nothing(tiny, tmp_path):
    random_adapter(SMOLLM, tmp_path / "adapter")
    with pytest.raises(LabError, match="does not fit"):
        merged(tiny, tmp_path / "adapter", tmp_path / "made")


def test_the_disk_is_checked_first(tiny, tmp_path, monkeypatch):
    random_adapter(tiny, tmp_path / "adapter")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(WorkError, match=r"needs up to .* GB free"):
        merged(tiny, tmp_path / "adapter", tmp_path / "made")
    assert [path for path in (tmp_path / "made").iterdir() if path.is_dir()] == []


@pytest.mark.long
def test_an_adapter_is_merged_converted_quantised_and_served_once(lab, tiny, tmp_path):
    random_adapter(tiny, lab.root / "tuned")
    models = server("q4", "tuned", 'quantize = "Q4_K_M"'), server("q8", "q4", 'quantize = "q8_0"')
    probes(lab, 2, *models, gate(["q4", "q8"], ["s.match >= 0%"]))
    assert "with the adapter" in lab.card()["provenance"]["weights"]["q4"]
    made = [job["name"] for job in lab.jobs() if job["kind"] == "convert"]
    assert made == ["q4 to one checkpoint", "q4 to GGUF", "q4 to Q4_K_M", "q8 to Q8_0"]
    assert {start["quantisation"] for start in lab("doctor", "--json").json["starts"]} == {"Q4_K_M", "Q8_0"}

    lab("export", "q8", tmp_path / "out")
    assert facts_of(tmp_path / "out/q8/model.gguf").quantisation == "Q8_0"
    # Stored answers need no weights, and a retrained adapter is another model.
    shutil.rmtree(lab.root / ".gatelab/artifacts")
    assert lab("check", "--json").json["stale"] == []
    random_adapter(tiny, lab.root / "tuned", r=2)
    assert len(lab("check", "--json").json["stale"]) == 6


@pytest.mark.long
def test_without_llama_quantize_llama_cpp_python_quantises(lab, tiny_gguf, monkeypatch):
    require_llama_cpp()
    monkeypatch.setenv("PATH", "/usr/bin:/bin")
    probes(lab, 1, server("m", tiny_gguf, 'quantize = "Q4_0"', "llama-cpp"), gate(["m"], ["s.match >= 0%"]))
    lab("run")
    assert [facts_of(file).quantisation for file in lab.root.glob(".gatelab/artifacts/*/*.gguf")] == ["Q4_0"]


@pytest.mark.long
@pytest.mark.timeout(1200)
def test_nvfp4_is_made_and_still_makes_sense(lab):
    lab.declare(server("m", SMOLLM, 'quantize = "NVFP4"'))
    lab("serve", "m", "--port", port := free_port())
    assert "Paris" in chat(port, "What is the capital of France?", max_tokens=24)["choices"][0]["message"]["content"]
    lab("stop")
    (config,) = lab.root.glob(".gatelab/artifacts/*/config.json")
    made = json.loads(config.read_text())["quantization_config"]
    (group,) = made["config_groups"].values()
    assert (made["format"], group["weights"]["observer"]) == ("nvfp4-pack-quantized", "memoryless_minmax")


def training(lab, place):
    lab.table("rows.csv", [{"input": f"{MODES[n % 3]} {unlike(n)}", "target": MODES[n % 3]} for n in range(30)])
    lab.declare(ROWS, MODE, f'[train.t]\ndata = "rows"\nchoice = "mode"\n{place}')
    assert not lab("train", "t", "--json").json["failed_fit"]
    log = lab("logs").out
    assert lab("ask", "t", "action now").out == "action\n"
    return log


@pytest.mark.long
def test_training_runs_in_an_environment_that_has_nothing_and_leaves_it_so(lab, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    assert f"{tmp_path}/bare/bin/python" in training(lab, f'kind = "words"\npython = "{tmp_path}/bare"')
    assert not list((tmp_path / "bare").glob("lib/*/site-packages/*"))


@pytest.mark.long
def test_training_and_merging_run_in_a_container(lab, podman, tiny):
    place = f'image = "{podman.image("pytorch")}", engine = "podman", python = "{sys.executable}"'
    log = training(lab, f'kind = "encoder"\nbase = "{MINILM}"\nepochs = 8\n' + place.replace(", ", "\n"))
    assert "ended with exit code 0" in log
    random_adapter(tiny, lab.root / "tuned")
    lab.declare(server("m", "tuned", f"convert = {{ {place} }}", "transformers"))
    lab("ask", "m", "Hello", status=None)
    assert ([job["state"] for job in lab.jobs()], podman.containers()) == (["done"] * 4, [])
    assert "The container" in lab("logs", 3).out
