"""`gatelab gc` frees what nothing uses, and nothing else."""

import threading

import pytest

from gatelab.backends.servers.starting import free_port
from real import chat, random_adapter, server
from support import MODE, MODES, ROWS, choice_suite, eventually, gate, probes, recorded, unlike

pytestmark = pytest.mark.long
WORDS = '[train.t]\nkind = "words"\ndata = "rows:train"\nchoice = "mode"\n'


def rows(lab, version):
    """Each version trains another Decision, for the same held-out rows."""
    numbers = {"train": range(100 * version, 100 * version + 12), "held_out": range(6)}
    lab.table(
        "rows.csv",
        [
            {"input": f"{unlike(n)} {MODES[n % 3]}", "target": MODES[n % 3], "split": split, "old": "open"}
            for split, own in numbers.items()
            for n in own
        ],
    )


def trained(lab):
    return lab.root / lab("train", "t", "--json").json["folder"]


def unused(lab, *flags):
    return {each["name"]: each for each in lab("gc", "--json", *flags).json["unused"]}


def test_only_a_training_that_no_run_promotion_or_table_uses_is_freed(lab):
    lab.declare(
        ROWS, MODE, WORDS, recorded("old"), choice_suite("rows:held_out"), gate(["t"], ["s.accuracy > 0"], "old")
    )
    rows(lab, 1)
    lab("gate", "g")
    lab("promote", "t", "--override", "to have it in service")
    rows(lab, 2)
    draft = trained(lab)
    size = sum(file.stat().st_size for file in draft.rglob("*") if file.is_file())
    rows(lab, 3)
    lab("gate", "g")
    rows(lab, 4)
    current = trained(lab)
    leftover = draft.with_name(".killed.x1")
    leftover.mkdir()
    reports = [("history", "g"), ("scorecard", "g"), ("rows", "g", "t", "--run", 1), ("check",)]
    before = [lab(*command, "--json").json for command in reports]

    found = {name: (each["kind"], each["bytes"]) for name, each in unused(lab).items()}
    assert found == {draft.name: ("Decision", size), leftover.name: ("unfinished", 0)}
    for answer in ("", "n\n"):
        result = lab("gc", stdin=answer)
        assert (draft.name in result.out, "Nothing was freed" in result.err, draft.exists()) == (True, True, True)
    assert "Freed 2 artifacts" in lab("gc", stdin="y\n").err
    assert (draft.exists(), leftover.exists(), current.exists(), unused(lab)) == (False, False, True, {})
    assert [lab(*command, "--json").json for command in reports] == before
    assert lab("ask", "g", "exact").out == "exact\n"


def test_a_training_stays_that_a_table_names_by_its_path_or_that_a_lost_request_makes_stale(lab, endpoint):
    rows(lab, 1)
    lab.declare(ROWS, MODE, WORDS)
    named = trained(lab)
    ledger = '[labels.l]\ndata = "rows:train"\nchoice = "mode"\nsources = ["one", "two"]\n'
    tables = endpoint.model("one", "retries = 0"), endpoint.model("two"), ledger, WORDS.replace("rows:train", "l")
    lab.declare(ROWS, MODE, *tables, f'[candidates.d]\nkind = "decision"\npath = "{named.relative_to(lab.root)}"')

    def script(body):
        text = body["messages"][-1]["content"]
        lost = body["model"] == "one" and unlike(100) in text
        return (500, {}, {}) if lost else text.partition("\n")[0].split()[-1]

    endpoint.script = script
    assert trained(lab) != named
    assert (lab("check", "--json").json["calls"], unused(lab)) == (1, {})


def test_nothing_is_freed_while_a_job_is_active(lab, endpoint):
    go_on = threading.Event()
    endpoint.script = lambda body: go_on.wait(60) and "exact"
    probes(lab, 1, endpoint.model(), gate(["hosted"], ["s.match >= 0%"]))
    lab("run", "--detach")
    eventually(lambda: endpoint.requests)
    assert "while jobs are active" in lab.refused("gc", "--yes")
    go_on.set()
    lab("wait")
    assert "Every artifact is in use" in lab("gc").err


def test_conversions_stay_while_they_are_current_or_served_and_no_scorecard_needs_them(lab, tiny):
    random_adapter(tiny, lab.root / "tuned")
    probes(lab, 1, server("m", "tuned", 'quantize = "Q4_K_M"'), gate(["m"], ["s.match >= 0%"]))
    card, port = lab.card(), free_port()
    assert unused(lab) == {}
    try:
        lab("serve", "m", "--port", port)
        random_adapter(tiny, lab.root / "tuned", r=2)
        assert (unused(lab, "--yes"), chat(port, "Hello")["model"]) == ({}, "m")
    finally:
        lab("stop")
    assert sorted(each["kind"] for each in unused(lab, "--yes").values()) == [*["conversion"] * 3, "served copy"]
    assert [path for path in (lab.root / ".gatelab/artifacts").iterdir() if path.is_dir()] == []
    assert lab("scorecard", "g", "--json").json == card


def test_the_training_of_each_unfinished_run_stays(lab, endpoint):
    """The first trains without a row that was lost. The second asks for that again, and gets no further."""
    ledger = '[labels.l]\ndata = "rows:train"\nchoice = "mode"\nsources = ["one", "two"]\n'
    models = [endpoint.model(name, "retries = 0") for name in ("one", "two", "refused")]
    scored = choice_suite("rows:held_out"), gate(["t", "refused"], ["s.accuracy > 0"])
    lab.declare(ROWS, MODE, *models, ledger, WORDS.replace("rows:train", "l"), *scored)
    rows(lab, 1)

    def script(body):
        text = body["messages"][-1]["content"]
        status = 401 if body["model"] == "refused" else 500 if body["model"] == "one" and unlike(100) in text else 0
        return (status, {}, {}) if status else text.partition("\n")[0].split()[-1]

    for endpoint.script in (script, lambda body: (401, {}, {})):
        lab("gate", "g", status=4)
    rows(lab, 2)
    assert lab("history", "g", "--json").json[-1]["figures"]["t"]["n"]
    assert unused(lab) == {}


def test_a_file_that_a_servers_flags_name_stays(lab, tiny_gguf):
    (draft := lab.root / ".gatelab/artifacts/earlier/model.gguf").parent.mkdir(parents=True)
    draft.write_bytes(tiny_gguf.read_bytes())
    lab.declare(server("m", tiny_gguf, f'flags = "--model-draft {draft.relative_to(lab.root)}"'))
    assert unused(lab) == {}
