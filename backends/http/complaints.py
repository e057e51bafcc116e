"""What an endpoint's error response means, in the dialects of vLLM, llama-server, Ollama, OpenAI and Gemini."""

import json
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime

_TOO_LONG = re.compile(r"context (length|size|window)|context_length|too long|too many tokens|input token count")
_SPENT_QUOTA = re.compile(rb'"insufficient_quota"|"quotaId": ?"\w*PerDay')
_BAD_KEY = re.compile(r"api key not valid|valid api key|api key expired")
_RETRY_DELAY = re.compile(rb'"retryDelay": ?"(\d+\.?\d*)s"')
_NOT_SUPPORTED = re.compile(r"unsupported|not support|unknown name|only the default")
# Without these, an answer is still checked against the options.
_OPTIONAL_FIELDS = {
    "logprobs": ("logprobs", "top_logprobs"),
    "response_format": ("response_format",),
    "json_schema": ("response_format",),
    "stream_options": ("stream_options",),
    "seed": ("seed",),
}


class Complaint:
    def __init__(self, status: int, headers: Mapping[str, str], payload: bytes) -> None:
        self.status = status
        self.message = _message(payload)
        self._headers = headers
        self._payload = payload
        self._words = self.message.lower()

    @property
    def of_the_key(self) -> bool:
        """Gemini answers a wrong key with 400."""
        return self.status in (401, 403) or (self.status == 400 and bool(_BAD_KEY.search(self._words)))

    @property
    def of_length(self) -> bool:
        return self.status == 413 or (bool(_TOO_LONG.search(self._words)) and "max_tokens" not in self._words)

    @property
    def of_the_answer(self) -> bool:
        """llama-server's, for one that is not UTF-8 or breaks its template's form. It would only do so again."""
        return self.status == 500 and self.message.startswith("Failed to parse input at pos")

    @property
    def of_a_spent_quota(self) -> bool:
        """Waiting a minute will not mend it."""
        return self.status == 429 and bool(_SPENT_QUOTA.search(self._payload))

    @property
    def wait(self) -> float | None:
        """The seconds that the endpoint asks to be left alone for."""
        for header, unit in (("retry-after-ms", 0.001), ("Retry-After", 1)):
            with suppress(KeyError, ValueError):
                return float(self._headers[header]) * unit
        with suppress(KeyError, ValueError, OverflowError):
            return parsedate_to_datetime(self._headers["Retry-After"]).timestamp() - time.time()
        if delay := _RETRY_DELAY.search(self._payload):
            return float(delay[1])
        return 1.0 if self.status == 429 else None

    @property
    def refused_fields(self) -> dict[str, str | None]:
        """Each with the name that the endpoint wants in its place, if any."""
        if self.status not in (400, 422):
            return {}
        words = self._words
        refused: dict[str, str | None] = {
            field: None for word, fields in _OPTIONAL_FIELDS.items() if word in words for field in fields
        }
        if _NOT_SUPPORTED.search(words):
            refused |= {field: None for field in ("temperature", "top_p") if field in words}
            refused |= {"max_tokens": "max_completion_tokens"} if "max_completion_tokens" in words else {}
        return refused


def _message(payload: bytes) -> str:
    text = payload.decode(errors="replace")
    try:
        document = json.loads(text)
        error = (document[0] if isinstance(document, list) else document)["error"]
        return str(error["message"] if isinstance(error, dict) else error)
    except (ValueError, LookupError, TypeError, RecursionError):
        return " ".join(text.split())
