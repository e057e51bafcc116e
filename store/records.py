"""The values that pass between a model and the lab."""

from dataclasses import dataclass

NOT_NUMBERS = "the model's scores are not numbers"
LEAST_PROBABILITY = 1e-6
"""Stands in for zero where probabilities are multiplied or divided."""


@dataclass(frozen=True, slots=True)
class Option:
    name: str
    description: str = ""
    examples: tuple[str, ...] = ()

    @property
    def texts(self) -> list[str]:
        """All that is known of it, as sentences."""
        return [text for text in (self.name.replace("_", " "), self.description, *self.examples) if text]


@dataclass(frozen=True, slots=True)
class Reply:
    """What a model said to one request.

    With a `cause` it is unscored, whatever its text. With neither text nor cause, it abstained.
    """

    text: str | None = None
    probabilities: dict[str, float] | None = None
    cause: str | None = None
    transient: bool = False
    """The request or its reply was lost on the way, so a later run asks again."""
    reasoning: str | None = None
    input_cut: bool = False
    tokens_in: int = 0
    tokens_out: int = 0
    seconds: float | None = None
    refused_settings: tuple[str, ...] = ()
    """Decoding settings that the endpoint would not take, so that it used its own."""

    @classmethod
    def likeliest(cls, probabilities: dict[str, float], *, tokens_in: int = 0, input_cut: bool = False) -> "Reply":
        # The comparison is false for NaN, which an overflowed model gives.
        if not sum(probabilities.values()) > 0:
            return cls(cause=NOT_NUMBERS)
        return cls(top_option(probabilities), probabilities, tokens_in=tokens_in, input_cut=input_cut)


def top_option(probabilities: dict[str, float]) -> str:
    # Ties go by name, so that the order of the options cannot break them.
    return min(probabilities, key=lambda name: (-probabilities[name], name))


def normalised(weights: dict[str, float]) -> dict[str, float]:
    total = sum(weights.values())
    return {name: weight / total for name, weight in weights.items()}
