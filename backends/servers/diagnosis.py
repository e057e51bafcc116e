"""Finds why a server, a container or a converter failed, from its log."""

import os
import re
import tomllib
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from pydantic import ValidationError, field_validator

from gatelab.store.errors import LabError, WorkError
from gatelab.store.files import read_text
from gatelab.store.lab.fields import SomeNames, Table

SIGNATURES = "signatures.toml"
_COLOUR = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")
_PREFIX = re.compile(
    r"^(\(\w[^()]{0,40} pid=\d+\) |\[rank\d+\]: ?|(ERROR|WARNING|INFO|CRITICAL) [\d-]+ [\d:.]+ \[[^\]]{1,120}\] ?"
    r"|[\d.]{10,16} [DIWE] )+"
)
_ONLY_A_WARNING = re.compile(r"\b(WARNING|WARN|INFO|\w+Warning)\b|^warning: |^[\d.]+ [IW] ")
_WRAPPER = re.compile(
    r"Engine core initialization failed|Worker failed with error|failed to load model|exiting due to|See root cause"
    r"|EngineCore failed to start|WorkerProc initialization failed|^Traceback|^\s|^\[gatelab\]|failed to create context"
    r"|error while fitting|error encountered while trying to fit",
    re.IGNORECASE,
)
# The likeliest kind of line first.
_SUSPECTS = (
    re.compile(r"^[\w.]{0,200}(Error|Exception)\b"),
    re.compile(r"\b(error|fatal|panic|assert|segmentation fault|illegal instruction)", re.IGNORECASE),
    re.compile(r"\b(failed|cannot|unable|invalid|unknown|unsupported|not found|denied|no such)", re.IGNORECASE),
    re.compile(r"\S"),
)
_LONGEST_LINE = 2000
_SHOWN = 400


class Signature(Table):
    patterns: SomeNames
    cause: str
    remedy: str
    weak: bool = False

    @field_validator("patterns")
    @classmethod
    def _expressions(cls, patterns: list[str]) -> list[str]:
        for pattern in patterns:
            try:
                if re.search(pattern, ""):
                    raise ValueError(f"{pattern!r} matches every line.")
            except re.error as error:
                raise ValueError(f"{pattern!r} is not a regular expression ({error}).") from None
        return patterns


@dataclass
class Diagnosis:
    signature: str | None
    """None if the failure is unknown."""
    cause: str
    line: str
    line_number: int | None
    remedy: str
    also: list["Diagnosis"] = field(default_factory=list)

    def __str__(self) -> str:
        label = "Log line" if self.signature else "Likeliest line"
        lines = [f"Cause: {self.cause}", f"{label}: {self.line or '(the log is empty)'}", f"Remedy: {self.remedy}"]
        return "\n".join([*lines, *(f"Also in the log: {other.cause} {other.remedy}" for other in self.also)])


def signatures(lab: Path) -> dict[str, Signature]:
    """The lab's own come first, then the user's, and either replaces one of ours that has its name."""
    user = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "gatelab"
    found: dict[str, Signature] = {}
    for path in (lab / SIGNATURES, user / SIGNATURES, Path(__file__).with_name(SIGNATURES)):
        for name, signature in _read(path) if path.exists() else ():
            found.setdefault(name, signature)
    return found


def _read(path: Path) -> Iterator[tuple[str, Signature]]:
    try:
        tables = tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise LabError(f"{path} is not valid TOML: {error}. Write a pattern in single quotes.") from None
    for name, table in tables.items():
        try:
            yield name, Signature.model_validate(table)
        except ValidationError as error:
            first = error.errors()[0]
            problem = f"{' '.join(map(str, first['loc']))} {first['msg'].removeprefix('Value error, ')}".strip()
            raise LabError(f"{path}, [{name}]: {problem}. It takes `patterns`, `cause` and `remedy`.") from None


class _Hit(NamedTuple):
    rank: tuple[bool, bool, int]
    diagnosis: Diagnosis


def diagnose(log: str, known: dict[str, Signature]) -> Diagnosis:
    log = _COLOUR.sub("", log)
    hits = [hit for name, signature in known.items() if (hit := _last_hit(log, name, signature))]
    # An error that came early may have been recovered from, and a warning stopped nothing.
    ranked = [hit.diagnosis for hit in sorted(hits, key=lambda hit: hit.rank)]
    first, others = next(iter(ranked), None), ranked[1:]
    if first and min(hit.rank for hit in hits)[:2] != (True, True):
        first.also = [other for other in others if other.line_number != first.line_number]
        return first
    unknown = _unknown(log)
    if first and unknown.line_number == first.line_number:
        return first
    unknown.also = [hit.diagnosis for hit in hits]
    return unknown


def _last_hit(log: str, name: str, signature: Signature) -> _Hit | None:
    matches = [match for pattern in signature.patterns for match in deque(re.finditer(pattern, log), maxlen=1)]
    if not matches:
        return None
    match = max(matches, key=lambda match: match.start())
    start = max(log.rfind("\n", 0, match.start()), log.rfind("\r", 0, match.start())) + 1
    line = log[max(start, match.start() - _SHOWN // 2) : match.start() + _LONGEST_LINE].partition("\n")[0]
    values = {key: value for key, value in match.groupdict().items() if value}
    cause, remedy = (
        re.sub(r"\{(\w+)\}", lambda field: values.get(field[1], field[0]), text)
        for text in (signature.cause, signature.remedy)
    )
    shown = _PREFIX.sub("", line).strip()[:_SHOWN]
    rank = signature.weak, bool(_ONLY_A_WARNING.search(line)), -start
    return _Hit(rank, Diagnosis(name, cause, shown, log.count("\n", 0, start) + 1, remedy))


def _unknown(log: str) -> Diagnosis:
    lines = [(number, line[:_LONGEST_LINE]) for number, line in enumerate(log.split("\n"), 1)]
    bare = [(number, _PREFIX.sub("", line), bool(_ONLY_A_WARNING.search(line))) for number, line in lines]
    causes = [(number, line) for number, line, warning in bare if not warning and not _WRAPPER.search(line)]
    ranked = chain(
        (found for suspect in _SUSPECTS for found in reversed(causes) if suspect.search(found[1])),
        ((number, line) for number, line, _ in reversed(bare) if line.strip()),
    )
    number, line = next(ranked, (None, ""))
    remedy = f"Read the log around that line. Once you know the cause, add it to {SIGNATURES} in the lab folder."
    return Diagnosis(None, "unknown: the log matches no signature.", line.strip()[:_SHOWN], number, remedy)


class Diagnosed(WorkError):
    def __init__(self, what: str, diagnosis: Diagnosis) -> None:
        self.summary = diagnosis.cause if diagnosis.signature else f"{diagnosis.line[:120]} (cause unknown)"
        # The first line stands alone in the list of jobs.
        super().__init__("\n".join([f"{what}: {self.summary}", *str(diagnosis).splitlines()[1:]]))


def failure(what: str, log: str) -> Diagnosed:
    """Jobs, and what is served, run in their lab's folder."""
    return Diagnosed(what, diagnose(log, signatures(Path.cwd())))
