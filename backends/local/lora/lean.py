"""For a CPU: Llama's norm and gated layer, which most models copy, keeping less for the backward pass."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import silu
from transformers.activations import SiLUActivation
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm


def make_lean(model: Any) -> None:
    """The norms' weights must be frozen."""
    for module in model.modules():
        if _copies(module, LlamaRMSNorm) and module.weight.dim() == 1:
            vars(module)["forward"] = partial(_normed, module)
        elif _copies(module, LlamaMLP) and isinstance(module.act_fn, nn.SiLU | SiLUActivation):
            vars(module)["forward"] = partial(_gated, module)


def _copies(module: nn.Module, original: type[nn.Module]) -> bool:
    """By its code, since a like name or a trial would let a variant through, such as one that clamps."""
    own, wanted = (getattr(kind.forward, "__code__", None) for kind in (type(module), original))
    return all(getattr(own, part, None) == getattr(wanted, part) for part in ("co_code", "co_names", "co_consts"))


def _normed(norm: Any, inputs: Tensor) -> Any:
    return _Norm.apply(inputs.contiguous(), norm.weight, norm.variance_epsilon)


def _gated(layer: Any, inputs: Tensor) -> Any:
    return layer.down_proj(_Gate.apply(layer.gate_proj(inputs), layer.up_proj(inputs)))


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        wide = inputs.to(torch.float32, copy=True)
        scale = (wide.norm(dim=-1, keepdim=True).square() / len(weight) + epsilon).rsqrt()
        context.save_for_backward(inputs, weight, scale)
        return weight * wide.mul_(scale).to(inputs.dtype)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        """A layer norm's kernel does it in one sweep, but takes off a mean that must be put back."""
        inputs, weight, scale = context.saved_tensors
        gradient, weight, only_inputs = gradient.to(inputs.dtype).contiguous(), weight.float(), [True, False, False]
        centred, _, _ = torch.ops.aten.native_layer_norm_backward(
            gradient, inputs, weight.shape, torch.zeros_like(scale), scale, weight, None, only_inputs
        )
        mean = gradient @ weight.to(inputs.dtype)[:, None] * scale / len(weight)
        return centred.add_(mean.to(inputs.dtype)), None, None


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, gate: Tensor, inputs: Tensor) -> Tensor:
        context.save_for_backward(gate, inputs)
        return silu(gate).mul_(inputs)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        gate, inputs = context.saved_tensors
        return torch.ops.aten.silu_backward(gradient * inputs, gate), silu(gate).mul_(gradient)
