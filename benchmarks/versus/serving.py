"""Servers on loopback for the benchmarks. Run as a script, it is an endpoint that answers yes at once."""

import json
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

from aiohttp import web

from gatelab.backends.servers.starting import free_port

_CHOICE = {"index": 0, "message": {"role": "assistant", "content": "yes"}, "finish_reason": "stop"}
_USAGE = {"prompt_tokens": 8, "completion_tokens": 1, "total_tokens": 9}
_REPLY = json.dumps({"id": "0", "object": "chat.completion", "model": "instant", "choices": [_CHOICE], "usage": _USAGE})


@contextmanager
def serving(command: list[Any]) -> Iterator[str]:
    address = f"http://127.0.0.1:{(port := free_port())}"
    with subprocess.Popen(
        [*command, "--port", str(port)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as server:
        try:
            while server.poll() is None:
                with suppress(OSError), urllib.request.urlopen(f"{address}/health"):
                    break
                time.sleep(0.1)
            yield f"{address}/v1"
        finally:
            server.terminate()


def instant_endpoint() -> AbstractContextManager[str]:
    return serving([sys.executable, __file__])


async def answer(request: web.Request) -> web.Response:
    await request.read()
    return web.json_response(text=_REPLY)


if __name__ == "__main__":
    application = web.Application()
    application.router.add_route("*", "/{path:.*}", answer)
    web.run_app(application, host="127.0.0.1", port=int(sys.argv[-1]), access_log=None, backlog=1024)
