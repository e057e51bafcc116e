"""A card's memory: how much there is, who holds it, and how fast it is."""

import time
from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple

import psutil

from gatelab.backends.machine.cards import CPU, Card, gpus

GB = 1 << 30
# NVML has no memory figures for these, or wrong ones. The value is NVIDIA's stated bandwidth in GB/s.
_UNIFIED = {"NVIDIA GB10": 273.0}
_RELEASE_SECONDS = 60


class Memory(NamedTuple):
    total: int
    free: int
    unified: bool


def memory_of(card: Card) -> Memory:
    import pynvml

    if card.id != CPU and card.name not in _UNIFIED:
        with suppress(pynvml.NVMLError):
            info = pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByUUID(card.id))
            return Memory(info.total, info.free, unified=False)
    system = psutil.virtual_memory()
    return Memory(system.total, system.available, unified=card.id != CPU)


def holders(card: Card) -> dict[int, int]:
    """Return the bytes of a GPU that each process holds."""
    import pynvml

    if card.id != CPU:
        gpus()  # starts NVML, which nothing else may have done if the card is from a record
        with suppress(pynvml.NVMLError):
            running = pynvml.nvmlDeviceGetComputeRunningProcesses(pynvml.nvmlDeviceGetHandleByUUID(card.id))
            return {process.pid: process.usedGpuMemory or 0 for process in running}
    return {}


def held_on_gpu(card: Card, pids: Collection[int]) -> int:
    return sum(size for pid, size in holders(card).items() if pid in pids)


def resident(pids: Collection[int]) -> int:
    total = 0
    for pid in pids:
        with suppress(psutil.Error):
            total += psutil.Process(pid).memory_info().rss
    return total


def wait_until_released(card: Card, pids: Collection[int]) -> None:
    """The driver frees a large model some seconds after its process has gone."""
    deadline = time.monotonic() + _RELEASE_SECONDS
    while holders(card).keys() & set(pids) and time.monotonic() < deadline:
        time.sleep(0.2)


def bandwidth_of(card: Card) -> float | None:
    """In GB/s, of 10^9 bytes as makers state it."""
    import pynvml

    if card.name in _UNIFIED or card.index is None:
        return _UNIFIED.get(card.name)
    with suppress(pynvml.NVMLError):
        handle = pynvml.nvmlDeviceGetHandleByUUID(card.id)
        megahertz = pynvml.nvmlDeviceGetMaxClockInfo(handle, pynvml.NVML_CLOCK_MEM)
        # Two transfers a cycle.
        return float(2 * megahertz * pynvml.nvmlDeviceGetMemoryBusWidth(handle) / 8 / 1000) or None
    return None
