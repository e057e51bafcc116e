"""The encoder unit: a text encoder under a linear head."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from gatelab.backends.local.encoding import Encoded, TextEncoder, mean_over
from gatelab.backends.local.loading import DEVICE
from gatelab.backends.machine.weights import Weights
from gatelab.store.errors import LabError
from gatelab.store.records import Option

_LEAST_ROOM_FOR_TEXT = 16


class EncoderUnit:
    """Order-free, it scores the branches from the text alone. With `reads_options`, they follow the text in the
    input, and each is scored from its own tokens."""

    def __init__(self, weights: Weights, branches: int, reads_options: bool, max_length: int) -> None:
        self.encoder = TextEncoder(weights, max_length)
        self.reads_options = reads_options
        self.head = nn.Linear(self.encoder.model.config.hidden_size, 1 if reads_options else branches, device=DEVICE)

    @classmethod
    def load(cls, folder: Path, branches: int, reads_options: bool, max_length: int) -> "EncoderUnit":
        unit = cls(Weights(str(folder), "", on_hub=False), branches, reads_options, max_length)
        unit.head.load_state_dict(load_file(folder / "head.safetensors"))
        unit.encoder.for_answering()
        return unit

    def save(self, folder: Path) -> None:
        self.encoder.model.save_pretrained(folder)
        self.encoder.tokenizer.save_pretrained(folder)
        save_file(self.head.state_dict(), folder / "head.safetensors")

    def encode(
        self, texts: Sequence[str], branches: Sequence[Option], orders: Sequence[Sequence[int]]
    ) -> list[Encoded]:
        if not self.reads_options:
            return self.encoder.encode(texts)
        tokenizer = self.encoder.tokenizer
        separator = [] if tokenizer.sep_token_id is None else [tokenizer.sep_token_id]
        shown = [f"{branch.name}: {branch.description}" if branch.description else branch.name for branch in branches]
        pieces = [[*tokens, *separator] for tokens in tokenizer(shown, add_special_tokens=False)["input_ids"]]
        room = self.encoder.max_length - sum(map(len, pieces))
        if room < _LEAST_ROOM_FOR_TEXT:
            raise LabError("The options leave no room for the text. Raise `max_length`, or drop `reads_options`.")
        rows = []
        for text, order in zip(self.encoder.encode(texts, room), orders, strict=True):
            tokens, spans = list(text.tokens), {}
            for branch in order:
                spans[branch] = (len(tokens), len(tokens) + len(pieces[branch]))
                tokens += pieces[branch]
            rows.append(Encoded(tokens, text.cut, tuple(spans[branch] for branch in range(len(branches)))))
        return rows

    def logits(self, rows: Sequence[Encoded]) -> Tensor:
        hidden, mask = self.encoder.hidden_states(rows)
        if self.reads_options:
            spans = torch.tensor([row.spans for row in rows], device=DEVICE)
            positions = torch.arange(hidden.shape[1], device=DEVICE)
            parts = (positions >= spans[..., :1]) & (positions < spans[..., 1:])
        else:
            parts = mask[:, None]
        # Normalised, so that one learning rate for the head suits every encoder.
        pooled = nn.functional.layer_norm(mean_over(hidden, parts).float(), hidden.shape[-1:])
        scores: Tensor = self.head(pooled)
        return scores.flatten(1).float()

    def predict(
        self, texts: Sequence[str], branches: Sequence[Option], order: Sequence[int]
    ) -> Iterator[tuple[int, list[float], bool]]:
        rows = self.encode(texts, branches, [order] * len(texts))
        for batch in self.encoder.batches(rows):
            with torch.inference_mode():
                shares = self.logits([rows[index] for index in batch]).softmax(-1).tolist()
            yield from ((index, share, rows[index].cut) for index, share in zip(batch, shares, strict=True))
