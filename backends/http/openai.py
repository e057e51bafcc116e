"""Any OpenAI-compatible endpoint, asked concurrently, with time-outs and retries."""

import asyncio
import json
import os
import random
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import aiohttp

from gatelab.backends.http.completions import read_completion, request_body
from gatelab.backends.protocol import Backend, Request, Sink
from gatelab.store.errors import LabError, WorkError
from gatelab.store.lab.schema import EndpointModel
from gatelab.store.records import Reply

_FIRST_DELAY = 0.25
_LONGEST_DELAY = 120.0
_LOST_IN_A_ROW = 64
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
        self._answered = False
        self._lost_in_a_row = 0

    def choose(self, requests: Sequence[Request], sink: Sink) -> None:
        asyncio.run(self._ask_all(requests, sink))

    def generate(self, requests: Sequence[Request], sink: Sink) -> None:
        self.choose(requests, sink)

    async def _ask_all(self, requests: Sequence[Request], sink: Sink) -> None:
        # In prefix order, for the server's prompt cache.
        queue = iter(sorted(enumerate(requests), key=lambda item: (item[1].frame.system, item[1].text)))
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(total=self._spec.timeout),
            headers={"Authorization": f"Bearer {self._key}"} if self._key else None,
        ) as session:
            try:
                async with asyncio.TaskGroup() as lanes:
                    for _ in range(self._spec.concurrency):
                        lanes.create_task(self._lane(session, queue, sink))
            except ExceptionGroup as failures:
                raise failures.exceptions[0] from None

    async def _lane(self, session: aiohttp.ClientSession, queue: Iterator[tuple[int, Request]], sink: Sink) -> None:
        for index, request in queue:
            for attempt in range(self._spec.retries + 1):
                delay = min(_FIRST_DELAY * (2**attempt - 1), _LONGEST_DELAY) * random.uniform(0.75, 1.25)
                if (delay := max(delay, self._paused_until - time.monotonic())) > 0:
                    await asyncio.sleep(delay)
                reply = await self._ask_once(session, request, last_try=attempt == self._spec.retries)
                if not reply.transient:
                    break
            sink(index, reply)
            self._answered |= not reply.transient
            self._lost_in_a_row = self._lost_in_a_row + 1 if reply.transient else 0
            if self._lost_in_a_row >= _LOST_IN_A_ROW:
                raise WorkError(
                    f"{self._place} {self._spec.url} failed {_LOST_IN_A_ROW} requests in a row ({reply.cause}). "
                    "Check the server, then run the command again; the answers so far are kept."
                )

    async def _ask_once(self, session: aiohttp.ClientSession, request: Request, last_try: bool) -> Reply:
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
            return Reply(cause=f"no reply within {self._spec.timeout:g} s", transient=True)
        except aiohttp.ClientError as error:
            if last_try and not self._answered and isinstance(error, aiohttp.ClientConnectorError):
                raise WorkError(
                    f"{self._place} cannot connect to {self._spec.url} ({error.os_error}). "
                    "Start the server, or mend `url`."
                ) from None
            return Reply(cause=f"connection lost ({type(error).__name__})", transient=True)
        if response.status == 200:
            reply = read_completion(payload, request.frame.names)
            if reply is None:
                return Reply(cause="the response is not a chat completion", transient=True)
            return replace(reply, seconds=time.perf_counter() - started)
        if response.status in _WORTH_RETRYING or response.status >= 500:
            if response.status == 429 or "Retry-After" in response.headers:
                self._pause(response.headers.get("Retry-After", ""))
            return Reply(cause=f"HTTP {response.status}", transient=True)
        message = self._message(payload)
        if response.status in (400, 422) and self._adapt(message, body):
            return await self._ask_once(session, request, last_try)
        return self._refused(response.status, message)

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

    def _refused(self, status: int, message: str) -> Reply:
        said = f"HTTP {status}: {message[:300]}"
        if status in (401, 403):
            remedy = f"Check the key in {self._spec.key_env}." if self._spec.key_env else "Set `key_env`."
            raise WorkError(f"{self._place} was refused ({said}). {remedy}")
        if status == 404:
            raise LabError(
                f"{self._place} {self._spec.url} has no model {self._spec.name!r} ({said}). "
                "Check `name`, and that `url` ends as the server wants, usually in /v1."
            )
        if status == 413 or any(phrase in message for phrase in _TOO_LONG):
            return Reply(cause="the prompt is too long for the model")
        if status in (400, 422) and ("content" in message and ("filter" in message or "policy" in message)):
            return Reply(cause="stopped by the endpoint's content filter")
        if status in (400, 422) and self._answered:
            return Reply(cause=said, transient=True)
        raise WorkError(f"{self._place} {self._spec.url} refused the request ({said}). Mend the setting that it names.")

    def _message(self, payload: bytes) -> str:
        text = payload.decode(errors="replace")
        try:
            text = str(json.loads(text)["error"]["message"])
        except (ValueError, LookupError, TypeError):
            text = " ".join(text.split())
        # Some servers quote the key that they refuse.
        return text.replace(self._key, "[key]") if self._key else text
