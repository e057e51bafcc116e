"""Attention for a tree of prompts on a CPU. A few tokens at a time meet only the keys that any of them sees."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

_NAME = "along_branches"
_BLOCK = 128


@contextmanager
def along_branches(model: Any) -> Iterator[None]:
    """For a model that attends with sdpa, whose kernel would work out every score that the mask then hides."""
    model.set_attn_implementation(_NAME)
    try:
        yield
    finally:
        model.set_attn_implementation("sdpa")
        _blocks.cache_clear()


@lru_cache(maxsize=2)  # a pass has one mask for its full layers, and one for its sliding ones
def _blocks(mask: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Return the keys that each block sees, and its mask on those."""
    hidden = torch.finfo(mask.dtype).min / 2
    seen = [(block, (block > hidden).any(0).nonzero().flatten()) for block in mask[0, 0].split(_BLOCK)]
    return [(keys, block[:, None, keys].float()) for block, keys in seen]


@contextmanager
def _products_of(dtype: torch.dtype) -> Iterator[None]:
    """Numbers that came from bf16 can be multiplied as bf16 with no loss, and still be summed and returned in fp32."""
    products = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before, products.fp32_precision = products.fp32_precision, "bf16" if dtype == torch.bfloat16 else "ieee"
    try:
        yield
    finally:
        products.fp32_precision = before


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor, **options: Any
) -> tuple[Tensor, None]:
    as_given = attention_mask.shape == (1, 1, query.shape[2], key.shape[2])
    if not as_given or any(options.get(name) is not None for name in ("position_bias", "softcap")):
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    # By key heads, tokens, groups: a block's queries meet their key head in one product.
    queries, keys = query[0].unflatten(0, (key.shape[1], -1)).transpose(1, 2), key[0].float()
    scaling, mixed = options.get("scaling") or query.shape[-1] ** -0.5, []
    with _products_of(query.dtype):
        for block, (seen, mask) in zip(queries.split(_BLOCK, 1), _blocks(attention_mask), strict=True):
            scores = (block.flatten(1, 2).float() @ keys.index_select(1, seen).mT).unflatten(1, block.shape[1:3])
            shares = torch.add(mask, scores, alpha=scaling, out=scores).softmax(-1).to(value.dtype)
            mixed.append((shares.flatten(1, 2) @ value[0].index_select(1, seen)).unflatten(1, block.shape[1:3]))
    return torch.cat([each.transpose(0, 1) for each in mixed]).flatten(1, 2)[None].contiguous(), None


AttentionInterface.register(_NAME, _attend)
AttentionMaskInterface.register(_NAME, sdpa_mask)
