"""Reads a model's text as an answer, or says why it is none."""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

from gatelab.store.content import fold, storable
from gatelab.store.records import Reply

NOT_AN_OPTION = "the answer is not an option"
CUT_OFF = "cut off at max_tokens"
EMPTY = "empty answer"
TOO_LONG = "the prompt is too long for the model"
SPENT_ON_REASONING = "reasoning used all of max_tokens"
OPENS, CLOSES = "<think>", "</think>"
# How Gemma 4, Magistral, Gemini and gpt-oss mark their reasoning.
_OTHER_OPENING = re.compile(r"^\s*(<\|channel>thought|\[THINK\]|<thought>|<\|channel\|>analysis<\|message\|>)")
_OTHER_CLOSING = re.compile(r"<channel\|>|\[/THINK\]|</thought>|<\|channel\|>final<\|message\|>")
_FENCE = re.compile(r"^```\w*\n|\n```$")
_OBJECT = re.compile(r'\s*(```\w*\n)?\{\s*"')
_DECORATION = " \t\n\"'`*."


class ControlTokens:
    def __init__(self, spellings: Iterable[str]) -> None:
        longest_first = sorted(filter(None, spellings), key=len, reverse=True)
        self._any = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def defused(self, messages: list[dict[str, str]]) -> list[dict[str, str]]:
        """Keep a row that spells a control token from being read as one."""
        return [m | {"content": self._any.sub(lambda t: f"{t[0][0]}\u200b{t[0][1:]}", m["content"])} for m in messages]

    def stripped(self, written: str) -> str:
        return self._any.sub(lambda token: token[0] if token[0] in (OPENS, CLOSES) else "", written)


def with_think_marks(content: str) -> str:
    if not _OTHER_OPENING.match(content):
        return content
    return _OTHER_CLOSING.sub(CLOSES, _OTHER_OPENING.sub(OPENS, content), count=1)


def opens_thought(prompt: str) -> bool:
    return prompt.rstrip().endswith(OPENS)


def written_reply(content: str, *, reasoning: str | None = None, cut_off: bool = False) -> Reply:
    """Set reasoning apart from the answer, and give an empty or unfinished answer its cause."""
    # Where the server has set the reasoning apart itself, a mark in the answer is only quoted.
    thought, answer = (reasoning, content) if reasoning else _thought_and_answer(with_think_marks(content))
    reasoning, answer = thought or None, answer.strip()
    if cut_off:
        # Some endpoints show none of the reasoning that the tokens went on.
        return Reply(answer, cause=CUT_OFF if answer else SPENT_ON_REASONING, reasoning=reasoning)
    return Reply(answer, cause=None if answer else EMPTY, reasoning=reasoning)


def _thought_and_answer(content: str) -> tuple[str, str]:
    """The first closing mark ends the reasoning, which the prompt may have opened."""
    thought, closed, answer = content.partition(CLOSES)
    # In a JSON object, whole or cut short, a mark is only quoted.
    if _OBJECT.match(content) or not (closed or content.lstrip().startswith(OPENS)):
        return "", content
    return thought.strip().removeprefix(OPENS).strip(), answer


def _fields(text: str) -> dict[str, object]:
    """Read a whole text as a JSON object. One that gives a field twice says nothing."""
    try:
        text = _FENCE.sub("", text.strip())
        pairs = json.loads(text, object_pairs_hook=list) if text.startswith("{") else []
    except (ValueError, RecursionError):
        return {}
    return dict(pairs) if len(dict(pairs)) == len(pairs) else {}


def named_option(text: str, names: Sequence[str]) -> str | None:
    """Return the option that the whole text names. A mention inside a sentence is not an answer."""
    if text in names:
        return text
    text = _FENCE.sub("", text.strip())
    text = str(_fields(text).get("answer", "")) if text.startswith("{") else text
    spellings = {fold(name): name for name in names}
    return spellings.get(fold(text)) or spellings.get(fold(text.strip(_DECORATION)))


def as_choice(reply: Reply, names: Sequence[str]) -> Reply:
    if reply.cause or reply.text is None:
        return reply
    option = named_option(reply.text, names)
    if not option:
        return replace(reply, cause=NOT_AN_OPTION)
    given = storable(str(_fields(reply.text).get("reasoning") or ""))
    return replace(reply, text=option, reasoning="\n\n".join(filter(None, [reply.reasoning, given])) or None)
