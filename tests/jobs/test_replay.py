from xml.etree import ElementTree

import pytest


def percent(figure, *keys):
    return [round(figure[key] * 100, 1) for key in keys or ("value",)]


@pytest.mark.parametrize(
    ("name", "accuracy", "mean", "miss", "recall", "spread"),
    [
        ("rule", [84.7, 77.3, 90.0], 84.7, 2.2, 77.8, 0),
        ("tuned", [81.5, 73.7, 87.3], 83.6, 10.9, 66.7, 4.0),
        ("either", [85.5, 78.2, 90.6], 85.5, 0.0, 77.8, 0),
    ],
)
def test_figures_are_right_to_the_digit(replay, name, accuracy, mean, miss, recall, spread):
    metrics = replay.card("v85")["candidates"][name]["metrics"]
    assert percent(metrics["held_out.accuracy"], "value", "low", "high") == accuracy
    assert (metrics["held_out.accuracy"]["n"], metrics["held_out.accuracy"]["unscored"]) == (124, 0)
    others = [
        percent(metrics[f"held_out.{m}"])[0] for m in ("accuracy_mean", "miss.exact", "recall.open", "order_range")
    ]
    assert others == [mean, miss, recall, spread]


def test_both_fail_and_the_rule_stays(replay):
    card = replay("gate", "v85", "--json", status=1).json
    tuned, either = card["candidates"]["tuned"], card["candidates"]["either"]
    assert (card["gate"], card["control"], card["in_service"]) == ("v85", "rule", "rule")
    assert [finding["verdict"] for finding in tuned["criteria"]] == ["fail"] * 4
    assert [finding["verdict"] for finding in either["criteria"]] == ["fail", "pass", "pass", "pass"]
    assert tuned["criteria"][0]["settled"]
    assert (either["criteria"][1]["settled"], either["criteria"][1]["rows_to_settle"]) == (False, 189)
    assert percent(either["metrics"]["held_out.miss.exact"], "low", "high") == [0, 7.7]
    versus = [entry["versus_control"]["held_out.accuracy"] for entry in (tuned, either)]
    assert [(v["gained"], v["lost"], round(v["p"], 3), v["p_holm"]) for v in versus] == [
        (13, 17, 0.585, 1),
        (1, 0, 1, 1),
    ]
    assert round(versus[0]["delta"], 4) == -0.0323
    assert replay.jobs() == []
    assert not replay.processes()


def test_a_failed_gate_is_a_result_to_run(replay):
    assert "rule stays in service" in replay("run").out


def test_exports(replay):
    card = replay.card("v85")
    assert replay("scorecard", "v85", "--format", "json").json == card
    markdown = replay("scorecard", "v85", "--format", "md").out
    assert "| tuned | 81.5% (73.7 to 87.3) |" in markdown
    assert all(f"## {title}" in markdown for title in ("Criteria", "Limitations", "Cost", "Provenance"))
    assert "placeholder" not in markdown
    junit = ElementTree.fromstring(replay("scorecard", "v85", "--format", "junit").out)
    assert (junit.get("tests"), junit.get("failures"), junit.get("errors")) == ("8", "5", "0")


def test_check_says_what_cannot_be_settled_and_locks_nothing(replay):
    criteria = replay("check", "--json").json["gates"]["v85"]["criteria"]
    assert [(c["can_settle"], c["rows_needed"]) for c in criteria[:3]] == [(True, None), (False, 189), (True, None)]
    assert "needs 189 rows" in replay("check").out
    assert not (replay.root / "gates.lock").exists()
    assert "has not run" in replay.refused("scorecard", "v85")
