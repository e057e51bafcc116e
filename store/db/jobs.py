"""The jobs table, which is the truth about the queue."""

import json
import time
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from sqlite_utils import Database

from gatelab.store.errors import LabError

State = Literal["queued", "running", "done", "failed", "cancelled"]
Curve = Literal["loss", "tok/s"]
ACTIVE = ("queued", "running")
_JSON_COLUMNS = ("command", "cards", "secrets", "settings", "after")


@dataclass(kw_only=True)
class NewJob:
    kind: str
    name: str
    command: list[str]
    """Arguments to the Python interpreter."""
    subject: str
    """Jobs of one lab with the same subject take turns."""
    run: int | None = None
    cards: list[str] = field(default_factory=list)
    """It needs any one of these to itself."""
    secrets: list[str] = field(default_factory=list)
    """The names of environment variables that it cannot run without."""
    settings: dict[str, str] = field(default_factory=dict)
    """The part of its environment that is safe to store."""
    handover: str = ""
    """Names the rest of its environment, which only the worker's memory holds."""
    after: list[int] = field(default_factory=list)
    priority: int = 0


@dataclass(kw_only=True)
class Job(NewJob):
    id: int
    state: State
    attempt: int
    crashes: int
    not_before: float
    cancel: bool
    marker: str | None
    """In the environment of every process of the current attempt."""
    waiting: str | None
    error: str | None
    status: int | None
    """The exit status that a command reports for its failure."""
    done: int
    total: int
    note: str
    submitted: float
    started: float | None
    finished: float | None
    spent: float
    reserved: float
    """Money: what its answers cost, and the most that its requests in flight can."""
    seconds: float
    """Over all its attempts that were seen to end."""
    rate: float | None
    """How much of `total` it has lately done in a second."""

    @property
    def seconds_left(self) -> float | None:
        return (self.total - self.done) / self.rate if self.rate and self.state == "running" else None

    @property
    def label(self) -> str:
        return f"job {self.id} ({self.kind} {self.name})"


def _encoded(values: dict[str, Any]) -> dict[str, Any]:
    return {key: json.dumps(value) if key in _JSON_COLUMNS else value for key, value in values.items()}


def select_jobs(db: Database, where: str = "true", *values: object) -> list[Job]:
    rows = db.query(f"select * from jobs where {where} order by id", values)
    return [Job(**row | {column: json.loads(row[column]) for column in _JSON_COLUMNS}) for row in rows]


def active_jobs(db: Database) -> list[Job]:
    return select_jobs(db, "state in ('queued', 'running')")


def jobs_by_id(db: Database, ids: list[int]) -> list[Job]:
    return select_jobs(db, "id in (select value from json_each(?))", json.dumps(ids))


def get_job(db: Database, job_id: int) -> Job:
    found = jobs_by_id(db, [job_id])
    if not found:
        raise LabError(f"There is no job {job_id}. `gatelab jobs` lists them.")
    return found[0]


def add_job(db: Database, job: NewJob) -> int:
    return int(db.table("jobs").insert(_encoded(asdict(job)) | {"submitted": time.time()}).last_rowid or 0)


def update_job(db: Database, job_id: int, only_if: dict[str, Any] | None = None, **changes: Any) -> bool:
    """Change a job if its columns hold the given values, and say whether they did."""
    conditions = {"id": job_id} | (only_if or {})
    assignments = ", ".join(f"{column} = ?" for column in changes)
    where = " and ".join(f"{column} is ?" for column in conditions)
    values = [*_encoded(changes).values(), *conditions.values()]
    return db.execute(f"update jobs set {assignments} where {where}", values).rowcount == 1


def add_spending(db: Database, job_id: int, spent: float, reserved: float) -> None:
    db.execute(
        "update jobs set spent = spent + ?, reserved = max(round(reserved + ?, 11), 0) where id = ?",
        [spent, reserved, job_id],
    )


def add_point(db: Database, job_id: int, curve: Curve, step: int, value: float) -> None:
    """Work that goes back to an earlier step draws its curve anew from there."""
    db.execute("delete from points where job = ? and curve = ? and step >= ?", [job_id, curve, step])
    db.execute("insert into points values (?, ?, ?, ?)", [job_id, curve, step, value])


def curve_of(db: Database, job_id: int, curve: Curve, most: int = 200) -> list[float]:
    """Return its values in order, with neighbours averaged where there are more than `most`."""
    own = "from points where job = :job and curve = :curve"
    found = db.execute(
        f"select avg(value) {own} group by step * :most / (select max(step) + 1 {own}) order by min(step)",
        {"job": job_id, "curve": curve, "most": most},
    )
    return [value for (value,) in found]
