"""What only a GPU, or an image that cannot run here, would exercise."""

from dataclasses import replace
from pathlib import Path

import pynvml
import pytest

from gatelab.backends.machine import cards, launches, memory
from gatelab.backends.machine.engines import Engine
from gatelab.backends.machine.facts import Facts
from gatelab.backends.servers import dialects
from gatelab.backends.servers.dialects import DIALECTS, Load, applies_adapter
from gatelab.store.lab.models import ServerModel

SPARK = cards.Card("GPU-1", "NVIDIA GB10", bf16=True, index=0)


def load(backend="vllm", adapter=None, card=None, **settings):
    spec = ServerModel(backend=backend, weights="w", **settings)
    return Load(spec, Path("/w"), adapter, Facts(context=131072), card or cards.cpu(), "alias")


@pytest.mark.parametrize(
    ("entrypoint", "lead"),
    [
        (["/opt/nvidia/nvidia_entrypoint.sh"], ["vllm", "serve", "/w"]),
        (["vllm", "serve"], ["/w"]),
        (["python3", "-m", "vllm.entrypoints.openai.api_server"], ["--model", "/w"]),
        ([], ["vllm", "serve", "/w"]),
    ],
)
def test_each_family_of_images_gets_its_own_command(entrypoint, lead):
    assert DIALECTS["vllm"].lead(load(), entrypoint) == lead


@pytest.mark.parametrize(("rank", "cap"), [(4, "8"), (16, "16"), (24, "32"), (300, "320")])
def test_an_adapters_rank_is_rounded_up_to_one_that_vllm_takes(tmp_path, rank, cap):
    (tmp_path / "adapter_config.json").write_text(f'{{"r": {rank}}}')
    flags = DIALECTS["vllm"].flags(load(adapter=tmp_path))
    assert flags[flags.index("--max-lora-rank") + 1] == cap


def test_an_adapter_that_vllm_would_compute_otherwise_is_merged():
    settings = [{"r": 512}, {"r": 513}, {"r": 8, "use_dora": True}, {"r": 8, "alpha_pattern": {"q": 2}}]
    assert list(map(applies_adapter, settings)) == [True, False, False, False]


def test_the_users_flags_replace_ours():
    assert "--max-model-len" not in DIALECTS["vllm"].flags(load(flags="--max_model_len=100"))
    assert DIALECTS["llama-server"].flags(load("llama-server", flags="-np 2"))[2:] == ["--ctx-size", "16384"]


def test_unified_memory_is_read_from_the_system_and_never_all_taken():
    assert memory.memory_of(SPARK).unified and memory.bandwidth_of(SPARK) == 273
    flags = DIALECTS["vllm"].flags(load(card=SPARK))
    assert 0 < float(flags[flags.index("--gpu-memory-utilization") + 1]) <= 0.6


def test_a_card_for_which_nvml_has_no_memory_is_taken_to_share_the_systems(monkeypatch):
    def unsupported(_):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", str)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", unsupported)
    found = memory.memory_of(cards.Card("GPU-2", "NVIDIA Thor", bf16=True, index=0))
    assert (found.unified, found.total) == (True, memory.memory_of(cards.cpu()).total)


def test_a_container_gets_only_its_own_card():
    assert Engine("docker", podman=False).card_flags(SPARK) == ["--gpus", "device=GPU-1"]
    assert Engine("podman", podman=True).card_flags(SPARK) == ["--device", "nvidia.com/gpu=0"]


def test_a_model_on_several_cards_is_spread_over_them():
    pair = replace(load(card=SPARK, gpus=2), more_cards=[replace(SPARK, id="GPU-2", index=3)])
    flags = DIALECTS["vllm"].flags(pair)
    assert flags[flags.index("--tensor-parallel-size") + 1] == "2"
    assert DIALECTS["vllm"].local_env(pair, "vllm")["CUDA_VISIBLE_DEVICES"] == "0,3"
    assert Engine("docker", podman=False).card_flags(*pair.cards) == ["--gpus", '"device=GPU-1,GPU-2"']
    assert Engine("podman", podman=True).card_flags(*pair.cards)[1::2] == ["nvidia.com/gpu=0", "nvidia.com/gpu=3"]


def test_two_models_on_one_card_each_get_room_for_their_weights_and_a_cache(monkeypatch):
    free, shares = 80 * memory.GB, []
    for own, other in ((50, 2), (2, 50)):
        monkeypatch.setattr(dialects, "memory_of", lambda _, free=free: memory.Memory(80 * memory.GB, free, False))
        shared = replace(load(card=SPARK), facts=Facts(disk_bytes=own * memory.GB), beside=[other * memory.GB])
        flags = DIALECTS["vllm"].flags(shared)
        shares.append(float(flags[flags.index("--gpu-memory-utilization") + 1]))
        free -= shares[-1] * 80 * memory.GB
    assert shares == [0.75, 0.15]


def test_an_orphans_memory_is_awaited_on_its_own_card(monkeypatch):
    with monkeypatch.context() as owner:
        owner.setattr(launches, "own_card", lambda: SPARK)
        record = launches.Launch().record
    record.save()
    record.lock.unlink()
    asked = []
    monkeypatch.setattr(memory, "holders", lambda card: asked.append(card) or {})
    assert (launches.end_orphans(), asked) == ([], [SPARK])
