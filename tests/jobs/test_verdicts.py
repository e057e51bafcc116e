import pytest

from support import KEYED, MODE, ROWS, choice_suite, gate, recorded


def declare(lab, answers, *parts, target="exact", groups=None):
    """Give each recorded candidate its answers: y is right, n is wrong, a abstains and ? is missing."""
    cells = {"y": target, "n": "open", "a": "abstain", "?": "", "g": "gibberish"}
    count = len(next(iter(answers.values())))
    lab.table(
        "rows.csv",
        [
            {"input": f"row {n}", "target": target, "group": n // groups if groups else ""}
            | {name: cells[marks[n]] for name, marks in answers.items()}
            for n in range(count)
        ],
    )
    lab.declare(ROWS, MODE, choice_suite(), recorded(*answers), *parts)


@pytest.mark.parametrize(
    ("marks", "verdict", "status"),
    [
        ("y" * 9 + "n", "pass", 0),
        ("y" * 9 + "?", "pass", 0),
        ("y" * 8 + "?n", "undecided", 3),
        ("y" * 8 + "gg", "undecided", 3),
        ("y" * 7 + "?nn", "fail", 1),
        ("y" * 8 + "aa", "fail", 1),
    ],
)
def test_missing_evidence_never_helps(lab, marks, verdict, status):
    declare(lab, {"c": marks}, gate(["c"], ["s.accuracy >= 90%"]))
    entry = lab("gate", "g", "--json", status=status).json["candidates"]["c"]
    accuracy = entry["metrics"]["s.accuracy"]
    assert entry["verdict"] == verdict
    assert (accuracy["value"], accuracy["n"]) == (marks.count("y") / 10, 10)
    assert accuracy["unscored"] == marks.count("?") + marks.count("g")
    assert entry["metrics"]["s.miss.exact"]["value"] == pytest.approx(1 - accuracy["value"])


def test_a_threshold_that_is_met_exactly_passes(lab):
    declare(
        lab,
        {"c": "y" * 49 + "n", "k": "y" * 50},
        gate(["c"], ["s.miss.exact <= 2%", "s.accuracy >= control - 2%"], "k"),
    )
    assert lab.card()["candidates"]["c"]["verdict"] == "pass"


def test_unscored_rows_count_for_the_control(lab):
    declare(lab, {"c": "y" * 8 + "nn", "k": "y" * 6 + "????"}, gate(["c"], ["s.accuracy >= control"], "k"))
    entry = lab.card()["candidates"]["c"]
    assert (entry["verdict"], entry["versus_control"]["s.accuracy"]["delta"]) == ("undecided", pytest.approx(-0.2))


def test_a_criterion_without_rows_is_undecided_and_a_star_skips_it(lab):
    declare(lab, {"c": "yyyy"}, gate(["c"], ["s.recall.open >= 50%", "s.recall.* >= 50%", "s.latency_p95 <= 1"]))
    findings = lab.card()["candidates"]["c"]["criteria"]
    assert [(f["metric"], f["verdict"]) for f in findings] == [
        ("s.recall.open", "undecided"),
        ("s.recall.exact", "pass"),
        ("s.latency_p95", "undecided"),
    ]


def test_require_interval_leaves_an_unsettled_pass_undecided(lab):
    declare(lab, {"c": "y" * 10}, gate(["c"], ["s.accuracy >= 90%"], extra='require = "interval"'))
    assert lab.card()["candidates"]["c"]["verdict"] == "undecided"


def test_groups_widen_intervals_and_weaken_the_test(lab):
    declare(lab, {"c": "y" * 40, "k": "n" * 20 + "y" * 20}, gate(["c"], ["s.accuracy >= 90%"], "k"), groups=10)
    entry = lab.card()["candidates"]["c"]
    assert entry["versus_control"]["s.accuracy"]["p"] == pytest.approx(0.5)
    assert entry["metrics"]["s.accuracy"]["low"] == pytest.approx(0.510, abs=1e-3)
    assert entry["criteria"][0]["groups_to_settle"] == 35


@pytest.mark.parametrize(
    ("settings", "right", "unscored"),
    [
        # rows: first right, second right after a wrong first, after an abstention, then two with a gap
        ("", 2, 1),
        ('prefer = "exact"', 4, 1),
    ],
)
def test_compositions(lab, settings, right, unscored):
    composed = f'[candidates.both]\nkind = "compose"\nof = ["a", "b"]\n{settings}'
    declare(lab, {"a": "yna?na", "b": "?yyy?a"}, composed, gate(["both"], ["s.accuracy >= 0"]))
    accuracy = lab.card()["candidates"]["both"]["metrics"]["s.accuracy"]
    assert (accuracy["value"], accuracy["unscored"]) == (pytest.approx(right / 6), unscored)


def test_the_exact_grader_and_the_loop_screen(lab):
    answers = ["Paris", " paris. ", "It is Paris", "", "round and " * 20]
    lab.table("rows.csv", [{"input": f"q{n}", "target": "Paris", "c": answer} for n, answer in enumerate(answers)])
    lab.declare(ROWS, KEYED, recorded("c"), gate(["c"], ["s.match >= 30%"]))
    metrics = lab.card()["candidates"]["c"]["metrics"]
    assert [metrics[f"s.{grade}"]["value"] for grade in ("match", "partial", "miss")] == [0.4, 0, 0.6]
    assert (metrics["s.match"]["unscored"], metrics["s.looped"]["value"]) == (1, 0.4)


def test_the_users_text_stays_text_in_exports(lab):
    nasty = "<b>a|b</b> [red] \x1b[31m"
    lab.table("rows.csv", [{"input": f"q{n}", "target": t, "c": t} for n, t in enumerate([nasty, "plain"])])
    choice = '[choices.mode]\nquestion = "?"\noptions = "rows"'
    lab.declare(ROWS, choice, choice_suite(), recorded("c"), gate(["c"], ["s.recall.* >= 50%"]))
    assert "<b>a|b</b> [red]" in lab("gate", "g").out
    exports = [lab("scorecard", "g", "--format", form).out for form in ("md", "junit", "text")]
    assert r"\<b>a\|b\</b> \[red\]" in exports[0]
    assert "&lt;b&gt;a|b" in exports[1]
    assert not any("\x1b" in text for text in exports)
