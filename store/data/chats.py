"""Reads the two usual forms of training files as they are: prompts with completions, and chat `messages`."""

import json
from contextlib import suppress
from typing import NamedTuple

from gatelab.store.data.tables import Sheet, cell_text
from gatelab.store.errors import LabError, suggest

Turns = tuple[tuple[str, str], ...]
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}


class Chat(NamedTuple):
    earlier: Turns
    input: str
    target: str


def is_chat(sheet: Sheet) -> bool:
    return not sheet.has("input") and (sheet.has("messages") or sheet.has("prompt"))


def read_chats(sheet: Sheet) -> list[Chat]:
    if sheet.has("messages"):
        return [
            _chat(_turns(cell, None, sheet.place(n)), sheet.place(n)) for n, cell in enumerate(sheet.column("messages"))
        ]
    chats = []
    for index, cells in enumerate(zip(sheet.column("prompt"), sheet.optional_column("completion"), strict=True)):
        place = sheet.place(index)
        if not cells[0]:
            raise LabError(f"{place}: prompt is empty. Fill it in, or delete the row.")
        chats.append(_chat([*_turns(cells[0], "user", place), *_turns(cells[1], "assistant", place)], place))
    return chats


def _turns(cell: str, role: str | None, place: str) -> list[tuple[str, str]]:
    """A prompt or a completion is text, or itself a list of messages."""
    messages = None
    with suppress(ValueError, RecursionError):
        messages = json.loads(cell) if cell.startswith("[") else None
    if not (messages and all(isinstance(message, dict) and "role" in message for message in messages)):
        if role:
            return [(role, cell)] if cell else []
        raise LabError(f'{place}: `messages` must be a list such as [{{"role": "user", "content": "..."}}].')
    turns = []
    for message in messages:
        content, spoken_by = message.get("content"), _ROLES.get(str(message["role"]).strip().lower())
        parts = content if isinstance(content, list) else [{"text": content}]
        is_text = all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts)
        if not spoken_by:
            raise LabError(
                f"{place}: the role {message['role']!r} is not taken. {suggest(str(message['role']), _ROLES)}"
            )
        if not is_text or message.get("tool_calls"):
            raise LabError(f"{place}: a message's `content` is missing, or is not text. Mend it, or delete the row.")
        turns.append((spoken_by, cell_text("\n".join(part["text"] for part in parts))))
    return turns


def _chat(turns: list[tuple[str, str]], place: str) -> Chat:
    lead = sum(role == "system" for role, _ in turns)
    spoken = turns[lead:]
    if not spoken or any(role != ("user", "assistant")[number % 2] for number, (role, _) in enumerate(spoken)):
        raise LabError(
            f"{place}: after any system message, the user and the assistant must take turns, the user first."
        )
    target = turns.pop()[1] if len(spoken) % 2 == 0 else ""
    return Chat(tuple(turn for turn in turns[:-1] if turn != ("system", "")), turns[-1][1], target)
