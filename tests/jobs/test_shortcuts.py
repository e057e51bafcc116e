"""Work that is skipped, because nothing has changed or no answer could matter, changes no verdict."""

import json
import re
import shutil
from unittest import mock

import pytest

from support import KEYED, MODE, MODES, ROOT, ROWS, choice_suite, gate, last_text, probes, recorded


def without_the_run(report):
    for card in report["gates"].values():
        del card["provenance"]["run"]
    return report


def reading_nothing():
    fail = mock.Mock(side_effect=AssertionError)
    return mock.patch.multiple("gatelab.jobs.api.workspace", Datasets=fail, Book=fail)


def test_a_rerun_gives_the_same_report_without_reading_rows_or_answers(lab):
    shutil.copytree(ROOT / "tests/replay", lab.root, dirs_exist_ok=True)
    text, first = lab("run").out, lab("run", "--json").json
    with reading_nothing():
        again, card = lab("run", "--json").json, lab("scorecard", "v85", "--json").json
        assert lab("run").out.count("\n") == text.count("\n")
    assert card == again["gates"]["v85"]
    assert card["provenance"]["run"] == 3
    (lab.root / "lab.toml").write_text((lab.root / "lab.toml").read_text() + "[surfaces.unused]\n")
    assert without_the_run(lab("run", "--json").json) == without_the_run(again) == without_the_run(first)


def test_the_first_rerun_after_asking_is_already_kept(lab, endpoint):
    probes(lab, 4, endpoint.model(), gate(["hosted"], ["s.match >= 50%", "s.latency_p95 <= 100"]))
    endpoint.script = last_text
    first = lab("run", "--json").json
    with reading_nothing():
        assert without_the_run(lab("run", "--json").json) == without_the_run(first)


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        ("answers.csv", "0,exact", "0,open"),
        ("rows.csv", "exact,exact", "exact,open"),
        ("lab.toml", 'column = "own"', 'column = "target"'),
        ("gates.lock", '"amendments": []', '"amendments": [{"reason": "x", "changes": [], "verdicts_before": {}}]'),
    ],
)
def test_any_edit_is_seen_by_the_rerun(lab, file, old, new):
    lab.table("rows.csv", [{"id": n, "input": f"row {n}", "target": t, "own": "exact"} for n, t in enumerate(MODES)])
    lab.table("answers.csv", [{"id": n, "answer": mode} for n, mode in enumerate(MODES)])
    filed = '[candidates.filed]\nkind = "recorded"\npath = "answers.csv"\n'
    lab.declare(ROWS, MODE, choice_suite(), recorded("own"), filed, gate(["own", "filed"], ["s.accuracy >= 50%"]))
    before = without_the_run(lab("run", "--json").json)
    lab.edit(old, new, file)
    assert without_the_run(lab("run", "--json").json) != before


def by_model(endpoint):
    return {name: [body["model"] for body in endpoint.requests].count(name) for name in ("good", "bad", "old")}


def test_fail_fast_stops_only_what_cannot_pass_and_a_plain_run_finishes_it(lab, endpoint):
    models = [endpoint.model(name, "concurrency = 4") for name in ("good", "bad", "old")]
    probes(lab, 200, *models, gate(["good", "bad"], ["s.match >= 90%"], control="old"))
    endpoint.script = lambda body: last_text(body) if body["model"] == "good" else "no"
    card = lab("gate", "g", "--fail-fast", "--json").json
    asked, bad = by_model(endpoint), card["candidates"]["bad"]
    assert (asked["good"], asked["old"]) == (200, 200)
    assert 20 < asked["bad"] < 40
    assert (bad["verdict"], bad["versus_control"], card["provisional"]) == ("fail", {}, False)
    assert bad["unscored"] == {"not asked, as it could no longer pass": 200 - asked["bad"]}
    assert card["candidates"]["good"]["promotable"]
    assert all(job["done"] == job["total"] for job in lab.jobs())

    whole = lab("gate", "g", "--json").json["candidates"]
    assert by_model(endpoint) == dict.fromkeys(asked, 200)
    assert (whole["bad"]["verdict"], whole["bad"]["unscored"]) == ("fail", {})
    assert whole["good"]["metrics"] == card["candidates"]["good"]["metrics"]


def test_a_gate_that_failed_fast_can_be_read_blind(lab, endpoint):
    probes(lab, 60, endpoint.model("good"), endpoint.model("bad", "concurrency = 4"))
    lab.edit('kind = "keyed"', 'kind = "keyed"\nread = 2')
    lab.edit("[models.good]", gate(["good", "bad"], ["s.match >= 90%", "s.read >= 50%"]) + "[models.good]")
    endpoint.script = lambda body: last_text(body) if body["model"] == "good" else "no"
    lab("gate", "g", "--fail-fast", status=3)
    asked, card = len(endpoint.requests), lab("review", "g", "--json", stdin="accept\n" * 4).json
    assert [entry["verdict"] for entry in card["candidates"].values()] == ["pass", "fail"]
    assert len(endpoint.requests) == asked < 120


def test_fail_fast_lets_a_bad_start_recover(lab, endpoint):
    probes(lab, 100, endpoint.model(extra="concurrency = 4"), gate(["hosted"], ["s.match >= 80%"]))
    endpoint.script = lambda body: "no" if int(last_text(body).split()[1]) < 20 else last_text(body)
    assert lab("gate", "g", "--fail-fast", "--json").json["candidates"]["hosted"]["unscored"] == {}


