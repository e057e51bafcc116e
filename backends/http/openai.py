"""Any OpenAI-compatible endpoint, asked concurrently, with time-outs and retries."""

import asyncio
import json
import os
import random
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any
from zlib import crc32

import aiohttp

from gatelab.backends.http.completions import read_completion, request_body
from gatelab.backends.http.failures import REFUSED, Failures, Outcome
from gatelab.backends.protocol import Backend, Request, Sink
from gatelab.store.errors import LabError, WorkError
from gatelab.store.lab.schema import EndpointModel
from gatelab.store.records import Reply

_FIRST_DELAY = 0.25
_LONGEST_DELAY = 120.0
_WORTH_RETRYING = (408, 409, 425, 429)
_TOO_LONG = ("context length", "context size", "context_length", "too long", "too many tokens")
# Fields that some endpoints refuse. Without them an answer is still checked against the options.
_OPTIONAL_FIELDS = {
    "logprobs": ("logprobs", "top_logprobs"),
    "response_format": ("response_format",),
    "json_schema": ("response_format",),
    "seed": ("seed",),
}


class OpenAIBackend(Backend):
    def __init__(self, name: str, spec: EndpointModel) -> None:
        self._place = f"[models.{name}]"
        self._spec = spec
        self._key = os.environ.get(spec.key_env or "", "").strip()
        self._renamed: dict[str, str | None] = {}
        self._paused_until = 0.0

    def choose(self, requests: Sequence[Request], sink: Sink) -> None:
        asyncio.run(self._ask_all(requests, sink))

    def generate(self, requests: Sequence[Request], sink: Sink) -> None:
        self.choose(requests, sink)

    async def _ask_all(self, requests: Sequence[Request], sink: Sink) -> None:
        # Shuffled, so that a live scorecard is a fair sample, but with a row's orders together for the prompt cache.
        queue = iter(sorted(enumerate(requests), key=lambda item: _row_of(item[1])))
        failures = Failures(f"{self._place} {self._spec.url}", sink)
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(total=self._spec.timeout),
            headers={"Authorization": f"Bearer {self._key}"} if self._key else None,
        ) as session:
            try:
                async with asyncio.TaskGroup() as lanes:
                    for _ in range(self._spec.concurrency):
                        lanes.create_task(self._lane(session, queue, failures))
            except ExceptionGroup as errors:
                raise errors.exceptions[0] from None
        failures.finish()

    async def _lane(
        self, session: aiohttp.ClientSession, queue: Iterator[tuple[int, Request]], failures: Failures
    ) -> None:
        for index, request in queue:
            for attempt in range(self._spec.retries + 1):
                delay = min(_FIRST_DELAY * (2**attempt - 1), _LONGEST_DELAY) * random.uniform(0.75, 1.25)
                if (delay := max(delay, self._paused_until - time.monotonic())) > 0:
                    await asyncio.sleep(delay)
                must_connect = attempt == self._spec.retries and not failures.any_answered
                outcome = await self._ask_once(session, request, must_connect)
                if not outcome.reply.transient:
                    break
            failures.take(index, _row_of(request), outcome)

    async def _ask_once(self, session: aiohttp.ClientSession, request: Request, must_connect: bool) -> Outcome:
        body = {
            renamed: value
            for field, value in request_body(self._spec.name, request).items()
            if (renamed := self._renamed.get(field, field))
        }
        started = time.perf_counter()
        try:
            # No redirects: a prompt goes only to the address that the lab names.
            url = f"{self._spec.url}/chat/completions"
            async with session.post(url, json=body, allow_redirects=False) as response:
                payload = await response.read()
        except TimeoutError:
            return _lost(f"no reply within {self._spec.timeout:g} s")
        except aiohttp.ClientError as error:
            if must_connect and isinstance(error, aiohttp.ClientConnectorError):
                raise WorkError(
                    f"{self._place} cannot connect to {self._spec.url} ({error.os_error}). "
                    "Start the server, or mend `url`."
                ) from None
            return _lost(f"connection lost ({type(error).__name__})")
        if response.status == 200 and (reply := read_completion(payload, request.frame.names)):
            return Outcome(replace(reply, seconds=time.perf_counter() - started))
        message = self._message(payload)
        said = f"HTTP {response.status}: {message[:300]}"
        if response.status == 200:
            return _lost("the response is not a chat completion", said)
        if response.status in _WORTH_RETRYING or response.status >= 500:
            if response.status == 429 or "Retry-After" in response.headers:
                self._pause(response.headers.get("Retry-After", ""))
            return _lost(f"HTTP {response.status}", said)
        if response.status in (400, 422) and self._adapt(message, body):
            return await self._ask_once(session, request, must_connect)
        return Outcome(Reply(cause=self._cause_of_refusal(response.status, message, said)), said)

    def _pause(self, retry_after: str) -> None:
        """Hold back every lane, since a rate limit is on the account and not on the request."""
        seconds = float(retry_after) if retry_after.replace(".", "", 1).isdecimal() else 1.0
        self._paused_until = max(self._paused_until, time.monotonic() + min(seconds, _LONGEST_DELAY))

    def _adapt(self, message: str, body: dict[str, Any]) -> bool:
        """Drop or rename a field that the endpoint names in its refusal."""
        changes: dict[str, str | None] = {
            field: None for word, fields in _OPTIONAL_FIELDS.items() if word in message for field in fields
        }
        if "max_completion_tokens" in message and "nsupported" in message:
            changes["max_tokens"] = "max_completion_tokens"
        changes = {field: renamed for field, renamed in changes.items() if field in body}
        for field in changes.keys() - self._renamed.keys():
            print(f"The endpoint refuses `{field}`; asking without it.", flush=True)
        self._renamed |= changes
        return bool(changes)

    def _cause_of_refusal(self, status: int, message: str, said: str) -> str:
        """Raise where no other request could fare better."""
        if status in (401, 403):
            remedy = f"Check the key in {self._spec.key_env}." if self._spec.key_env else "Set `key_env`."
            raise WorkError(f"{self._place} was refused ({said}). {remedy}")
        if status == 404:
            raise LabError(
                f"{self._place} {self._spec.url} has no model {self._spec.name!r} ({said}). "
                "Check `name`, and that `url` ends as the server wants, usually in /v1."
            )
        if status not in (400, 413, 422):
            raise WorkError(f"{self._place} {self._spec.url} refused the request ({said}). Check `url`.")
        if status == 413 or (any(phrase in message for phrase in _TOO_LONG) and "max_tokens" not in message):
            return "the prompt is too long for the model"
        return REFUSED

    def _message(self, payload: bytes) -> str:
        text = payload.decode(errors="replace")
        try:
            text = str(json.loads(text)["error"]["message"])
        except (ValueError, LookupError, TypeError):
            text = " ".join(text.split())
        # Some servers quote the key that they refuse.
        return text.replace(self._key, "[key]") if self._key else text


def _row_of(request: Request) -> int:
    """A prompt starts with its row's text, whatever the order of the options."""
    return crc32(request.text.partition("\n")[0].encode())


def _lost(cause: str, said: str = "") -> Outcome:
    return Outcome(Reply(cause=cause, transient=True), said)
