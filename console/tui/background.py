"""Runs all that can block away from the screen."""

import asyncio
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from threading import Thread
from typing import TYPE_CHECKING

from gatelab.store.errors import LabError
from gatelab.store.faults import FAULTS, explained
from gatelab.store.folder import LabFolder

if TYPE_CHECKING:
    from gatelab.jobs.api.workspace import Workspace

Fail = Callable[[str], object]
# Keeping a report live takes at most a quarter of a core from the jobs.
_REST_FACTOR = 3


def _explained(error: Exception) -> str:
    if isinstance(error, LabError):
        return str(error)
    if isinstance(error, FAULTS):
        return explained(error)
    place = traceback.extract_tb(error.__traceback__)[-1]
    return f"A bug in gatelab: {error!r}, at {Path(place.filename).name}:{place.lineno}"


class Lane:
    """A thread that makes calls in turn. A connection to the database belongs to one thread, so each has its own."""

    def __init__(self, root: Path, fail: Fail, reopen: bool = True) -> None:
        """With `reopen`, each call sees the lab's files as they then are."""
        self._root, self.fail, self._reopen = root, fail, reopen
        self._workspace: Workspace | None = None
        self._calls = SimpleQueue[Callable[[], None] | None]()
        self._loop, self._context = asyncio.get_running_loop(), copy_context()
        self._closed = False
        self.unfinished = 0
        # A daemon, unlike an executor's thread, so that quitting never waits for a scorecard.
        self._thread = Thread(target=self._serve, daemon=True)
        self._thread.start()

    def _serve(self) -> None:
        while call := self._calls.get():
            call()
        self._workspace = None

    def run[T](self, work: Callable[[], T], then: Callable[[T], object], fail: Fail | None = None) -> None:
        """`then` and `fail` are called on the screen's thread."""

        def call() -> None:
            try:
                outcome = partial(then, work())
            except Exception as error:
                outcome = partial(fail or self.fail, _explained(error))
            self.tell(partial(self._finish, outcome))

        self.unfinished += 1
        self._calls.put(call)

    def call[T](self, work: Callable[[Workspace], T], then: Callable[[T], object], fail: Fail | None = None) -> None:
        def in_lab() -> T:
            workspace = self._open()
            with workspace.folder.explaining_a_move():
                return work(workspace)

        self.run(in_lab, then, fail)

    def _open(self) -> Workspace:
        from gatelab.jobs.api.workspace import Workspace

        if self._reopen or not self._workspace:
            LabFolder(self._root).require_root()  # or the search for a lab would go on in the folders above
            self._workspace = Workspace(self._root)
        return self._workspace

    def _finish(self, outcome: Callable[[], object]) -> None:
        self.unfinished -= 1
        outcome()

    def tell(self, news: Callable[[], object]) -> None:
        """Call this on the screen's thread, from any other."""
        with suppress(RuntimeError):  # the console has ended
            self._loop.call_soon_threadsafe(self._pass_on, news, context=self._context)

    def _pass_on(self, news: Callable[[], object]) -> None:
        try:
            if not self._closed:
                news()
        except Exception as error:  # the event loop would only log it, where nobody looks
            self.fail(_explained(error))

    def close(self, finish: bool = False) -> None:
        self._closed = True
        self._calls.put(None)
        if finish:
            self._thread.join()


class Feed[T]:
    """Keeps something up to date: reads it again when its mark differs, and never twice at once."""

    def __init__(self, lane: Lane, show: Callable[[T], object], fail: Fail | None = None) -> None:
        self._lane, self._show, self._fail = lane, show, fail
        self._mark: object = None
        self._next: Callable[[Workspace], T] | None = None
        self._reading = False
        self._rest_until = 0.0

    def want(self, mark: object, read: Callable[[Workspace], T], at_once: bool = False) -> None:
        """Without `at_once`, a slow reading is followed by a rest, so ask again at each pulse."""
        if mark != self._mark and (at_once or not (self._reading or time.monotonic() < self._rest_until)):
            self._mark, self._next = mark, read
            self._read()

    def _read(self) -> None:
        if self._next and not self._reading:
            read, self._next, self._reading = self._next, None, True
            spent = 0.0

            def timed(workspace: Workspace) -> T:
                nonlocal spent
                started = time.thread_time()
                found = read(workspace)
                spent = time.thread_time() - started
                return found

            def finish(show: Callable[[], object]) -> None:
                self._reading, self._rest_until = False, time.monotonic() + _REST_FACTOR * spent
                if self._next:  # what was read is no longer wanted
                    self._read()
                else:
                    show()

            fail = self._fail or self._lane.fail
            self._lane.call(
                timed, lambda found: finish(partial(self._show, found)), lambda why: finish(partial(fail, why))
            )
