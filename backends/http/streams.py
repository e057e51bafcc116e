"""Times a streamed completion."""

import json
import math
import time
from collections.abc import AsyncIterable
from typing import Any

from aiohttp.http import HttpProcessingError

from gatelab.backends.http.completions import tokens_used
from gatelab.backends.http.connection import Unanswered
from gatelab.backends.protocol import Timing


async def timed_stream(lines: AsyncIterable[bytes], sent_at: float, patience: float) -> tuple[Timing, str]:
    """Also return the model that it names. Tokens are counted from the usage, since a chunk may hold several."""
    texts: list[str] = []
    first = last = heard = 0.0
    thought_aloud = finished = False
    summary: dict[str, Any] = {}
    try:
        async for line in lines:
            now = time.perf_counter() - sent_at
            if not line.startswith(b"data:") or (data := line[5:].strip()) == b"[DONE]":
                if now - heard > patience:  # a gateway's pings keep a stalled stream open
                    raise TimeoutError
                continue
            chunk, heard = json.loads(data), now
            if chunk.get("error"):
                raise Unanswered("the stream ended in an error", f"the stream ended in an error: {chunk['error']}")
            summary |= {key: chunk[key] for key in ("usage", "timings", "model") if chunk.get(key)}
            for choice in chunk.get("choices") or ():
                delta = choice.get("delta") or {}
                thought = delta.get("reasoning") or delta.get("reasoning_content") or ""
                thought_aloud |= bool(thought)
                finished |= bool(choice.get("finish_reason"))
                if text := thought + (delta.get("content") or ""):
                    texts.append(text)
                    first = first or now
                # Past its end mark, a model may write tokens that have no text.
                last = now if text or choice.get("finish_reason") == "length" else last
        if not finished:
            raise Unanswered("the stream was cut short, or the endpoint does not stream")
        return _timing(first or last or now, last or now, texts, thought_aloud, summary), str(summary.get("model", ""))
    except (ValueError, TypeError, AttributeError, RecursionError, OverflowError, HttpProcessingError):
        raise Unanswered("the stream is not one of chat completions") from None


def _timing(first: float, last: float, texts: list[str], thought_aloud: bool, summary: dict[str, Any]) -> Timing:
    usage = summary.get("usage") or {}
    tokens_in, tokens_out = tokens_used(usage)
    if not tokens_in and not tokens_out:
        raise Unanswered("its stream reports no usage, and chunks are not tokens", transient=False)
    reasoning = (usage.get("completion_tokens_details") or {}).get("reasoning_tokens")
    hidden = 0 if thought_aloud else int(reasoning or tokens_out - int(usage.get("completion_tokens") or 0))
    hidden = min(max(hidden, 0), tokens_out)
    tokens, in_first = tokens_out - hidden, 1
    own_rate = float((summary.get("timings") or {}).get("predicted_per_second") or 0)
    if texts and tokens >= 2 * len(texts):
        in_first = max(1, round(tokens * len(texts[0]) / sum(map(len, texts))))
    return Timing(
        first,
        last,
        tokens,
        tokens_in,
        in_first,
        cached_tokens=int((usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0),
        hidden_tokens=hidden,
        own_decode_rate=own_rate if 0 < own_rate < math.inf else None,
    )
