"""One request to an OpenAI-compatible endpoint, up to the point where it is accepted."""

import asyncio
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any
from urllib.parse import unquote

import aiohttp

from gatelab.backends.http.complaints import Complaint
from gatelab.backends.http.failures import REFUSED
from gatelab.backends.http.keys import Key
from gatelab.backends.protocol import PAUSED_HEADER, SERVED_HEADER
from gatelab.backends.replies import TOO_LONG
from gatelab.store.errors import LabError, WorkError

LONGEST_DELAY = 120.0
CHAT = "chat/completions"
WORTH_RETRYING = (408, 409, 425, 429)
_DECODING = ("temperature", "top_p", "seed")


class Unanswered(Exception):
    """This request failed, and another may not."""

    def __init__(self, cause: str, said: str = "", *, transient: bool = True, status: int = 502) -> None:
        super().__init__(said or cause)
        self.cause, self.said, self.transient, self.status = cause, said, transient, status


class Unreachable(Unanswered):
    pass


class Connection:
    def __init__(self, place: str, url: str, name: str, key: Key, timeout: float) -> None:
        self.place, self.url, self.name, self.key = place, url, name, key
        self.quiet_until = 0.0
        """Shared by every request, since a rate limit is on the account."""
        self._timeout = timeout
        self._renamed: dict[str, str | None] = {}

    def session(self, streaming: bool = False) -> aiohttp.ClientSession:
        """A stream may take any time, as long as it does not stall."""
        limits = {"sock_read": self._timeout, "sock_connect": self._timeout} if streaming else {"total": self._timeout}
        timeout = aiohttp.ClientTimeout(**limits)
        # llama-server hangs up after a stream without saying so, and the next request on that connection is lost.
        connector = aiohttp.TCPConnector(limit=0, force_close=streaming)
        return aiohttp.ClientSession(connector=connector, timeout=timeout, read_bufsize=1 << 20)

    def refused_settings(self, body: Mapping[str, Any]) -> tuple[str, ...]:
        return tuple(field for field in _DECODING if field in body and field in self._renamed)

    @asynccontextmanager
    async def post(
        self, session: aiohttp.ClientSession, ours: Mapping[str, Any], theirs: Mapping[str, Any], path: str = CHAT
    ) -> AsyncIterator[tuple[aiohttp.ClientResponse, float]]:
        """Yield the response, and when its request was sent. Only `ours` are dropped if the endpoint refuses them."""
        try:
            response, sent_at = await self._accepted(session, ours, theirs, path)
            async with response:
                yield response, sent_at
        except TimeoutError:
            raise Unanswered(f"no reply within {self._timeout:g} s", status=504) from None
        except aiohttp.ClientConnectorError as error:
            raise Unreachable(f"connection lost ({type(error).__name__})", str(error.os_error)) from None
        except aiohttp.ClientError as error:
            raise Unanswered(f"connection lost ({type(error).__name__})") from None

    async def _accepted(
        self, session: aiohttp.ClientSession, ours: Mapping[str, Any], theirs: Mapping[str, Any], path: str
    ) -> tuple[aiohttp.ClientResponse, float]:
        renewed = told = False
        while True:
            body = {renamed: value for field, value in ours.items() if (renamed := self._renamed.get(field, field))}
            headers, key, sent_at = await self.key.headers(), self.key.value, time.perf_counter()
            # No redirects: a prompt goes only to the address that the lab names.
            response = await session.post(
                f"{self.url}/{path}",
                json={**body, **theirs, "model": self.name},
                headers=headers,
                allow_redirects=False,
            )
            if (served := unquote(response.headers.get(SERVED_HEADER, self.name))) != self.name:
                response.close()
                raise WorkError(f"{self.place} asks for {self.name!r}, but {self.url} serves {served!r}. Serve that.")
            if response.status == 200:
                return response, sent_at
            complaint = Complaint(response.status, response.headers, await response.read())
            if PAUSED_HEADER in response.headers:
                if not told:
                    print(f"Waiting: {complaint.message}", flush=True)
                told = True
                await asyncio.sleep(1)
            elif response.status == 401 and self.key.command and not renewed:
                renewed = True
                await self.key.renew(key)
            elif not self._adapt(complaint, body):
                raise self._refusal(complaint, key)

    def _adapt(self, complaint: Complaint, body: Mapping[str, Any]) -> bool:
        changes = {field: renamed for field, renamed in complaint.refused_fields.items() if field in body}
        for field in changes.keys() - self._renamed.keys():
            print(f"The endpoint refuses `{field}`; asking without it.", flush=True)
        self._renamed |= changes
        return bool(changes)

    def _refusal(self, complaint: Complaint, key: str) -> Exception:
        """It is a LabError where no other request could fare better."""
        status = complaint.status
        said = f"HTTP {status}: {self.key.quoted(complaint.message, key)}"
        if complaint.of_the_key:
            return WorkError(f"{self.place} was refused ({said}). {self.key.remedy}")
        if complaint.of_a_spent_quota:
            return WorkError(
                f"{self.place} has used up its quota ({said}). Once there is more, run the command again; "
                "the answers so far are kept."
            )
        if complaint.of_the_answer:
            return Unanswered("the server could not read what the model wrote", said, transient=False)
        if status in WORTH_RETRYING or status >= 500:
            if (wait := complaint.wait) is not None:
                self.quiet_until = max(self.quiet_until, time.monotonic() + min(wait, LONGEST_DELAY))
            return Unanswered(f"HTTP {status}", said, status=status)
        if status == 404:
            return LabError(
                f"{self.place} {self.url} has no model {self.name!r} ({said}). "
                "Check `name`, and that `url` ends as the server wants, usually in /v1."
            )
        if status not in (400, 413, 422):
            return WorkError(f"{self.place} {self.url} refused the request ({said}). Check `url`.")
        return Unanswered(TOO_LONG if complaint.of_length else REFUSED, said, transient=False, status=status)
