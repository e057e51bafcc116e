"""Trains some encoder recipes through the command, and prints each one's estimated and measured peak memory."""

import argparse
import csv
import json
import subprocess
import sys
import tempfile
from importlib.resources import files
from pathlib import Path

MINILM, BASE, LARGE = (
    "sentence-transformers/all-MiniLM-L6-v2",
    "answerdotai/ModernBERT-base",
    "answerdotai/ModernBERT-large",
)
# The base, its settings, and how many of the example's requests are joined into one row.
RECIPES = [
    (MINILM, "", 1),
    (MINILM, "", 16),
    (BASE, "top_layers = 6", 1),
    (BASE, "top_layers = 6", 16),
    (BASE, "", 1),
    (LARGE, 'memory = "4GB"', 1),
    (LARGE, "top_layers = 12", 1),
    (LARGE, "", 1),
]
LAB = """\
[data.rows]
path = "rows.jsonl"

[choices.mode]
question = "Which mode?"
options = "rows"

[train.tuned]
kind = "encoder"
base = "{base}"
data = "rows"
choice = "mode"
epochs = 2
{settings}
"""


def train(base: str, settings: str, joined: int) -> str:
    table = files("gatelab.examples").joinpath("output-mode/requests.csv").read_text(encoding="utf-8")
    requests = [row for row in csv.DictReader(table.splitlines()) if row["split"] == "train" and row["mode"]]
    rows = []
    for request in requests:
        same = [other["text"] for other in requests if other["mode"] == request["mode"]]
        start = same.index(request["text"])
        rows.append({"input": " ".join((same * 2)[start : start + joined]), "target": request["mode"]})
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        (Path(folder) / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        (Path(folder) / "lab.toml").write_text(LAB.format(base=base, settings=settings))
        command = [str(Path(sys.executable).with_name("gatelab")), "train", "tuned", "--json"]
        finished = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    if finished.returncode:
        return finished.stderr.partition("Error: ")[2].strip()
    link = json.loads(finished.stdout)["links"][0]
    estimate, peak = link["memory_estimate"] / (1 << 30), link["memory_peak"] / (1 << 30)
    return (
        f"layers {link['layers_trained'] or 'all'}, estimated {estimate:.2f} GB, measured {peak:.2f} GB "
        f"({estimate / peak - 1:+.0%}), fit {link['fit']:.0%}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="?", default="", help="only the bases whose name holds this")
    only = parser.parse_args().only
    for base, settings, joined in RECIPES:
        if only in base:
            print(f"{base} {settings} x{joined}: {train(base, settings, joined)}", flush=True)
