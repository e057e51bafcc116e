import asyncio
import re
import time

import pytest
from textual import events

from gatelab.console.tui.app import Console


class User:
    """Sits at the console: presses keys, and waits for what the screen shows."""

    def __init__(self, pilot):
        self.app, self._pilot = pilot.app, pilot

    @property
    def screen(self):
        return "\n".join(strip.text for strip in self.app.screen._compositor.render_strips())

    async def press(self, *keys):
        await self._pilot.press(*keys)

    async def types(self, text):
        """All at once, as keys arrive over a slow link."""
        for character in text:
            key = {"\n": "enter", "\t": "tab", "\x1b": "escape", "↓": "down"}.get(character)
            self.app.post_message(events.Key(key or character, None if key else character))
        await self._pilot.pause(0)

    async def until(self, condition):
        deadline = time.monotonic() + 30
        while not condition():
            assert "A bug" not in self.screen, self.screen
            assert self.app.is_running and time.monotonic() < deadline, self.screen
            await asyncio.sleep(0.03)

    async def sees(self, *patterns):
        await self.until(lambda: all(re.search(pattern, self.screen) for pattern in patterns))

    async def does(self, text, *patterns):
        await self.types(text)
        await self.sees(*patterns)


@pytest.fixture
def console(lab):
    """Decorates a session, and so runs it."""

    def run(session, folder=lab.root, size=(80, 24)):
        async def sit_down():
            async with Console(folder).run_test(size=size) as pilot:
                await session(User(pilot))

        asyncio.run(sit_down())

    return run
