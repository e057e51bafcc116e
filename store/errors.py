"""Errors that a user can act on. Anything else that is raised is a bug."""

from collections.abc import Iterable
from difflib import get_close_matches

_MOST_LISTED = 12


class LabError(Exception):
    """Bad input or a refused change. The message names the cause and the remedy."""

    exit_status = 2


class WorkError(LabError):
    """The input was sound, but the work could not be done."""

    exit_status = 4


def error_with(status: int | None, message: str) -> LabError:
    """Rebuild what another process reported."""
    return (LabError if status == LabError.exit_status else WorkError)(message)


def suggest(given: str, valid: Iterable[str]) -> str:
    """Return a sentence that names the nearest valid word, or else all of them."""
    names = list(valid)
    if nearest := get_close_matches(given.lower(), names, n=1):
        return f"Did you mean {nearest[0]!r}?"
    return f"Choose from: {listing(names)}." if names else "There are none to choose from."


def listing(names: Iterable[str]) -> str:
    names = list(names)
    more = f" and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else ""
    return ", ".join(name[:60] for name in names[:_MOST_LISTED]) + more
