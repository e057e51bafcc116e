"""The body of a chat-completions request, and what its response says."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

from gatelab.backends.protocol import Decoding, Frame, ReasonedFrame, Request
from gatelab.backends.replies import EMPTY, SPENT_ON_REASONING, as_choice, written_reply
from gatelab.store.content import shared_length, storable
from gatelab.store.records import NOT_NUMBERS, Reply

_TOP_LOGPROBS = 20  # the cap of vLLM and OpenAI
_IN_JSON = 'Reply with only this JSON: {"reasoning": "two or three sentences", "answer": "the name of one option"}'


def decoding_fields(decoding: Decoding) -> dict[str, Any]:
    sampling = {"top_p": decoding.top_p, "seed": decoding.seed} if decoding.temperature > 0 else {}
    return {"temperature": decoding.temperature, "max_tokens": decoding.max_tokens, **sampling}


def request_body(request: Request) -> dict[str, Any]:
    body = {"messages": request.messages(), **decoding_fields(request.frame.decoding)}
    if request.frame.options:
        # The one form of constraint that vLLM, llama-server and the hosted APIs all obey.
        fields: dict[str, Any] = {"answer": {"type": "string", "enum": request.frame.names}}
        if isinstance(request.frame, ReasonedFrame):
            fields = {"reasoning": {"type": "string"}} | fields
            body["messages"] = request._replace(text=f"{request.text}\n\n{_IN_JSON}").messages()
        schema = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
        constraint = {"type": "json_schema", "json_schema": {"name": "choice", "strict": True, "schema": schema}}
        body |= {"response_format": constraint, "logprobs": True, "top_logprobs": _TOP_LOGPROBS}
    return body


def tokens_to_tell_apart(names: Sequence[str]) -> int | None:
    """Return after how many tokens an answer that is held to these names can be only one. Each has a letter."""
    spelt = sorted(name.lower() for name in names)
    if not all(map(str.isascii, spelt)) or any(later.startswith(name) for name, later in pairwise(spelt)):
        return None
    return 1 + max((shared_length(*pair) for pair in pairwise(spelt)), default=0)


def has_overflowed(choice: Mapping[str, Any]) -> bool:
    """JSON has no NaN, so a server writes null for it. In a sound model the likeliest token has a number."""
    tokens = (choice.get("logprobs") or {}).get("content") or []
    scores = [[each.get("logprob", 0) for each in token.get("top_logprobs") or ()] for token in tokens]
    return any(own and all(score is None or score != score for score in own) for own in scores)


def tokens_used(usage: Mapping[str, Any]) -> tuple[int, int]:
    tokens_in, tokens_out = int(usage.get("prompt_tokens") or 0), int(usage.get("completion_tokens") or 0)
    # Some say -1 where they did not count.
    tokens_in = max(tokens_in, 0)
    # Some bill reasoning that shows only in the total.
    return tokens_in, max(tokens_out, int(usage.get("total_tokens") or 0) - tokens_in, 0)


def read_completion(
    payload: bytes, frame: Frame, with_marks: Callable[[Frame, str], str], stopped_early: bool = False
) -> tuple[Reply, str] | None:
    """Return a response's reply and the model that it names, or None if it is not a chat completion.

    `stopped_early` says that the answer was held to the options, and ended once only one was left.
    """
    names = frame.names
    try:
        document = json.loads(payload)
        choice = document["choices"][0]
        message = choice.get("message") or {}
        content = message.get("content") or ""
        if isinstance(content, list):
            content = "".join(part.get("text", "") for part in content)
        reasoning = message.get("reasoning") or message.get("reasoning_content")
        finish = choice.get("finish_reason")
        tokens = (choice.get("logprobs") or {}).get("content") or []
        if stopped_early and finish == "length" and len(left := [n for n in names if n.startswith(content)]) == 1:
            rest, end = {"token": left[0].removeprefix(content)}, {"token": ""}
            tokens, content, finish = [*tokens, rest, end], left[0], "stop"
        content = storable(content) if reasoning else with_marks(frame, storable(content))
        reply = written_reply(content, reasoning=reasoning and storable(reasoning), cut_off=finish == "length")
        if finish in ("abort", "error"):
            return None
        if finish == "content_filter":
            reply = replace(reply, cause="stopped by the endpoint's content filter")
        tokens_in, tokens_out = tokens_used(document.get("usage") or {})
        if reply.cause == EMPTY and tokens_out >= frame.decoding.max_tokens:  # some then say "stop"
            reply = replace(reply, cause=SPENT_ON_REASONING)
        if names and has_overflowed(choice):
            reply = replace(reply, cause=NOT_NUMBERS)
        probabilities = None
        if names and not (reply := as_choice(reply, names)).cause:
            probabilities = _probabilities(tokens, reply.text or "", names)
        reply = replace(reply, probabilities=probabilities, tokens_in=tokens_in, tokens_out=tokens_out)
        return reply, str(document.get("model") or "")
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError, OverflowError):
        return None


def _probabilities(tokens: list[dict[str, Any]], answer: str, names: Sequence[str]) -> dict[str, float] | None:
    """Share the probability among the options along the answer's tokens.

    An alternative token that begins several options is shared equally among them, as the server did not go on.
    """
    spelt = "".join(token["token"] for token in tokens).lower()
    start = spelt.rfind(answer.lower())
    if start < 0:
        return None
    shares, mass, left = dict.fromkeys(names, 0.0), 1.0, list(names)
    # What closes the answer tells it from a longer option: a quote in JSON, and otherwise the end token.
    closing = tokens[-1]["token"] if len(spelt) - len(tokens[-1]["token"]) == start + len(answer) else '"'
    position = 0
    for token in tokens:
        begin, position = position, position + len(token["token"])
        if position <= start or len(left) == 1:
            continue
        lead, done = spelt[begin:start], spelt[start:begin]
        alternatives = {entry["token"]: entry["logprob"] for entry in token.get("top_logprobs") or []}
        if not alternatives:
            return None
        weights = {
            text: 0.0 if logprob is None else math.exp(logprob)  # JSON has no minus infinity
            for text, logprob in (alternatives | {token["token"]: token["logprob"]}).items()
        }
        leads_to = {
            text: _continuing(left, done + ('"' if text == closing else text.lower().removeprefix(lead)))
            for text in weights
        }
        total = sum(weight for text, weight in weights.items() if leads_to[text])
        # The comparison is false for NaN, which an overflowed model gives.
        if not 0 < total < math.inf or answer not in leads_to[token["token"]]:
            return None
        for text, weight in weights.items():
            for name in leads_to[text] if text != token["token"] else ():
                shares[name] += mass * weight / total / len(leads_to[text])
        mass, left = mass * weights[token["token"]] / total, leads_to[token["token"]]
    shares[answer] += mass
    return shares


def _continuing(names: list[str], written: str) -> list[str]:
    written, closed, _ = written.lstrip().partition('"')
    return [
        name for name in names if written and (name.lower() == written if closed else name.lower().startswith(written))
    ]
