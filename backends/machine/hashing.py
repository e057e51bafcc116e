"""Hashes files, each only once while it is unchanged."""

import hashlib
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

from gatelab.store.content import digest

Remember = Callable[[str, Callable[[], str]], str]


def hashes_within(folder: Path, files: list[Path], remember: Remember) -> dict[str, str]:
    names = [file.relative_to(folder).as_posix() for file in files]
    return dict(zip(names, file_hashes(files, remember), strict=True))


def mark_of(path: Path) -> str:
    """It changes whenever the file does. ctime catches a rewrite that restored the modification time."""
    stat = path.stat()
    return digest("file", stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)


def file_hash(path: Path, remember: Remember) -> str:
    return remember(mark_of(path), partial(_hash_file, path))


def file_hashes(files: list[Path], remember: Remember) -> list[str]:
    """As `file_hash`, with the new ones side by side: one core hashes more slowly than a disk reads."""
    marks, hashes = list(map(mark_of, files)), dict[str, str]()
    for mark in marks:
        with suppress(KeyError):
            hashes[mark] = remember(mark, partial(hashes.__getitem__, mark))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        new = {
            mark: pool.submit(_hash_file, file) for mark, file in zip(marks, files, strict=True) if mark not in hashes
        }
        hashes |= {mark: remember(mark, hashing.result) for mark, hashing in new.items()}
    return [hashes[mark] for mark in marks]


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
