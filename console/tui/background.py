"""Runs slow calls away from the screen, one at a time, and shows their errors."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from textual.app import App
from textual.worker import Worker

from gatelab.console.exports.document import printable
from gatelab.jobs.api.workspace import Workspace
from gatelab.store.errors import LabError

T = TypeVar("T")


class Background:
    def __init__(self, app: App[None], root: Path) -> None:
        self._app = app
        self._root = root
        self._thread = ThreadPoolExecutor(1)

    def call(self, work: Callable[[Workspace], T], then: Callable[[T], object]) -> Worker[None]:
        """The lab is opened anew, since its files may have changed and a connection belongs to one thread."""

        async def call_and_show() -> None:
            try:
                result = await asyncio.wrap_future(self._thread.submit(lambda: work(Workspace(self._root))))
            except Exception as error:
                message = str(error) if isinstance(error, LabError) else repr(error)
                self._app.notify(printable(message), severity="error", timeout=15, markup=False)
            else:
                then(result)

        return self._app.run_worker(call_and_show())

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)
