"""Ollama answers a prompt that is too long from a part of it, and does not say so. Its own API can be made to."""

from contextlib import suppress

import aiohttp

from gatelab.backends.http.complaints import Complaint
from gatelab.backends.http.connection import Connection
from gatelab.backends.protocol import Request
from gatelab.store.records import Reply

FINGERPRINT = b'"fp_ollama"'
# Its least default, for a version or a proxy that does not tell.
_LEAST_CONTEXT = 2048


class Ollama:
    def __init__(self, connection: Connection) -> None:
        self.context: int | None = None
        self._connection = connection
        self._root = connection.url.removesuffix("/v1")

    async def lost_part_of(self, session: aiohttp.ClientSession, request: Request, reply: Reply) -> bool:
        name, headers = self._connection.name, await self._connection.key.headers()
        if self.context is None:
            self.context = 0
            with suppress(aiohttp.ContentTypeError, ValueError, LookupError, TypeError):
                async with session.get(f"{self._root}/api/ps", headers=headers, allow_redirects=False) as response:
                    loaded = {model["name"]: model for model in (await response.json())["models"]}
                self.context = int((loaded.get(name) or loaded[f"{name}:latest"])["context_length"])
        # Beyond its context, it goes on by forgetting the prompt's start.
        if self.context and reply.tokens_in + reply.tokens_out > self.context:
            return True
        if request.most_tokens < (self.context or _LEAST_CONTEXT):
            return False
        body = {"model": name, "messages": request.messages(), "stream": False, "options": {"num_predict": 1}}
        strict = body | {"truncate": False}
        async with session.post(
            f"{self._root}/api/chat", json=strict, headers=headers, allow_redirects=False
        ) as answer:
            return answer.status != 200 and Complaint(answer.status, answer.headers, await answer.read()).of_length
