"""Fine-tunes an encoder unit, in full or its top layers."""

import math
import random
from contextlib import ExitStack
from pathlib import Path

import torch
from torch import nn

from gatelab.backends.local import memory
from gatelab.backends.local.decisions.encoder import EncoderUnit
from gatelab.backends.local.decisions.footprint import measure_footprint
from gatelab.backends.local.decisions.layers import FrozenBase, layer_stack, train_only_top
from gatelab.backends.local.decisions.manifest import Link
from gatelab.backends.local.decisions.optimizer import Optimizer
from gatelab.backends.local.encoding import Encoded
from gatelab.backends.local.learning import precision, share_of_rate
from gatelab.backends.local.loading import DEVICE, ON_GPU, keep_more_kernels
from gatelab.backends.local.packing import packed_for_training
from gatelab.backends.local.rotary import quick_rotary
from gatelab.backends.machine.weights import Weights
from gatelab.backends.protocol import Progress
from gatelab.store.lab.training import EncoderSettings
from gatelab.store.records import Option

_EPOCHS = 3
_LEAST_STEPS = 100
_MOST_EPOCHS = 20
# Wider encoders need a lower rate: this gives 1e-4 at a width of 384, and 4e-5 at 1,024.
_RATE_TIMES_WIDTH = 0.04
# Layers that have to do all the adapting must move further.
_TOP_LAYERS_FACTOR = 4
_HEAD_RATE = 2e-3
_WARM_UP = 0.1
_BATCHES_SORTED_TOGETHER = 8
# Up to this many tokens, plain products train faster on a CPU than the fused kernel, and keep little more.
_SHORT_ROW = 128


def fit_encoder(
    base: Weights,
    settings: EncoderSettings,
    texts: list[str],
    labels: list[int],
    branches: list[Option],
    folder: Path,
    link: Link,
    progress: Progress,
) -> list[int]:
    """Train and save a unit, note its memory on the link, and return its answer to each text."""
    torch.manual_seed(settings.seed)
    baseline, limit = memory.in_use(), settings.memory or memory.card_size()
    memory.cap_allocator(limit, baseline)
    try:
        training = _Training(EncoderUnit(base, len(branches), settings.reads_options, settings.max_length), settings)
        rows = training.encode(texts, branches)
        if not ON_GPU and all(len(row.tokens) <= _SHORT_ROW for row in rows):
            training.unit.encoder.model.set_attn_implementation("eager")
            keep_more_kernels()
        footprint = measure_footprint(training.unit, rows, settings.batch_size, baseline)
        top_layers = min(settings.top_layers, footprint.layers) if settings.top_layers else footprint.most_layers(limit)
        link.layers_trained, link.memory_estimate = top_layers, footprint.peak(top_layers)
        link.rows_cut = sum(row.cut for row in rows)
        extent = f"the top {top_layers} of {footprint.layers} layers" if top_layers else "the whole encoder"
        finding = f"Training {extent} needs about {memory.gigabytes(link.memory_estimate)}"
        if link.memory_estimate > limit:
            raise memory.over_limit(limit, finding)
        print(f"{finding} on {DEVICE}. {link.rows_cut} rows are cut to {training.unit.encoder.max_length} tokens.")

        def step_taken(done: int, total: int, note: str) -> None:
            link.memory_peak = memory.peak_so_far(baseline)
            if link.memory_peak > limit:
                raise memory.over_limit(limit, f"Training took {memory.gigabytes(link.memory_peak)}")
            memory.release_free_memory(footprint.peak(top_layers), limit)
            progress(done, total, note)

        train_only_top(training.unit.encoder.model, top_layers)
        frozen = bool(top_layers and top_layers < footprint.layers)
        predicted = training.run(texts, labels, branches, rows, top_layers if frozen else None, step_taken)
    except torch.OutOfMemoryError:
        raise memory.over_limit(limit, "Training ran out of GPU memory") from None
    print(f"Peak memory: {memory.gigabytes(link.memory_peak or 0)}.")
    memory.trim()  # saving takes as much again of the page cache
    training.unit.save(folder)
    return predicted


