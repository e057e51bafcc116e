"""Saves a small lab as this release leaves it: `python tests/releases/make.py 0.2.0`.

`test_releases.py` holds every later release to opening it. A saved lab is never made again.
"""

import itertools
import json
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))
from support import GATELAB, MODE, ROWS, Endpoint, Lab, choice_suite, eventually, gate, last_text

THINGS = ["kettle", "ladder", "bicycle", "printer", "lantern", "wardrobe", "trombone", "compass", "hammock", "easel"]
WORDINGS = {
    "exact": ["How much does a {} weigh?", "What year was the {} invented?", "{}: the price in euros?"],
    "action": ["Order one more {} for Monday.", "Cancel delivery of my {}.", "Send the {} back now."],
    "open": ["Any thoughts on owning a {}?", "Should I give a {} as a gift?", "Tell me why people love a {}."],
}
REQUESTS = {
    wording.format(thing): (mode, "train" if number < 2 else "test")
    for mode, wordings in WORDINGS.items()
    for (number, wording), thing in itertools.product(enumerate(wordings), THINGS)
}
DECIDING = """
[labels.ledger]
data = "rows:train"
choice = "mode"
sources = ["careful", "hasty"]

[train.tuned]
kind = "words"
data = "ledger"
choice = "mode"
"""
WRITING = """
[data.questions]
path = "questions.csv"

[corpora.notes]
path = "notes"
url = "https://example.org/notes"
embedder = "embedder"

[candidates.informed]
kind = "prompted"
model = "careful"
retrieve = "notes"

[suites.judged]
kind = "keyed"
data = "questions"
judge = "judge"

[suites.compared]
kind = "pairwise"
data = "questions"
judge = "judge"

[gates.written]
candidates = ["informed"]
control = "hasty"
suites = ["judged", "compared"]
criteria = ["judged.match >= 50%", "compared.win_rate >= 50%"]
"""


def answer(body):
    text = last_text(body)
    if body["model"] == "judge":
        first_knows = "shelf" in text.partition("<answer-A")[2].partition("</answer-A")[0]
        verdict = "AB"[not first_knows] if "<answer-A" in text else "match" if "They say" in text else "miss"
        return json.dumps({"reasoning": "One of them names the shelf.", "answer": verdict})
    if not (request := next((each for each in REQUESTS if each in text), None)):
        return "They say it is on a shelf." if "shelf" in text else "I do not know."
    return "open" if body["model"] == "hasty" and "kettle" in request else REQUESTS[request][0]


def declare_deciding(lab, endpoint):
    lab.table("rows.csv", [{"input": text, "target": mode, "split": split} for text, (mode, split) in REQUESTS.items()])
    release = gate(["tuned"], ["s.accuracy >= 90%"], "hasty")
    return ROWS, MODE, endpoint.model("careful"), endpoint.model("hasty"), DECIDING, choice_suite("rows:test"), release


def declare_writing(lab, endpoint):
    import transformers

    (lab.root / "notes").mkdir()
    for number, thing in enumerate(THINGS[:4]):
        lab.write(f"notes/{thing}.md", f"The {thing} is kept on shelf {number}.")
    lab.table("questions.csv", [{"input": f"Where is the {thing}?", "target": "In store"} for thing in THINGS[:4]])
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *THINGS]
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.BertConfig(vocab_size=len(words), max_position_embeddings=64, **sizes)
    transformers.BertModel(config).save_pretrained(lab.root / "embedder")
    transformers.BertTokenizer({word: n for n, word in enumerate(words)}).save_pretrained(lab.root / "embedder")
    return endpoint.model("judge"), WRITING


def work_in(lab, home):
    """Return what a later release must still say."""

    def gatelab(*arguments, typed=""):
        # Jobs store some of their environment, which is to hold nothing of this machine.
        environment = {"PATH": "/usr/bin:/bin", "GATELAB_HOME": str(home)}
        command = [GATELAB, "-C", lab.root, *arguments]
        return subprocess.run(
            command, input=typed, env=environment, stdout=subprocess.PIPE, text=True, check=True
        ).stdout

    gatelab("run")
    gatelab("review", "ledger", typed="exact\naction\nq\n")
    lab.edit("s.accuracy >= 90%", "s.accuracy >= 30%")
    gatelab("lock", "g", "--amend", "The held-out wordings are new ones")
    gatelab("run")
    gatelab("promote", "g", "tuned", "--override", "It costs nothing to ask")
    gates = json.loads(gatelab("run", "--json"))["gates"]
    commands = [f"scorecard {name}" for name in gates] + ["label ledger", "jobs"]
    return {command: json.loads(gatelab(*command.split(), "--json")) for command in commands}


def without_owner(member):
    """Locks and huey's messages are made again."""
    if "/.gatelab/locks/" in member.name or "queue.db" in member.name:
        return None
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


def save(version, parts=(declare_deciding, declare_writing)):
    endpoint = Endpoint()
    endpoint.script = answer
    with tempfile.TemporaryDirectory() as scratch:
        lab = Lab(Path(scratch, "lab"))
        lab.declare(*(table for part in parts for table in part(lab, endpoint)))
        lab.write("said.json", json.dumps(work_in(lab, Path(scratch, "machine")), indent=1))
        eventually(lambda: not lab.processes())
        with tarfile.open(Path(__file__).with_name(f"{version}.tar.xz"), "x:xz") as archive:
            archive.add(lab.root, "lab", filter=without_owner)
    endpoint.close()


if __name__ == "__main__":
    save(sys.argv[1])
