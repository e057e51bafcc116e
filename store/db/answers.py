"""Replies, stored one by one under the key of their request. Nothing is ever changed or deleted."""

import json
import time
from collections.abc import Iterable
from typing import NamedTuple

from pydantic import TypeAdapter
from sqlite_utils import Database

from gatelab.store.records import Reply

_REPLY = TypeAdapter(Reply)


class Stored(NamedTuple):
    id: int
    at: float
    reply: Reply


def store_reply(db: Database, key: str, reply: Reply) -> None:
    encoded = _REPLY.dump_json(reply, exclude_defaults=True).decode()
    db.conn.execute("insert into answers (key, at, reply) values (?, ?, ?)", (key, time.time(), encoded))


def last_answer_id(db: Database) -> int:
    return int(db.execute("select coalesce(max(id), 0) from answers").fetchone()[0])


def replies_under(db: Database, prefix: str, upto: int) -> dict[str, Reply]:
    """As `latest_replies`, for every key that starts so."""
    found = db.execute(
        "select key, max(id), reply from answers where key between ? and ? and +id <= ? group by key",
        [prefix, f"{prefix}~", upto],
    )
    return {key: _REPLY.validate_json(reply) for key, _, reply in found}


def latest_replies(db: Database, keys: Iterable[str], upto: int) -> dict[str, Stored]:
    """Return each key's newest reply among those stored up to an id."""
    found = db.execute(
        "select key, max(id), at, reply from answers "
        "where key in (select value from json_each(?)) and +id <= ? group by key",
        [json.dumps(list(keys)), upto],
    )
    return {key: Stored(answer_id, at, _REPLY.validate_json(reply)) for key, answer_id, at, reply in found}
