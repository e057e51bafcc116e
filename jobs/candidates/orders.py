"""The orders in which a choice's options are shown."""

from dataclasses import replace
from itertools import count, permutations
from math import factorial

from gatelab.jobs.candidates.base import Question
from gatelab.store.content import draw

_EVERY_ORDER_UP_TO = 4
_SEEDED_ORDERS = 3


def in_orders(question: Question, wanted: int | None = None) -> list[Question]:
    """Return every order of up to four options, and three seeded ones of more. `wanted` sets another number."""
    size = len(question.options)
    possible = factorial(min(size, 20))
    wanted = min(wanted or (possible if size <= _EVERY_ORDER_UP_TO else _SEEDED_ORDERS), possible)
    if wanted == possible:
        return [replace(question, options=order) for order in permutations(question.options)]
    orders = {}
    for seed in count():
        order = tuple(sorted(question.options, key=lambda option: draw(seed, option.name)))
        orders[order] = replace(question, options=order)
        if len(orders) == wanted:
            break
    return list(orders.values())
