"""The rows and models that both sides get. The texts are those of the examples."""

import csv
import random
from pathlib import Path

from gatelab.backends.machine.weights import resolve_weights

EXAMPLES = Path(__file__).parents[2] / "examples"
# Each is one token, so that a peer needs one pass for all of them.
OPTIONS = {"fact": "State a specific fact or figure", "action": "Do a task and confirm it", "open": "Advise or chat"}
QUESTION = "Which kind of reply does this request need?"
INSTRUCTIONS = "You route the requests that an office assistant gets. There are three kinds of reply.\n\n" + "\n".join(
    f"{name}: {description}." for name, description in OPTIONS.items()
)
Rows = list[dict[str, str]]


def fetched(name: str) -> str:
    return str(resolve_weights(Path(), name, lambda _, compute: compute()).fetch())


def _table(path: str) -> Rows:
    with (EXAMPLES / path).open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def requests(count: int, seed: int) -> Rows:
    drawn = random.Random(seed).sample(_table("output-mode/requests.csv"), count)
    modes = {row["operation"]: row["option"] for row in _table("output-mode/operations.csv")}
    return [
        {"input": row["text"], "target": (row["mode"] or modes[row["operation"]]).replace("exact", "fact")}
        for row in drawn
    ]


def probes(count: int) -> Rows:
    return [{"input": f"Is {number} a number?", "target": "yes"} for number in range(count)]


def assessments(count: int, seed: int) -> Rows:
    """About 400 tokens of evidence each, and a ruling of about 15."""
    table, draws, rows = _table("constraints/assessments.csv"), random.Random(seed), []
    for _ in range(count):
        shown = draws.sample(table, draws.randint(10, 22))
        evidence, asked = "\n".join(f"{row['vendor']}: {row['evidence']}" for row in shown), draws.choice(shown)
        question = f"Your ruling on {asked['vendor']}'s {asked['test']}?"
        rows.append({"input": f"Evidence:\n{evidence}\n\n{question}", "target": asked["judgment"]})
    return rows


def long_system_prompt() -> str:
    """About 1,000 tokens."""
    notes = [file.read_text(encoding="utf-8").strip() for file in sorted(EXAMPLES.glob("constraints/notes/*.md"))]
    rulings = [f"{row['vendor']}: {row['judgment']}" for row in _table("constraints/assessments.csv")[:20]]
    return "\n\n".join(["You advise on backups. These are your notes.", *notes, "\n".join(rulings)])


def questions(count: int, seed: int) -> Rows:
    asked = random.Random(seed).sample(_table("constraints/assessments.csv"), count)
    return [
        {
            "input": f"{row['evidence']} In one short sentence: should we adopt {row['vendor']}?",
            "target": row["judgment"],
        }
        for row in asked
    ]
