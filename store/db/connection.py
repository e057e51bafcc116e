"""Opens the database, migrated and set up for several writers."""

import json
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, cast

from sqlite_utils import Database

from gatelab.store.db.migrations import migrations
from gatelab.store.errors import LabError
from gatelab.store.faults import FAULTS, explained
from gatelab.store.flocks import locked
from gatelab.store.folder import LabFolder

T = TypeVar("T")


def connect(folder: LabFolder, create: bool = True) -> Database:
    """The worker and its jobs must not `create`, or they would bring back a lab that was moved or deleted."""
    path = folder.state / "lab.db"
    try:
        if create:
            folder.prepare()
        address = f"{path.absolute().as_uri()}?mode={'rwc' if create else 'rw'}"
        db = Database(sqlite3.connect(address, uri=True, timeout=60, isolation_level=None), execute_plugins=False)
        # Two processes that migrate, or switch to WAL, at once would trip each other.
        with locked(folder.flock("migrations")):
            db.enable_wal()
            known = {migration.name for migration in migrations.pending(Database(memory=True, execute_plugins=False))}
            if any(applied.name not in known for applied in migrations.applied(db)):
                raise LabError(f"{path} was written by a newer gatelab. Upgrade to open it.")
            migrations.apply(db)
    except FAULTS as error:
        folder.require_root()
        raise LabError(f"Cannot open the lab. {explained(error, folder.root)}") from None
    # With WAL this survives any crash of a process; a power cut can cost the last moments, never the file.
    db.execute("pragma synchronous = normal")
    db.execute("pragma foreign_keys = on")
    return db


def in_memory() -> Database:
    db = Database(sqlite3.connect(":memory:", isolation_level=None, check_same_thread=False), execute_plugins=False)
    migrations.apply(db)
    return db


@contextmanager
def transaction(db: Database) -> Iterator[None]:
    # A deferred transaction that reads first fails at once if another writer gets in, whatever the time-out.
    db.conn.execute("begin immediate")
    with db.conn:
        yield


def recall(db: Database, key: str) -> Any:
    found = db.execute("select value from memos where key = ?", [key]).fetchone()
    return found and json.loads(found[0])


def remember(db: Database, key: str, compute: Callable[[], T]) -> T:
    """Return a JSON value that is computed once for each key."""
    if (found := recall(db, key)) is not None:
        return cast(T, found)
    value = compute()
    db.execute("insert or ignore into memos values (?, ?)", [key, json.dumps(value)])
    return value
