"""The schema. Migrations are only ever appended."""

from sqlite_utils import Database, Migrations

migrations = Migrations("gatelab")


@migrations()
def m001_first_tables(db: Database) -> None:
    for statement in (
        "create table answers (id integer primary key, key text not null, at real not null, reply text not null)",
        "create index answers_by_key on answers (key)",
        """create table runs (
            id integer primary key, snapshot text not null, goals text not null, at real not null,
            since integer not null, upto integer, fresh integer not null, finished real)""",
        """create table jobs (
            id integer primary key, run integer references runs, kind text not null, name text not null,
            command text not null, subject text not null, cards text not null, secrets text not null,
            settings text not null, handover text not null, after text not null, priority integer not null,
            state text not null default 'queued', attempt integer not null default 0,
            crashes integer not null default 0, not_before real not null default 0,
            cancel integer not null default 0, marker text, waiting text, error text, status integer,
            done integer not null default 0, total integer not null default 0, note text not null default '',
            submitted real not null, started real, finished real)""",
        "create index jobs_by_state on jobs (state)",
        "create index jobs_by_run on jobs (run)",
        "create table memos (key text primary key, value text not null)",
        "create table looks (rows text, content text, candidate text not null, primary key (rows, content))",
    ):
        db.execute(statement)


@migrations()
def m002_spending(db: Database) -> None:
    for column in ("spent", "reserved", "seconds"):
        db.execute(f"alter table jobs add column {column} real not null default 0")
    db.execute("update jobs set seconds = coalesce(finished - started, 0)")


@migrations()
def m003_errands(db: Database) -> None:
    db.execute("alter table runs add column errand text not null default ''")


@migrations()
def m004_rates_and_curves(db: Database) -> None:
    db.execute("alter table jobs add column rate real")
    db.execute(
        "create table points (job integer references jobs, curve text, step integer, value real not null, "
        "primary key (job, curve, step)) without rowid"
    )
