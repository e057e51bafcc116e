"""The last report for each list of goals. It can always be worked out again."""

import json
from typing import NamedTuple

from sqlite_utils import Database

from gatelab.store.content import digest


class KeptReport(NamedTuple):
    snapshot: str
    inputs: str
    """A digest of what the snapshot was read from."""
    standing: str
    """A digest of all else that the report follows from."""
    report: str


def kept_report(db: Database, goals: list[str]) -> KeptReport | None:
    found = db.execute("select value from memos where key = ?", [digest("report", goals)]).fetchone()
    return KeptReport(*json.loads(found[0])) if found else None


def keep_report(db: Database, goals: list[str], kept: KeptReport) -> None:
    db.execute("insert or replace into memos values (?, ?)", [digest("report", goals), json.dumps(kept)])


def activity(db: Database) -> tuple[float, ...]:
    """It changes with each look at a gate's rows, and each second that a job takes: a scorecard counts both."""
    return tuple(db.execute("select (select count(*) from looks), count(*), total(seconds) from jobs").fetchone())
