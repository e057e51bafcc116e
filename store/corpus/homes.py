"""Where a corpus lives: a SQLite file, or the user's Postgres with pgvector. One transaction changes it."""

import os
import sqlite3
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gatelab.store.content import digest
from gatelab.store.corpus.chunks import Address, Document
from gatelab.store.errors import LabError, WorkError
from gatelab.store.extras import install_command

Vector = np.typing.NDArray[np.float32]
Embedded = tuple[Document, list[tuple[str, Vector]]]
_AT_ONCE = 500
_TABLES = (
    "{t}_state (version text not null, embedding text not null, chunk_size integer not null)",
    "{t}_documents (id text primary key, url text not null, title text not null, hash text not null)",
    "{t}_chunks (parent_id text not null, position integer not null, text text not null, hash text not null, "
    "embedding {vector} not null, primary key (parent_id, position))",
)


class State(NamedTuple):
    version: str = ""
    embedding: str = ""
    """Names the model, and all else that decides a text's vector."""
    chunk_size: int = 0


class Passage(NamedTuple):
    url: str
    title: str
    text: str


def open_home(address: Address) -> "Home":
    return _Sqlite(address) if address.file else _Postgres(address)


@contextmanager
def opened(address: Address) -> Iterator["Home"]:
    with closing(open_home(address)) as home:
        try:
            yield home
        except home.errors as error:
            raise WorkError(f"The corpus in {address} cannot be used: {' '.join(str(error).split())}") from None


class Home(ABC):
    errors: type[Exception]
    _db: Any
    _reading = "begin"

    def __init__(self, address: Address) -> None:
        self._table = address.table

    @abstractmethod
    def _sql(self, statement: str) -> str: ...

    @abstractmethod
    def _exists(self) -> bool: ...

    @abstractmethod
    def _begin(self) -> None: ...

    @abstractmethod
    def _packed(self, vector: Vector) -> object: ...

    @abstractmethod
    def _unpacked(self, stored: Any) -> Vector: ...

    @abstractmethod
    def _nearest(self, queries: Vector, count: int) -> Iterator[Sequence[tuple[str, int]]]: ...

    def _set_width(self, width: int) -> None:  # noqa: B027 - only Postgres knows a vector's
        pass

    def _run(self, statement: str, *values: object) -> Any:
        return self._db.execute(self._sql(statement), values)

    def close(self) -> None:
        self._db.close()

    def state(self) -> State:
        found = self._exists() and self._run("select version, embedding, chunk_size from {t}_state").fetchone()
        return State(*found) if found else State()

    def hashes(self) -> dict[str, str]:
        return dict(self._run("select url, hash from {t}_documents").fetchall()) if self._exists() else {}

    def size(self) -> int:
        return int(self._run("select count(*) from {t}_chunks").fetchone()[0])

    def documents(self) -> Iterator[Embedded]:
        """Reassemble each from its chunks."""
        if self._exists():
            rows = self._run(
                "select url, title, text, embedding from {t}_chunks join {t}_documents on id = parent_id "
                "order by parent_id, position"
            )
            for (url, title), own in groupby(rows, key=lambda row: row[:2]):
                chunks = [(text, self._unpacked(stored)) for _, _, text, stored in own]
                yield Document(url, title, "".join(text for text, _ in chunks)), chunks

    def vectors(self, texts: Iterable[str]) -> dict[str, Vector]:
        hashes, found = list(map(digest, texts)), dict[str, Vector]()
        for start in range(0, len(hashes), _AT_ONCE):
            some = hashes[start : start + _AT_ONCE]
            rows = self._run(
                f"select text, embedding from {{t}}_chunks where hash in ({','.join('?' * len(some))})", *some
            )
            found |= {text: self._unpacked(stored) for text, stored in rows}
        return found

    def swap(self, before: State, after: State, put: Sequence[Embedded], drop: Iterable[str]) -> None:
        """Whatever ends this early, nothing is committed."""
        self._begin()
        if self.state() != before:
            raise WorkError("Something else refreshed the corpus meanwhile. Run the command again.")
        if not self._exists():
            for table in _TABLES:
                self._run(f"create table {table}")
            self._run("create index {t}_chunks_by_hash on {t}_chunks (hash)")
        cursor = self._db.cursor()
        gone = [(digest(url),) for url in (*drop, *(document.url for document, _ in put))]
        cursor.executemany(self._sql("delete from {t}_chunks where parent_id = ?"), gone)
        cursor.executemany(self._sql("delete from {t}_documents where id = ?"), gone)
        if before.embedding != after.embedding:
            assert not self.size(), "vectors of two models would mix"
            self._set_width(len(put[0][1][0][1]))
        documents = [(document.id, document.url, document.title, document.hash) for document, _ in put]
        cursor.executemany(self._sql("insert into {t}_documents values (?, ?, ?, ?)"), documents)
        cursor.executemany(
            self._sql("insert into {t}_chunks values (?, ?, ?, ?, ?)"),
            (
                (document.id, position, text, digest(text), self._packed(vector))
                for document, chunks in put
                for position, (text, vector) in enumerate(chunks)
            ),
        )
        self._run("delete from {t}_state")
        self._run("insert into {t}_state values (?, ?, ?)", *after)
        self._run("commit")

    def search(self, queries: Vector, count: int, version: str) -> list[list[Passage]]:
        """All against one version, even if a refresh commits meanwhile."""
        self._run(self._reading)
        try:
            if self.state().version != version:
                raise WorkError("The corpus changed after this job was queued. Run the command again.")
            select = (
                "select url, title, text from {t}_chunks join {t}_documents on id = parent_id "
                "where parent_id = ? and position = ?"
            )
            return [
                [Passage(*self._run(select, *at).fetchone()) for at in own] for own in self._nearest(queries, count)
            ]
        finally:
            self._run("rollback")


