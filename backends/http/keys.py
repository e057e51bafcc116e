"""An endpoint's key: from the environment, or from a command, for tokens that expire."""

import asyncio
import os
import subprocess

from gatelab.store.content import storable
from gatelab.store.errors import WorkError

_PATIENCE = 120


class Key:
    def __init__(self, place: str, variable: str | None = None, command: str | None = None) -> None:
        self.command = command
        self.value = os.environ.get(variable or "", "").strip()
        self.remedy = (
            f"Check the key in {variable}."
            if variable
            else "Check what `key_command` prints."
            if command
            else "Set `key_env`."
        )
        self._place = place
        self._renewal: asyncio.Future[str] | None = None

    async def headers(self) -> dict[str, str]:
        if self.command and not self.value:
            await self.renew("")
        if not (self.value.isascii() and self.value.isprintable()):
            raise WorkError(f"{self._place} has a key with a line break or a character outside ASCII. {self.remedy}")
        return {"Authorization": f"Bearer {self.value}"} if self.value else {}

    async def renew(self, stale: str) -> None:
        """Many requests meet an expired token at once, and share one run of the command."""
        if self.value != stale:
            return
        if not self._renewal or self._renewal.done():
            self._renewal = asyncio.get_running_loop().run_in_executor(None, self._run_command)
        self.value = await asyncio.shield(self._renewal)

    def _run_command(self) -> str:
        try:
            ended = subprocess.run(
                self.command or "", shell=True, stdin=subprocess.DEVNULL, capture_output=True, timeout=_PATIENCE
            )
        except subprocess.TimeoutExpired:
            raise WorkError(f"{self._place} `key_command` did not end within {_PATIENCE} s.") from None
        if ended.returncode:
            said = " ".join(ended.stderr.decode(errors="replace").split())[-300:]
            raise WorkError(f"{self._place} `key_command` ended with status {ended.returncode}: {said}")
        if len(words := ended.stdout.decode(errors="replace").split()) != 1:
            raise WorkError(f"{self._place} `key_command` must print the key alone, and printed {len(words)} words.")
        return words[0]

    def quoted(self, text: str, sent: str = "") -> str:
        """Return an endpoint's words as one short line. Some quote the key that they refuse."""
        for key in filter(None, (sent, self.value)):
            text = text.replace(key, "[key]")
        return " ".join(storable(text).split())[:300]
