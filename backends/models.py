"""Models as the planner sees them: named by content, and loaded only when a job opens one."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from gatelab.backends.conversion.plan import Prepared
from gatelab.backends.local.decisions.manifest import Manifest
from gatelab.backends.machine.weights import Weights
from gatelab.backends.protocol import Backend
from gatelab.backends.servers.runtimes import Runtime
from gatelab.store.content import digest
from gatelab.store.corpus.chunks import Address
from gatelab.store.lab.models import EndpointModel, LlamaCppModel, ServerModel

if TYPE_CHECKING:
    from gatelab.backends.machine.launches import Record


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
    def setup(self) -> str:
        """All that its speed depends on, besides the machine."""
        return self.key

    @property
    def subject(self) -> str:
        """Names its jobs. It is known before the weights are made."""
        return self.key

    @property
    def secrets(self) -> list[str]:
        """The environment variables that it cannot do without."""
        return []

    @property
    def rests_on(self) -> list[str]:
        """Names what may have to be trained or refreshed before it can answer."""
        return []

    @property
    def needs_card(self) -> bool:
        return True

    @property
    def gpus(self) -> int:
        return 1

    @property
    def uses_torch(self) -> bool:
        """Whether it needs gatelab's own torch to see a GPU."""
        return True

    @property
    def reads(self) -> list[Weights]:
        return [value for value in vars(self).values() if isinstance(value, Weights)]


@dataclass(frozen=True)
class OnThisMachine(Model):
    """A language model whose weights may have to be converted first."""

    prepared: Prepared

    @property
    def weights(self) -> Weights:
        return self.prepared.weights

    @property
    def reads(self) -> list[Weights]:
        return self.prepared.loaded

    @property
    def rests_on(self) -> list[str]:
        return [weights.identity for weights in self.prepared.origins]

    def _made_of(self) -> list[str]:
        return [weights.identity for weights in self.prepared.loaded]

    def _files(self) -> list[str]:
        return [weights.content for weights in self.prepared.loaded]


@dataclass(frozen=True)
class LanguageModel(OnThisMachine):
    dtype: str
    thinking: bool | None = None

    @property
    def content(self) -> object:
        return "transformers", *self._made_of(), *([] if self.thinking is None else [self.thinking])

    @cached_property
    def subject(self) -> str:
        return digest(self.content, self.dtype)

    @cached_property
    def key(self) -> str:
        return digest(self.subject, self._files()) if self.weights.recipe else self.subject

    def open(self) -> Backend:
        from gatelab.backends.local.language import TransformersBackend

        return TransformersBackend(self.weights, self.dtype, self.thinking)


@dataclass(frozen=True)
class LlamaCpp(OnThisMachine):
    spec: LlamaCppModel
    runtime: Runtime

    @property
    def content(self) -> object:
        return "llama-cpp", self._made_of(), self.spec.thinking, self.spec.context, sorted(self.spec.settings.items())

    @cached_property
    def key(self) -> str:
        return digest(self.subject, self._files())

    @cached_property
    def subject(self) -> str:
        return digest(self.content, self.runtime.identity)

    @property
    def uses_torch(self) -> bool:
        return False

    def open(self) -> Backend:
        from gatelab.backends.local.llama import LlamaCppBackend

        return LlamaCppBackend(self.weights.fetch(), self.spec)


@dataclass(frozen=True)
class Server(OnThisMachine):
    spec: ServerModel
    runtime: Runtime

    @property
    def content(self) -> object:
        spec = self.spec
        settings = spec.thinking, spec.context, spec.flags, sorted(spec.env.items()), sorted(spec.extra_body.items())
        return spec.backend, self._made_of(), settings, spec.image, *[spec.gpus] * (spec.gpus > 1)

    @property
    def gpus(self) -> int:
        return self.spec.gpus

    @cached_property
    def key(self) -> str:
        return digest(self.content, self._files(), self.runtime.identity)

    @cached_property
    def setup(self) -> str:
        return digest(self.subject, self._files())

    @cached_property
    def subject(self) -> str:
        return digest(self.content, self.runtime.identity, self.spec.concurrency, self.spec.container_flags)

    @property
    def uses_torch(self) -> bool:
        return False

    def open(self, borrowed: "Record | None" = None, beside: Sequence[int] = ()) -> Backend:
        """`beside` has the bytes of the other models that are to share its card."""
        from gatelab.backends.servers.backend import ServerBackend

        return ServerBackend(self.name, self.spec, self.prepared, self.runtime, self.setup, borrowed, beside)


@dataclass(frozen=True)
class Endpoint(Model):
    spec: EndpointModel

    @property
    def content(self) -> object:
        return "openai", self.spec.url, self.spec.name, *sorted(self.spec.extra_body.items())

    @property
    def secrets(self) -> list[str]:
        return [self.spec.key_env] if self.spec.key_env else []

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
class Retriever(Model):
    """Answers a query with the nearest passages of a corpus."""

    weights: Weights
    address: Address
    version: str
    query_prefix: str
    count: int

    @property
    def content(self) -> object:
        return "retriever", self.version, self.query_prefix, self.count

    @property
    def secrets(self) -> list[str]:
        return [self.address.variable] if self.address.variable else []

    @property
    def rests_on(self) -> list[str]:
        return [self.version]

    def open(self) -> Backend:
        from gatelab.backends.local.retrieval import RetrievalBackend

        return RetrievalBackend(self.weights, self.address, self.version, self.query_prefix, self.count)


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
