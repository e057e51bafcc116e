"""Reads a growing log by offset."""

from pathlib import Path


class Tail:
    def __init__(self, at_most: int | None = None) -> None:
        """With `at_most`, skip ahead rather than read more than that many bytes at once."""
        self._at_most = at_most
        self._path: Path | None = None
        self._offset = 0

    def read(self, path: Path, to_the_end: bool = False) -> list[str]:
        """Return the whole lines since the last call. Another path starts from its beginning."""
        if path != self._path:
            self._path, self._offset = path, 0
        if not path.exists():
            return []
        with path.open("rb") as file:
            if self._at_most:
                self._offset = max(self._offset, path.stat().st_size - self._at_most)
            file.seek(self._offset)
            data = file.read(self._at_most or -1)
        if not to_the_end:
            data = data[: data.rfind(b"\n") + 1]
        self._offset += len(data)
        lines = data.decode(errors="replace").removesuffix("\n").split("\n") if data else []
        # A progress bar redraws its line; only the last drawing matters.
        return [line.rstrip("\r").rpartition("\r")[2] for line in lines]
