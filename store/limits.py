"""How large the parts of a user's file may be."""

from collections.abc import Iterable
from itertools import chain

from gatelab.store.errors import LabError

MAX_FILE_BYTES = 1 << 30
MAX_LINE_CHARACTERS = 50_000_000
MAX_CELL_CHARACTERS = 10_000_000
MAX_NESTING = 100


def too_deep(place: str) -> LabError:
    return LabError(f"{place} is nested more than {MAX_NESTING} levels deep. Flatten it.")


def require_shallow(values: Iterable[object], place: str) -> None:
    for _ in range(MAX_NESTING + 1):
        inner = [each.values() if type(each) is dict else each for each in values if isinstance(each, dict | list)]
        if not inner:
            return
        values = chain.from_iterable(inner)
    raise too_deep(place)
