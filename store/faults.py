"""Says what is wrong with the disk or the database, and what to do about it."""

import errno
import sqlite3
from pathlib import Path

FAULTS = (OSError, sqlite3.Error)
_GO_ON = "Nothing stored is lost: `gatelab run` goes on from there."


def explained(error: OSError | sqlite3.Error, place: Path | str = "the lab's folder") -> str:
    """`place` stands in where the error names no file."""
    system = getattr(error, "errno", None)
    database = getattr(error, "sqlite_errorcode", 0) & 0xFF
    where = getattr(error, "filename", None) or place
    if system in (errno.ENOSPC, errno.EDQUOT) or database == sqlite3.SQLITE_FULL:
        return f"The disk that holds {where} is full. Free some space. {_GO_ON}"
    if system in (errno.EROFS, errno.EACCES, errno.EPERM) or database == sqlite3.SQLITE_READONLY:
        return f"Access to {where} was refused: it is read-only, or another user's. Mend that, or work in a copy."
    if database in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
        return (
            f"The database .gatelab/lab.db in {place} is damaged: {error}. Restore it, or move the lab.db files aside "
            "to start again: locks, promotions and trained models are kept, and answers and reviews are not."
        )
    if database in (sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN):
        return f"The database in {place} cannot be written: {error}. Its disk may be full or read-only. {_GO_ON}"
    return f"{error}."


def in_brief(error: Exception, place: Path | str) -> str:
    """For an error whose traceback goes to a log."""
    if f"(os error {errno.ENOSPC})" in str(error):  # from a library in Rust, such as safetensors
        error = OSError(errno.ENOSPC, str(error))
    return explained(error, place) if isinstance(error, FAULTS) else f"{type(error).__name__}: {str(error)[:500]}"
