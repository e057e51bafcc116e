"""Reading the user's text files, writing ours whole or not at all, and locking."""

import fcntl
import json
import os
import shutil
import tempfile
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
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


def decoded(raw: bytes, errors: str = "strict") -> str:
    import chardet

    era = chardet.EncodingEra.MODERN_WEB
    encoding = chardet.detect(raw, encoding_era=era, max_bytes=len(raw) + 1, prefer_superset=True)["encoding"]
    text = raw.decode(encoding or "utf-8", errors).replace("\r\n", "\n").replace("\r", "\n")
    # Files that were joined, or saved again, hold more byte-order marks than the one that decoding drops.
    return text.lstrip("\ufeff").replace("\n\ufeff", "\n").removesuffix("\x1a")


def read_text(path: Path, errors: str = "strict") -> str:
    require_file(path)
    try:
        return decoded(path.read_bytes(), errors)
    except UnicodeDecodeError as error:
        raise LabError(f"{path} is not text (byte {error.start}). Save it as UTF-8.") from None


def write_json_lines(path: Path, records: Iterable[Mapping[str, object]]) -> None:
    path.write_text("".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records), encoding="utf-8")


def write_whole(path: Path, content: bytes) -> None:
    staging = path.with_name(f".{path.name}.{threading.get_native_id()}")
    try:
        staging.write_bytes(content)
        _flush(staging)
        staging.replace(path)
        _flush(path.parent)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        with suppress(OSError):
            staging.unlink()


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


@contextmanager
def made_once(final: Path) -> Iterator[Path | None]:
    """As `staged_folder`, for what several may want at once. Yield None if it is there."""
    final.parent.mkdir(parents=True, exist_ok=True)
    with locked(final.with_name(f".{final.name}-lock")):
        if final.exists():
            yield None
            return
        for leftover in final.parent.glob(f".{final.name}.*"):
            shutil.rmtree(leftover, ignore_errors=True)
        with staged_folder(final) as staging:
            yield staging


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


def is_held(path: Path) -> bool:
    """Say whether a lock is taken. Two who only look do not see each other."""
    try:
        with path.open() as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except FileNotFoundError:
        return False
    except BlockingIOError:
        return True
    return False


@contextmanager
def locked(path: Path) -> Iterator[None]:
    with path.open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield
