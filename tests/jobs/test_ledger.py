import json
import math

import pytest

from support import MODE, MODES, ROWS, choice_suite, completion, gate, last_text, recorded, unlike


def ledger(extra="", sources=("a", "b"), data="rows"):
    return f'[labels.l]\ndata = "{data}"\nchoice = "mode"\nsources = {json.dumps(list(sources))}\n{extra}\n'


def votes(lab, rows, *parts):
    records = [dict(zip(("target", "a", "b"), row, strict=True)) for row in rows]
    lab.table("rows.csv", [{"input": f"row {n}"} | record for n, record in enumerate(records)])
    lab.declare(ROWS, MODE, recorded("a", "b"), *parts)


def exported(lab, folder):
    lab("export", "l", folder)
    return [json.loads(line) for line in (folder / "l.jsonl").read_text().splitlines()]


MIXED = (
    [("exact", "exact", "exact")] * 3
    + [("open", "exact", "exact"), ("exact", "exact", "open"), ("exact", "exact", "")]
    + [("", "open", "open")] * 6
    + [("", "action", "action")] * 3
)


def test_only_agreed_rows_are_admitted_under_the_cap(lab, tmp_path):
    votes(lab, MIXED, ledger())
    report = lab("label", "l", "--json").json
    counts = [report[key] for key in ("rows", "admitted", "disputed", "unscored", "consensus_only", "over_cap")]
    assert counts == [15, 6, 2, 1, 3, 6]
    assert report["agreement"] == pytest.approx(13 / 14)
    assert report["by_class"]["action"]["kappa"] == 1
    rows = exported(lab, tmp_path / "out")
    assert sorted(row["label"] for row in rows if row["label"] and not row["anchored"]) == ["action", "open", "open"]
    assert (rows[4]["fate"], rows[4]["vote_a"], rows[4]["vote_b"]) == ("disputed", "exact", "open")


def test_without_an_anchor_it_refuses_before_labelling(lab, endpoint):
    votes(lab, [("", "open", "open")] * 3, endpoint.model(), ledger(sources=["a", "hosted"]))
    assert "consensus_only_cap = 1" in lab.refused("label", "l")
    assert (endpoint.requests, lab.jobs()) == ([], [])
    votes(lab, [("", "open", "open")] * 3, ledger("consensus_only_cap = 1"))
    assert lab("label", "l", "--json").json["admitted"] == 3


def test_sources_are_blind_and_see_seeded_orders(lab, endpoint):
    rows = [{"input": f"row {n};", "target": "open", "group": "HIDDEN-GROUP", "a": "open"} for n in range(30)]
    lab.table("rows.csv", rows)
    shown = '[candidates.shown]\nkind = "prompted"\nmodel = "hosted"\nexamples = "rows"\nshots = 3'
    lab.declare(ROWS, MODE, recorded("a"), endpoint.model(), shown, ledger(sources=["a", "shown"]))
    lab("label", "l")
    assert (len(endpoint.requests), [job["kind"] for job in lab.jobs()]) == (30, ["label"])
    assert "hidden-group" not in json.dumps(endpoint.requests).lower()
    assert len({body["messages"][0]["content"] for body in endpoint.requests}) == 6
    for body in endpoint.requests:  # not even as an example
        assert json.dumps(body).count(last_text(body).partition(";")[0] + ";") == 1


def test_debias_takes_out_a_liking_for_a_position_and_a_name(lab, endpoint):
    def script(body):
        names = body["response_format"]["json_schema"]["schema"]["properties"]["answer"]["enum"]
        scores = {
            name: 3 * (name == names[0]) + 2 * (name == "open") + (f"is {name}" in last_text(body)) for name in names
        }
        top = [
            {"token": name, "logprob": score - math.log(sum(map(math.exp, scores.values())))}
            for name, score in scores.items()
        ]
        best = max(top, key=lambda entry: entry["logprob"])
        return completion(best["token"], logprobs={"content": [best | {"top_logprobs": top}]})

    endpoint.script = script
    lab.table("rows.csv", [{"input": f"{n} is {MODES[n % 3]}", "target": MODES[n % 3]} for n in range(30)])
    fitted = {"on_rows": "rows", "on_nothing": "content-free"}
    candidates = [f'[candidates.{n}]\nkind = "prompted"\nmodel = "hosted"\ndebias = "{on}"' for n, on in fitted.items()]
    lab.declare(ROWS, MODE, endpoint.model(), *candidates, ledger(sources=["hosted", *fitted]))
    sources = lab("label", "l", "--json").json["sources"]
    assert sources["hosted"]["matches_target"] < 0.6
    assert [sources[name]["matches_target"] for name in fitted] == [1, 1]


