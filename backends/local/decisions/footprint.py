"""Estimates an encoder recipe's peak memory, and picks the layers that fit."""

from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor, nn

from gatelab.backends.local.decisions.encoder import EncoderUnit
from gatelab.backends.local.decisions.layers import layer_stack, train_only_top
from gatelab.backends.local.encoding import Encoded
from gatelab.backends.local.learning import precision
from gatelab.backends.local.loading import ON_GPU
from gatelab.backends.local.memory import saved_for_backward

# What the allocator holds beyond live tensors, and the kernels' own workspaces.
_WEIGHT_SLACK = 1.1
_ACTIVATION_SLACK = 1.1 if ON_GPU else 1.35
_WORKSPACE = 130 << 20


def _size(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)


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


def measure_footprint(unit: EncoderUnit, rows: list[Encoded], batch_size: int, baseline: int) -> Footprint:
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
