"""Several seeds of a training, and sweeps over its settings."""

import pytest

from gatelab.jobs.scoring.samples import Share
from gatelab.jobs.scoring.verdicts import compare, over_seeds
from gatelab.store.lab.criteria import MetricName
from variation import SWEEP, declare


@pytest.mark.long
def test_a_sweep_chooses_on_dev_rows_and_every_seed_of_its_choice_is_gated(lab):
    declare(lab, SWEEP + "\nseeds = 2")
    found = lab("run", "--json").json
    sweep, card = found["train"]["t"]["sweep"], found["gates"]["g"]["candidates"]
    assert (sweep["chosen"], sweep["rows"], sweep["arms"][1]["value"]) == ("t~2", 9, 1)
    assert (list(card), card["t"]["seeds"], card["t"]["verdict"]) == (["old", "t"], 2, "pass")
    assert card["t"]["by_seed"]["s.accuracy"] == {"values": [1, 1], "mean": 1, "deviation": 0}
    assert found["train"]["t"]["folder"] != found["train"]["t"]["other_seeds"][0]["folder"]
    assert len(list(lab.root.glob(".gatelab/artifacts/*/decision.json"))) == 3
    assert ("| t | s.accuracy | 2 |" in (text := lab("scorecard", "g", "--format", "md").out), "one seed" in text) == (
        True,
        False,
    )
    lab("promote", "t")
    assert lab("check", "--json").json["stale"] == []


@pytest.mark.long
def test_a_lucky_seed_cannot_pass(lab):
    # It sees only noise, so the seeds differ.
    declare(lab, "max_length = 8\nlearning_rate = 0.01\nseeds = 5", criteria=["s.accuracy >= 0%"])
    values = lab.card()["candidates"]["t"]["by_seed"]["s.accuracy"]["values"]
    assert min(values) < max(values)
    lab.edit("accuracy >= 0%", f"accuracy >= {max(values) - 0.001}")
    lab("lock", "g", "--amend", "the best seed's figure")
    card = lab.card()["candidates"]["t"]
    assert (card["criteria"][0]["verdict"], card["metrics"]["s.accuracy"]["value"]) == ("fail", min(values))
    assert card["versus_control"]["s.accuracy"]["delta"] == pytest.approx(min(values) - 1 / 3)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("dev.accuracy", "s.accuracy", "rows:held_out holds rows that the gate 'g' scores"),
        ('data = "rows:dev"', 'data = "rows"', "rows holds rows that the gate 'g' scores"),
        ("max_length = [", "seed = [", "Use `seeds`"),
        ("max_length = [", "length = [", "Did you mean 'max_length'"),
        ("[8, ", "[1, ", "greater than or equal to 8"),
        ('select = "dev.accuracy"', "", "go together"),
        ("dev.accuracy", "dev.recall.exactt", "Did you mean 'exact'"),
        ('"rows:dev"', '"rows:train"', "is like a training row"),
        ('candidates = ["t"]', 'candidates = ["t~1"]', "arm cannot be used"),
        ("[gates.g]", '[ray]\naddress = "ray://h"\nruntime_env = { working_dir = "." }\n[gates.g]', "must stay here"),
    ],
)
def test_an_unsound_sweep_is_refused(lab, old, new, message):
    declare(lab, SWEEP)
    lab.edit(old, new)
    assert message in lab.refused("check")


def test_a_comparison_is_as_unsure_as_its_least_sure_seed():
    metric = MetricName("s", "accuracy")
    control = [Share.of([False] * 20 + [True] * 70, None)]
    steady, erratic = [True] * 7 + [False] * 13 + [True] * 70, [True] * 18 + [False] * 12 + [True] * 60
    found = over_seeds(metric, [compare(metric, [Share.of(own, None)], control) for own in (steady, erratic)])
    assert (found.gained, found.p, found.low < 0) == (7, pytest.approx(0.185, abs=0.001), True)


def test_arms_that_saw_a_gates_rows_before_it_existed_count_as_tries(lab):
    declare(lab, "")
    whole = (lab.root / "lab.toml").read_text().replace('kind = "encoder"\nbase = "encoder"', 'kind = "words"')
    lab.write("operations.csv", "operation,option\nbook,action\n")
    swept = 'kind = "words"\nsweep = { table = ["", "operations.csv"] }\nselect = "s.accuracy"'
    lab.write("lab.toml", whole.partition("[gates.g]")[0].replace('kind = "words"', swept))
    lab("train", "t")
    lab.write("lab.toml", whole)
    assert any("Earlier tries on these rows: 1 (t~2)" in line for line in lab.card()["limitations"])
