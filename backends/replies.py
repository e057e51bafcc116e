"""Reads a model's text as an answer, or says why it is none."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace

from gatelab.store.content import fold
from gatelab.store.records import Reply

NOT_AN_OPTION = "the answer is not an option"
_FENCE = re.compile(r"^```\w*\n|\n```$")
_DECORATION = " \t\n\"'`*."


def written_reply(content: str, *, reasoning: str | None = None, cut_off: bool = False) -> Reply:
    """Set reasoning apart from the answer, and give an empty or unfinished answer its cause."""
    thought, closed, answer = content.rpartition("</think>")
    if not closed and content.lstrip().startswith("<think>"):
        thought, answer = content, ""
    reasoning = reasoning or thought.strip().removeprefix("<think>").strip() or None
    answer = answer.strip()
    if cut_off:
        cause = "cut off at max_tokens" if answer or not reasoning else "reasoning used all of max_tokens"
        return Reply(answer, cause=cause, reasoning=reasoning)
    return Reply(answer, cause=None if answer else "empty answer", reasoning=reasoning)


def named_option(text: str, names: Sequence[str]) -> str | None:
    """Return the option that the whole text names. A mention inside a sentence is not an answer."""
    if text in names:
        return text
    text = _FENCE.sub("", text.strip())
    try:
        text = str(json.loads(text)["answer"]) if text.startswith("{") else text
    except (ValueError, KeyError, RecursionError):
        return None
    spellings = {fold(name): name for name in names}
    return spellings.get(fold(text)) or spellings.get(fold(text.strip(_DECORATION)))


def as_choice(reply: Reply, names: Sequence[str]) -> Reply:
    if reply.cause or reply.text is None:
        return reply
    option = named_option(reply.text, names)
    return replace(reply, text=option) if option else replace(reply, cause=NOT_AN_OPTION)
