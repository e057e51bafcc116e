import json
import shutil

import pytest

from gatelab.jobs.api.workspace import Workspace
from support import MODE, MODES, ROWS, choice_suite, gate, last_text, recorded, unlike


@pytest.mark.parametrize(
    ("file", "old", "new", "said"),
    [
        ("lab.toml", "accuracy >= 90%", "accuracy >= 80%", "added held_out.accuracy >= 80%"),
        ("lab.toml", 'control = "rule"', 'control = "tuned"', "control: was rule, now tuned"),
        ("lab.toml", 'control = "rule"', 'control = "rule"\nmargin = "5%"', "margin"),
        ("lab.toml", "Advise or chat", "Anything else", "options"),
        ("lab.toml", 'kind = "choice"', 'kind = "choice"\norders = 2', "orders: was 6, now 2"),
        ("requests.csv", "request 1,exact,held_out", "request 1,open,held_out", "keys changed"),
        ("requests.csv", "request 1,exact,held_out", "request 1,exact,dev", "row count: was 124, now 123"),
        ("requests.csv", "request 1,exact,held_out,exact", "request 1,exact,held_out,open", "control's content"),
    ],
)
def test_a_change_to_a_locked_gate_is_refused(replay, file, old, new, said):
    replay.card("v85")
    shutil.rmtree(replay.root / ".gatelab")
    replay.edit(old, new, file)
    assert said in replay.refused("gate", "v85")
    assert said in replay.refused("check")


def test_what_decides_nothing_may_change(replay):
    before = replay.card("v85")
    replay.edit(">= 90%", ">=0.9")
    header, *rows = (replay.root / "requests.csv").read_text().splitlines()
    replay.write("requests.csv", "\n".join([header, *reversed(rows)]))
    replay.edit('["tuned", "either"]', '["tuned", "either", "new"]')
    replay.edit("[suites.", '[candidates.new]\nkind = "compose"\nof = ["tuned", "rule"]\n[suites.')
    assert replay.card("v85")["provenance"]["lock"] == before["provenance"]["lock"]


def test_an_amendment_stays_on_every_later_scorecard(replay):
    replay.card("v85")
    replay.edit(">= 90%", ">= 85%")
    replay.refused("lock", "v85")
    replay("lock", "v85", "--amend", "ninety was a guess")
    card = replay.card("v85")
    assert card["candidates"]["either"]["verdict"] == "pass"
    assert card["amendments"][0]["verdicts_before"]["either"] == "fail"
    assert "ninety was a guess" in replay("scorecard", "v85", "--format", "md").out
    assert "shows no gain" in replay.refused("promote", "v85", "either")


def contest(lab, right, *parts, rows=40):
    """Each recorded candidate is right on its first so many rows."""
    answers = [{name: "exact" if n < count else "open" for name, count in right.items()} for n in range(rows)]
    lab.table("rows.csv", [{"input": f"row {n}", "target": "exact"} | answers[n] for n in range(rows)])
    lab.declare(ROWS, MODE, choice_suite(), recorded(*right), *parts)


def test_holm_remembers_earlier_tries_whatever_their_names(lab):
    for tries, right in enumerate([21, 22, 27], 1):
        contest(
            lab, {"k": 20, "c": right}, gate(["c"], ["s.accuracy >= 50%"], "k").replace("gates.g", f"gates.g{tries}")
        )
        shutil.rmtree(lab.root / ".gatelab", ignore_errors=True)
        card = lab.card(f"g{tries}")
    versus = card["candidates"]["c"]["versus_control"]["s.accuracy"]
    assert (versus["p"], versus["p_holm"]) == pytest.approx((2 / 2**7, 3 * 2 / 2**7))
    assert any("Earlier tries on these rows: 2" in line for line in card["limitations"])


def test_a_successor_must_beat_what_is_in_service_as_it_was(lab):
    release = gate(["c"], ["s.accuracy >= 50%"], "k")
    contest(lab, {"k": 10, "c": 25}, release)
    assert "Run `gatelab gate g`" in lab.refused("promote", "g", "c")
    lab.card()
    assert lab("promote", "--json").json["in_service"] == "c"
    assert "already in service" in lab.refused("promote", "g", "c")

    contest(lab, {"k": 10, "c": 26}, release)
    assert "Run `gatelab gate g`" in lab.refused("promote", "g", "c")
    entry = lab.card()["candidates"]["c"]
    assert (entry["versus_service"]["gained"], entry["versus_control"]["s.accuracy"]["gained"]) == (1, 16)
    assert "shows no gain" in lab.refused("promote", "g", "c")
    lab("promote", "g", "c", "--override", "it is cheaper")
    assert "it is cheaper" in lab("scorecard", "g").out

    assert lab("promote", "g", "--rollback", "--json").json["in_service"] == "c"
    assert lab("promote", "g", "--rollback", "--json").json["in_service"] == "k"
    assert "nothing to roll back" in lab.refused("promote", "g", "--rollback")
    assert len(lab.card()["promotions"]) == 2


