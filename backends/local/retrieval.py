"""Embeds texts, and finds the passages of a corpus that are nearest to a query."""

from collections.abc import Sequence

from gatelab.backends.local.encoding import TextEncoder
from gatelab.backends.machine.weights import Weights
from gatelab.backends.protocol import Backend, Request, Sink, TimedSink
from gatelab.store.corpus.chunks import Address
from gatelab.store.corpus.homes import Vector, open_home
from gatelab.store.errors import LabError
from gatelab.store.records import Reply

_AT_ONCE = 64
_POOLING = "1_Pooling/config.json"


class Embedding:
    def __init__(self, weights: Weights) -> None:
        self._encoder = TextEncoder(weights).for_answering()
        # A model that does not say how it pools takes the mean. One that does, and cannot be read, must not.
        pooling = weights.settings(_POOLING) if weights.has(_POOLING) else {"pooling_mode": "mean"}
        modes = {
            pooling.get("pooling_mode"),
            *(key.removeprefix("pooling_mode_") for key in pooling if pooling[key] is True),
        }
        self._first_token = bool(modes & {"cls", "cls_token"})
        if not self._first_token and not modes & {"mean", "mean_tokens"}:
            raise LabError(f"{weights.location} pools by neither the mean nor the first token. Name another embedder.")

    def __call__(self, texts: Sequence[str]) -> tuple[Vector, list[bool]]:
        vectors, cut = self._encoder.embed(texts, self._first_token)
        return vectors.numpy(), cut


class RetrievalBackend(Backend):
    def __init__(self, weights: Weights, address: Address, version: str, prefix: str, count: int) -> None:
        self._embed, self._home = Embedding(weights), open_home(address)
        self._version, self._prefix, self._count = version, prefix, count

    def choose(self, requests: Sequence[Request], sink: Sink) -> None:
        raise NotImplementedError("a retriever only finds passages")

    def generate(self, requests: Sequence[Request], sink: Sink) -> None:
        timed = TimedSink(sink)
        for start in range(0, len(requests), _AT_ONCE):
            vectors, cut = self._embed([self._prefix + request.text for request in requests[start : start + _AT_ONCE]])
            texts = [
                "\n\n".join(f"[{n}] {p.title or p.url}\n{p.text.strip()}" for n, p in enumerate(passages, 1))
                for passages in self._home.search(vectors, self._count, self._version)
            ]
            timed([(start + at, Reply(text, input_cut=cut[at])) for at, text in enumerate(texts)])

    def close(self) -> None:
        self._home.close()
