"""The rows behind a figure add up to it, and give nothing of a blind read away."""

import json
import re
from types import SimpleNamespace

from gatelab.jobs.api.drilling import _telling
from gatelab.jobs.scoring.samples import WinRate
from gatelab.store.lab.criteria import MetricName
from support import KEYED, MODE, MODES, ROWS, choice_suite, gate, last_text, recorded, unlike

LOOP = "round and round it goes " * 8
PAIRWISE = '[suites.s]\nkind = "pairwise"\ndata = "rows"\njudge = "judge"\n'


def answers(lab, **columns):
    by_row = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    lab.table("rows.csv", [{"input": unlike(n), "target": "key"} | row for n, row in enumerate(by_row)])


def prefers_the_higher(body):
    first, second = re.findall(r"worth (\d)", last_text(body))
    reasoning = f"I set worth {first} against worth {second}."
    return json.dumps({"reasoning": reasoning, "answer": "A" if first > second else "B"})


def outcomes(found):
    return [[response["outcome"] for response in case["responses"]] for case in found["cases"]]


def test_a_bouts_rows_are_of_that_bout_and_its_loops_are_listed_as_loops(lab, endpoint, console):
    answers(
        lab,
        base=["worth 1", "worth 1", "worth 1", "worth 1"],
        stance=["worth 2", "worth 2", "worth 2", "worth 2"],
        tuned=["worth 3", "worth 2", LOOP, "worth 3"],
    )
    rivals = gate(["tuned", "stance"], ["s.win_rate >= 50%"], "base", extra='against = { tuned = "stance" }')
    lab.declare(ROWS, recorded("base", "stance", "tuned"), endpoint.model("judge"), PAIRWISE, rivals)
    endpoint.script = prefers_the_higher
    lab("run")
    compared = lab("rows", "g", "tuned", "--against", "stance", "--json").json
    assert outcomes(compared) == [["loss", "-"], ["win", "-"], ["win", "-"]]
    assert "worth 1" not in lab("rows", "g", "tuned").out

    @console
    async def _(user):
        await user.does("3", r"tuned +pass +62\.5%")
        await user.does("G\n", r"1 loss, 1 tie, 2 win\. 62\.5% is 2\.5 of 4, with a tie")
        await user.does("G\n", "with tuned as A: It picked A. I set worth 3", "with tuned as B: It picked B")

    assert "4 rows: 1 looped, 3 no loop. 25.0% is 1 of 4." in lab("rows", "g", "tuned", "s.looped").out


def test_a_comparison_with_one_that_has_no_win_rate_is_still_of_the_worst_seed():
    seeded = SimpleNamespace(by_seed=lambda _: [[WinRate([net], None)] for net in (1, -1, 0)])
    for opponent in (None, SimpleNamespace(by_seed=lambda _: [])):
        assert _telling(MetricName("s", "win_rate"), [seeded, opponent]) == ([1, 0], 0)


def test_every_share_is_what_its_rows_count(lab, endpoint):
    lab.table("rows.csv", [{"input": unlike(n), "target": MODES[n % 3]} for n in range(6)])
    lab.declare(ROWS, MODE, endpoint.model(), choice_suite(), gate(["hosted"], ["s.accuracy >= 10%"]))
    endpoint.script = lambda body: "no idea" if unlike(0) in last_text(body) else "exact"
    for metric, figure in lab.card()["candidates"]["hosted"]["metrics"].items():
        found = lab("rows", "g", "hosted", metric, "--json").json
        if metric.split(".")[1] in ("macro_f1", "order_range", "latency_p95", "cost_per_1k"):
            assert found["counted"] is None
        else:
            assert (round(found["counted"] / found["of"], 6), found["of"]) == (round(figure["value"], 6), figure["n"])
    said = " ".join(lab("rows", "g", "hosted", "s.first_option").out.split())
    assert "1 right (first option)" in said and "as the mean over all orders" in said


def test_a_row_is_held_back_whole_until_the_blind_read_has_seen_every_answer_to_it(lab, console):
    answers(lab, tuned=["key"], plain=["a poor reply"])
    lab.declare(ROWS, KEYED, recorded("tuned", "plain"), gate(["tuned"], ["s.read >= 100%"], "plain"))
    lab("run", status=None)
    for _ in range(2):
        for name, metric in (("tuned", "s.match"), ("plain", "s.match"), ("tuned", "s.read"), ("plain", "s.read")):
            found = lab("rows", "g", name, metric, "--json")
            assert (outcomes(found.json), "poor" in found.out) == ([["held back"]], False)
        assert "on 0 of 1. The blind read has yet to see 1 row" in lab("rows", "g", "tuned", "--against", "plain").out
        lab("review", "g", stdin="accept\nq\n")
    assert "a poor reply" in lab("rows", "g", "plain", "s.match", "--run", 1).out

    @console
    async def _(user):
        await user.does("3", "tuned +pass")
        await user.does("\n", r"plain \(\w+\): a poor reply")
