"""Which image or version served which architecture and format on this machine's cards."""

from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from pydantic import BaseModel, Field, ValidationError

from gatelab.store.folder import machine_folder


class Start(BaseModel):
    card: str
    architecture: str
    quantisation: str
    backend: str
    runtime: str
    """An image's name, or a local program."""
    version: str = ""
    digest: str | None = None
    cause: str | None = None
    """None if it served."""
    at: str = Field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="seconds"))

    @property
    def case(self) -> tuple[str, ...]:
        return self.card, self.architecture, self.quantisation, self.backend, self.runtime


def _file() -> Path:
    return machine_folder() / "starts.jsonl"


def remember_start(start: Start) -> None:
    with _file().open("a", encoding="utf-8") as file:
        file.write(f"\n{start.model_dump_json()}")  # the line break ends whatever a crash left unfinished


def starts() -> list[Start]:
    """Return each case's last success with each version, and its last failure unless it has served since."""
    found: dict[tuple[object, ...], Start] = {}
    for line in _file().read_bytes().splitlines() if _file().exists() else ():
        with suppress(ValidationError):
            start = Start.model_validate_json(line)
            found.pop((start.case, None), None)
            found[start.case, None if start.cause else start.version] = start
    return sorted(found.values(), key=lambda start: (start.case, start.at))
