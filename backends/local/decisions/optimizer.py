"""AdamW with clipping, for an encoder's short rows: on a CPU their products leave it a good part of each step."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from gatelab.backends.local.learning import BF16_ON_CPU, clipping_divisor


class Optimizer:
    """Within this, on a CPU, the trained linear layers compute on bf16 copies of their weights.

    Autocast alone gives the same numbers. But it makes the copies afresh at each step, and all the gradients in fp32,
    where this takes one layer from gradient to new copy while it is in the processor's cache.
    """

    def __init__(self, rates: Sequence[tuple[nn.Module, float]]) -> None:
        self._rates = rates
        layers = [each for part, _ in rates for each in part.modules() if BF16_ON_CPU and isinstance(each, nn.Linear)]
        self._kept = {layer: layer.weight for layer in layers if layer.weight.requires_grad}
        self._kept_for: dict[Tensor, Tensor] = {}
        self._states: dict[Tensor, tuple[Tensor, Tensor, Tensor]] = {}

    def __enter__(self) -> "Optimizer":
        for layer, kept in self._kept.items():
            layer.weight = nn.Parameter(kept.detach().bfloat16())
            self._kept_for[layer.weight] = kept
        return self

    def __exit__(self, *_: object) -> None:
        for layer, kept in self._kept.items():
            layer.weight = kept
        self._kept_for, self._states = {}, {}

    @torch.no_grad()
    def step(self, share: float) -> None:
        """Use up the gradients, at this share of each part's rate."""
        parts = [(_take_gradients(part.parameters()), rate * share) for part, rate in self._rates]
        divisor = clipping_divisor(gradient for gradients, _ in parts for gradient in gradients.values())
        for gradients, rate in parts:
            for copy in [weight for weight in gradients if weight in self._kept_for]:
                self._update({self._kept_for[copy]: gradients.pop(copy).float()}, rate, divisor)
                copy.copy_(self._kept_for[copy])
            self._update(gradients, rate, divisor)

    def _update(self, gradients: dict[Tensor, Tensor], rate: float, divisor: Tensor) -> None:
        for weight in gradients.keys() - self._states.keys():
            self._states[weight] = torch.zeros_like(weight), torch.zeros_like(weight), weight.new_zeros(())
        means, squares, steps = ([self._states[weight][at] for weight in gradients] for at in range(3))
        adamw(
            list(gradients),
            list(gradients.values()),
            means,
            squares,
            [],
            steps,
            fused=True,
            grad_scale=divisor,
            lr=rate,
            beta1=0.9,
            beta2=0.999,
            eps=1e-8,
            weight_decay=0.01,
            amsgrad=False,
            maximize=False,
        )


def _take_gradients(weights: Iterable[Tensor]) -> dict[Tensor, Tensor]:
    gradients = {weight: weight.grad for weight in weights if weight.grad is not None}
    for weight in gradients:
        weight.grad = None
    return gradients
