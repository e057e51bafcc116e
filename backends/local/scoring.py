"""Three ways to the logits at the forks of each prompt's options: as a tree, plainly, and encoder-decoder."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from inspect import signature
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import DynamicCache

from gatelab.backends.local.branches import along_branches
from gatelab.backends.local.loading import DEVICE, ON_GPU, batches_by_length, cache_name, padded
from gatelab.backends.local.option_paths import OptionPaths
from gatelab.backends.local.reach import FULL, SLIDING, sliding_layers

_PASS_TOKENS = 2048
# Other attention than ours is quadratic in the pass, which a GPU can afford and a CPU cannot.
_DENSE_PASS_TOKENS = _PASS_TOKENS if ON_GPU else 192


class Prompt(NamedTuple):
    request: int
    tokens: list[int]
    paths: OptionPaths


Scored = list[tuple[Prompt, dict[str, float]]]


class _OptionHead(nn.Module):
    """The output layer for a few tokens only, in fp32: logits in bf16 are coarse enough to tie."""

    def __init__(self, full: Any, tokens: list[int]) -> None:
        super().__init__()
        self.weight = full.weight[tokens].float()
        self.bias = None if getattr(full, "bias", None) is None else full.bias[tokens].float()
        self._column = {token: column for column, token in enumerate(tokens)}

    def forward(self, hidden: Tensor) -> Tensor:
        return nn.functional.linear(hidden.float(), self.weight, self.bias)

    def read(self, prompt: Prompt, logits: Iterator[list[float]]) -> tuple[Prompt, dict[str, float]]:
        """Take one row of logits for each of the prompt's forks."""
        forks = zip(prompt.paths.forks.items(), logits, strict=False)
        at_forks = {path: [row[self._column[token]] for token in tokens] for (path, tokens), row in forks}
        return prompt, prompt.paths.probabilities(at_forks)


@contextmanager
def _option_head(model: Any, prompts: Sequence[Prompt]) -> Iterator[_OptionHead]:
    # Swapped into the model, so that any scaling or capping of logits still applies.
    full = model.get_output_embeddings()
    head = _OptionHead(full, sorted({token for paths in {p.paths for p in prompts} for token in paths.tokens}))
    model.set_output_embeddings(head)
    try:
        yield head
    finally:
        model.set_output_embeddings(full)


class _Tree:
    """The tokens of one pass, hung on the path whose keys and values are already cached."""

    def __init__(self, cached: list[int]) -> None:
        self._cached = cached
        self._children: dict[tuple[int, int], int] = {}
        self.tokens: list[int] = []
        self.parents: list[int] = []
        self.positions: list[int] = []
        self.prompts: list[Prompt] = []
        self.reads: list[int] = []
        self.last_path: list[int] = []

    def add(self, prompt: Prompt) -> None:
        shared = 0
        # The last token is always run, since its logits are wanted.
        for cached, token in zip(self._cached, prompt.tokens[:-1], strict=False):
            if cached != token:
                break
            shared += 1
        self.last_path = [*range(shared), *self._walk(shared - 1, shared, prompt.tokens[shared:])]
        for path in prompt.paths.forks:
            end = [self.last_path[-1], *self._walk(self.last_path[-1], len(prompt.tokens), path)][-1]
            self.reads.append(end - len(self._cached))
        self.prompts.append(prompt)

    def _walk(self, node: int, position: int, tokens: Sequence[int]) -> list[int]:
        nodes = []
        for offset, token in enumerate(tokens):
            parent, node = node, self._children.setdefault((node, token), len(self._cached) + len(self.tokens))
            if node == len(self._cached) + len(self.tokens):
                self.tokens.append(token)
                self.parents.append(parent)
                self.positions.append(position + offset)
            nodes.append(node)
        return nodes

    def mask(self, dtype: torch.dtype, window: int | None) -> Tensor | dict[str, Tensor]:
        """Let each token see itself and its ancestors; in a sliding layer, only those within the window."""
        cached = len(self._cached)
        sees = np.zeros((len(self.tokens), cached + len(self.tokens)), dtype=bool)
        for row, parent in enumerate(self.parents):
            if parent < cached:
                sees[row, : parent + 1] = True
            else:
                sees[row] = sees[parent - cached]
            sees[row, cached + row] = True
        if not window or max(self.positions) < window:
            return _additive(sees, dtype)
        near = np.subtract.outer(self.positions, [*range(cached), *self.positions]) < window
        return {FULL: _additive(sees, dtype), SLIDING: _additive(sees & near, dtype)}


