"""What a trained Decision's folder says about itself. Reading it needs no torch."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, ValidationError

from gatelab.store.errors import LabError
from gatelab.store.records import Option

MANIFEST = "decision.json"
FORMAT = 1


class Link(BaseModel):
    """One classifier, which picks a branch. A branch of several options is split by a later link."""

    model_config = ConfigDict(defer_build=True)

    branches: list[list[str]]
    rows: int
    correct: int
    """Of its training rows, how many it gets right."""
    majority: int
    """How many its largest branch holds."""
    rows_cut: int = 0
    layers_trained: int | None = None
    memory_estimate: int | None = None
    memory_peak: int | None = None

    @property
    def label(self) -> str:
        return " / ".join("+".join(branch) for branch in self.branches)


class Manifest(BaseModel):
    model_config = ConfigDict(defer_build=True)

    format: int = FORMAT
    unit: Literal["words", "encoder"]
    options: list[Option]
    reads_options: bool = False
    max_length: int = 512
    links: list[Link]

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        try:
            manifest = cls.model_validate_json((folder / MANIFEST).read_bytes())
        except (OSError, ValidationError):
            raise LabError(f"{folder} holds no readable {MANIFEST}. Delete it and train or export again.") from None
        if manifest.format > FORMAT:
            raise LabError(f"{folder} was written by a newer gatelab. Upgrade to use it.")
        return manifest
