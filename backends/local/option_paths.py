"""An option's probability, as decoding that may spell nothing but an option would give it."""

import math
from collections.abc import Mapping, Sequence

from gatelab.backends.replies import TOO_LONG
from gatelab.store.records import Reply

Path = tuple[int, ...]


class OptionPaths:
    """The options' tokens as a tree. Only where it forks does the model have a say."""

    def __init__(self, spellings: Mapping[str, Sequence[int]]) -> None:
        self._spellings = {name: tuple(tokens) for name, tokens in spellings.items()}
        following: dict[Path, set[int]] = {}
        for tokens in self._spellings.values():
            for depth, token in enumerate(tokens):
                following.setdefault(tokens[:depth], set()).add(token)
        self.forks = {path: sorted(tokens) for path, tokens in following.items() if len(tokens) > 1}
        self.tokens = {token for tokens in self.forks.values() for token in tokens}
        self.depth = max(map(len, self.forks), default=0)
        self.distinct = len(set(self._spellings.values())) == len(self._spellings)

    def refusal(self, prompt_tokens: int, context: int) -> Reply | None:
        """Return the reply to a prompt that cannot be scored."""
        if prompt_tokens + self.depth > context:
            return Reply(cause=TOO_LONG)
        return None if self.distinct else Reply(cause="two options are the same to the model's tokenizer")

    def probabilities(self, logits: Mapping[Path, Sequence[float]]) -> dict[str, float]:
        """Take the logits of each fork's tokens, in the order of `forks`."""
        shares: dict[Path, float] = {}
        for path, tokens in self.forks.items():
            top = max(logits[path])
            weights = [math.exp(logit - top) for logit in logits[path]]
            total = sum(weights)
            shares |= {(*path, token): weight / total for token, weight in zip(tokens, weights, strict=True)}
        return {
            name: math.prod(shares.get(tokens[: depth + 1], 1.0) for depth in range(len(tokens)))
            for name, tokens in self._spellings.items()
        }
