"""On a CPU, keeps linear layers' weights in the order in which oneDNN multiplies them.

torch reorders them for each product instead, which takes a third of the time when there are few rows. In fp32 it would
use MKL, which is half as fast on an AMD processor with AVX-512.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TypeGuard

import psutil
import torch
from torch import Tensor, nn

from gatelab.backends.local.learning import precision
from gatelab.backends.local.loading import ON_GPU
from gatelab.backends.machine.cards import best_dtype

_ON_X86 = torch.backends.cpu.get_cpu_capability().startswith("AVX") and torch.backends.mkldnn.is_available()
# These are copies, since some architectures read a layer's weight themselves.
_MOST_OF_FREE_MEMORY = 0.25


@torch.no_grad()
def pack(modules: Iterable[nn.Module], dtype: torch.dtype | None = None) -> list[nn.Linear]:
    """Return the layers that are packed. They give no gradients, and ignore changes to their weights."""
    if ON_GPU or not _ON_X86:
        return []
    room, packed = _MOST_OF_FREE_MEMORY * psutil.virtual_memory().available, []
    for layer in (layer for module in modules for layer in module.modules() if _is_plain(layer)):
        weight, bias = layer.weight, layer.bias
        own = dtype or weight.dtype
        room -= weight.numel() * own.itemsize
        if room > 0 and own in (torch.float32, getattr(torch, best_dtype())):
            ordered = torch.ops.mkldnn._reorder_linear_weight(weight.to(own))
            vars(layer)["forward"] = partial(_product, ordered, None if bias is None else bias.to(own))
            packed.append(layer)
    return packed


@contextmanager
def packed_for_training(modules: Iterable[nn.Module]) -> Iterator[None]:
    """For a training's passes without gradients, which are in its precision."""
    layers = pack(modules, getattr(torch, best_dtype()))
    try:
        with torch.no_grad(), precision():
            yield
    finally:
        for layer in layers:
            del vars(layer)["forward"]


def _is_plain(layer: nn.Module) -> TypeGuard[nn.Linear]:
    """Quantisers give a layer a class, a forward or a weight of their own."""
    untouched = type(layer) is nn.Linear and "forward" not in vars(layer)
    return untouched and type(getattr(layer, "weight", None)) is nn.Parameter


def _product(weight: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
    output: Tensor = torch.ops.mkldnn._linear_pointwise(inputs.to(weight.dtype), weight, bias, "none", [], "")
    return output
