"""Generation after a prefix that many prompts share: it is run once, and a batch holds one copy of its keys."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import cycle
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from gatelab.backends.local.loading import DEVICE
from gatelab.backends.local.reach import sharing_limit, sliding_layers

_NAME = "after_a_shared_prefix"


def prefix_limit(model: Any) -> float:
    """Return the most tokens that a prompt and its reply may have. Other kernels than sdpa do more than this one."""
    return sharing_limit(model) if model.config._attn_implementation == "sdpa" else 0


@contextmanager
def after_prefix(model: Any, prefix: list[int]) -> Iterator[None]:
    """Within this, the model reads every sequence as if it came after the prefix. Positions must count that in."""
    # A module may attend several times in a pass, as one that loops does.
    kept: dict[nn.Module, list[tuple[Tensor, Tensor]]] = {}

    def keep(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *rest: Any, **options: Any) -> Any:
        kept.setdefault(module, []).append((key.contiguous(), value.contiguous()))
        return sdpa_attention_forward(module, query, key, value, *rest, **options)

    def always_a_mask(*arguments: Any, **options: Any) -> Any:
        options["allow_is_causal_skip"] = False
        return sdpa_mask(*arguments, **options)

    AttentionInterface.register(_NAME, keep)
    AttentionMaskInterface.register(_NAME, sdpa_mask)
    model.set_attn_implementation(_NAME)
    try:
        model(input_ids=torch.tensor([prefix], device=DEVICE), logits_to_keep=1)
        in_turn = {module: cycle(calls) for module, calls in kept.items()}
        AttentionInterface.register(_NAME, partial(_attend, in_turn, sliding_layers(model)))
        AttentionMaskInterface.register(_NAME, always_a_mask)
        yield
    finally:
        model.set_attn_implementation("sdpa")
        AttentionInterface.register(_NAME, sdpa_attention_forward)  # which lets the keys go


def _attend(
    kept: Mapping[nn.Module, Iterator[tuple[Tensor, Tensor]]],
    windows: dict[int, int],
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    prefix_key, prefix_value = next(kept[module])
    length = prefix_key.shape[2]
    if windows and module.layer_idx in windows:  # the prefix gets what a token's own row leaves of the window
        room = windows[module.layer_idx] - attention_mask.sum(-1, keepdim=True)
        sees_prefix = torch.arange(length, 0, -1, device=DEVICE) <= room
    else:
        sees_prefix = attention_mask.new_ones(*attention_mask.shape[:-1], length)
    sees = torch.cat([sees_prefix, attention_mask], -1)

    if query.shape[2] > 1:

        def of_row(row: int) -> Tensor:
            keys, values = torch.cat([prefix_key, key[row, None]], 2), torch.cat([prefix_value, value[row, None]], 2)
            return sdpa_attention_forward(module, query[row, None], keys, values, sees[row, None], scaling=scaling)[0]

        return torch.cat([of_row(row) for row in range(len(query))]), None

    # One token a row: all the rows' queries meet the prefix in one product. r, k, g: rows, key heads, their groups.
    # The scores are in fp32: keys with a large bias give scores that bf16 could not tell apart.
    queries = query[:, :, 0].unflatten(1, (key.shape[1], -1)).float()
    scores = torch.cat([torch.einsum("rkgd,kpd->rkgp", queries, prefix_key[0].float()), queries @ key.float().mT], -1)
    scores = scores.mul_(scaling or query.shape[-1] ** -0.5).masked_fill_(~sees, -torch.inf)
    on_prefix, on_own = scores.softmax(-1).to(value.dtype).split([length, key.shape[2]], -1)
    mixed = torch.einsum("rkgp,kpd->rkgd", on_prefix, prefix_value[0]) + on_own @ value
    return mixed.flatten(1, 2)[:, None].contiguous(), None
