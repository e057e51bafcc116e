"""What a Decision's link is made of."""

from collections.abc import Iterator, Sequence
from typing import Protocol

from gatelab.store.records import Option


class Unit(Protocol):
    def predict(
        self, texts: Sequence[str], branches: Sequence[Option], order: Sequence[int]
    ) -> Iterator[tuple[int, list[float], bool]]:
        """Yield each text's index, its branches' probabilities, and whether the text was cut short.

        `order` is how the branches are shown. The probabilities stay in the order of `branches`.
        """
