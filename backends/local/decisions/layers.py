"""Freezes an encoder's lower layers, runs them once, and replays their output in every epoch."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from gatelab.backends.local.encoding import Encoded, TextEncoder
from gatelab.backends.local.loading import DEVICE
from gatelab.store.errors import LabError


def layer_stack(model: Any) -> list[nn.Module]:
    """Return the transformer layers, or none where they are shared or hidden."""
    stacks = (module for module in model.modules() if isinstance(module, nn.ModuleList))
    return next((list(stack) for stack in stacks if len(stack) == model.config.num_hidden_layers), [])


def train_only_top(model: Any, count: int | None) -> None:
    """Train the top layers, or with None the whole encoder."""
    layers = layer_stack(model)
    if count and not layers:
        raise LabError("This encoder's layers cannot be frozen one by one. Drop `top_layers` and `memory`.")
    model.requires_grad_(count is None)
    for layer in layers[-count:] if count else ():
        layer.requires_grad_(True)


class _Captured(Exception):
    pass


class FrozenBase:
    def __init__(self, encoder: TextEncoder, top_layers: int) -> None:
        self._encoder = encoder
        self._layers = layer_stack(encoder.model)[:-top_layers]
        self._outputs: list[Tensor] = []
        self._tuple_length = 0
        self.batch: Sequence[int] = ()
        """The rows that the next forward pass replays."""

    def run_once(self, rows: Sequence[Encoded]) -> None:
        outputs: dict[int, Tensor] = {}

        def capture(_module: nn.Module, _inputs: Any, output: Any) -> None:
            self._tuple_length = len(output) if isinstance(output, tuple) else 0
            for index, hidden in zip(self.batch, output[0] if self._tuple_length else output, strict=True):
                outputs[index] = hidden[: len(rows[index].tokens)].to("cpu", copy=True)
            raise _Captured

        with self._layers[-1].register_forward_hook(capture), torch.no_grad():
            for self.batch in self._encoder.batches(rows):  # noqa: B020
                with suppress(_Captured):
                    self._encoder.hidden_states([rows[index] for index in self.batch])
        self._outputs = [outputs[index] for index in range(len(rows))]

    @contextmanager
    def replaying(self) -> Iterator[None]:
        """Bypass the frozen layers, and take them off the card."""

        def bypass(hidden_states: Tensor, *_args: Any, **_kwargs: Any) -> Any:
            return (hidden_states, *[None] * (self._tuple_length - 1)) if self._tuple_length else hidden_states

        def replay(*_args: Any, **_kwargs: Any) -> Any:
            return bypass(nn.utils.rnn.pad_sequence([self._outputs[index] for index in self.batch], True).to(DEVICE))

        for layer in self._layers:
            layer.to("cpu")
            vars(layer)["forward"] = replay if layer is self._layers[-1] else bypass
        try:
            yield
        finally:
            for layer in self._layers:
                del vars(layer)["forward"]
