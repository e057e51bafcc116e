"""The two things that a model does: `generate` and `choose`."""

import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, Protocol

from gatelab.store.content import digest
from gatelab.store.records import Option, Reply

NO_MATCH = "none_of_these"
"""The option by which a rule's stem says that no operation fits."""
NAME_ONE = "Answer with the name of one option, and nothing else."
LOOPBACK = "127.0.0.1"
SERVED_HEADER = "X-Gatelab-Served"
PAUSED_HEADER = "X-Gatelab-Paused"
"""On the responses of `gatelab serve`: what is served, and that it will be back."""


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


@dataclass(frozen=True, eq=False)
class ReasonedFrame(Frame):
    """The model gives its reasons before it chooses. The backend adds the words that ask for that."""

    reasoned: bool = True


class Request(NamedTuple):
    frame: Frame
    text: str

    def template_switches(self, thinking: bool | None) -> dict[str, bool]:
        # A choice is read off the first tokens, so the model must not start by thinking.
        thinking = False if self.frame.options else thinking
        return {} if thinking is None else {"enable_thinking": thinking}

    @property
    def most_tokens(self) -> int:
        """No token is shorter than a byte. The rest is for the template and a constraint."""
        texts = [*(message["content"] for message in self.messages()), *self.frame.names]
        return 100 + sum(len(text.encode()) + 10 for text in texts)

    def messages(self) -> list[dict[str, str]]:
        turns = [("system", self.frame.system)] if self.frame.system else []
        for asked, answered in self.frame.examples:
            turns += [("user", asked), ("assistant", answered)]
        return [{"role": role, "content": content} for role, content in [*turns, ("user", self.text)]]


Progress = Callable[[int, int, str], None]
"""Takes the steps done, their total and a note."""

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


class Timing(NamedTuple):
    """One generation of a bench. Times are seconds after it was asked for."""

    first_token: float
    last_token: float
    tokens: int
    """Those that came between these two times, both included."""
    prompt_tokens: int
    in_first_chunk: int = 1
    cached_tokens: int = 0
    hidden_tokens: int = 0
    """Reasoning that was counted but not streamed."""
    own_decode_rate: float | None = None
    """By the server's own clock."""

    @property
    def decode_rate(self) -> float | None:
        timed, seconds = self.tokens - self.in_first_chunk, self.last_token - self.first_token
        return timed / seconds if timed > 0 and seconds > 0 else None


class Allowance(Protocol):
    """The money that a run may still spend."""

    def reserve(self, most: float) -> bool:
        """Say whether a request may go now. Raise if it never may."""

    def settle(self, most: float, spent: float) -> None: ...


class Backend(ABC):
    """A loaded model. Each request gets exactly one reply, in any order.

    A request that fails alone gets a reply with a cause. Where no request could succeed, raise LabError.
    """

    context: int | None = None
    """The tokens that a prompt and its reply may have together, where that is known."""
    streams: int = 1
    """How many generations it runs side by side."""
    runtime: str = ""
    allowance: Allowance | None = None

    @abstractmethod
    def choose(self, requests: Sequence[Request], sink: Sink) -> None:
        """Reply with the name of one of the frame's options, and their probabilities where those are known."""

    def generate(self, requests: Sequence[Request], sink: Sink) -> None:
        """Reply with free text."""
        raise NotImplementedError(f"{type(self).__name__} only chooses")

    def time(self, prompts: Sequence[str], tokens: int) -> list[Timing]:
        """Generate this many tokens for each prompt, all at once, with no help from any cache."""
        raise NotImplementedError(f"{type(self).__name__} only chooses")

    def pids(self) -> list[int]:
        """The processes on this machine that hold the model."""
        return [os.getpid()]

    def require_alive(self) -> None:  # noqa: B027 - most live in this process
        """Raise with the cause if what it started has died."""

    def close(self) -> None:  # noqa: B027 - most hold nothing that outlives the process
        """Stop whatever it started."""

    def ask(self, requests: Sequence[Request], sink: Sink) -> None:
        for method, with_options in ((self.choose, True), (self.generate, False)):
            indices = [i for i, request in enumerate(requests) if bool(request.frame.options) == with_options]
            if indices:
                method([requests[index] for index in indices], _renumbered(sink, indices))


def _renumbered(sink: Sink, indices: list[int]) -> Sink:
    return lambda index, reply: sink(indices[index], reply)