class _Sqlite(Home):
    errors = sqlite3.Error

    def __init__(self, address: Address) -> None:
        super().__init__(address)
        Path(address.file or "").parent.mkdir(parents=True, exist_ok=True)
        self._db = sqlite3.connect(address.file or "", timeout=600, isolation_level=None, check_same_thread=False)
        self._index: tuple[list[tuple[str, int]], Vector] | None = None

    def _sql(self, statement: str) -> str:
        return statement.format(t=self._table, vector="blob")

    def _exists(self) -> bool:
        return bool(self._run("select 1 from sqlite_master where name = '{t}_state'").fetchone())

    def _begin(self) -> None:
        self._run("begin immediate")

    def _packed(self, vector: Vector) -> bytes:
        return vector.astype("<f4").tobytes()

    def _unpacked(self, stored: Any) -> Vector:
        return np.frombuffer(stored, "<f4")

    def _nearest(self, queries: Vector, count: int) -> Iterator[Sequence[tuple[str, int]]]:
        if not self._index:
            rows = self._run("select parent_id, position, embedding from {t}_chunks order by 1, 2").fetchall()
            self._index = (
                [row[:2] for row in rows],
                self._unpacked(b"".join(row[2] for row in rows)).reshape(len(rows), -1),
            )
        places, vectors = self._index
        for scores in queries @ vectors.T:
            near = np.flatnonzero(scores >= np.partition(scores, -min(count, len(scores)))[-min(count, len(scores))])
            yield [places[index] for index in near[np.argsort(-scores[near], kind="stable")][:count]]


class _Postgres(Home):
    _reading = "begin isolation level repeatable read"

    def __init__(self, address: Address) -> None:
        super().__init__(address)
        try:
            import psycopg
        except ImportError:
            raise LabError(f"Postgres needs an extra. Install it with `{install_command('postgres')}`.") from None
        if not (secret := os.environ.get(address.variable or "")):
            raise LabError(f"The corpus needs its Postgres address in the environment variable {address.variable}.")
        self.errors = psycopg.Error
        try:
            self._db = psycopg.connect(secret, autocommit=True, connect_timeout=10)
        except psycopg.OperationalError as error:
            raise LabError(f"Cannot reach {address}: {' '.join(str(error).split())}") from None
        except psycopg.Error:  # its message would quote the password
            raise LabError(
                f"{address.variable} is not a Postgres address, such as postgresql://HOST/DATABASE."
            ) from None

    def _sql(self, statement: str) -> str:
        return statement.format(t=self._table, vector="vector").replace("?", "%s")

    def _exists(self) -> bool:
        return bool(self._run("select to_regclass('{t}_state')").fetchone()[0])

    def _begin(self) -> None:
        self._run("begin")
        self._run("select pg_advisory_xact_lock(hashtext('gatelab {t}'))")
        self._run("create extension if not exists vector")

    def _set_width(self, width: int) -> None:
        self._run(f"alter table {{t}}_chunks alter embedding type vector({width})")

    def _packed(self, vector: Vector) -> str:
        return str(vector.tolist())

    def _unpacked(self, stored: Any) -> Vector:
        return np.array(stored[1:-1].split(","), np.float32)

    def _nearest(self, queries: Vector, count: int) -> Iterator[Sequence[tuple[str, int]]]:
        select = "select parent_id, position from {t}_chunks order by embedding <=> ?::vector, 1, 2 limit ?"
        return (self._run(select, self._packed(query), count).fetchall() for query in queries)


def version_of(hashes: Mapping[str, str], embedding: str, chunk_size: int) -> State:
    return State(digest(sorted(hashes.items()), embedding, chunk_size), embedding, chunk_size)
