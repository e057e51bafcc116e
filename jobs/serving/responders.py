"""The ways in which what is served answers a chat-completions request."""

import asyncio
import json
import secrets
import time
from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

from aiohttp import ClientError, ClientSession, web
from pydantic import ValidationError

from gatelab.backends.http.completions import decoding_fields
from gatelab.backends.http.connection import CHAT, Unanswered
from gatelab.backends.http.openai import OpenAIBackend
from gatelab.backends.protocol import Backend, Frame, Request
from gatelab.backends.replies import CUT_OFF, EMPTY, SPENT_ON_REASONING, TOO_LONG
from gatelab.jobs.steps.standalone import Standalone
from gatelab.store.content import storable
from gatelab.store.lab.models import Decodes
from gatelab.store.records import Reply

Body = dict[str, Any]
_SYSTEM = ("system", "developer")


def _bad(problem: str) -> Unanswered:
    return Unanswered(problem, status=400)


def _messages(body: Body) -> list[Body]:
    messages = body.get("messages")
    if not isinstance(messages, list) or not messages or not all(isinstance(m, dict) and "role" in m for m in messages):
        raise _bad("`messages` must be a list of objects, each with a `role` and its `content`.")
    return messages


def _text(message: Body) -> str:
    content = message.get("content")
    parts: list[Any] = content if isinstance(content, list) else [{"text": content}]
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts):
        raise _bad("Only text is taken here.")
    return storable("\n".join(part["text"] for part in parts))


def _with_its_prompt(frame: Frame, messages: list[Body]) -> list[Body]:
    """The candidate's system prompt goes before the client's, in one message, as many templates allow no more."""
    if not frame.system and not frame.examples:
        return messages
    system = [frame.system, *(_text(message) for message in messages if message["role"] in _SYSTEM)]
    lead = Request(replace(frame, system="\n\n".join(filter(None, system))), "").messages()[:-1]
    return [*lead, *(message for message in messages if message["role"] not in _SYSTEM)]


class Responder(ABC):
    paths: tuple[str, ...] = (CHAT,)

    @abstractmethod
    async def respond(self, request: web.Request, body: Body, path: str, name: str) -> web.StreamResponse: ...


class Relay(Responder):
    """Passes a request on to a server, so that streams, tools and images work as they do there."""

    def __init__(self, backend: OpenAIBackend, frame: Frame) -> None:
        self._backend, self._frame = backend, frame
        if not frame.system and not frame.examples:
            self.paths = (CHAT, "completions")

    @cached_property
    def _session(self) -> ClientSession:
        return self._backend.connection.session(streaming=True)

    async def respond(self, request: web.Request, body: Body, path: str, name: str) -> web.StreamResponse:
        backend = self._backend
        defaults = backend.body(Request(self._frame, "")) if path == CHAT else decoding_fields(self._frame.decoding)
        theirs = backend.extra_body | {field: value for field, value in body.items() if value is not None}
        if path == CHAT:
            theirs["messages"] = _with_its_prompt(self._frame, _messages(body))
        given = theirs.keys() | ({"max_tokens"} if "max_completion_tokens" in theirs else set())
        ours = {field: value for field, value in defaults.items() if field not in given}
        inner, outer = (f'"model":{json.dumps(each)}'.encode() for each in (backend.connection.name, name))
        async with backend.connection.post(self._session, ours, theirs, path) as (upstream, _):
            if upstream.content_type != "text/event-stream":
                return web.Response(
                    body=(await upstream.read()).replace(inner, outer), content_type=upstream.content_type
                )
            response = web.StreamResponse(headers={"Content-Type": upstream.content_type})
            await response.prepare(request)
            try:
                async for line in upstream.content:
                    await response.write(line.replace(inner, outer))
            except ClientError, TimeoutError, ConnectionError:
                # A clean end would pass for a whole answer.
                with suppress(AttributeError):
                    request.transport.abort()  # type: ignore[union-attr]
        return response


