"""Finds why a server, a container or a converter failed, from its log."""

import re
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from gatelab.backends.servers.logs import LONGEST_LINE, Line, Log
from gatelab.backends.servers.signatures import SIGNATURES, Signature, Signatures, signatures, with_plain_spaces
from gatelab.store.errors import WorkError

_COLOUR = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")
_SHOWN = 400


@dataclass
class Diagnosis:
    signature: str | None
    """None if the failure is unknown."""
    cause: str
    line: str
    line_number: int | None
    remedy: str
    also: list["Diagnosis"] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        label = "Log line" if self.signature else "Likeliest line"
        lines = [f"Cause: {self.cause}", f"{label}: {self.line or '(the log is empty)'}", f"Remedy: {self.remedy}"]
        lines += [f"Also in the log: {other.cause} {other.remedy}" for other in self.also]
        return "\n".join([*lines, *(f"Warning: {warning}" for warning in self.warnings)])


class _Hit(NamedTuple):
    line: Line
    weak: bool
    diagnosis: Diagnosis


def diagnose(text: str, given: Signatures) -> Diagnosis:
    text = with_plain_spaces(_COLOUR.sub("", text))
    log = Log(text)
    hits = [hit for name, signature in given.known.items() if (hit := _last_hit(text, name, signature))]
    # An error that came early may have been recovered from, and a warning stopped nothing.
    hits.sort(key=lambda hit: (log.is_outlived(hit.line.number), hit.weak, hit.line.is_warning, -hit.line.number))
    found = hits[0].diagnosis if hits and _explains(hits[0], log) else _unknown(log)
    others = [hit.diagnosis for hit in hits]
    found.also = [other for other in others if other.line_number != found.line_number or not found.signature]
    found.warnings = given.problems
    return found


def _explains(hit: _Hit, log: Log) -> bool:
    harmless = hit.weak and hit.line.is_warning
    if not harmless and not log.is_outlived(hit.line.number):
        return True
    likeliest = log.suspect() or (log.last_line() if harmless else None)
    return not likeliest or likeliest.number == hit.line.number


def _last_hit(text: str, name: str, signature: Signature) -> _Hit | None:
    matches = [match for pattern in signature.patterns for match in deque(re.finditer(pattern, text), maxlen=1)]
    if not matches:
        return None
    match = max(matches, key=lambda match: match.start())
    start = max(text.rfind("\n", 0, match.start()), text.rfind("\r", 0, match.start())) + 1
    written = text[max(start, match.start() - _SHOWN // 2) : match.start() + LONGEST_LINE].partition("\n")[0]
    line = Line.of(text.count("\n", 0, start) + 1, written)
    values = {key: value for key, value in match.groupdict().items() if value}
    cause, remedy = (
        re.sub(r"\{(\w+)\}", lambda field: values.get(field[1], field[0]), each)
        for each in (signature.cause, signature.remedy)
    )
    return _Hit(line, signature.weak, Diagnosis(name, cause, line.text.strip()[:_SHOWN], line.number, remedy))


def _unknown(log: Log) -> Diagnosis:
    line = log.suspect() or log.last_line()
    shown, number = (line.text.strip()[:_SHOWN], line.number) if line else ("", None)
    remedy = f"Read the log around that line. Once you know the cause, add it to {SIGNATURES} in the lab folder."
    return Diagnosis(None, "unknown: the log matches no signature.", shown, number, remedy)


class Diagnosed(WorkError):
    def __init__(self, what: str, diagnosis: Diagnosis) -> None:
        self.summary = diagnosis.cause if diagnosis.signature else f"{diagnosis.line[:120]} (cause unknown)"
        # The first line stands alone in the list of jobs.
        super().__init__("\n".join([f"{what}: {self.summary}", *str(diagnosis).splitlines()[1:]]))


def failure(what: str, log: str) -> Diagnosed:
    """Jobs, and what is served, run in their lab's folder."""
    return Diagnosed(what, diagnose(log, signatures(Path.cwd())))
