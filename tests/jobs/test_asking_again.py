"""What happens after a run must not bend its gate: labels or judgments that come out otherwise, and new seals."""

import json

import pytest

from support import KEYED, MODE, MODES, ROWS, choice_suite, gate, last_text, recorded, unlike

LEDGER = '[labels.l]\ndata = "{}"\nchoice = "mode"\nsources = ["one", "two"]\nconsensus_only_cap = 1\n'


def labelling(shift):
    return lambda body: next(MODES[(n + shift) % 3] for n in range(30) if unlike(n) in last_text(body))


def tries(lab):
    return [tried["candidate"] for tried in json.loads((lab.root / "gates.lock").read_text())["tries"]]


@pytest.mark.long
@pytest.mark.parametrize("again", [("gate", "g", "--fresh"), ("label", "l", "--fresh")])
def test_a_ledger_that_keys_a_gate_cannot_be_labelled_again(lab, endpoint, again):
    lab.table("rows.csv", [{"input": unlike(n), "new": MODES[(n + 1) % 3]} for n in range(6)])
    tables = endpoint.model("one"), endpoint.model("two"), LEDGER.format("rows"), recorded("new"), choice_suite("l")
    lab.declare(ROWS, MODE, *tables, gate(["new"], ["s.accuracy >= 90%"]))
    endpoint.script = labelling(0)
    lab("gate", "g", status=1)
    lab("gate", "g", "--fresh", status=1)
    endpoint.script = labelling(1)
    lab(*again, status=None)
    for command in (("gate", "g"), ("promote", "new")):
        assert "the labels that its ledger gave changed" in lab.refused(*command)
    lab("lock", "g", "--amend", "labelled again")
    assert lab("gate", "g", "--json").json["amendments"][0]["verdicts_before"] == {"new": "fail"}


@pytest.mark.long
def test_labels_are_locked_though_the_gates_run_never_ended(lab, endpoint):
    lab.table("rows.csv", [{"input": unlike(n)} for n in range(6)])
    models = map(endpoint.model, ("one", "two", "new"))
    lab.declare(ROWS, MODE, *models, LEDGER.format("rows"), choice_suite("l"), gate(["new"], ["s.accuracy >= 90%"]))
    endpoint.script = lambda body: (401, {}, {}) if body["model"] == "new" else labelling(0)(body)
    lab("gate", "g", status=4)
    endpoint.script = labelling(1)
    lab("label", "l", "--fresh")
    assert "the labels that its ledger gave changed" in lab.refused("gate", "g")


def swept(lab, endpoint, *gates):
    """Its first arm says `exact` of everything new, and its second has learned `open` from a table."""
    rows = [
        {"input": f"{text} {unlike(n)}", "target": target, "split": split, "old": "action"}
        for n, (text, target, split) in enumerate(
            [("how much", "exact", "train")] * 12
            + [("please book", "action", "train")] * 6
            + [("any thoughts", "open", split) for split in ("dev", "held_out") for _ in range(4)]
        )
    ]
    lab.table("rows.csv", rows)
    lab.table("more.csv", [{"operation": f"any thoughts {n}", "option": "open"} for n in range(12)])
    train = (
        '[train.t]\nkind = "words"\ndata = "rows:train"\nchoice = "mode"\n'
        'sweep = { table = ["", "more.csv"] }\nselect = "dev.accuracy"\n'
    )
    models = endpoint.model("one"), endpoint.model("two")
    lab.edit(",open,dev,", ",,dev,", "rows.csv")
    suites = choice_suite("rows:held_out"), choice_suite("l", "dev")
    lab.declare(ROWS, MODE, recorded("old"), *models, LEDGER.format("rows:dev"), train, *suites, *gates)


@pytest.mark.long
def test_a_sweep_that_chooses_otherwise_is_another_candidate(lab, endpoint):
    swept(lab, endpoint, gate(["t"], ["s.accuracy >= 90%"], "old"))
    endpoint.script = lambda body: "exact"
    first = lab("gate", "g", "--json", status=1).json["candidates"]["t"]
    lab("promote", "t", "--override", "to have it in service")
    endpoint.script = lambda body: "open"
    second = lab("gate", "g", "--json", "--fresh").json["candidates"]["t"]
    assert second["content"] != first["content"]
    assert (second["in_service"], second["versus_service"]["delta"], tries(lab)) == (False, 1, ["t", "t"])
    versus = second["versus_control"]["s.accuracy"]
    assert versus["p_holm"] == pytest.approx(2 * versus["p"])

    endpoint.script = lambda body: "exact"
    back = lab("gate", "g", "--json", "--fresh", status=1).json["candidates"]["t"]
    assert (back["content"], back["in_service"], tries(lab)) == (first["content"], True, ["t", "t"])


@pytest.mark.long
def test_a_control_that_learns_from_other_labels_takes_an_amendment(lab, endpoint):
    splits = ["train"] * 6 + ["held_out"] * 3
    rows = [{"input": unlike(n), "target": "open" * (n > 5), "split": s, "new": "open"} for n, s in enumerate(splits)]
    lab.table("rows.csv", rows)
    shown = '[candidates.c]\nkind = "prompted"\nmodel = "one"\nexamples = "l"\n'
    tables = endpoint.model("one"), endpoint.model("two"), LEDGER.format("rows:train"), shown, recorded("new")
    lab.declare(ROWS, MODE, *tables, choice_suite("rows:held_out"), gate(["new"], ["s.accuracy > control"], "c"))
    endpoint.script = labelling(0)
    lab("gate", "g")
    endpoint.script = labelling(1)
    for command in (("gate", "g", "--fresh"), ("gate", "g"), ("promote", "new")):
        assert "control's content changed" in lab.refused(*command)
    lab("lock", "g", "--amend", "labelled again")
    lab("gate", "g", "--fresh")


def test_a_row_that_is_sealed_after_a_run_leaves_its_drill_down_and_its_export(lab, tmp_path):
    lab.table(
        "rows.csv", [{"input": unlike(n), "target": f"key {n}", "split": "test", "new": f"say {n}"} for n in "ab"]
    )
    lab.declare(ROWS, KEYED, recorded("new"), gate(["new"], ["s.match >= 0%"]))
    lab("gate", "g")
    lab.edit("key a,test", "key a,sealed", "rows.csv")
    lab("export", "g", tmp_path / "out")
    shown = [lab("rows", "g", "new", *flags).out for flags in ([], ["--json"], ["--json", "--run", 1])]
    for text in (*shown, *(file.read_text() for file in (tmp_path / "out").iterdir())):
        assert ("key b" in text, [part for part in (unlike("a"), "key a", "say a") if part in text]) == (True, [])
    assert "1 sealed" in shown[0]
    lab("unseal", "rows", "it is needed")
    assert unlike("a") in lab("rows", "g", "new", "--json").out
