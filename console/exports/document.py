"""A report as plain blocks, so that it is written once for the terminal and for markdown."""

import math
import re
from dataclasses import dataclass

_CONTROL = re.compile(
    r"\x1b\[[0-?]*[ -/]*[@-~]|[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)


@dataclass
class Heading:
    text: str
    level: int = 2


@dataclass
class Paragraph:
    text: str


@dataclass
class Bullets:
    items: list[str]


@dataclass
class Table:
    headers: list[str]
    rows: list[list[str]]
    key_columns: int = 1
    """How many columns name a row, and are repeated if the table has to be split."""


Document = list[Heading | Paragraph | Bullets | Table]


def printable(text: str) -> str:
    """Strip what a terminal would obey rather than show, and what XML cannot hold."""
    return _CONTROL.sub("", text)


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share * 100:.1f}%"


def percent_between(share: float | None, low: float | None, high: float | None) -> str:
    return f"{percent(share)} ({percent(low)[:-1]} to {percent(high)[:-1]})"


def number(value: float | None, digits: int = 3) -> str:
    if value is None or math.isnan(value):
        return "-"
    return "no bound" if math.isinf(value) else f"{value:,.0f}" if abs(value) >= 10**digits else f"{value:.{digits}g}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"
