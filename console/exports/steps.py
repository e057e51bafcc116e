"""The lab's steps as a report."""

from typing import TYPE_CHECKING

from gatelab.console.exports.document import Bullets, Document, Paragraph, Table

if TYPE_CHECKING:
    from gatelab.jobs.api.overview import Step


def step_note(step: Step) -> str:
    service = [f"{step.in_service or 'nothing'} is in service"] if step.section == "gates" else []
    return "; ".join(reason.partition("\n")[0] for reason in [*service, *step.why])


def steps_document(steps: list[Step]) -> Document:
    rows = [[step.name, step.kind, step.state, ", ".join(step.needs), step_note(step)] for step in steps]
    headers = ["Step", "Kind", "State", "After", "Note"]
    return [Table(headers, rows, key_columns=len(headers)) if steps else Paragraph("lab.toml has nothing to run.")]


def step_document(step: Step, followers: list[str]) -> Document:
    facts = {
        "In service": [step.in_service or "nothing"] if step.section == "gates" else [],
        "Last verdicts": [f"{name} {verdict}" for name, verdict in step.verdicts.items()],
        "Comes after": step.needs,
        "Comes before": followers,
        "Uses": step.uses,
    }
    lines = [f"{title}: {', '.join(names)}" for title, names in facts.items() if names]
    why = Bullets(step.why) if step.why else Paragraph("It is up to date." if step.state == "fresh" else "It waits.")
    return [why, Paragraph("\n".join(lines))]
