"""The rows that a family starts from. They are known before any model has written a word."""

import re

from gatelab.store.content import draw
from gatelab.store.data.rows import Row
from gatelab.store.lab.families import PLACEHOLDER, Family, Template


def starting_rows(name: str, spec: Family, rows: list[Row]) -> list[tuple[Row, str | None]]:
    """Return each with the reason, if any, for which it is rejected at once. A template's rows come filled in."""
    if spec.limit:
        sample = {row.id for row in sorted(rows, key=lambda row: draw("family", row.input))[: spec.limit]}
        rows = [row for row in rows if row.id in sample]
    return [_filled(f"[families.{name}]", spec, row) if isinstance(spec, Template) else (row, None) for row in rows]


def _filled(reader: str, spec: Template, row: Row) -> tuple[Row, str | None]:
    own = {"input": row.input, "target": row.target}
    used: dict[str, str] = {}

    def fill(match: re.Match[str]) -> str:
        if not (column := match[1]):
            return match[0][0]
        return used.setdefault(column, own[column] if column in own else row.cell(column, reader))

    prompt = PLACEHOLDER.sub(fill, spec.prompt).strip()
    gist = "\n".join(used.values())
    filled = row._replace(
        input=prompt, target=PLACEHOLDER.sub(fill, spec.completion).strip(), gist=gist, origin=row.input
    )
    return filled, next((f"its {column} is empty" for column, value in used.items() if not value), None)
