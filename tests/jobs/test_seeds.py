"""Several seeds of a training, and sweeps over its settings."""

import pytest

from variation import SWEEP, declare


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
        ("dev.accuracy", "s.accuracy", "scores rows of rows:held_out"),
        ('data = "rows:dev"', 'data = "rows"', "scores rows of rows"),
        ("max_length = [", "seed = [", "Use `seeds`"),
        ("max_length = [", "length = [", "Did you mean 'max_length'"),
        ("[8, ", "[1, ", "greater than or equal to 8"),
        ('select = "dev.accuracy"', "", "go together"),
    ],
)
def test_an_unsound_sweep_is_refused(lab, old, new, message):
    declare(lab, SWEEP)
    lab.edit(old, new)
    assert message in lab.refused("check")
