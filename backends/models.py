"""Models as the planner sees them: named by content, and loaded only when a job opens one."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from gatelab.backends.local.decisions.manifest import Manifest
from gatelab.backends.machine.weights import Weights
from gatelab.backends.protocol import Backend
from gatelab.store.content import digest
from gatelab.store.lab.schema import EndpointModel


@dataclass(frozen=True)
class Model(ABC):
    name: str

    @property
    @abstractmethod
    def content(self) -> object:
        """What it is, on any machine."""

    @abstractmethod
    def open(self) -> Backend: ...

    @cached_property
    def key(self) -> str:
        """All that its answers depend on, besides the request."""
        return digest(self.content)

    @property
    def needs_card(self) -> bool:
        return True


@dataclass(frozen=True)
class LanguageModel(Model):
    weights: Weights
    dtype: str

    @property
    def content(self) -> object:
        return "transformers", self.weights.content

    @cached_property
    def key(self) -> str:
        return digest(self.content, self.dtype)

    def open(self) -> Backend:
        from gatelab.backends.local.language import TransformersBackend

        return TransformersBackend(self.weights, self.dtype)


@dataclass(frozen=True)
class Endpoint(Model):
    spec: EndpointModel

    @property
    def content(self) -> object:
        return "openai", self.spec.url, self.spec.name

    @property
    def needs_card(self) -> bool:
        return False

    def open(self) -> Backend:
        from gatelab.backends.http.openai import OpenAIBackend

        return OpenAIBackend(self.name, self.spec)


@dataclass(frozen=True)
class Embedder(Model):
    weights: Weights
    min_similarity: float | None

    @property
    def content(self) -> object:
        return "embedder", self.weights.content, self.min_similarity

    def open(self) -> Backend:
        from gatelab.backends.local.embedder import EmbedderBackend

        return EmbedderBackend(self.weights, self.min_similarity)


@dataclass(frozen=True)
class DecisionModel(Model):
    weights: Weights
    manifest: Manifest

    @property
    def content(self) -> object:
        return "decision", self.weights.content

    @property
    def needs_card(self) -> bool:
        return self.manifest.unit == "encoder"

    def open(self) -> Backend:
        from gatelab.backends.local.decisions.chain import DecisionBackend

        return DecisionBackend(Path(self.weights.location))


@dataclass(frozen=True)
class Function(Model):
    file: Path
    source: str
    function: str

    @property
    def content(self) -> object:
        return "python", self.source, self.function

    @property
    def needs_card(self) -> bool:
        return False

    def open(self) -> Backend:
        from gatelab.backends.local.function import FunctionBackend

        return FunctionBackend(self.file, self.source, self.function)
