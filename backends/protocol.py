"""The two things that a model does: `generate` and `choose`."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from gatelab.store.content import digest
from gatelab.store.records import Option, Reply

NO_MATCH = "none_of_these"
"""The option by which a rule's stem says that no operation fits."""


@dataclass(frozen=True)
class Decoding:
    temperature: float = 0.0
    top_p: float = 1.0
    max_tokens: int = 1024
    seed: int = 0


@dataclass(frozen=True, eq=False)
class Frame:
    """What the requests for many rows have in common."""

    options: tuple[Option, ...] = ()
    """In the order shown. With none, the request is to generate."""
    system: str = ""
    examples: tuple[tuple[str, str], ...] = ()
    decoding: Decoding = field(default_factory=Decoding)

    @cached_property
    def key(self) -> str:
        return digest(self)

    @cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(option.name for option in self.options)


class Request(NamedTuple):
    frame: Frame
    text: str

    def messages(self) -> list[dict[str, str]]:
        turns = [("system", self.frame.system)] if self.frame.system else []
        for asked, answered in self.frame.examples:
            turns += [("user", asked), ("assistant", answered)]
        return [{"role": role, "content": content} for role, content in [*turns, ("user", self.text)]]


Sink = Callable[[int, Reply], None]
"""Takes a request's index and its reply, as soon as that is known."""


class TimedSink:
    """Hands over a batch of replies, each with its share of the time that the batch took."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self._since = time.perf_counter()

    def __call__(self, replies: Sequence[tuple[int, Reply]]) -> None:
        seconds = (time.perf_counter() - self._since) / len(replies)
        for index, reply in replies:
            self._sink(index, replace(reply, seconds=seconds))
        self._since = time.perf_counter()


class Backend(ABC):
    """A loaded model. Each request gets exactly one reply, in any order.

    A request that fails alone gets a reply with a cause. Where no request could succeed, raise LabError.
    """

    @abstractmethod
    def choose(self, requests: Sequence[Request], sink: Sink) -> None:
        """Reply with the name of one of the frame's options, and their probabilities where those are known."""

    def generate(self, requests: Sequence[Request], sink: Sink) -> None:
        """Reply with free text."""
        raise NotImplementedError(f"{type(self).__name__} only chooses")

    def ask(self, requests: Sequence[Request], sink: Sink) -> None:
        for method, with_options in ((self.choose, True), (self.generate, False)):
            indices = [i for i, request in enumerate(requests) if bool(request.frame.options) == with_options]
            if indices:
                method([requests[index] for index in indices], _renumbered(sink, indices))


def _renumbered(sink: Sink, indices: list[int]) -> Sink:
    return lambda index, reply: sink(indices[index], reply)
