"""The actor that runs a step on a node. It needs only the standard library until the step begins."""

import io
import os
import shutil
import sys
import tempfile
import traceback
from importlib import import_module
from pathlib import Path
from typing import Any

from gatelab.store.errors import LabError, WorkError

PIECE = 32 << 20
Outcome = tuple[int, str] | None


class Runner:
    def __init__(self) -> None:
        self._root = Path(tempfile.mkdtemp(prefix="gatelab-step-"))
        self._progress: tuple[int, int, str] = 0, 1, "loading"
        self._log, self._told = io.StringIO(), 0

    def root(self) -> str:
        return str(self._root)

    def append(self, name: str, piece: bytes) -> None:
        (path := self._root / name).parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab") as file:
            file.write(piece)

    def files(self, folder: str) -> dict[str, int]:
        """Return when each was last written. A folder that is not there is made."""
        (top := self._root / folder).mkdir(parents=True, exist_ok=True)
        return {str(file.relative_to(top)): file.stat().st_mtime_ns for file in top.rglob("*") if file.is_file()}

    def read(self, name: str, offset: int) -> tuple[bytes, int]:
        """Return a piece, and when the file that it is from was written."""
        with (self._root / name).open("rb") as file:
            file.seek(offset)
            return file.read(PIECE), os.fstat(file.fileno()).st_mtime_ns

    def run(self, function: str, out: str, arguments: dict[str, Any]) -> Outcome:
        """Return nothing, or an exit status and its cause."""
        sys.stdout = sys.stderr = self._log
        module, _, name = function.partition(":")
        try:
            getattr(import_module(module), name)(self._root / out, self._report, **arguments)
        except LabError as error:
            return error.exit_status, str(error)
        except ImportError as error:
            return (
                LabError.exit_status,
                f"The cluster lacks a library ({error}). Install it there, or in `runtime_env`.",
            )
        except Exception as error:
            traceback.print_exc()
            return WorkError.exit_status, f"{type(error).__name__}: {str(error)[:500]}"
        return None

    def _report(self, done: int, total: int, note: str) -> None:
        self._progress = done, total, note

    def news(self) -> tuple[tuple[int, int, str], str]:
        text = self._log.getvalue()[self._told :]
        self._told += len(text)
        return self._progress, text

    def clear(self) -> None:
        shutil.rmtree(self._root, ignore_errors=True)
