"""Measures a training's memory, and holds it to a limit."""

import ctypes
import resource
from collections.abc import Callable

import psutil
import torch
from torch import Tensor, nn

from gatelab.backends.local.loading import DEVICE, ON_GPU
from gatelab.store.errors import WorkError

_TRIM_ABOVE = 0.85
_ESTIMATES_ERROR = 1.1


def gigabytes(size: float) -> str:
    return f"{size / (1 << 30):.2f} GB"


def in_use() -> int:
    """Return the memory that is taken before any weights are: the CUDA context, or the process."""
    return 400 << 20 if ON_GPU else psutil.Process().memory_info().rss


def peak_so_far(baseline: int) -> int:
    if ON_GPU:
        return baseline + torch.cuda.max_memory_reserved()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10


def card_size() -> int:
    return torch.cuda.get_device_properties(DEVICE).total_memory if ON_GPU else psutil.virtual_memory().total


def cap_allocator(limit: int, baseline: int) -> None:
    """Make a spill an error. Some drivers would page to system memory, and train many times slower."""
    if ON_GPU:
        torch.cuda.set_per_process_memory_fraction(min(1.0, (limit - baseline) / card_size()))


def release_free_memory(estimate: int, limit: int) -> None:
    """Batches of ever-changing lengths leave holes in the heap, which would soon double the process.

    Getting the pages back costs the next step time, so this waits until they are too many.
    """
    if not ON_GPU and in_use() > min(_ESTIMATES_ERROR * estimate, _TRIM_ABOVE * limit):
        trim()


def trim() -> None:
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(0)


def over_limit(limit: int, finding: str) -> WorkError:
    return WorkError(
        f"{finding}, and the limit is {gigabytes(limit)}. "
        "Lower `top_layers`, `batch_size` or `max_length`, or raise `memory`."
    )


def saved_for_backward(model: nn.Module, forward: Callable[[], object]) -> int:
    """Return the bytes that a forward pass keeps, besides the weights."""
    weights = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}
    saved: dict[int, Tensor] = {}

    def keep(tensor: Tensor) -> Tensor:
        saved[tensor.untyped_storage().data_ptr()] = tensor.detach()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        forward()
    return sum(tensor.untyped_storage().nbytes() for address, tensor in saved.items() if address not in weights)
