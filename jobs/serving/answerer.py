"""The process that holds what is served. It tells the keeper once that has really answered, or why it cannot."""

import asyncio
import json
import os
import signal
import socket
import sys
import traceback
from dataclasses import replace
from pathlib import Path

from aiohttp import web

from gatelab.backends.http.openai import OpenAIBackend
from gatelab.backends.machine import processes
from gatelab.backends.models import Function, Server
from gatelab.backends.protocol import Request
from gatelab.jobs.candidates.prompted import PromptedCandidate
from gatelab.jobs.plan.snapshot import Errand
from gatelab.jobs.serving.front import front
from gatelab.jobs.serving.kept import load_kept
from gatelab.jobs.serving.responders import Decider, Relay, Responder, Writer
from gatelab.jobs.serving.wishes import Wish, read_wishes
from gatelab.jobs.steps.standalone import Standalone
from gatelab.store.db.connection import connect
from gatelab.store.errors import LabError, WorkError
from gatelab.store.faults import in_brief
from gatelab.store.folder import LabFolder
from gatelab.store.records import Reply

_GREETING = "Say hello."
_DRAIN_SECONDS = 10


def _proven(wish: Wish, standalone: Standalone) -> Responder:
    candidate, backends = standalone.candidate, [standalone.backend(model) for model in standalone.models]
    if wish.choice or not isinstance(candidate, PromptedCandidate) or candidate.retriever:
        calls = standalone.answers([_GREETING])[0].calls
        # The user's own function may rightly refuse a text that is not of its kind.
        _require_answered(wish, [call.stored.reply for call in calls if not isinstance(call.model, Function)])
        return Decider(standalone)
    frame, backend, replies = candidate.writing_frame(), backends[0], dict[int, Reply]()
    if not isinstance(candidate.model, Server):  # which has proven itself already
        brief = replace(frame, decoding=replace(frame.decoding, max_tokens=16))
        backend.ask([Request(brief, _GREETING)], replies.__setitem__)
        _require_answered(wish, list(replies.values()))
    return Relay(backend, frame) if isinstance(backend, OpenAIBackend) else Writer(backend, frame)


def _require_answered(wish: Wish, replies: list[Reply]) -> None:
    if failed := next((reply for reply in replies if reply.cause and reply.text is None), None):
        raise WorkError(f"{wish.name} loaded, but did not answer: {failed.cause}.")


async def _serve(wish: Wish, standalone: Standalone, responder: Responder, door: int, reporter: int) -> None:
    stopping = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stopping.set)
    runner = web.AppRunner(
        front(wish, responder), access_log=None, handler_cancellation=True, shutdown_timeout=_DRAIN_SECONDS
    )
    await runner.setup()
    await (site := web.SockSite(runner, socket.socket(fileno=door), backlog=1024)).start()
    backends = standalone.backends.values()
    wanted = _report(reporter, runtime="; ".join(filter(None, (backend.runtime for backend in backends))))
    while wanted and not stopping.is_set():
        for backend in backends:
            backend.require_alive()
        await asyncio.sleep(0.1)
    await site.stop()
    await asyncio.sleep(0.1)  # a connection that was just accepted would be dropped as idle
    await runner.cleanup()


def _report(reporter: int, **outcome: str) -> bool:
    """Say whether the keeper was still listening."""
    try:
        os.write(reporter, json.dumps(outcome).encode() + b"\n")
    except BrokenPipeError:
        return False
    return True


def main(token: str, door: int, reporter: int) -> None:
    processes.prctl(processes.PR_SET_PDEATHSIG, signal.SIGTERM)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    standalone = None
    try:
        if wish := read_wishes().find(token):
            folder = LabFolder(Path.cwd())
            errand = Errand(candidate=wish.candidate, choice=wish.choice)
            db = connect(folder)
            standalone = Standalone(load_kept(folder, db, wish.snapshot), folder, errand, db)
            asyncio.run(_serve(wish, standalone, _proven(wish, standalone), door, reporter))
    except Exception as error:
        if not isinstance(error, LabError):
            traceback.print_exc()
        message = str(error) if isinstance(error, LabError) else in_brief(error, "its lab")
        if not _report(reporter, error=message):  # it had been ready
            print(message)
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        # A model in this process may be at work in a thread, and goes with the process.
        for backend in standalone.backends.values() if standalone else ():
            if isinstance(backend, OpenAIBackend):
                backend.close()
        os._exit(0)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
