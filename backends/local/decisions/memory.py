"""Estimates a recipe's peak memory, picks the layers that fit, and holds training to the limit."""

import ctypes
import resource
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass

import psutil
import torch
from torch import Tensor, nn

from gatelab.backends.local.decisions.encoder import EncoderUnit
from gatelab.backends.local.decisions.layers import layer_stack, train_only_top
from gatelab.backends.local.encoding import Encoded
from gatelab.backends.local.loading import DEVICE, ON_GPU
from gatelab.store.errors import WorkError

# What the allocator holds beyond live tensors, and the kernels' own workspaces.
_WEIGHT_SLACK = 1.1
_ACTIVATION_SLACK = 1.1 if ON_GPU else 1.35
_TRIM_ABOVE = 0.85
_WORKSPACE = 130 << 20


def gigabytes(size: float) -> str:
    return f"{size / (1 << 30):.2f} GB"


def _size(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)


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
    if (
        not ON_GPU
        and in_use() > min(estimate, _TRIM_ABOVE * limit)
        and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None))
    ):
        trim(0)


def over_limit(limit: int, finding: str) -> WorkError:
    return WorkError(
        f"{finding}, and the limit is {gigabytes(limit)}. "
        "Lower `top_layers`, `batch_size` or `max_length`, or raise `memory`."
    )


@dataclass(frozen=True)
class Footprint:
    """The parts of a recipe's peak, in bytes."""

    baseline: int
    layers: int
    layer_weights: int
    other_weights: int
    layer_activations: int
    """What one layer keeps for the backward pass of the largest batch."""
    frozen_outputs: int

    def peak(self, top_layers: int | None) -> int:
        weights = self.layers * self.layer_weights + self.other_weights
        trained = top_layers * self.layer_weights if top_layers else weights
        # Frozen layers leave a GPU once they have run, and their output is never on it.
        resident = self.other_weights + trained if ON_GPU and top_layers else weights
        kept = self.frozen_outputs if top_layers and not ON_GPU else 0
        # AdamW keeps two moments and a gradient for each trained weight.
        working = _WEIGHT_SLACK * 3 * trained + _ACTIVATION_SLACK * (top_layers or self.layers) * self.layer_activations
        return self.baseline + _WORKSPACE + max(weights, resident + kept + int(working))

    def most_layers(self, limit: int) -> int | None:
        """Return the most that can be trained within the limit; None is the whole encoder."""
        return next((count for count in (None, *range(self.layers, 1, -1)) if self.peak(count) <= limit), 1)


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


def measure_footprint(
    unit: EncoderUnit,
    rows: list[Encoded],
    batch_size: int,
    baseline: int,
    precision: Callable[[], AbstractContextManager[object]],
) -> Footprint:
    """Watch what the top layer saves for one row and for two, which holds for any architecture."""
    model = unit.encoder.model
    layers: list[nn.Module] = layer_stack(model)
    train_only_top(model, 1 if layers else None)
    model.train()  # dropout takes another attention kernel, which keeps far more
    longest = max(rows, key=lambda row: len(row.tokens))

    def saved_for(count: int) -> int:
        with precision():
            return saved_for_backward(model, lambda: unit.logits([longest] * count))

    one, two = saved_for(1), saved_for(2)
    model.eval()
    layer_weights = _size(layers[-1].parameters()) if layers else 0
    return Footprint(
        baseline=baseline,
        layers=len(layers) or 1,
        layer_weights=layer_weights,
        other_weights=_size(model.parameters()) - len(layers) * layer_weights,
        layer_activations=one + (min(batch_size, len(rows)) - 1) * (two - one),
        frozen_outputs=4 * model.config.hidden_size * sum(len(row.tokens) for row in rows),
    )