@pytest.mark.parametrize(("rows", "promotable"), [(40, False), (400, True)])
def test_parity_takes_an_interval_and_not_a_mere_lack_of_difference(lab, rows, promotable):
    contest(
        lab, {"k": rows - 5, "c": rows - 5}, gate(["c"], ["s.accuracy >= 50%"], "k", extra='margin = "2%"'), rows=rows
    )
    assert lab.card()["candidates"]["c"]["promotable"] is promotable


def test_try_locks_nothing_refuses_a_gates_rows_and_is_remembered(lab):
    contest(lab, {"k": 10, "c": 25, "draft": 30})
    assert lab("try", "draft", "--suite", "s", "--limit", 8, "--json").json["metrics"]["s.accuracy"]["n"] == 8
    assert not (lab.root / "gates.lock").exists()
    contest(lab, {"k": 10, "c": 25, "draft": 30}, gate(["c"], ["s.accuracy >= 50%"], "k"), choice_suite(name="alias"))
    assert "the gate 'g' scores" in lab.refused("try", "c", "--suite", "alias")
    assert any("Earlier tries on these rows: 1 (draft)" in line for line in lab.card()["limitations"])


def test_no_sealed_text_reaches_a_model_a_log_or_an_export(lab, endpoint, tmp_path):
    rows = [
        {
            "input": f"{'TOPSECRET ' if 'ealed' in split else ''}{mode} {unlike(f'{split}{mode}{n}')}",
            "target": mode,
            "split": split,
        }
        for split in ("train", "held_out", "sealed", "Sealed ")
        for mode in ("exact", "open")
        for n in range(4)
    ]
    lab.table("rows.csv", [*rows, rows[-1] | {"split": "train"}])
    endpoint.script = lambda body: "exact" if "Text: exact" in last_text(body) else "open"
    lab.declare(
        ROWS + 'sealed = ["sealed"]',
        '[data.alias]\npath = "rows.csv"\nsealed = []',
        MODE,
        endpoint.model("a"),
        '[candidates.b]\nkind = "prompted"\nmodel = "a"\nexamples = "alias:train"\nshots = 50',
        '[labels.ledger]\ndata = "alias"\nchoice = "mode"\nsources = ["a", "b"]\ntwins = { writer = "a" }',
        '[train.words]\nkind = "words"\ndata = "ledger"\nchoice = "mode"',
        choice_suite("rows:held_out"),
        gate(["words", "a"], ["s.accuracy >= 0"]),
    )
    shown = [
        lab("run"),
        lab("check"),
        lab("scorecard", "g", "--format", "md"),
        lab("review", "ledger", "--audit", 99, stdin="s\n" * 99),
    ]
    shown += [
        lab("ask", "a", "--choice", "mode", "--table", lab.root / "rows.csv"),
        lab("ask", "a", rows[-1]["input"], status=2),
    ]
    for name in ("ledger", "words", "b"):
        lab("export", name, tmp_path / "out" / name)
    exported = b"".join(path.read_bytes() for path in (tmp_path / "out").rglob("*") if path.is_file())
    everywhere = json.dumps(endpoint.requests).encode() + repr(shown).encode() + exported + lab.stored_bytes()
    assert rows[0]["input"].encode() in exported
    assert b"topsecret" not in everywhere.lower()

    lab.edit('sealed = ["sealed"]', "sealed = []")
    lab.edit("[gates.g]", choice_suite("rows:sealed", "late") + "[gates.g]")
    assert "gatelab unseal rows:sealed" in lab.refused("try", "a", "--suite", "late")
    lab("unseal", "rows:sealed", "the final read")
    lab("try", "a", "--suite", "late")
    assert "TOPSECRET" in json.dumps(endpoint.requests)
    assert any("the final read" in line for line in lab.card()["limitations"])


def test_what_is_in_service_keeps_its_answers_when_row_numbers_shift(lab):
    rows = [{"input": f"row {n}", "target": MODES[n % 3], "k": "open", "c": MODES[n % 3]} for n in range(30)]
    lab.table("rows.csv", rows)
    lab.declare(ROWS, MODE, choice_suite(), recorded("k", "c"), gate(["c"], ["s.accuracy >= 50%"], "k"))
    lab("gate", "g")
    lab("promote")
    lab.table("rows.csv", rows[1:])
    lab("lock", "g", "--amend", "one row was wrong")
    assert "amended after its last run" in lab.refused("scorecard", "g", "--format", "junit")
    versus = lab.card()["candidates"]["c"]["versus_service"]
    assert (versus["gained"], versus["lost"]) == (0, 0)


