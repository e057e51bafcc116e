"""Times each feature through its command, at a usual size and at ten times it, on made-up rows."""

import argparse
import csv
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path

from serving import instant_endpoint

ROWS, DOCUMENTS, QUESTIONS, CHECKPOINT_BYTES = 3000, 100, 100, 1 << 29
LABELS = ["billing", "bug", "feature", "account", "other"]
LAB = """\
[data.rows]
path = "rows.csv"

[choices.kind]
question = "What kind of ticket is this?"
options = "rows"

[candidates.first]
kind = "recorded"
column = "first"

[candidates.second]
kind = "recorded"
column = "second"

[labels.ledger]
data = "rows:train"
choice = "kind"
sources = ["first", "second"]

[train.words]
kind = "words"
data = "ledger"
choice = "kind"

[suites.held]
kind = "choice"
data = "rows:held_out"
choice = "kind"

[gates.release]
candidates = ["second", "words"]
control = "first"
suites = ["held"]
criteria = ["held.macro_f1 >= control - 2%", "held.recall.* >= 50%"]
"""
CORPUS_LAB = """\
[corpora.notes]
path = "notes"
embedder = "sentence-transformers/all-MiniLM-L6-v2"

[models.echo]
backend = "openai"
url = "{url}"
name = "instant"

[candidates.informed]
kind = "prompted"
model = "echo"
retrieve = "notes"
"""
WEIGHTS_LAB = '[models.large]\nbackend = "transformers"\nweights = "./large"\n'


class Writer:
    """Draws the manual's words at their own frequencies, so that texts overlap as real ones do."""

    def __init__(self, seed: int) -> None:
        manual = " ".join(page.read_text() for page in sorted(Path(__file__).parents[2].glob("docs/*.md")))
        counts = Counter(re.findall(r"[a-z]+", manual.lower()))
        self._words, self._weights = list(counts), list(accumulate(counts.values()))
        self.draws = random.Random(seed)

    def text(self, least: int, most: int) -> str:
        return " ".join(self.draws.choices(self._words, cum_weights=self._weights, k=self.draws.randint(least, most)))

    def ticket(self, number: int) -> dict[str, object]:
        label = self.draws.choice(LABELS)
        first, second = (label if self.draws.random() < 0.85 else self.draws.choice(LABELS) for _ in range(2))
        split = "held_out" if number // 10 % 3 == 0 else "train"
        text = f"{self.text(5, 40)} {first} {self.text(3, 20)}."
        return {"input": text, "target": label, "group": number // 10, "split": split, "first": first, "second": second}


def table(path: Path, rows: list[dict[str, object]]) -> None:
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)


def commands(root: Path, times: int, writer: Writer, url: str) -> Iterator[tuple[str, Path, str]]:
    """Yield what each is for, its folder and its arguments. Each is run before the next is prepared."""
    lab, corpus, weights = (Path(tempfile.mkdtemp(dir=root)) for _ in range(3))
    table(lab / "rows.csv", [writer.ticket(number) for number in range(ROWS * times)])
    (lab / "lab.toml").write_text(LAB)
    yield "help", lab, "--help"
    yield "import", root, f"init new-{times} --from {lab / 'rows.csv'} --input input --target target"
    yield "ledger", lab, "label ledger"
    yield "leak checks", lab, "check"
    yield "the same again", lab, "check"
    yield "training `words`", lab, "train words"
    yield "a gate", lab, "gate release"
    yield "the same again", lab, "gate release"
    yield "scorecard", lab, "scorecard release --format md"
    yield "drill-down", lab, "rows release words --against first"
    yield "history", lab, "history release"
    yield "the steps", lab, "status"
    yield "a ledger's export", lab, "export ledger ledger-out"
    yield "a gate's export", lab, "export release answers-out"

    (corpus / "notes").mkdir()
    for number in range(DOCUMENTS * times):
        (corpus / f"notes/{number}.md").write_text("\n\n".join(writer.text(40, 120) for _ in range(4)))
    table(corpus / "questions.csv", [{"input": writer.text(6, 14)} for _ in range(QUESTIONS * times)])
    (corpus / "lab.toml").write_text(CORPUS_LAB.format(url=url))
    yield "corpus", corpus, "run notes"
    (corpus / "notes/0.md").write_text(writer.text(40, 120))
    yield "one document changed", corpus, "run notes"
    yield "retrieval", corpus, "ask informed --write --table questions.csv"

    (weights / "large").mkdir()
    (weights / "large/config.json").write_text("{}")
    for shard in range(4):
        with (weights / f"large/{shard}.safetensors").open("wb") as file:
            file.truncate(CHECKPOINT_BYTES * times // 4)
    (weights / "lab.toml").write_text(WEIGHTS_LAB)
    yield "hashing weights", weights, "check"
    yield "the same again", weights, "check"


def timed(folder: Path, arguments: str) -> str:
    command = [Path(sys.executable).with_name("gatelab"), *arguments.split()]
    with tempfile.TemporaryFile("w+") as errors:
        started = time.perf_counter()
        process = subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL, stderr=errors)
        _, status, usage = os.wait4(process.pid, 0)
        if os.waitstatus_to_exitcode(status) not in (0, 1, 3):
            errors.seek(0)
            raise SystemExit(errors.read())
    return f"{time.perf_counter() - started:.2f} s, {usage.ru_maxrss >> 10} MB"


def main(seed: int, keep: Path | None) -> None:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, instant_endpoint() as url:
        print("| Work | Command | Usual | Ten times |\n|---|---|---|---|")
        both = (commands(keep or Path(folder), times, Writer(seed), url) for times in (1, 10))
        for usual, large in zip(*both, strict=True):
            print(f"| {usual[0]} | `{usual[2].split()[0]}` | {timed(*usual[1:])} | {timed(*large[1:])} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", type=Path, help="A folder to leave the labs in.")
    main(**vars(parser.parse_args()))
