"""Whether the model that answers is the one that the lab names. llama-server answers to any name."""

import asyncio

import aiohttp

from gatelab.backends.http.connection import CHAT, WORTH_RETRYING, Connection, Unanswered
from gatelab.backends.protocol import SERVED_HEADER
from gatelab.store.errors import WorkError

_NOBODY = "gatelab-no-such-model"
_TO_NOBODY = {"model": _NOBODY, "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}


class Identity:
    def __init__(self, connection: Connection, routed: bool) -> None:
        self._connection, self._routed = connection, routed
        self._accepted: str | None = None
        self._probe: asyncio.Task[bool] | None = None

    async def require(self, session: aiohttp.ClientSession, response: aiohttp.ClientResponse, signed: str) -> None:
        """`signed` is the model that the response names, if any."""
        if self._routed or not signed or signed == self._accepted or SERVED_HEADER in response.headers:
            return
        place, url, name = self._connection.place, self._connection.url, self._connection.name
        if not (self._accepted or _same_file(name, signed)) and await self._answers_to_any_name(session):
            raise WorkError(
                f"{place} asks for {name!r}, but {url} answers with {signed[:200]!r}, whatever is asked for. "
                "Load the right model there, or if this is it, put that in `name`."
            )
        # An endpoint that refuses other names knows ours as an alias, such as for a dated version.
        self._accepted = self._accepted or signed
        if not _same_file(signed, self._accepted):
            raise WorkError(
                f"{place} {url} answered with {self._accepted[:200]!r}, and now with {signed[:200]!r}. "
                "Keep it to one model, and run the command again, with --fresh if the first was the wrong one. "
                "For a router, set `routed = true`."
            )

    async def _answers_to_any_name(self, session: aiohttp.ClientSession) -> bool:
        """The requests that are in flight share one probe."""
        if not self._probe or self._probe.done():
            self._probe = asyncio.create_task(self._ask_nobody(session))
        return await asyncio.shield(self._probe)

    async def _ask_nobody(self, session: aiohttp.ClientSession) -> bool:
        url, headers = f"{self._connection.url}/{CHAT}", await self._connection.key.headers()
        async with session.post(url, json=_TO_NOBODY, headers=headers, allow_redirects=False) as response:
            status = response.status
            # Some gateways refuse an unknown model with a 5xx, and then name it.
            if status in WORTH_RETRYING or (status >= 500 and _NOBODY.encode() not in await response.read()):
                raise Unanswered(f"it signs with another name than `name`, and checking that got HTTP {status}")
            return status == 200


def _same_file(one: str, other: str) -> bool:
    """Either may give the folder, or the suffix, that the other leaves out."""
    short, long = sorted((f"/{name.casefold().removesuffix('.gguf').lstrip('/')}" for name in (one, other)), key=len)
    return long.endswith(short)