def test_renaming_a_gate_leaves_its_verdict_on_the_record(replay):
    replay.card("v85")
    replay.edit("gates.v85", "gates.kinder")
    replay.edit(">= 90%", ">= 50%")
    assert any("gate v85" in line and "either fail" in line for line in replay.card("kinder")["limitations"])


@pytest.mark.parametrize("edit", ["draw = { train = 1 }", "draw = { train = 0.5, sealed = 0.5 }\nseed = 1"])
def test_drawing_again_opens_no_seal(lab, edit):
    def open_texts():
        return {
            said["input"] for said in lab("ask", "c", "--table", lab.root / "rows.csv", "--input", "c", "--json").json
        }

    lab.table("rows.csv", [{"input": unlike(n), "target": "exact", "c": f"exact{'.' * n}"} for n in range(40)])
    drawn = "draw = { train = 0.5, sealed = 0.5 }"
    lab.declare(ROWS + drawn, MODE, choice_suite(), recorded("c"), gate(["c"], ["s.accuracy >= 50%"]))
    lab("gate", "g")
    before = open_texts()
    lab.edit(drawn, edit)
    assert open_texts() <= before
    assert len(before) < 30
    lab("unseal", "rows", "done with it")
    assert len(open_texts()) == 40


def test_a_sealed_text_is_no_example_and_no_twin(lab, endpoint, tmp_path):
    secret = "what is the TOPSECRET plan for next year"
    rows = [{"input": unlike(n), "target": MODES[n % 2], "split": "train"} for n in range(4)]
    near = {"input": "What is the topsecret plan for next year?", "target": "open", "split": "train"}
    lab.table("rows.csv", [*rows, near, {"input": secret, "target": "open", "split": "sealed"}])
    lab.table("operations.csv", [{"operation": "plans", "option": "open", "examples": f"{secret} | any plans"}])
    endpoint.script = lambda body: secret if "near-twin" in last_text(body) else "exact"
    lab.declare(
        ROWS + MODE + endpoint.model("a") + endpoint.model("b"),
        '[candidates.rule]\nkind = "rule"\ntable = "operations.csv"\nstem = "a"',
        '[labels.l]\ndata = "rows"\nchoice = "mode"\nsources = ["a", "b"]\ntwins = { writer = "a" }',
        '[train.w]\nkind = "words"\ndata = "rows"\nchoice = "mode"\ntable = "operations.csv"',
    )
    found = lab("run", "--json").json
    lab("export", "rule", tmp_path / "out")
    assert (found["labels"]["l"]["twins"]["kept"], found["train"]["w"]["rows"]) == (0, 4 + 2)
    assert "TOPSECRET" not in json.dumps(endpoint.requests) + (tmp_path / "out/rule.jsonl").read_text()


def test_try_drops_the_odd_dev_row_that_repeats_a_gates(lab):
    texts = {"dev": ["a", "b", "thanks"], "held_out": ["Thanks!", "z"]}
    lab.table("rows.csv", [{"input": t, "target": "open", "c": "open", "split": s} for s in texts for t in texts[s]])
    suites = choice_suite("rows:held_out"), choice_suite("rows:dev", "dev")
    lab.declare(ROWS, MODE, *suites, recorded("c"), gate(["c"], ["s.accuracy >= 50%"]))
    assert lab("try", "c", "--suite", "dev", "--json").json["metrics"]["dev.accuracy"]["n"] == 2


def test_other_input_columns_open_no_seal(lab):
    lab.table("rows.csv", [{"input": unlike(n), "more": "x", "target": "exact", "c": "exact"} for n in range(40)])
    drawn = "draw = { train = 0.5, sealed = 0.5 }"
    lab.declare(ROWS + drawn, MODE, choice_suite(), recorded("c"), gate(["c"], ["s.accuracy >= 50%"]))
    lab("gate", "g")
    before = {row.id for row in Workspace(lab.root).datasets.open["rows"].rows}
    lab.edit(drawn, drawn + '\ninput = ["input", "more"]')
    assert {row.id for row in Workspace(lab.root).datasets.open["rows"].rows} < before


@pytest.mark.parametrize(("right", "gained"), [(10, 30), (11, 10)])
def test_what_is_in_service_answers_new_rows_only_if_it_is_unchanged(lab, right, gained):
    release = gate(["c", "new"], ["s.accuracy >= 0"])
    contest(lab, {"c": 10, "new": 40}, release, rows=20)
    lab("gate", "g")
    lab("promote", "c")
    contest(lab, {"c": right, "new": 40}, release, rows=40)
    lab("lock", "g", "--amend", "more rows")
    card = lab.card()
    assert card["candidates"]["new"]["versus_service"]["gained"] == gained
    assert any("unscored on 20 rows" in line for line in card["limitations"]) == (right != 10)
