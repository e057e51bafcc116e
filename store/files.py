"""Reading the user's text files, writing ours whole or not at all, and locking."""

import fcntl
import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from gatelab.store.errors import LabError, suggest

MAX_FILE_BYTES = 1 << 30


def users_path(root: Path, written: str) -> Path:
    return root / os.path.expanduser(written)  # noqa: PTH111 - pathlib's raises on an unknown user


def require_file(path: Path) -> None:
    if not path.is_file():
        beside = [entry.name for entry in path.parent.glob("*") if entry.is_file()]
        raise LabError(f"{path}: no such file. {suggest(path.name, beside) if beside else 'Check the path.'}")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise LabError(f"{path} is over the limit of {MAX_FILE_BYTES >> 30} GiB. Use a sample of it.")


def read_text(path: Path) -> str:
    import chardet

    require_file(path)
    raw = path.read_bytes()
    era = chardet.EncodingEra.MODERN_WEB
    encoding = chardet.detect(raw, encoding_era=era, max_bytes=len(raw) + 1, prefer_superset=True)["encoding"]
    try:
        return raw.decode(encoding or "utf-8").replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        raise LabError(f"{path} is not text (byte {error.start}). Save it as UTF-8.") from None


def write_json_lines(path: Path, records: Iterable[Mapping[str, object]]) -> None:
    path.write_text("".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records), encoding="utf-8")


def write_whole(path: Path, content: bytes) -> None:
    staging = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        staging.write_bytes(content)
        _flush(staging)
        staging.replace(path)
    finally:
        staging.unlink(missing_ok=True)


@contextmanager
def staged_folder(final: Path) -> Iterator[Path]:
    """Yield a folder that becomes `final` only if the block completes."""
    final.parent.mkdir(parents=True, exist_ok=True)
    staging = Path(tempfile.mkdtemp(prefix=f".{final.name}.", dir=final.parent))
    try:
        yield staging
        for path in staging.rglob("*"):
            _flush(path)
        staging.rename(final)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def try_lock(path: Path) -> int | None:
    """Return a descriptor that holds the lock until every copy of it is closed, or None if it is taken."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return None
    return descriptor


@contextmanager
def locked(path: Path) -> Iterator[None]:
    with path.open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield
