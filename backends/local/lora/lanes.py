"""On a CPU, runs a step's passes two at a time, each on half of the threads.

Threads that share one pass wait for each other after every operation, and for Python between them.
"""

import copy
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import nn

from gatelab.backends.local.lora.adapting import Tokens

Pass = list[Tokens]
# With more of the work than this in one lane, all the threads would do better together.
_MOST_IN_ONE = 0.58


class Lanes:
    def __init__(self, model: Any) -> None:
        # A pass may change its model, as rotary positions that follow the length do. So only the numbers are shared.
        shared = {id(each): nn.Parameter(each.detach(), each.requires_grad) for each in model.parameters()}
        self._model, self._twin = model, copy.deepcopy(model, shared)
        self._threads = torch.get_num_threads()
        # A thread takes the setting that holds when it first asks.
        self._second = ThreadPoolExecutor(1, initializer=torch.get_num_threads)

    def share(self, work: Callable[[Any, Sequence[Pass]], float], passes: Sequence[Pass]) -> float:
        """Return the sum of the work's losses, and leave that of its gradients in the model."""
        if not (shares := _evenly(passes)):
            return work(self._model, passes)
        torch.set_num_threads(self._threads // 2)
        try:
            second = self._second.submit(work, self._twin, shares[1])
            loss = work(self._model, shares[0]) + second.result()
        finally:
            torch.set_num_threads(self._threads)
        for weight, twin in zip(self._model.parameters(), self._twin.parameters(), strict=True):
            if twin.grad is not None:
                weight.grad, twin.grad = twin.grad if weight.grad is None else weight.grad.add_(twin.grad), None
        return loss


def _evenly(passes: Sequence[Pass]) -> tuple[list[Pass], list[Pass]] | None:
    def tokens(share: Sequence[Pass]) -> int:
        return sum(len(rows) * max(row.size for row in rows) for rows in share)

    shares = list[Pass](), list[Pass]()
    for rows in sorted(passes, key=lambda rows: -tokens([rows])):
        min(shares, key=tokens).append(rows)
    return shares if max(map(tokens, shares)) <= _MOST_IN_ONE * tokens(passes) else None
