"""Builds the CLINC output-mode lab.

DATA holds `data_full.json` from CLINC150 (Larson et al., 2019; written and labelled by crowd workers; CC BY 3.0),
and `modes.csv`, which gives each operation that is used its output mode (columns: operation, mode).
"""

import argparse
import csv
import json
import random
from pathlib import Path

from gatelab.store.data.resemblance import resembling

TRAINING_ROWS = 710
SCORED_ROWS = 600
EXAMPLES = 3

LAB = """\
[data.requests]
path = "requests.csv"
input = "text"
target = "mode"
group = "operation"
written_by = ["a model"]  # it gave each operation its mode

[choices.mode]
question = "Which kind of reply does this request need?"
options = {{ exact = "State a specific fact or figure", action = "Do a task and confirm it", open = "Advise or chat" }}
{labelling}
[candidates.rule]
kind = "rule"
table = "operations.csv"
stem = "sentence-transformers/all-MiniLM-L6-v2"
written_by = ["a model"]

[train.words]
kind = "words"
data = "{training}"
choice = "mode"

[train.tuned]
kind = "encoder"
base = "sentence-transformers/all-MiniLM-L6-v2"
data = "{training}"
choice = "mode"

[candidates.either]
kind = "compose"
of = ["rule", "tuned"]
prefer = "exact"

# A larger stem, an encoder that also learns from the rule's table, and a threshold that protects "exact".

[candidates.wide_rule]
kind = "rule"
table = "operations.csv"
stem = "sentence-transformers/all-mpnet-base-v2"
written_by = ["a model"]

[train.informed]
kind = "encoder"
base = "sentence-transformers/all-MiniLM-L6-v2"
data = "{training}"
table = "operations.csv"
choice = "mode"

[candidates.guarded]
kind = "compose"
of = ["wide_rule", "informed"]
blend = [2, 1]
prefer = "exact"
max_miss = "1%"
calibrate = "requests:dev"

[suites.fit]
kind = "choice"
data = "{training}"
choice = "mode"
in_sample = true

[suites.dev]
kind = "choice"
data = "requests:dev"
choice = "mode"

[suites.held_out]
kind = "choice"
data = "requests:held_out"
choice = "mode"

[gates.release]
candidates = ["words", "tuned", "either", "guarded"]
control = "rule"
suites = ["fit", "held_out"]
criteria = [
    "fit.accuracy >= 95%",
    "held_out.accuracy >= 90%",
    "held_out.miss.exact <= 2%",
    "held_out.recall.open >= 75%",
    "held_out.order_range <= 3%",
]

# The division of labour. This rule's table lacks the held-out operations, so for it they are unlisted.

[candidates.narrow_rule]
kind = "rule"
table = "trained_operations.csv"
stem = "sentence-transformers/all-MiniLM-L6-v2"
written_by = ["a model"]

[candidates.rule_then_tuned]
kind = "compose"
of = ["narrow_rule", "tuned"]

[suites.listed]
kind = "choice"
data = "requests:listed"
choice = "mode"

[suites.unlisted]
kind = "choice"
data = "requests:held_out"
choice = "mode"

[gates.division]
candidates = ["tuned", "rule_then_tuned"]
control = "narrow_rule"
suites = ["listed", "unlisted"]
criteria = ["unlisted.accuracy > control", "listed.accuracy >= control - 2%"]
"""

LABELLING = """
[models.smollm]
backend = "transformers"
weights = "HuggingFaceTB/SmolLM2-360M-Instruct"

[models.flan]
backend = "transformers"
weights = "google/flan-t5-base"

[candidates.smollm_rater]
kind = "prompted"
model = "smollm"
examples = "requests:train"
shots = 30
debias = "requests:train"

[candidates.flan_rater]
kind = "prompted"
model = "flan"
examples = "requests:train"
shots = 3
debias = "requests:train"

[labels.ledger]
data = "requests:train"
choice = "mode"
sources = ["smollm_rater", "flan_rater"]
"""


def write_csv(path: Path, header: list[str], rows: list[list[str]]) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])


def build(data: Path, lab: Path, seed: int, table_labels: bool, rehearsal: bool) -> None:
    data = data / "clinc150" if (data / "clinc150").is_dir() else data
    requests = json.loads((data / "data_full.json").read_text(encoding="utf-8"))
    with (data / "modes.csv").open(encoding="utf-8") as file:
        modes = {row["operation"]: row["mode"] for row in csv.DictReader(file)}
    generator = random.Random(seed)
    held_out = set()
    for mode in sorted(set(modes.values())):
        operations = sorted(operation for operation in modes if modes[operation] == mode)
        held_out |= set(generator.sample(operations, round(len(operations) / 4)))

    def shuffled(part: str, held: bool) -> list[list[str]]:
        rows = [[text, op] for text, op in requests[part] if op in modes and (op in held_out) == held]
        return generator.sample(rows, len(rows))

    splits = {"train": shuffled("train", held=False)[:TRAINING_ROWS], "dev": shuffled("val", held=False)}
    if rehearsal:
        splits["listed"], splits["dev"] = splits["dev"][:SCORED_ROWS], splits["dev"][SCORED_ROWS:]
    else:
        splits["listed"] = shuffled("test", held=False)[:SCORED_ROWS]
    splits["held_out"] = shuffled("val" if rehearsal else "test", held=True)[:SCORED_ROWS]

    # gatelab leaves a gate undecided for a candidate that has one of its rows as an example or calibrates on one.
    def unlike_the_gate(rows: list[list[str]]) -> list[list[str]]:
        scored = [text for text, _ in splits["listed"] + splits["held_out"]]
        alike = set(resembling([text for text, _ in rows], scored))
        return [row for index, row in enumerate(rows) if index not in alike]

    splits["dev"] = unlike_the_gate(splits["dev"])
    examples: dict[str, list[str]] = {operation: [] for operation in modes}
    for text, operation in unlike_the_gate(shuffled("train", held=False) + shuffled("train", held=True)):
        examples[operation].append(text)

    lab.mkdir(parents=True)
    rows = [[text, modes[operation], operation, split] for split, part in splits.items() for text, operation in part]
    write_csv(lab / "requests.csv", ["text", "mode", "operation", "split"], rows)
    table = [[operation, mode, " | ".join(examples[operation][:EXAMPLES])] for operation, mode in modes.items()]
    header = ["operation", "option", "examples"]
    write_csv(lab / "operations.csv", header, table)
    write_csv(lab / "trained_operations.csv", header, [row for row in table if row[0] not in held_out])
    settings = (
        {"labelling": "", "training": "requests:train"}
        if table_labels
        else {"labelling": LABELLING, "training": "ledger"}
    )
    (lab / "lab.toml").write_text(LAB.format(**settings), encoding="utf-8")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("lab", type=Path, metavar="LAB", help="a new folder")
    parser.add_argument("--seed", type=int, default=0, help="decides the held-out operations and the samples")
    parser.add_argument("--table-labels", action="store_true", help="train on the table's labels, with no ledger")
    parser.add_argument("--rehearsal", action="store_true", help="score `val` requests, and leave `test` unread")
    arguments = parser.parse_args()
    try:
        build(**vars(arguments))
    except OSError as error:
        parser.error(str(error))
    print(f"Wrote {arguments.lab}. Run `gatelab run` there.")
