"""Draws splits so that adding rows never moves an old one."""

from bisect import bisect_right
from datetime import UTC, datetime
from itertools import accumulate

from gatelab.store.content import bare_words, draw, fold
from gatelab.store.data.rows import Row
from gatelab.store.errors import LabError


def _unit(row: Row) -> str:
    # Rows with the same text go together, as a group does.
    return row.group or bare_words(row.input)


def _edges(shares: dict[str, float]) -> list[float]:
    return list(accumulate(shares.values()))[:-1]


def draw_at_random(rows: list[Row], shares: dict[str, float], seed: int) -> list[Row]:
    names, edges = [fold(name) for name in shares], _edges(shares)
    return [row._replace(split=names[bisect_right(edges, draw(seed, _unit(row)))]) for row in rows]


def draw_by_date(
    rows: list[Row], dates: list[str], shares: dict[str, float], cuts: list[str] | None
) -> tuple[list[Row], list[str]]:
    """Split in date order, and return the dates at which the splits change. Earlier `cuts` are kept."""
    earliest: dict[str, str] = {}
    for row, date in zip(rows, dates, strict=True):
        earliest[_unit(row)] = min(date, earliest.get(_unit(row), date))
    dated = [earliest[_unit(row)] for row in rows]
    if cuts is None:
        ordered = sorted(dated)
        cuts = [ordered[min(round(edge * len(rows)), len(rows) - 1)] for edge in _edges(shares)]
    names = [fold(name) for name in shares]
    return [row._replace(split=names[bisect_right(cuts, date)]) for row, date in zip(rows, dated, strict=True)], cuts


def sortable_date(cell: str, date_format: str | None, place: str) -> str:
    try:
        moment = datetime.strptime(cell, date_format) if date_format else datetime.fromisoformat(cell)
    except ValueError:
        raise LabError(
            f"{place}: cannot tell the date {cell[:40]!r}. Write dates as 2026-01-31, "
            'or say how they are written, as in date_format = "%d/%m/%Y".'
        ) from None
    return (moment.astimezone(UTC).replace(tzinfo=None) if moment.tzinfo else moment).isoformat()
