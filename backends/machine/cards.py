"""The cards that local models run on. Asked without torch, which takes seconds to import."""

import os
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from gatelab.store.errors import LabError
from gatelab.store.folder import machine_folder

CPU = "cpu"
_CPU_BF16_FLAGS = {"avx512_bf16", "amx_bf16", "bf16"}


@dataclass(frozen=True)
class Card:
    id: str
    """A GPU's UUID, which CUDA_VISIBLE_DEVICES accepts; or "cpu"."""
    name: str
    bf16: bool
    index: int | None = None
    """In the order of the PCI bus. None for the CPU and for a part of a GPU."""


def usable_cards(own_torch: bool = True) -> list[Card]:
    """Return the GPUs that this environment may use, or else the CPU. A server does not need our torch to see one."""
    found = gpus() if not own_torch or torch_has_cuda() else []
    return visible(found, os.environ.get("CUDA_VISIBLE_DEVICES")) or [cpu()]


def own_card() -> Card:
    """Return the card that this job was given."""
    return usable_cards(own_torch=False)[0]


def own_cards(count: int) -> list[Card]:
    return usable_cards(own_torch=False)[:count]


def card_sets(count: int, own_torch: bool, name: str) -> list[str]:
    """Return the ways to give a model its cards, each as CUDA_VISIBLE_DEVICES spells it.

    They are neighbours, which are the likeliest to share a fast link.
    """
    ids = [card.id for card in usable_cards(own_torch)]
    if count > len(ids):
        raise LabError(
            f"{name} asks for {count} GPUs, and {len(ids) - ids.count(CPU)} can be used here. "
            "Lower `gpus`, or see to CUDA_VISIBLE_DEVICES."
        )
    return [",".join(ids[first : first + count]) for first in range(len(ids) - count + 1)]


def members(card_set: str | None) -> list[str]:
    return card_set.split(",") if card_set else []


def visible_setting(card: str) -> dict[str, str]:
    return {"CUDA_VISIBLE_DEVICES": "" if card == CPU else card}


def card_lock(card: str) -> Path:
    return machine_folder() / f"card-{card}.lock"


def best_dtype() -> str:
    # Emulated bf16 is many times slower than fp32.
    return "bfloat16" if all(card.bf16 for card in usable_cards()) else "float32"


def visible(found: list[Card], setting: str | None) -> list[Card]:
    if setting is None:
        return found
    chosen = []
    for entry in map(str.strip, setting.split(",")):
        if entry.startswith("MIG-") and found:
            matches = [Card(entry, f"part of {found[0].name}", bf16=True)]
        else:
            matches = [gpu for index, gpu in enumerate(found) if entry in (str(index), gpu.id[: max(len(entry), 5)])]
        if not matches:  # CUDA also stops at the first entry that it does not know
            break
        chosen.append(matches[0])
    return chosen


def torch_has_cuda() -> bool:
    spec = find_spec("torch")
    return bool(spec and spec.origin and (Path(spec.origin).parent / "lib/libtorch_cuda.so").exists())


@cache
def gpus() -> list[Card]:
    import pynvml

    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        return [
            Card(
                pynvml.nvmlDeviceGetUUID(handle),
                pynvml.nvmlDeviceGetName(handle),
                bf16=pynvml.nvmlDeviceGetCudaComputeCapability(handle)[0] >= 8,
                index=index,
            )
            for index, handle in enumerate(map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount())))
        ]
    return []


@cache
def cpu() -> Card:
    facts = {}
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().split("\n\n")[0].splitlines():
            key, _, value = line.partition(":")
            facts[key.strip()] = value.strip()
    flags = set(facts.get("flags", facts.get("Features", "")).split())
    return Card(CPU, f"{facts.get('model name', 'CPU')}, {os.cpu_count()} cores", bf16=bool(flags & _CPU_BF16_FLAGS))