def _additive(sees: np.ndarray, dtype: torch.dtype) -> Tensor:
    hidden = torch.from_numpy(~sees)[None, None].to(DEVICE)
    return torch.zeros(hidden.shape, dtype=dtype, device=DEVICE).masked_fill_(hidden, torch.finfo(dtype).min)


def score_as_tree(model: Any, prompts: Sequence[Prompt], pass_tokens: int | None = None) -> Iterator[Scored]:
    """Run each token that several prompts share only once.

    In sorted order a prompt shares most with the one before it, so only that one's path is kept between passes.
    """
    cache: Any = DynamicCache()
    tree, window = _Tree([]), max(sliding_layers(model).values(), default=None)
    sparse = not ON_GPU and model.config._attn_implementation == "sdpa"
    pass_tokens = pass_tokens or (_PASS_TOKENS if sparse else _DENSE_PASS_TOKENS)
    with _option_head(model, prompts) as head, along_branches(model) if sparse else nullcontext():
        for count, prompt in enumerate(sorted(prompts, key=lambda prompt: prompt.tokens), 1):
            tree.add(prompt)
            if len(tree.tokens) < pass_tokens and count < len(prompts):
                continue
            output = model(
                input_ids=torch.tensor([tree.tokens], device=DEVICE),
                position_ids=torch.tensor([tree.positions], device=DEVICE),
                attention_mask=tree.mask(model.dtype, window),
                use_cache=True,
                logits_to_keep=torch.tensor(tree.reads, device=DEVICE),
                **{cache_name(model): cache},
            )
            logits = iter(output.logits[0].tolist())
            yield [head.read(scored, logits) for scored in tree.prompts]
            kept = torch.tensor(tree.last_path, device=DEVICE)
            for layer in cache.layers:
                layer.keys, layer.values = layer.keys.index_select(2, kept), layer.values.index_select(2, kept)
            tree = _Tree(prompt.tokens)


def score_plainly(model: Any, prompts: Sequence[Prompt]) -> Iterator[Scored]:
    """Run each sequence alone and unpadded, which is right for any architecture."""
    last_only = {"logits_to_keep": 1} if "logits_to_keep" in signature(model.forward).parameters else {}
    for prompt in prompts:
        logits = {}
        for path, tokens in prompt.paths.forks.items():
            output = model(torch.tensor([[*prompt.tokens, *path]], device=DEVICE), use_cache=False, **last_only)
            logits[path] = output.logits[0, -1, tokens].tolist()
        yield [(prompt, prompt.paths.probabilities(logits))]


def score_encoder_decoder(model: Any, prompts: Sequence[Prompt]) -> Iterator[Scored]:
    start = model.generation_config.decoder_start_token_id
    with _option_head(model, prompts) as head:
        weights = [len(prompt.tokens) * len(prompt.paths.forks) for prompt in prompts]
        for indices in batches_by_length(weights, tokens=4 * _DENSE_PASS_TOKENS, rows=64):
            batch = [prompts[index] for index in indices]
            inputs = padded([prompt.tokens for prompt in batch], model.config.pad_token_id)
            encoded = model.get_encoder()(**inputs).last_hidden_state
            owners = [row for row, prompt in enumerate(batch) for _ in prompt.paths.forks]
            paths = [(start, *path) for prompt in batch for path in prompt.paths.forks]
            output = model(
                encoder_outputs=(encoded[owners],),
                attention_mask=inputs["attention_mask"][owners],
                decoder_input_ids=padded(paths, model.config.pad_token_id)["input_ids"],
                use_cache=False,
            )
            logits = iter(output.logits[range(len(paths)), [len(path) - 1 for path in paths]].tolist())
            yield [head.read(prompt, logits) for prompt in batch]
