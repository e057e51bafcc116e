"""Training through the queue, and the whole pipeline on real models."""

import csv
import shutil

import pytest

from gatelab.jobs.api.standalone import Exported
from support import MINILM, MODE, MODES, ROOT, ROWS, SMOLLM, choice_suite, gate, recorded, unlike

WORDS = '[train.words]\nkind = "words"\ndata = "rows:train"\nchoice = "mode"\n'


def easy(split, count):
    return [
        {"input": f"{MODES[n % 3]} {unlike(f'{split}{n}')}", "target": MODES[n % 3], "split": split}
        for n in range(count)
    ]


def test_retraining_never_serves_old_answers_and_leaks_are_left_out(lab, tmp_path):
    train, held_out = easy("train", 30), easy("held_out", 9)
    leaks = [
        held_out[0] | {"split": "train"},
        held_out[1] | {"split": "train", "input": held_out[1]["input"].upper() + "s!"},
    ]
    lab.table("rows.csv", train + leaks + held_out)
    lab.declare(ROWS, MODE, WORDS, choice_suite("rows:held_out"), gate(["words"], ["s.accuracy >= 100%"]))
    found = lab("run", "--json").json
    assert (found["train"]["words"]["rows"], found["train"]["words"]["left_out"]["resembling a held-out row"]) == (
        30,
        2,
    )
    assert found["gates"]["g"]["candidates"]["words"]["verdict"] == "pass"
    assert [job["total"] for job in lab.jobs()] == [1, 9]  # asked once, as it cannot see the order

    lab("export", "words", tmp_path / "out")
    assert Exported(tmp_path / "out").ask(["action now"])[0].answer == "action"

    shifted = [row | {"target": MODES[(MODES.index(row["target"]) + 1) % 3]} for row in train]
    lab.table("rows.csv", shifted + held_out)
    card = lab.card()
    assert (card["candidates"]["words"]["metrics"]["s.accuracy"]["value"], card["best_learned"]["value"]) == (0, 1)


def test_a_gate_on_training_rows_is_undecided_unless_it_is_in_sample(lab):
    lab.table("rows.csv", easy("train", 12))
    fit = gate(["words"], ["fit.accuracy >= 95%"], suites=["fit"]).replace("gates.g", "gates.fits")
    suites = choice_suite("rows:train"), choice_suite("rows:train", "fit", "in_sample = true")
    lab.declare(ROWS, MODE, WORDS, *suites, gate(["words"], ["s.accuracy >= 95%"]), fit)
    assert "trained on" in lab("gate", "g", status=3).out
    lab("gate", "fits")
    lab.table("rows.csv", easy("train", 15))
    assert lab("check", "fits", "--json").json["gates"]["fits"]["locked"]


