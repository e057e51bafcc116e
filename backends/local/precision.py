"""Training in bf16 on weights that are kept in fp32."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from functools import partial

import torch
from torch import Tensor, nn

from gatelab.backends.local.loading import DEVICE
from gatelab.backends.machine.cards import best_dtype


def precision() -> AbstractContextManager[object]:
    return torch.autocast(DEVICE.type, torch.bfloat16, enabled=best_dtype() == "bfloat16")


class WorkingCopies:
    """Within this, the trained linear layers compute on bf16 copies, and hand their gradients to the fp32 weights.

    Autocast alone gives the same numbers, but allocates both afresh at each step, which on short rows costs nearly
    as much as the products do.
    """

    def __init__(self, model: nn.Module) -> None:
        layers = model.modules() if best_dtype() == "bfloat16" else ()
        self._kept = {each: each.weight for each in layers if isinstance(each, nn.Linear) and each.weight.requires_grad}

    def __enter__(self) -> "WorkingCopies":
        for layer, kept in self._kept.items():
            kept.grad, layer.weight = torch.zeros_like(kept), nn.Parameter(kept.detach().bfloat16())
            layer.weight.register_post_accumulate_grad_hook(partial(_hand_over, kept.grad))
        return self

    @torch.no_grad()
    def refresh(self) -> None:
        for layer, kept in self._kept.items():
            layer.weight.copy_(kept)

    def __exit__(self, *_: object) -> None:
        for layer, kept in self._kept.items():
            layer.weight, kept.grad = kept, None


def _hand_over(gradient: Tensor, copy: Tensor) -> None:
    assert copy.grad is not None
    gradient.copy_(copy.grad)
    copy.grad = None


def clip_gradients(weights: Iterable[Tensor]) -> None:
    """To a norm of 1. On a CPU, dot products are several times faster than torch's own norm."""
    having = [(weight, weight.grad.flatten()) for weight in weights if weight.grad is not None]
    if (norm := torch.stack([gradient @ gradient for _, gradient in having]).sum().sqrt()) > 1:
        nn.utils.clip_grads_with_norm_([weight for weight, _ in having], 1.0, norm)