class _Training:
    def __init__(self, unit: EncoderUnit, settings: EncoderSettings) -> None:
        self.unit = unit
        self._settings = settings
        self._random = random.Random(settings.seed)
        self._frozen: FrozenBase | None = None
        unit.encoder.model.to(DEVICE)
        # From zero, the head does not scramble the encoder with its first gradients.
        nn.init.zeros_(unit.head.weight)
        nn.init.zeros_(unit.head.bias)

    def encode(self, texts: list[str], branches: list[Option]) -> list[Encoded]:
        """Show each row the options in an order of its own, if the unit reads them."""
        return self.unit.encode(
            texts, branches, [self._random.sample(range(len(branches)), len(branches)) for _ in texts]
        )

    def run(
        self,
        texts: list[str],
        labels: list[int],
        branches: list[Option],
        rows: list[Encoded],
        top_layers: int | None,
        progress: Progress,
    ) -> list[int]:
        encoder = self.unit.encoder
        steps_per_epoch = math.ceil(len(rows) / self._settings.batch_size)
        epochs = self._settings.epochs or min(max(_EPOCHS, math.ceil(_LEAST_STEPS / steps_per_epoch)), _MOST_EPOCHS)
        total = epochs * steps_per_epoch
        with quick_rotary(encoder.model), ExitStack() as stack:
            if top_layers:
                progress(0, total, "running the frozen layers")
                self._frozen = FrozenBase(encoder, top_layers)
                # Their packed copies must fit into the room that the optimizer takes later.
                with packed_for_training(layer_stack(encoder.model)[:-top_layers][: 3 * top_layers]):
                    self._frozen.run_once(rows)
                stack.enter_context(self._frozen.replaying())
            encoder.model.train()
            with self._optimizer() as optimizer:
                for epoch in range(epochs):
                    if epoch and self.unit.reads_options and not top_layers:
                        rows = self.encode(texts, branches)
                    losses = []
                    for step, batch in enumerate(self._batches(rows), epoch * steps_per_epoch):
                        wanted = torch.tensor([labels[index] for index in batch], device=DEVICE)
                        loss = nn.functional.cross_entropy(self._logits(rows, batch), wanted)
                        loss.backward()
                        optimizer.step(share_of_rate(step, total, _WARM_UP))
                        losses.append(loss.item())
                        progress(step + 1, total, f"epoch {epoch + 1} of {epochs}, loss {losses[-1]:.4f}")
                    print(f"Epoch {epoch + 1}: loss {sum(losses) / len(losses):.4f}", flush=True)
            encoder.model.eval()
            return self._answers(rows, top_layers)

    def _answers(self, rows: list[Encoded], top_layers: int | None) -> list[int]:
        encoder, answers = self.unit.encoder, dict[int, int]()
        with packed_for_training(layer_stack(encoder.model)[-(top_layers or 0) :]):
            for batch in encoder.batches(rows):
                answers.update(zip(batch, self._logits(rows, batch).argmax(-1).tolist(), strict=True))
        return [answers[index] for index in range(len(rows))]

    def _logits(self, rows: list[Encoded], batch: list[int]) -> torch.Tensor:
        if self._frozen:
            self._frozen.batch = batch
        with precision():
            return self.unit.logits([rows[index] for index in batch])

    def _optimizer(self) -> Optimizer:
        rate = _RATE_TIMES_WIDTH / self.unit.head.in_features * (_TOP_LAYERS_FACTOR if self._frozen else 1)
        return Optimizer(
            [(self.unit.encoder.model, self._settings.learning_rate or rate), (self.unit.head, _HEAD_RATE)]
        )

    def _batches(self, rows: list[Encoded]) -> list[list[int]]:
        """Shuffle, keeping rows of similar length together so that little is padding."""
        size = self._settings.batch_size
        order = self._random.sample(range(len(rows)), len(rows))
        batches = []
        for start in range(0, len(order), size * _BATCHES_SORTED_TOGETHER):
            pool = sorted(order[start : start + size * _BATCHES_SORTED_TOGETHER], key=lambda i: len(rows[i].tokens))
            batches += [pool[offset : offset + size] for offset in range(0, len(pool), size)]
        return self._random.sample(batches, len(batches))
