"""Finds and reads the user's text files."""

import os
from pathlib import Path

from gatelab.store.errors import LabError, suggest
from gatelab.store.limits import MAX_FILE_BYTES, MAX_LINE_CHARACTERS


def users_path(root: Path, written: str) -> Path:
    return root / os.path.expanduser(written)  # noqa: PTH111 - pathlib's raises on an unknown user


def require_file(path: Path) -> None:
    if not path.is_file():
        beside = [entry.name for entry in path.parent.glob("*") if entry.is_file()]
        raise LabError(f"{path}: no such file. {suggest(path.name, beside) if beside else 'Check the path.'}")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise LabError(f"{path} is over the limit of {MAX_FILE_BYTES >> 30} GiB. Use a sample of it.")


def decoded(raw: bytes, source: Path | str, strict: bool = True) -> str:
    """Unless `strict`, a byte that is no character is marked, and not refused."""
    encoding = "utf-8" if _is_mostly_utf8(raw) else _detected(raw)
    try:
        text = raw.decode(encoding, "strict" if strict else "replace")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise LabError(
            f"{source} is not text in one encoding: it reads as {encoding} up to line {line}. "
            "Mend that line, or save the file as UTF-8."
        ) from None
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    # Files that were joined, or saved again, hold more byte-order marks than the one that decoding drops.
    return text.lstrip("\ufeff").replace("\n\ufeff", "\n").removesuffix("\x1a")


def _is_mostly_utf8(raw: bytes) -> bool:
    """One stray byte makes chardet take such a file for a code page, which would garble all its other letters."""
    sound = raw.decode("utf-8", "ignore")
    letters, strays = len(sound) - len(sound.encode("ascii", "ignore")), len(raw) - len(sound.encode())
    return letters >= strays and b"\0" not in raw  # UTF-16 is full of those


def _detected(raw: bytes) -> str:
    import chardet

    era = chardet.EncodingEra.MODERN_WEB
    return chardet.detect(raw, encoding_era=era, max_bytes=len(raw) + 1, prefer_superset=True)["encoding"] or "utf-8"


def read_text(path: Path) -> str:
    require_file(path)
    return decoded(path.read_bytes(), path)


def read_row_text(path: Path) -> str:
    """As `read_text`, for a file that has a row on each line."""
    text = read_text(path)
    for number, line in enumerate(text.split("\n") if len(text) > MAX_LINE_CHARACTERS else (), 1):
        if len(line) > MAX_LINE_CHARACTERS:
            raise LabError(f"{path.name}, line {number} is over {MAX_LINE_CHARACTERS:,} characters. Shorten that row.")
    return text
