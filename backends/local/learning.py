"""What the trainings share: bf16 on weights that are kept in fp32, clipping, and the course of the rate."""

import math
from collections.abc import Iterable
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from gatelab.backends.local.loading import DEVICE, ON_GPU
from gatelab.backends.machine.cards import best_dtype

BF16_ON_CPU = not ON_GPU and best_dtype() == "bfloat16"


def precision() -> AbstractContextManager[object]:
    return torch.autocast(DEVICE.type, torch.bfloat16, enabled=best_dtype() == "bfloat16")


def clipping_divisor(gradients: Iterable[Tensor]) -> Tensor:
    """Return what brings them to a norm of at most 1. In fp32 on a CPU, dot products are faster than torch's norm."""
    flat = [gradient.flatten() for gradient in gradients]
    squares = [each @ each if each.dtype == torch.float32 else each.norm().float().square() for each in flat]
    return torch.stack(squares).sum().sqrt().clamp(min=1)


def share_of_rate(step: int, steps: int, warm_up: float) -> float:
    """It rises over the first share of the steps, and then falls to nothing."""
    warm = math.ceil(warm_up * steps)
    return min((step + 1) / warm, (steps - step) / max(steps - warm, 1))
