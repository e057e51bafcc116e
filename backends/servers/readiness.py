"""A server is ready once it has generated something. An open port or a 200 proves little."""

import json
import time
from http.client import HTTPConnection, HTTPException
from typing import Any

from gatelab.backends.http.completions import has_overflowed
from gatelab.backends.machine.launches import Launch
from gatelab.backends.protocol import Frame, Request
from gatelab.backends.replies import OPENS, opens_thought
from gatelab.backends.servers.dialects import DIALECTS, Load, template_switches
from gatelab.store.errors import WorkError
from gatelab.store.records import NOT_NUMBERS

_POLL = 0.1
_PARTS = ("reasoning", "reasoning_content", "content")
_PATIENCE = 5.0
# No model says these unless it is held to them.
_UNLIKELY = ("zq7 left", "zq7 right")


class _Probe:
    def __init__(self, launch: Launch, load: Load, root: str) -> None:
        self._launch, self._load, self._address = launch, load, root.removeprefix("http://")
        self._deadline = time.monotonic() + load.spec.start_timeout
        self.greeting: dict[str, Any] = {"model": load.alias, "messages": [{"role": "user", "content": "Say hello."}]}

    def _request(self, path: str, body: object, timeout: float) -> tuple[int, bytes]:
        connection = HTTPConnection(self._address, timeout=timeout)
        try:
            method, content = ("POST", json.dumps(body)) if body else ("GET", None)
            connection.request(method, f"/{path}", content, {"Content-Type": "application/json"})
            response = connection.getresponse()
            return response.status, response.read()
        except (OSError, HTTPException):
            return 0, b""
        finally:
            connection.close()

    def get(self, path: str, body: object = None) -> dict[str, Any]:
        status, payload = self._request(path, body, _PATIENCE)
        try:
            return dict(json.loads(payload)) if status == 200 else {}
        except (ValueError, TypeError):
            return {}

    def wait(self) -> None:
        if self._launch.exit_code(wait=_POLL) is not None:
            raise WorkError("It ended before it was ready.")
        if time.monotonic() > self._deadline:
            raise WorkError(f"It was not ready after {self._load.spec.start_timeout:g} s.")

    def is_up(self) -> bool:
        return self._request("health", None, _PATIENCE)[0] == 200 and self._load.alias in str(self.get("v1/models"))

    def overflows(self) -> bool:
        """A token that is drawn from NaN can be any word, so the text alone may look sound."""
        asked = self.greeting | {"max_tokens": 1, "logprobs": True, "top_logprobs": 1}
        return any(map(has_overflowed, self.get("v1/chat/completions", asked).get("choices", ())))

    def generate(self, parts: tuple[str, ...] = _PARTS, **fields: Any) -> tuple[str, str]:
        """Return what it wrote in these parts of its message, or else its complaint."""
        body = {**self.greeting, "max_tokens": 16, "temperature": 0, **fields}
        while True:
            # The first request may compile kernels, which is part of starting.
            status, payload = self._request(
                "v1/chat/completions", body, max(self._deadline - time.monotonic(), _PATIENCE)
            )
            if status not in (0, 503):
                break
            self.wait()
        try:
            message = json.loads(payload)["choices"][0]["message"]
            return "".join(message.get(key) or "" for key in parts), ""
        except (ValueError, LookupError, TypeError, AttributeError):
            return "", f"HTTP {status}: {' '.join(payload.decode(errors='replace').split())[:500]}"


def await_readiness(launch: Launch, load: Load, root: str) -> tuple[str, int | None, int, bool, bool]:
    """Return its version, context and slots, whether it obeys its constraint, and whether it starts in thought."""
    probe, dialect = _Probe(launch, load, root), DIALECTS[load.spec.backend]
    while not probe.is_up():
        probe.wait()
    text, complaint = probe.generate()
    if complaint:
        launch.exit_code(wait=2)  # if it is dying, its last words say more
        raise WorkError(f"Its first generation failed with {complaint}")
    # Overflowed kernels write nothing, or one mark over and over, at any temperature.
    if not any(map(str.isalnum, text)) and not any(map(str.isalnum, text := probe.generate(temperature=1, seed=0)[0])):
        raise WorkError(
            f"It loaded, but its first generation was {f'nonsense: {text!r}' if text.strip() else 'empty.'}"
        )
    if probe.overflows():
        raise WorkError(f"It loaded, but its first generation was nonsense: {NOT_NUMBERS}.")
    held, _ = probe.generate(**dialect.constraint(_UNLIKELY), chat_template_kwargs={"enable_thinking": False})
    return *dialect.describe(load, probe.get), held.strip() in _UNLIKELY, _leaves_thought_unmarked(probe, load)


def _leaves_thought_unmarked(probe: _Probe, load: Load) -> bool:
    """A server with no reasoning parser returns what the model wrote, without the mark that the template opened."""
    switches = {"chat_template_kwargs": template_switches(load.spec, Request(Frame(), ""))}
    if not opens_thought(DIALECTS[load.spec.backend].prompt_for(probe.greeting | switches, probe.get)):
        return False
    # Too few tokens to reach the answer.
    content = probe.generate(("content",), max_tokens=2, **switches)[0].strip()
    return bool(content) and not content.startswith(OPENS)
