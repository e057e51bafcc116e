"""Training a LoRA as a step, which may run in another environment, and what it reports."""

from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel, TypeAdapter

from gatelab.backends.machine.weights import Weights
from gatelab.backends.protocol import Progress
from gatelab.store.lab.training import LoraSettings

# Hidden, so that it is no part of the weights' hash.
REPORT = ".training.json"
CHECKPOINT = "checkpoint.safetensors"


class Example(NamedTuple):
    system: str
    exchanges: tuple[tuple[str, str], ...]
    text: str
    completion: str


class Job(NamedTuple):
    settings: LoraSettings
    base: Weights
    named_base: Weights
    examples: list[Example]
    options: list[str]
    """Of the choice, if it learns one."""
    thinking: bool | None
    checkpoints: Path


class Trained(BaseModel):
    """This is stored, so a new field needs a default."""

    too_long: list[int]
    """The examples that were left out, by index."""
    max_length: int
    tokens: int
    completion_tokens: int
    losses: list[float]
    steps_per_epoch: int
    dtype: str
    gradient_checkpointing: bool
    memory_peak: int
    seconds: float
    fit: tuple[int, int, int] | None = None
    """For a choice: of some training rows, their number, those it gets right, and those of the commonest option."""

    @classmethod
    def read(cls, folder: Path) -> "Trained":
        return cls.model_validate_json((folder / REPORT).read_bytes())


def train(out: Path, progress: Progress, job: Any) -> None:
    from gatelab.backends.local.lora.training import train_lora

    (out / REPORT).write_text(train_lora(TypeAdapter(Job).validate_python(job), out, progress).model_dump_json())