def test_fail_fast_on_a_shared_model_keeps_a_rows_orders_together_and_spares_another_gate(lab, endpoint):
    lab.table("rows.csv", [{"input": f"row {n}", "target": "exact"} for n in range(60)])
    prompts = [f'[candidates.{name}]\nkind = "prompted"\nmodel = "hosted"\nsystem = ["{name}.md"]\n' for name in MODES]
    for name in MODES:
        lab.write(f"{name}.md", name)
    lenient = gate(["open"], ["s.coverage >= 100%"]).replace("gates.g", "gates.lenient")
    model = endpoint.model(extra="concurrency = 4")
    lab.declare(ROWS, MODE, choice_suite(), model, *prompts, gate(MODES, ["s.accuracy >= 90%"]), lenient)
    endpoint.script = lambda body: json.dumps({"answer": body["messages"][0]["content"]})
    gates = lab("run", "--fail-fast", "--json").json["gates"]
    systems = [body["messages"][0]["content"] for body in endpoint.requests]
    assert [systems.count(name) for name in MODES] == [360, 16 * 6, 360]
    assert [gates["g"]["candidates"][name]["verdict"] for name in MODES] == ["pass", "fail", "fail"]
    assert (gates["lenient"]["candidates"]["open"]["verdict"], len(lab.jobs())) == ("pass", 1)


def test_fail_fast_spares_the_judge(lab, endpoint):
    lab.table("rows.csv", [{"input": f"probe {n}", "target": "yes"} for n in range(60)])
    models = endpoint.model(), endpoint.model("judge", "concurrency = 4")
    lab.declare(ROWS, KEYED + 'judge = "judge"\n', *models, gate(["hosted"], ["s.match >= 90%"]))
    endpoint.script = lambda body: json.dumps({"answer": "miss"}) if body["model"] == "judge" else "no"
    lab("gate", "g", "--fail-fast", status=1)
    assert len(endpoint.requests) == 60 + 16


def test_a_bout_with_what_is_in_service_that_was_never_judged_eases_no_correction(lab, endpoint):
    answers = {"old": "fair", "first": "fair too", "new": "good", "bad": "fair as well"}
    lab.table(
        "rows.csv",
        [{"input": f"row {n}", "target": "key"} | answers | ({} if n else {"new": "fair"}) for n in range(10)],
    )
    suite = '[suites.s]\nkind = "pairwise"\ndata = "rows"\njudge = "judge"\n'
    rivals = gate(["first", "bad"], ["s.win_rate > 50%"], "old")
    lab.declare(ROWS, suite, recorded(*answers), endpoint.model("judge"), rivals)

    def judge(body):
        good = [word == "good" for word in re.findall(r"<answer-[AB]-\w+>\n(\w+)", last_text(body))]
        return json.dumps({"reasoning": "So.", "answer": "AB"[good.index(True)] if any(good) else "tie"})

    endpoint.script = judge
    lab("gate", "g", status=1)
    lab("promote", "g", "first", "--override", "to have one in service")
    lab.edit('["first", "bad"]', '["first", "bad", "new"]')
    hasty, whole = (lab("gate", "g", "--json", *flag).json["candidates"] for flag in (["--fail-fast"], []))
    assert hasty["new"]["versus_service"] == whole["new"]["versus_service"]
    assert hasty["bad"]["versus_service"] is None


@pytest.mark.long
def test_a_corpus_that_is_lost_after_its_first_refresh_is_made_again(lab, tiny):
    (lab.root / "notes").mkdir()
    lab.write("notes/cats.md", "Cats purr.")
    lab.declare(f'[corpora.c]\npath = "notes"\nembedder = "{tiny}"\nfile = "c.db"\n')
    lab("run")
    (lab.root / "c.db").unlink()
    lab("run")
    assert [job["kind"] for job in lab.jobs()] == ["refresh"] * 2


def test_the_scorecard_of_a_step_that_is_no_gate_is_refused_though_its_report_is_kept(lab):
    lab.table("rows.csv", [{"input": "a row", "target": "its answer"}])
    lab.declare(ROWS, '[families.pairs]\nkind = "template"\ndata = "rows"\n')
    lab("run")
    assert "gate" in lab.refused("scorecard", "pairs")


def test_a_fresh_run_that_failed_fast_is_not_given_again(lab, endpoint):
    probes(lab, 40, endpoint.model(extra="concurrency = 4"), gate(["hosted"], ["s.match >= 90%"]))
    lab("gate", "g", status=1)
    lab("gate", "g", "--fresh", "--fail-fast", status=1)
    assert lab("gate", "g", "--fail-fast", "--json", status=1).json["candidates"]["hosted"]["unscored"] == {}


@pytest.mark.parametrize(("fault", "rows", "status"), [(400, range(16, 36), 0), (500, range(100), 4)])
def test_fail_fast_takes_an_endpoints_faults_as_a_plain_run_does(lab, endpoint, fault, rows, status):
    probes(lab, 100, endpoint.model(extra="retries = 0\nconcurrency = 4"), gate(["hosted"], ["s.match >= 50%"]))
    endpoint.script = lambda body: (fault, {}, {}) if int(last_text(body).split()[1]) in rows else last_text(body)
    lab("gate", "g", "--fail-fast", status=status)