def test_a_person_settles_disputes_and_audits(lab, tmp_path):
    votes(lab, [("exact", "exact", "exact")] * 10 + [("exact", "exact", "open")] * 3, ledger())
    first = lab("review", "l", "--json", stdin="exact\nb\nnonsense\nOpen\nn\nq\n")
    assert [first.json[key] for key in ("admitted", "settled", "rejected", "disputed")] == [11, 2, 1, 1]
    lab.edit("Which mode?", "Which mode is it?")
    assert "1 row to review" in lab("review", "l").err
    audit = lab("review", "l", "--audit", 4, "--json", stdin="exact\nexact\naction\nexact\n").json["audit"]
    assert (audit["rows"], audit["error_rate"]) == (4, 0.25)
    assert audit["low"] < 0.25 < audit["high"]
    labels = [row["label"] for row in exported(lab, tmp_path / "out")]
    assert (labels.count("open"), labels.count("action")) == (1, 1)


def test_a_person_is_a_source_like_any_other(lab):
    votes(lab, [("", "open", "")] * 3, '[candidates.me]\nkind = "person"', ledger(sources=["a", "me"]))
    assert lab("label", "l", "--json").json["unscored"] == 3
    report = lab("review", "l", "--source", "me", "--json", stdin="open\nexact\nopen\n").json
    assert [report[key] for key in ("admitted", "disputed", "consensus_only")] == [2, 1, 0]


def test_twins_are_deduplicated_labelled_blind_and_stay_with_their_parent(lab, endpoint, tmp_path):
    def script(body):
        text = last_text(body).partition("Text: ")[2].partition("\n")[0]
        if "near-twin" not in last_text(body):
            return text.split()[0]
        wanted = last_text(body).partition('becomes "')[2].partition('"')[0]
        return {"exact 0": "Exact 1!", "exact 1": "", "exact 2": "exact still"}.get(text, f"{wanted} twin of {text}")

    endpoint.script = script
    splits = ["train"] * 5 + ["held_out"]
    lab.table(
        "rows.csv",
        [{"input": f"exact {n}", "target": "exact", "group": f"g{n}", "split": s} for n, s in enumerate(splits)],
    )
    lab.declare(ROWS, MODE, endpoint.model("a"), endpoint.model("b"), ledger('twins = { writer = "a" }'))
    report = lab("label", "l", "--json").json
    assert report["twins"] == {"asked": 5, "unscored": 1, "duplicates": 1, "kept": 3}
    assert [report["by_origin"][origin]["admitted"] for origin in ("original", "generated")] == [6, 2]
    twins = [row for row in exported(lab, tmp_path / "out") if row["origin"] == "generated"]
    assert sorted((row["group"], row["split"], row["fate"]) for row in twins) == [
        ("g2", "train", "disputed"),
        ("g3", "train", "admitted"),
        ("g4", "train", "admitted"),
    ]


def test_a_ledger_can_key_a_suite_and_its_keys_are_locked(lab):
    votes(
        lab,
        [("", "open", "open")] * 4 + [("", "open", "exact")],
        ledger("consensus_only_cap = 1"),
        choice_suite("l"),
        gate(["a"], ["s.accuracy >= 50%"]),
    )
    card = lab.card()
    assert card["candidates"]["a"]["metrics"]["s.accuracy"]["n"] == 4
    assert "Left out: 1 disputed" in card["limitations"][0]
    assert "Keys were written by a. That favours a, whose answers rest on it." in card["limitations"]
    lab("review", "l", stdin="open\n")
    assert "keys changed" in lab.refused("gate", "g")


def test_a_csv_export_holds_no_formula(lab, tmp_path):
    lab.table("rows.csv", [{"input": f"=cmd({unlike(1)})", "target": "open", "a": "open", "b": "open"}])
    lab.declare(ROWS, MODE, recorded("a", "b"), ledger())
    assert exported(lab, tmp_path / "out")[0]["input"].startswith("=cmd")
    assert ",'=cmd" in (tmp_path / "out/l.csv").read_text()


def test_the_three_kappas_of_pandalm(lab, public_data):
    people = ["annotator1", "annotator2", "annotator3"]
    lab.declare(
        f'[data.rows]\npath = "{public_data}/pandalm/testset-v1.json"\nid = "idx"',
        'input = ["instruction", "input", "response1", "response2"]',
        '[choices.mode]\nquestion = "Which response is better?"\noptions = [0, 1, 2]',
        recorded(*people),
        ledger("consensus_only_cap = 1", people),
    )
    report = lab("label", "l", "--json").json
    assert report["rows"] == 999
    assert [round(pair["kappa"], 4) for pair in report["pairs"]] == [0.8520, 0.8789, 0.8617]
