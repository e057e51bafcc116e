"""Which prompts are written together: those that share a prefix, in batches that suit the device."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from gatelab.backends.local.loading import ON_GPU, batches_by_length
from gatelab.backends.local.memory import card_size
from gatelab.store.content import shared_length

_WORTH_SHARING = 64
_ROWS = 512 if ON_GPU else 16
_MOST_TOKENS = 131_072 if ON_GPU else 32_768


class Put(NamedTuple):
    request: int
    frame: str
    rendered: str
    tokens: list[int]


@dataclass
class Batching:
    tokens: int
    rows: int = _ROWS
    launch_bound: bool = ON_GPU
    """Whether a step of a full batch takes about as long as one of a few rows."""

    @classmethod
    def for_model(cls, model: Any) -> "Batching":
        """By the card's size and not by what is free, so that the same rows make the same batches."""
        if not ON_GPU:
            return cls(_MOST_TOKENS)
        config = model.config.get_text_config()
        # Keys and values as if no heads shared them, and as much again for the activations.
        per_token = 4 * getattr(config, "num_hidden_layers", 32) * getattr(config, "hidden_size", 4096)
        room = card_size() - model.get_memory_footprint()
        return cls(min(room // (per_token * model.dtype.itemsize), _MOST_TOKENS))

    def batches(self, prompts: Sequence[Put], shared: int, written: int) -> list[list[Put]]:
        lengths = [len(put.tokens) - shared + written for put in prompts]
        return [[prompts[index] for index in batch] for batch in batches_by_length(lengths, self.tokens, self.rows)]

    def by_prefix(self, prompts: list[Put], written: int, limit: float) -> Iterator[tuple[int, list[Put]]]:
        """Yield the prompts of each long system prompt and examples, with how many tokens they share; then the rest.

        A prompt and its reply must be within the limit to share any.
        """

        def shared_by(alike: list[Put]) -> int:
            if len(alike) < 2 or any(len(put.tokens) + written > limit for put in alike):
                return 0
            # Each keeps its last token, whose logits are wanted.
            shared = shared_length(*(put.tokens[:-1] for put in alike))
            return shared if shared >= _WORTH_SHARING else 0

        if self.launch_bound and len(self.batches(prompts, common := shared_by(prompts), written)) == 1:
            yield common, prompts
            return
        by_frame, rest = dict[str, list[Put]](), list[Put]()
        for put in prompts:
            by_frame.setdefault(put.frame, []).append(put)
        for alike in by_frame.values():
            if shared := shared_by(alike):
                yield shared, alike
            else:
                rest += alike
        yield 0, rest
