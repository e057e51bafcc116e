"""Writes a file or a folder whole, or not at all."""

import json
import os
import shutil
import tempfile
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from gatelab.store.flocks import locked


def write_json_lines(path: Path, records: Iterable[Mapping[str, object]]) -> None:
    path.write_text("".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records), encoding="utf-8")


def write_whole(path: Path, content: bytes) -> None:
    with staged_file(path) as staging:
        staging.write_bytes(content)


@contextmanager
def staged_file(path: Path) -> Iterator[Path]:
    """Yield where to write a file that becomes `path` only if the block completes."""
    staging = path.with_name(f".{path.name}.{threading.get_native_id()}")
    try:
        yield staging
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
    final.parent.mkdir(exist_ok=True)  # and none above, which would bring back a lab that was moved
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
