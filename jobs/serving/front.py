"""The OpenAI-compatible routes of the stable port."""

import json
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from ipaddress import ip_address
from typing import Any
from urllib.parse import quote, urlsplit

from aiohttp import web

from gatelab.backends.http.connection import CHAT, Unanswered
from gatelab.backends.protocol import PAUSED_HEADER, SERVED_HEADER
from gatelab.jobs.serving.door import error_body
from gatelab.jobs.serving.responders import Responder
from gatelab.jobs.serving.sharing import answering_lock, quiet_lock
from gatelab.jobs.serving.wishes import Wish
from gatelab.store.errors import LabError
from gatelab.store.flocks import is_held, locked

_MOST_BYTES = 64 << 20
Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


def _error(message: str, status: int, **headers: str) -> web.Response:
    return web.json_response(error_body(message, status), status=status, headers=headers)


def _is_local(origin: str) -> bool:
    try:
        return (host := urlsplit(origin).hostname) == "localhost" or ip_address(host or "").is_loopback
    except ValueError:
        return False


class _UnderWay:
    """Holds a lock from the first request's start to the last one's end, for a bench to wait on."""

    def __init__(self) -> None:
        self._count, self._path, self._held = 0, answering_lock(), ExitStack()

    def __enter__(self) -> None:
        if not self._count:
            self._held.enter_context(locked(self._path))
        self._count += 1

    def __exit__(self, *_: object) -> None:
        self._count -= 1
        if not self._count:
            self._held.close()


def front(wish: Wish, responder: Responder) -> web.Application:
    quiet, under_way = quiet_lock(), _UnderWay()

    @web.middleware
    async def guarded(request: web.Request, handler: Handler) -> web.StreamResponse:
        # Any web page can post to a port on its reader's machine.
        if "Origin" in request.headers and not _is_local(request.headers["Origin"]):
            return _error("Requests from other sites' pages are refused.", 403)
        try:
            return await handler(request)
        except web.HTTPException as error:
            return _error(f"{error.reason}. Post up to {_MOST_BYTES >> 20} MB to /v1/{CHAT}.", error.status)
        except Unanswered as error:
            return _error(str(error), error.status)
        except LabError as error:
            return _error(str(error), 502)

    async def models(_: web.Request) -> web.Response:
        listed = {"id": wish.name, "object": "model", "created": 0, "owned_by": "gatelab"}
        return web.json_response({"object": "list", "data": [listed]})

    async def health(_: web.Request) -> web.Response:
        return web.json_response({"status": "ok"})

    async def complete(request: web.Request) -> web.StreamResponse:
        try:
            body: Any = json.loads(await request.read())
        except ValueError, RecursionError:
            body = None
        if not isinstance(body, dict):
            return _error("The body must be a JSON object.", 400)
        with under_way:  # first, so that a bench which starts just now sees this request
            if is_held(quiet):
                return _error(f"{wish.name} is being benched.", 503, **{PAUSED_HEADER: "1", "Retry-After": "5"})
            return await responder.respond(request, body, request.match_info["path"], wish.name)

    async def name_it(_: web.Request, response: web.StreamResponse) -> None:
        response.headers[SERVED_HEADER] = quote(wish.name)

    application = web.Application(middlewares=[guarded], client_max_size=_MOST_BYTES)
    application.on_response_prepare.append(name_it)
    paths = "|".join(responder.paths)
    application.add_routes(
        [web.get("/health", health), web.get("/v1/models", models), web.post(f"/v1/{{path:{paths}}}", complete)]
    )
    return application
