"""An endpoint on loopback that answers yes at once."""

import json
import sys

from aiohttp import web

_CHOICE = {"index": 0, "message": {"role": "assistant", "content": "yes"}, "finish_reason": "stop"}
_USAGE = {"prompt_tokens": 8, "completion_tokens": 1, "total_tokens": 9}
_REPLY = json.dumps({"id": "0", "object": "chat.completion", "model": "instant", "choices": [_CHOICE], "usage": _USAGE})


async def answer(request: web.Request) -> web.Response:
    await request.read()
    return web.json_response(text=_REPLY)


if __name__ == "__main__":
    application = web.Application()
    application.router.add_route("*", "/{path:.*}", answer)
    web.run_app(application, host="127.0.0.1", port=int(sys.argv[-1]), access_log=None, backlog=1024)
