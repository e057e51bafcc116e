"""A text encoder and its tokenizer: the common ground of the embedder and of encoder Decisions."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AutoModel, AutoTokenizer

from gatelab.backends.local.loading import DEVICE, ON_GPU, batches_by_length, load, padded
from gatelab.backends.local.packing import pack
from gatelab.backends.machine.weights import Weights
from gatelab.store.errors import LabError

_BATCH_TOKENS = 16_384 if ON_GPU else 1024


class Encoded(NamedTuple):
    tokens: list[int]
    cut: bool
    spans: tuple[tuple[int, int], ...] = ()
    """Where each option stands, for an encoder that reads them."""


class TextEncoder:
    """Runs in fp32, so that its answers depend on neither the hardware nor the batch."""

    def __init__(self, weights: Weights, max_length: int = 512) -> None:
        self.tokenizer = load(AutoTokenizer, weights, split_special_tokens=True)
        self.model: Any = load(AutoModel, weights, dtype=torch.float32)
        if self.model.config.is_encoder_decoder:
            raise LabError(f"{weights.location} is an encoder-decoder. Name a text encoder, such as a BERT.")
        # RoBERTa's positions start at two.
        positions = getattr(self.model.config, "max_position_embeddings", max_length + 2) - 2
        self.max_length = min(max_length, positions)

    def for_answering(self) -> "TextEncoder":
        pack([self.model.to(DEVICE)])
        return self

    def encode(self, texts: Sequence[str], room: int | None = None) -> list[Encoded]:
        batch = self.tokenizer(list(texts), truncation=True, max_length=room or self.max_length)
        return [Encoded(encoding.ids, bool(encoding.overflowing)) for encoding in batch.encodings]

    def batches(self, rows: Sequence[Encoded]) -> Iterator[list[int]]:
        return batches_by_length([len(row.tokens) for row in rows], _BATCH_TOKENS, rows=256)

    def hidden_states(self, rows: Sequence[Encoded]) -> tuple[Tensor, Tensor]:
        """Return the last layer's output, and which of its positions are tokens."""
        inputs = padded([row.tokens for row in rows], self.tokenizer.pad_token_id)
        return self.model(**inputs).last_hidden_state, inputs["attention_mask"]

    @torch.inference_mode()
    def embed(self, texts: Sequence[str], first_token: bool = False) -> tuple[Tensor, list[bool]]:
        """Return a unit vector for each text, and whether the text was cut."""
        rows = self.encode(texts)
        vectors = torch.empty(len(rows), self.model.config.hidden_size)
        for batch in self.batches(rows):
            hidden, mask = self.hidden_states([rows[index] for index in batch])
            vectors[batch] = (hidden if first_token else mean_over(hidden, mask[:, None]))[:, 0].cpu()
        return torch.nn.functional.normalize(vectors), [row.cut for row in rows]


def mean_over(hidden: Tensor, mask: Tensor) -> Tensor:
    """Average [rows, tokens, width] over a mask of [rows, parts, tokens]."""
    weights = mask.to(hidden.dtype)
    return weights @ hidden / weights.sum(-1, keepdim=True)
