"""Any OpenAI-compatible endpoint, asked concurrently, with time-outs and retries."""

import asyncio
import math
import random
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any
from zlib import crc32

import aiohttp

from gatelab.backends.http import ollama
from gatelab.backends.http.completions import read_completion, request_body
from gatelab.backends.http.connection import LONGEST_DELAY, Connection, Unanswered, Unreachable
from gatelab.backends.http.failures import Failures, Outcome
from gatelab.backends.http.identity import Identity
from gatelab.backends.http.keys import Key
from gatelab.backends.http.streams import timed_stream
from gatelab.backends.protocol import Backend, Decoding, Frame, Request, Sink, Timing
from gatelab.backends.replies import TOO_LONG
from gatelab.backends.thinking import of_both, second_try
from gatelab.store.errors import WorkError
from gatelab.store.lab.models import EndpointModel
from gatelab.store.records import Reply

_FIRST_DELAY = 0.25
_LONGEST_RUN = 24
_Run = list[tuple[int, Request]]
"""Requests that go one after another, each with its index."""


@dataclass
class _Bill:
    tokens: tuple[int, int]
    """In and out. Until the response says otherwise, the most that the request can be billed for."""


class OpenAIBackend(Backend):
    caches_by_slot = False
    """Whether a prompt shares work only with the last one of its slot, so that like ones should take turns."""

    def __init__(self, name: str, spec: EndpointModel) -> None:
        place = f"[models.{name}]"
        key = Key(place, spec.key_env, spec.key_command)
        self.connection = Connection(place, spec.url, spec.name, key, spec.timeout)
        self.streams = spec.concurrency
        self.extra_body = spec.extra_body
        self._spec = spec
        self._failures: Failures | None = None
        self._identity = Identity(self.connection, spec.routed)
        self._ollama = ollama.Ollama(self.connection)

    def body(self, request: Request) -> dict[str, Any]:
        return request_body(request)

    def with_marks(self, frame: Frame, content: str) -> str:
        """Put back a mark of reasoning that the server is known to leave out."""
        return content

    def stops_after(self, frame: Frame) -> int | None:
        """Return the tokens after which the rest of a choice is forced, if it need not be waited for."""
        return None

    def lane_fields(self, lane: int) -> dict[str, Any]:
        return {}

    def bench_fields(self) -> dict[str, Any]:
        """Hosted APIs refuse those that force a length or switch a cache off."""
        return {}

    def pids(self) -> list[int]:
        return []

    def choose(self, requests: Sequence[Request], sink: Sink) -> None:
        asyncio.run(self._ask_all(requests, sink))

    def generate(self, requests: Sequence[Request], sink: Sink) -> None:
        self.choose(requests, sink)

    async def _ask_all(self, requests: Sequence[Request], sink: Sink) -> None:
        queue = iter(self._in_runs(requests))
        failures = self._failures = Failures(f"{self.connection.place} {self._spec.url}", sink, self._failures)
        async with self.connection.session() as session:
            try:
                async with asyncio.TaskGroup() as lanes:
                    for lane in range(min(self.streams, len(requests))):
                        lanes.create_task(self._lane(session, lane, queue, failures))
            except ExceptionGroup as errors:
                raise errors.exceptions[0] from None
        failures.finish()

    def _in_runs(self, requests: Sequence[Request]) -> list[_Run]:
        """Shuffled, so that a live scorecard is a fair sample, but with a row's orders together for the cache."""
        shuffled = sorted(enumerate(requests), key=lambda item: _row_of(item[1]))
        if not self.caches_by_slot:
            return [[item] for item in shuffled]
        by_row: dict[object, _Run] = {}
        for index, request in sorted(shuffled, key=lambda item: (item[1].frame.system, item[1].frame.examples)):
            by_row.setdefault((request.frame.system, _row_of(request)), []).append((index, request))
        # Rows that begin alike count as one, and must not leave the other slots idle.
        most = min(_LONGEST_RUN, math.ceil(len(requests) / self.streams))
        return [run[start : start + most] for run in by_row.values() for start in range(0, len(run), most)]

    async def _lane(self, session: aiohttp.ClientSession, lane: int, queue: Iterator[_Run], failures: Failures) -> None:
        for index, request in chain.from_iterable(queue):
            outcome = await self._ask_patiently(session, lane, request, failures.any_answered)
            if again := second_try(request, outcome.reply, self.context or self._ollama.context):
                second = await self._ask_patiently(session, lane, again, True)
                outcome = Outcome(of_both(outcome.reply, second.reply), second.said)
            failures.take(index, _row_of(request), outcome)

    async def _wait_for_turn(self, attempt: int) -> None:
        delay = min(_FIRST_DELAY * (2**attempt - 1), LONGEST_DELAY) * random.uniform(0.75, 1.25)
        if (delay := max(delay, self.connection.quiet_until - time.monotonic())) > 0:
            await asyncio.sleep(delay)

    async def _ask_patiently(
        self, session: aiohttp.ClientSession, lane: int, request: Request, was_up: bool
    ) -> Outcome:
        for attempt in range(self._spec.retries + 1):
            await self._wait_for_turn(attempt)
            try:
                return Outcome(await self._ask_once(session, lane, request))
            except Unanswered as error:
                failed = error
            if not failed.transient:
                break
            self.require_alive()
        if isinstance(failed, Unreachable) and not was_up:
            raise self._unreachable(failed)
        return Outcome(Reply(cause=failed.cause, transient=failed.transient), failed.said)

    def _unreachable(self, error: Unreachable) -> WorkError:
        place = self.connection.place
        return WorkError(f"{place} cannot connect to {self._spec.url} ({error}). Start the server, or mend `url`.")

    async def _ask_once(self, session: aiohttp.ClientSession, lane: int, request: Request) -> Reply:
        body = self.body(request) | self.lane_fields(lane)
        async with self._billed(request) as bill, self.connection.post(session, body, self.extra_body) as accepted:
            payload, seconds = await accepted[0].read(), time.perf_counter() - accepted[1]
            stopped_early = bool(self.stops_after(request.frame))
            if not (found := read_completion(payload, request.frame, self.with_marks, stopped_early)):
                said = self.connection.key.quoted(payload[:2000].decode(errors="replace"))
                raise Unanswered("the response is not a chat completion", f"HTTP 200: {said}")
            reply, signed = found
            await self._identity.require(session, accepted[0], signed)
            if reply.tokens_in:
                bill.tokens = reply.tokens_in, reply.tokens_out
            if ollama.FINGERPRINT in payload and await self._ollama.lost_part_of(session, request, reply):
                reply = Reply(cause=TOO_LONG, tokens_in=reply.tokens_in, tokens_out=reply.tokens_out)
        return replace(reply, seconds=seconds, refused_settings=self.connection.refused_settings(body))

    @asynccontextmanager
    async def _billed(self, request: Request) -> AsyncIterator[_Bill]:
        """Set aside the most that a request can cost before it goes, so that a limit is never passed."""
        if not (self.allowance and (price := self._spec.price)):
            yield _Bill((0, 0))
            return
        bill = _Bill((request.most_tokens, request.frame.decoding.max_tokens))
        most = price.of(*bill.tokens)
        while not self.allowance.reserve(most):
            await asyncio.sleep(0.05)
        try:
            yield bill
        except (Unanswered, WorkError) as error:
            if isinstance(error, WorkError) or error.said:  # turned away, not lost
                bill.tokens = 0, 0
            raise
        finally:
            self.allowance.settle(most, price.of(*bill.tokens))

    def time(self, prompts: Sequence[str], tokens: int) -> list[Timing]:
        return asyncio.run(self._time_all(prompts, Frame(decoding=Decoding(max_tokens=tokens))))

    async def _time_all(self, prompts: Sequence[str], frame: Frame) -> list[Timing]:
        """A round in which any stream fails is timed again, whole, on prompts that no cache has seen."""
        async with self.connection.session(streaming=True) as session:
            for attempt in range(self._spec.retries + 1):
                await self._wait_for_turn(attempt)
                requests = [Request(frame, f"Try {attempt + 1}. {text}" if attempt else text) for text in prompts]
                ends = await asyncio.gather(*(self._time(session, r) for r in requests), return_exceptions=True)
                if not (failed := next((end for end in ends if isinstance(end, BaseException)), None)):
                    return [end for end in ends if isinstance(end, Timing)]
                if not isinstance(failed, Unanswered):
                    raise failed
                self.require_alive()
                if not failed.transient:
                    break
        if isinstance(failed, Unreachable):
            raise self._unreachable(failed)
        raise WorkError(f"{self.connection.place} cannot be timed: {self.connection.key.quoted(str(failed))}.")

    async def _time(self, session: aiohttp.ClientSession, request: Request) -> Timing:
        body = self.body(request) | {"stream": True, "stream_options": {"include_usage": True}} | self.bench_fields()
        async with self._billed(request) as bill, self.connection.post(session, body, self.extra_body) as accepted:
            timing, signed = await timed_stream(accepted[0].content, accepted[1], self._spec.timeout)
            await self._identity.require(session, accepted[0], signed)
            bill.tokens = timing.prompt_tokens, timing.tokens + timing.hidden_tokens
        return timing


def _row_of(request: Request) -> int:
    """A prompt starts with its row's text, whatever the order of the options."""
    return crc32(request.text.partition("\n")[0].encode())