def test_a_group_that_was_drawn_out_is_left_out_of_other_tables_too(lab):
    def rows(tag):
        return [{"input": unlike(f"{tag}{n}"), "target": MODES[n % 3], "group": n // 3} for n in range(60)]

    lab.table("rows.csv", rows("a"))
    lab.table("more.csv", rows("b"))
    lab.declare(
        ROWS + "draw = { train = 0.5, held_out = 0.5 }",
        '[data.more]\npath = "more.csv"',
        MODE,
        WORDS.replace("rows:train", "more"),
    )
    held_out = lab("check", "--json").json["data"]["rows"]["splits"]["held_out"]
    assert lab("train", "words", "--json").json["left_out"]["of a held-out group"] == held_out > 0


def test_a_link_that_did_not_learn_is_a_failed_fit_and_no_verdict(lab):
    muddled = [{"input": "the same words", "target": ("action", "open")[n % 2], "split": "train"} for n in range(20)]
    lab.table(
        "rows.csv", [row for row in easy("train", 60) if row["target"] == "exact"] + muddled + easy("held_out", 9)
    )
    chain = WORDS.replace('kind = "words"', 'kind = "two-stage"\nfirst = "exact"')
    lab.declare(ROWS, MODE, chain, choice_suite("rows:held_out"), gate(["words"], ["s.accuracy >= 90%"]))
    entry = lab("gate", "g", "--json", status=3).json["candidates"]["words"]
    assert (entry["failed_fit"], entry["metrics"]["s.recall.exact"]["value"]) == (True, 1)
    links = lab("train", "words", "--json").json["links"]
    assert [(link["link"], link["learned"]) for link in links] == [
        ("exact / action+open", True),
        ("action / open", False),
    ]


def test_the_example_runs_from_labels_to_scorecard_on_real_models(lab):
    """With fewer rows, and the small sisters of its two sources."""
    lab("init", "--example", "output-mode")
    with (ROOT / "examples/output-mode/requests.csv").open() as file:
        lab.table("requests.csv", list(csv.DictReader(file))[::3])
    lab.edit("HuggingFaceTB/SmolLM2-360M-Instruct", SMOLLM)
    lab.edit("flan-t5-base", "flan-t5-small")
    lab.edit("shots = 30", "shots = 6")
    found = lab("demo", ".", "--json").json
    ledger, card = found["labels"]["ledger"], found["gates"]["release"]
    assert (ledger["rows"], ledger["unscored"]) == (96, 0)
    assert 0 < found["train"]["tuned"]["rows"] == ledger["admitted"] < 96
    rule, both = (card["candidates"][name]["metrics"] for name in ("rule", "rule_then_tuned"))
    assert rule["held_out.accuracy"]["value"] > 0.7
    assert rule["unlisted.coverage"]["value"] < rule["held_out.coverage"]["value"]
    assert both["unlisted.accuracy"]["value"] > rule["unlisted.accuracy"]["value"]
    assert [job["state"] for job in lab.jobs()] == ["done"] * 7
    lab("run")
    assert len(lab.jobs()) == 7


def test_a_memory_limit_that_nothing_fits_is_an_error_with_a_remedy(lab):
    lab.table("rows.csv", easy("train", 12))
    lab.declare(ROWS, MODE, WORDS.replace('kind = "words"', f'kind = "encoder"\nbase = "{MINILM}"\nmemory = "200MB"'))
    assert "raise `memory`" in lab("train", "words", status=4).err
    assert not [path for path in (lab.root / ".gatelab/artifacts").iterdir() if path.is_dir()]


def test_the_estimate_of_memory_is_within_a_fifth(lab):
    lab.table("rows.csv", easy("train", 48))
    lab.declare(ROWS, MODE, WORDS.replace('kind = "words"', f'kind = "encoder"\nbase = "{MINILM}"\nepochs = 3'))
    link = lab("train", "words", "--json").json["links"][0]
    assert link["memory_estimate"] == pytest.approx(link["memory_peak"], rel=0.2)
    shutil.rmtree(lab.root / ".gatelab/artifacts")
    assert [job["kind"] for job in lab("check", "--json").json["stale"]] == ["train"]


def test_a_trained_control_cannot_change_by_holding_out_less(lab):
    lab.table("rows.csv", [row | {"c": "open"} for row in easy("train", 9) + easy("dev", 9) + easy("held_out", 9)])
    parts = WORDS.replace("rows:train", "rows"), recorded("c"), choice_suite("rows:held_out")
    lab.declare(ROWS, MODE, *parts, gate(["c"], ["s.accuracy >= control"], "words"))
    lab("lock", "g")
    lab.edit(ROWS, ROWS + 'held_out = ["held_out"]\n')
    assert "control's content changed" in lab.refused("gate", "g")


def test_a_model_neither_labels_nor_calibrates_on_its_own_training_rows(lab):
    lab.table("rows.csv", [row | {"c": row["target"]} for row in easy("train", 30) + easy("dev", 6)])
    guarded = (
        '[candidates.x]\nkind = "compose"\nof = ["words"]\nprefer = "exact"\nmax_miss = 0.2\ncalibrate = "rows:train"'
    )
    lab.declare(
        ROWS,
        MODE,
        WORDS,
        recorded("c"),
        guarded,
        '[labels.l]\ndata = "rows"\nchoice = "mode"\nsources = ["words", "c"]',
    )
    assert "besides 10 that a member was fitted on" in lab.refused("ask", "x", "some text")
    report = lab("label", "l", "--json").json
    assert (report["admitted"], report["unscored"]) == (6, 30)


def test_beating_a_control_that_did_not_learn_shows_nothing(lab):
    muddled = [{"input": "the same words", "target": MODES[n % 3], "split": "train"} for n in range(21)]
    lab.table("rows.csv", [row | {"c": row["target"]} for row in muddled + easy("held_out", 30)])
    lab.declare(
        ROWS, MODE, WORDS, recorded("c"), choice_suite("rows:held_out"), gate(["c"], ["s.accuracy > control"], "words")
    )
    assert "the control is a failed fit" in lab("gate", "g", status=3).out


def test_renaming_a_label_after_a_promotion_blocks_nothing(lab):
    lab.table("rows.csv", easy("train", 12) + easy("held_out", 6))
    lab.declare(ROWS, MODE, WORDS, choice_suite("rows:held_out"), gate(["words"], ["s.accuracy >= 50%"]))
    lab("gate", "g")
    lab("promote")
    lab.edit("open", "chat")
    lab.edit("open", "chat", "rows.csv")
    lab("lock", "g", "--amend", "a better name")
    card = lab.card()
    assert not card["candidates"]["words"]["promotable"]
    assert any("cannot be scored" in line and "'open'" in line for line in card["limitations"])
    lab("promote", "g", "words", "--override", "only the name changed")


def test_a_real_model_writes_twins_and_sits_a_keyed_suite(lab):
    texts = {"exact": "What time is it in Paris?", "action": "Book a table for two.", "open": "Any advice on sleep?"}
    lab.table("rows.csv", [{"input": text, "target": mode} for mode, text in texts.items()])
    lab.table("probes.csv", [{"input": "What is the capital of France?", "target": "The capital of France is Paris"}])
    modes = {text: mode for mode, text in texts.items()}
    lab.write("mine.py", f"def key(text):\n    return {modes}.get(text)\n")
    lab.declare(
        ROWS + MODE + '[data.probes]\npath = "probes.csv"\n[suites.s]\nkind = "keyed"\ndata = "probes"',
        f'[models.small]\nbackend = "transformers"\nweights = "{SMOLLM}"\nmax_tokens = 48',
        *(f'[candidates.{name}]\nkind = "python"\nfunction = "mine.py:key"' for name in "ab"),
        '[labels.l]\ndata = "rows"\nchoice = "mode"\nsources = ["a", "b"]\ntwins = { writer = "small" }',
        gate(["small"], ["s.match >= 100%"]),
    )
    found = lab("run", "--json").json
    twins = found["labels"]["l"]["twins"]
    assert twins["asked"] == twins["kept"] + twins["duplicates"] + twins["unscored"] == 3
    assert found["labels"]["l"]["rows"] == 3 + twins["kept"] > 3
    assert found["gates"]["g"]["candidates"]["small"]["verdict"] == "pass"