class _InProcess[T](Responder):
    """Answers, in one batch, all that arrived while the last batch ran."""

    def __init__(self) -> None:
        self._waiting: list[tuple[T, asyncio.Future[Reply]]] = []
        self._working: asyncio.Task[None] | None = None

    @abstractmethod
    def _question(self, body: Body, messages: list[Body]) -> T: ...

    @abstractmethod
    def _answer(self, questions: list[T]) -> list[Reply]: ...

    async def _work(self) -> None:
        while batch := [(question, future) for question, future in self._waiting if not future.done()]:
            self._waiting = []
            try:
                replies = await asyncio.to_thread(self._answer, [question for question, _ in batch])
            except Exception as error:
                replies = [Reply(cause=f"{type(error).__name__}: {error}", transient=True)] * len(batch)
            for (_, future), reply in zip(batch, replies, strict=True):
                if not future.done():
                    future.set_result(reply)

    async def respond(self, request: web.Request, body: Body, path: str, name: str) -> web.StreamResponse:
        messages = _messages(body)
        if messages[-1]["role"] != "user" or not _text(messages[-1]).strip():
            raise _bad("The last message must be the user's, and not empty.")
        if body.get("tools") or body.get("n") not in (None, 1):
            raise _bad(f"{name} gives one answer, and calls no tools.")
        future: asyncio.Future[Reply] = asyncio.get_running_loop().create_future()
        self._waiting.append((self._question(body, messages), future))
        if not self._working or self._working.done():
            self._working = asyncio.create_task(self._work())
        return _completion(await future, name, bool(body.get("stream")))


class Decider(_InProcess[str]):
    """Puts the last message to the candidate, just as its gate put each row."""

    def __init__(self, standalone: Standalone) -> None:
        super().__init__()
        self._standalone = standalone

    def _question(self, body: Body, messages: list[Body]) -> str:
        return _text(messages[-1])

    def _answer(self, questions: list[str]) -> list[Reply]:
        return [
            Reply(
                answer.value,
                answer.probabilities,
                answer.cause,
                tokens_in=sum(call.stored.reply.tokens_in for call in answer.calls),
                tokens_out=sum(call.stored.reply.tokens_out for call in answer.calls),
            )
            for answer in self._standalone.answers(questions)
        ]


class Writer(_InProcess[Request]):
    def __init__(self, backend: Backend, frame: Frame) -> None:
        super().__init__()
        self._backend, self._frame = backend, frame

    def _question(self, body: Body, messages: list[Body]) -> Request:
        messages = _with_its_prompt(self._frame, messages)
        system = "\n\n".join(_text(message) for message in messages if message["role"] in _SYSTEM)
        turns = [message for message in messages if message["role"] not in _SYSTEM]
        if any(turn["role"] != ("user", "assistant")[number % 2] for number, turn in enumerate(turns)):
            raise _bad("The user and the assistant must take turns, the user first.")
        if body.get("stop") or (body.get("response_format") or {"type": "text"}) != {"type": "text"}:
            raise _bad("`stop` and `response_format` need a model on llama-server or vLLM.")
        given = {field: body.get(field) for field in Decodes.model_fields}
        try:
            wanted = Decodes.model_validate(
                given | {"max_tokens": body.get("max_completion_tokens", given["max_tokens"])}
            )
        except ValidationError as error:
            raise _bad(f"`{error.errors()[0]['loc'][0]}`: {error.errors()[0]['msg']}.") from None
        *earlier, last = map(_text, turns)
        examples = tuple(zip(earlier[::2], earlier[1::2], strict=True))
        return Request(Frame((), system, examples, replace(self._frame.decoding, **wanted.decoding())), last)

    def _answer(self, questions: list[Request]) -> list[Reply]:
        replies: dict[int, Reply] = {}
        self._backend.generate(questions, replies.__setitem__)
        return [replies[index] for index in range(len(questions))]


def _completion(reply: Reply, name: str, stream: bool) -> web.Response:
    cut = reply.cause in (CUT_OFF, SPENT_ON_REASONING) and reply.text is not None
    if reply.cause and not cut and reply.cause != EMPTY:
        raise Unanswered(f"{name} gave no answer: {reply.cause}.", status=400 if reply.cause == TOO_LONG else 502)
    message = {"role": "assistant", "content": reply.text} | ({"reasoning": reply.reasoning} if reply.reasoning else {})
    choice = {"index": 0, "delta" if stream else "message": message, "finish_reason": "length" if cut else "stop"}
    used = {"prompt_tokens": reply.tokens_in, "completion_tokens": reply.tokens_out}
    document = {
        "id": f"chatcmpl-{secrets.token_hex(12)}",
        "object": "chat.completion.chunk" if stream else "chat.completion",
        "created": int(time.time()),
        "model": name,
        "choices": [choice | ({"probabilities": reply.probabilities} if reply.probabilities else {})],
        "usage": used | {"total_tokens": sum(used.values())},
    }
    if stream:
        return web.Response(text=f"data: {json.dumps(document)}\n\ndata: [DONE]\n\n", content_type="text/event-stream")
    return web.json_response(document)
