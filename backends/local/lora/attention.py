"""Causal attention as plain matrix products, which train faster in bf16 on a CPU than torch's fused kernel does."""

from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

IN_BLOCKS = "causal_in_blocks"
_BLOCK = 128
# The scores are kept for the backward pass, so memory grows with the square of this.
_LONGEST = 1024


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    length, groups = query.shape[2], query.shape[1] // key.shape[1]
    plain = module.is_causal and not options.get("dropout") and options.get("position_bias") is None
    if attention_mask is not None or not plain or length > _LONGEST:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    # By rows, key heads, tokens, groups: a block's queries meet their key head in one product.
    queries = (query * (options.get("scaling") or query.shape[-1] ** -0.5)).unflatten(1, (-1, groups)).transpose(2, 3)
    # Softmax ignores what all keys have in common, and scores in bf16 could not hold it beside their differences.
    key = key - key.detach().mean(2, keepdim=True)
    later = torch.full((length, length), -torch.inf, dtype=value.dtype).triu(1)[:, None]
    blocks, end = [], 0
    for block in queries.split(_BLOCK, 2):
        start, end = end, end + block.shape[2]
        scores = (block.flatten(2, 3) @ key[:, :, :end].mT).unflatten(2, (-1, groups)) + later[start:end, :, :end]
        blocks.append(scores.flatten(2, 3).softmax(-1) @ value[:, :, :end])
    return torch.cat(blocks, 2).unflatten(2, (-1, groups)).transpose(1, 2).flatten(2, 3).contiguous(), None


AttentionInterface.register(IN_BLOCKS, _attend)
AttentionMaskInterface.register(IN_BLOCKS, sdpa_mask)
