"""The `[train]` tables."""

from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import Field

from gatelab.store.lab.fields import Count, Names, Positive, Reference, Size, SomeNames, Table
from gatelab.store.lab.models import Decodes
from gatelab.store.lab.rows import OverRows
from gatelab.store.lab.variation import Varied


class Learns(OverRows, Varied):
    table: str | None = None


class Words(Learns):
    kind: Literal["words"]


class EncoderSettings(Table):
    top_layers: Count | None = None
    memory: Size | None = None
    reads_options: bool = False
    epochs: Count | None = None
    learning_rate: Positive | None = None
    batch_size: Count = 16
    max_length: Annotated[int, Field(ge=8)] = 512
    seed: int = 0


class Encoder(Learns, EncoderSettings):
    kind: Literal["encoder"]
    base: str


class TwoStage(Learns, EncoderSettings):
    kind: Literal["two-stage"]
    first: Names = Field(default=[])
    base: str | None = None


class LoraSettings(Table):
    rank: Count = 16
    alpha: Positive | None = None
    learning_rate: Positive = 2e-4
    epochs: Count = 2
    batch_size: Count = 8
    max_length: Annotated[int, Field(ge=8)] = 4096
    modules: Names = Field(default=[])
    memory: Size | None = None
    seed: int = 0


class Lora(LoraSettings, Varied, Decodes):
    kind: Literal["lora"]
    base: str
    data: SomeNames
    choice: str | None = None

    def references(self) -> Iterator[Reference]:
        yield Reference("base", self.base, "weights", required=False)
        yield from (Reference("data", source, "rows") for source in self.data)
        if self.choice:
            yield Reference("choice", self.choice, "choice")


DecisionTable = Words | Encoder | TwoStage
Training = DecisionTable | Lora
