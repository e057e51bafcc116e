"""Starts a lab, from an example or from the user's own table."""

import json
import shutil
from collections import Counter
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from statistics import mean

from gatelab.store.content import fold
from gatelab.store.data.formats import read_sheet
from gatelab.store.data.tables import Sheet
from gatelab.store.errors import LabError, listing, suggest
from gatelab.store.folder import LAB_FILE

_USUAL_NAMES = {
    "input": ("input", "text", "request", "message", "body", "utterance", "query", "question", "description"),
    "target": ("target", "label", "category", "class", "intent", "mode", "tag", "topic", "queue"),
}
_MOST_OPTIONS = 500
_LEAST_GROUPS = 30
_SMALL_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"

_FROM_TABLE = """\
# Does a small fine-tune beat a word unit? `gatelab check` shows the plan, and `gatelab run` answers.
# The first run locks the gate, so set its criteria and its control before that.

[data.rows]
path = {path}
input = {input}
target = {target}
{splitting}

[choices.label]
question = {question}
options = "rows"  # the values of the target column

[train.words]
kind = "words"
data = "rows:train"
choice = "label"

[train.tuned]
kind = "encoder"
base = "{encoder}"
data = "rows:train"
choice = "label"
{dev_suite}
[suites.held_out]
kind = "choice"
data = {held_out}
choice = "label"

[gates.release]
candidates = ["tuned"]
control = "words"
suites = ["held_out"]
criteria = ["held_out.accuracy > control"]

# For a hosted model as the control, fill in this table, set control = "hosted", and add "words" to the candidates.
# [models.hosted]
# backend = "openai"
# url = "https://api.openai.com/v1"
# name = "MODEL"
# key_env = "OPENAI_API_KEY"
# price = {{ input = 1.25, output = 10 }}  # per million tokens
"""
_DEV_SUITE = """
# For drafts: gatelab try tuned --suite dev
[suites.dev]
kind = "choice"
data = {dev}
choice = "label"
"""


@dataclass
class Started:
    folder: Path
    notes: list[str]


def examples() -> list[str]:
    return sorted(entry.name for entry in files("gatelab.examples").iterdir() if entry.joinpath(LAB_FILE).is_file())


def _require_no_lab(folder: Path) -> None:
    if (folder / LAB_FILE).exists():
        raise LabError(f"{folder / LAB_FILE} already exists. Name another folder.")


def _started(folder: Path, notes: list[str]) -> Started:
    from gatelab.store.lab.editors import point_editors_at_schema

    point_editors_at_schema(folder)
    return Started(folder, notes)


def from_example(folder: Path, name: str, reuse: bool = False) -> Started:
    """With `reuse`, a folder that holds this example already is left as it is."""
    if name not in examples():
        raise LabError(f"There is no example named {name!r}. {suggest(name, examples())}")
    source = Path(str(files("gatelab.examples").joinpath(name)))
    shipped = [file.relative_to(source) for file in source.rglob("*") if file.suffix in (".toml", ".csv", ".md")]
    present = sorted(str(file) for file in shipped if (folder / file).exists())
    if reuse and len(present) == len(shipped):
        return Started(folder, [])
    if present:
        raise LabError(f"{folder} already holds {listing(present)}. Name another folder.")
    for file in shipped:
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source / file, folder / file)
    return _started(folder, [])


def from_table(folder: Path, table: Path, inputs: list[str], target: str | None, group: str | None) -> Started:
    _require_no_lab(folder)
    sheet = read_sheet(table, inputs[0] if inputs else target or "")
    target = target or _usual(sheet, "target") or _likeliest_target(sheet, inputs)
    inputs = inputs or [_usual(sheet, "input", besides=target) or _likeliest_input(sheet, target)]
    for column in (*inputs, *filter(None, [group])):
        sheet.column(column)
    labels = sheet.column(target)
    counts = Counter(fold(label) for label in labels if label)
    if not 2 <= len(counts) <= _MOST_OPTIONS:
        raise LabError(
            f"{table.name}: {target!r} holds {len(counts)} different labels. Name the right column with --target."
        )
    if "" in labels:
        raise LabError(
            f"{sheet.place(labels.index(''))}: {target} is empty, as in {labels.count('')} rows in all. "
            "Label those rows, or move them to another file."
        )
    # A few big groups, such as support teams, could not be split.
    if not group and fold(target) != "group" and len(set(sheet.optional_column("group"))) >= _LEAST_GROUPS:
        group = "group"
    splitting, held_out, dev = _splitting(sheet, group)
    folder.mkdir(parents=True, exist_ok=True)
    inside = table.resolve().is_relative_to(folder.resolve())
    if not inside and (folder / table.name).exists():
        raise LabError(f"{folder / table.name} already exists. Name that file, or another folder.")
    if not inside:
        shutil.copyfile(table, folder / table.name)
    text = _FROM_TABLE.format(
        path=_toml(str(table.resolve().relative_to(folder.resolve())) if inside else table.name),
        input=_toml(inputs[0] if len(inputs) == 1 else inputs),
        target=_toml(target),
        splitting=splitting,
        question=_toml(f"Which {target} fits this text?"),
        encoder=_SMALL_ENCODER,
        dev_suite=_DEV_SUITE.format(dev=_toml(f"rows:{dev}")) if dev else "",
        held_out=_toml(f"rows:{held_out}"),
    )
    (folder / LAB_FILE).write_text(text, encoding="utf-8")
    return _started(
        folder,
        [f"{len(labels)} rows. The input is {listing(inputs)}, and the target is {target}, with {len(counts)} labels."],
    )


def _toml(value: object) -> str:
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


def _usual(sheet: Sheet, role: str, besides: str = "") -> str | None:
    headers = {fold(header): header for header in sheet.headers if fold(header) != fold(besides)}
    return next((headers[name] for name in _USUAL_NAMES[role] if name in headers), None)


def _likeliest_input(sheet: Sheet, target: str) -> str:
    others = [header for header in sheet.headers if header and fold(header) != fold(target)]
    if not others:
        raise LabError(f"{sheet.path.name} has only one column. It needs a text and a label.")
    return max(others, key=lambda header: mean(len(cell.split()) for cell in sheet.column(header)))


def _likeliest_target(sheet: Sheet, inputs: list[str]) -> str:
    taken = {"", "id", "split", *map(fold, inputs)}
    few = min(len(sheet) / 2, _MOST_OPTIONS)
    possible = [h for h in sheet.headers if fold(h) not in taken and 2 <= len(set(sheet.column(h))) <= few]
    if len(possible) != 1:
        raise LabError(
            f"Cannot tell which column of {sheet.path.name} holds the labels. Name it with --target. "
            f"{suggest('', possible or sheet.headers)}"
        )
    return possible[0]


def _splitting(sheet: Sheet, group: str | None) -> tuple[str, str, str | None]:
    """Return the lines that split the rows, and the names of the held-out and dev splits."""
    grouping = f"group = {_toml(group or '')}  # a column that makes rows related, so that they are held out together\n"
    splits = set(map(fold, sheet.optional_column("split")))
    held_out = next((name for name in ("held_out", "test") if name in splits), None)
    if "train" in splits and held_out:
        return (
            grouping.rstrip(),
            held_out,
            next((name for name in ("dev", "val", "validation") if name in splits), None),
        )
    if "sealed" in splits:
        raise LabError(f"{sheet.path.name} has sealed rows, so its `split` column also needs train and held_out rows.")
    return grouping + "draw = { train = 0.7, dev = 0.1, held_out = 0.2 }", "held_out", "dev"
