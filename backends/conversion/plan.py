"""The steps from the weights that a lab names to the form that a backend loads."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from gatelab.backends.machine.weights import Weights
from gatelab.store.content import digest
from gatelab.store.lab.models import GGUF_FLOATS, NVFP4, Place

LLAMA_CPP_PYTHON = "0.3.38"
LLM_COMPRESSOR = "0.16.0"
GGUF_FILE = "model.gguf"
Kind = Literal["merge", "nvfp4", "gguf", "quantize"]
_TOOL_VERSIONS = {"nvfp4": LLM_COMPRESSOR, "gguf": LLAMA_CPP_PYTHON}


@dataclass(frozen=True)
class Conversion:
    kind: Kind
    source: Weights
    adapter: Weights | None
    format: str
    artifacts: Path
    place: Place
    quantizer_beside: str | None = None
    """A llama-server, whose llama-quantize writes what it can read."""

    @property
    def key(self) -> str:
        made_of = self.source.content, self.adapter and self.adapter.content
        return digest("converted", self.kind, made_of, self.format, _TOOL_VERSIONS.get(self.kind))

    @property
    def folder(self) -> Path:
        return self.artifacts / self.key

    @property
    def result(self) -> Weights:
        recipe = digest(self.kind, self.source.identity, self.adapter and self.adapter.identity, self.format)
        path = self.folder / GGUF_FILE if self.kind in ("gguf", "quantize") else self.folder
        return Weights(str(path), self.key, on_hub=False, recipe=recipe)

    @property
    def needs_memory(self) -> bool:
        """The others go through the weights a tensor at a time."""
        return self.kind in ("merge", "nvfp4")

    @property
    def label(self) -> str:
        return "one checkpoint" if self.kind == "merge" else "GGUF" if self.kind == "gguf" else self.format


@dataclass(frozen=True)
class Prepared:
    """What a backend loads, and how that comes about."""

    weights: Weights
    adapter: Weights | None = None
    """One that the backend applies itself."""
    steps: tuple[Conversion, ...] = ()

    @property
    def unmade(self) -> tuple[Conversion, ...]:
        """The steps after the last one whose result is there."""
        made = [number for number, step in enumerate(self.steps, 1) if step.folder.exists()]
        return self.steps[max(made, default=0) :]

    @property
    def origins(self) -> list[Weights]:
        first = (self.steps[0].source, self.steps[0].adapter) if self.steps else (self.weights, self.adapter)
        return [weights for weights in first if weights]

    @property
    def loaded(self) -> list[Weights]:
        return [self.weights, *filter(None, [self.adapter])]


def prepare(
    base: Weights,
    adapter: Weights | None,
    quantize: str | None,
    *,
    gguf: bool,
    merge: bool,
    artifacts: Path,
    place: Place,
    program: str | None = None,
) -> Prepared:
    wanted: list[tuple[Kind, str]] = []
    if adapter and (merge or gguf or quantize):
        wanted.append(("merge", "BF16"))
    if quantize == NVFP4:
        wanted.append(("nvfp4", NVFP4))
    if gguf and not base.is_gguf:
        wanted.append(("gguf", quantize if quantize in GGUF_FLOATS else "BF16"))
    if quantize and quantize != NVFP4 and (base.is_gguf or quantize not in GGUF_FLOATS):
        wanted.append(("quantize", quantize))
    steps, weights = [], base
    for kind, form in wanted:
        steps.append(Conversion(kind, weights, adapter, form, artifacts, place, program))
        weights, adapter = steps[-1].result, None
    return Prepared(weights, adapter, tuple(steps))
