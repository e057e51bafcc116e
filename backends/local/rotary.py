"""ModernBERT's rotary positions for training in bf16 on a CPU. Its own slices and casts take a tenth of a step."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor

from gatelab.backends.local.learning import BF16_ON_CPU


@contextmanager
def quick_rotary(model: Any) -> Iterator[None]:
    if not BF16_ON_CPU or model.config.model_type != "modernbert":
        yield
        return
    from transformers.models.modernbert import modeling_modernbert as source

    own, source.apply_rotary_pos_emb = source.apply_rotary_pos_emb, _rotated
    try:
        yield
    finally:
        source.apply_rotary_pos_emb = own


@cache
def _quarter_turn(width: int) -> Tensor:
    """A product with it swaps the halves of a head, and negates what comes first."""
    return torch.kron(torch.tensor([[0, 1], [-1, 0]]), torch.eye(width // 2)).bfloat16()


def _rotated(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1) -> list[Tensor]:
    turn = _quarter_turn(query.shape[-1])
    cos, sin = cos.bfloat16()[:, :, None], sin.bfloat16()[:, :, None]
    by_token = [heads.transpose(1, 2).contiguous() for heads in (query, key)]
    return [torch.addcmul(heads * cos, heads @ turn, sin).transpose(1, 2) for heads in by_token]
