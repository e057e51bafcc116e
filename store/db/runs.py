"""A run: a frozen lab, the goals that were asked for, and the answers that it used."""

import json
import time
from dataclasses import dataclass
from typing import Any

from sqlite_utils import Database

from gatelab.store.db.answers import last_answer_id


@dataclass(frozen=True)
class Window:
    """Which answers a run sees. They are append-only, so two ids say it all."""

    since: int
    """The last answer before the run began. Transport failures up to here are asked again."""
    upto: int | None = None
    """The last answer when it finished."""
    fresh: bool = False


@dataclass(frozen=True)
class Run:
    id: int
    snapshot: str
    goals: list[str]
    at: float
    window: Window
    finished: float | None


def _run(row: dict[str, Any]) -> Run:
    window = Window(row["since"], row["upto"], bool(row["fresh"]))
    return Run(row["id"], row["snapshot"], json.loads(row["goals"]), row["at"], window, row["finished"])


def _select(db: Database, where: str, *values: object) -> list[Run]:
    return [_run(row) for row in db.query(f"select * from runs where {where}", values)]


def add_run(db: Database, snapshot: str, goals: list[str], window: Window, errand: str = "") -> Run:
    """All errands have the same goals, so `errand` tells one from another."""
    added = db.execute(
        "insert into runs (snapshot, goals, at, since, fresh, errand) values (?, ?, ?, ?, ?, ?)",
        [snapshot, json.dumps(goals), time.time(), window.since, window.fresh, errand],
    )
    return get_run(db, added.lastrowid or 0)


def get_run(db: Database, run_id: int) -> Run:
    return _select(db, "id = ?", run_id)[0]


def latest_run(db: Database, goal: str) -> Run | None:
    found = _select(db, "exists (select 1 from json_each(goals) where value = ?) order by id desc limit 1", goal)
    return found[0] if found else None


def run_under_way(db: Database, snapshot: str, goals: list[str]) -> Run | None:
    """Return a run of the same work that is still going, with nothing failed or cancelled."""
    found = _select(
        db,
        "snapshot = ? and goals = ? and id in (select run from jobs where state in ('queued', 'running')) "
        "and not exists (select 1 from jobs where run = runs.id and (cancel or state in ('failed', 'cancelled')))",
        snapshot,
        json.dumps(goals),
    )
    return found[-1] if found else None


def runs_to_close(db: Database) -> list[Run]:
    return _select(db, "finished is null and not exists (select 1 from jobs where run = runs.id and state != 'done')")


def pin_answers(db: Database, run: Run) -> Run:
    db.execute("update runs set upto = ? where id = ? and upto is null", [last_answer_id(db), run.id])
    return get_run(db, run.id)


def close_run(db: Database, run: Run, upto: int | None = None) -> None:
    """Say that its results are on the record. `upto` is for a run whose answers are not pinned yet."""
    db.execute(
        "update runs set upto = coalesce(upto, ?), "
        "finished = coalesce((select max(finished) from jobs where run = runs.id), at) where id = ?",
        [upto, run.id],
    )


def spending(db: Database, run: Run) -> tuple[float, float]:
    """Return what is spent, and what is in flight. A run carries on from unfinished ones of the same work."""
    spent, in_flight = db.execute(
        "with same as (select * from runs where (goals, errand) = (select goals, errand from runs where id = :run)) "
        "select total(spent + reserved * (state != 'running')), total(reserved * (state = 'running')) from jobs "
        "where run in (select id from same where id > "
        "(select coalesce(max(id), 0) from same where upto is not null and id < :run))",
        {"run": run.id},
    ).fetchone()
    return spent, in_flight


def time_taken(db: Database, goal: str, upto: int, subjects: list[str]) -> tuple[float, dict[str, float]]:
    """Return the seconds that a goal's runs have taken, and those for which their jobs held each list of cards.

    The jobs of some subjects count whichever run they were of.
    """
    own = "select id from runs where id <= :upto and exists (select 1 from json_each(goals) where value = :goal)"
    values = {"goal": goal, "upto": upto, "subjects": json.dumps(subjects)}
    apart = f"run <= :upto and run not in ({own}) and subject in (select value from json_each(:subjects))"
    spans = f"select max(finished) - min(submitted) as span from jobs where run in ({own}) group by run"
    wall = db.execute(f"select total(span) from ({spans} union all select seconds from jobs where {apart})", values)
    held = f"select cards, total(seconds) from jobs where cards != '[]' and (run in ({own}) or {apart}) group by cards"
    return wall.fetchone()[0], dict(db.execute(held, values))


def record_look(db: Database, rows: str, content: str, candidate: str) -> None:
    db.execute("insert or ignore into looks values (?, ?, ?)", [rows, content, candidate])


def looks_at(db: Database, rows: str) -> dict[str, str]:
    """Return the name of each candidate, by content, that `gatelab try` scored on these rows."""
    return dict(db.execute("select content, candidate from looks where rows = ?", [rows]))
