"""The `[train]` tables."""

from typing import Annotated, Literal

from pydantic import Field

from gatelab.store.lab.fields import (
    Count,
    Names,
    Positive,
    Size,
    Table,
)
from gatelab.store.lab.generative import (
    Lora,
)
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


DecisionTraining = Words | Encoder | TwoStage
Training = DecisionTraining | Lora
