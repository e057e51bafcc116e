"""Scorecards, the rows behind them, and their history."""

import json
import re

from support import KEYED, MODE, MODES, ROWS, choice_suite, completion, gate, probes, recorded

NASTY = "[/x] \x1b[31m[bold]答案\x1b]0;title\x07 " + "y" * (1 << 20)


def test_the_rows_behind_every_figure_add_up_to_it(replay):
    card = replay.card("v85")["candidates"]["tuned"]
    for metric in ("held_out.accuracy", "held_out.recall.open"):
        found, figure = replay("rows", "v85", "tuned", metric, "--json").json, card["metrics"][metric]
        right = sum(case["responses"][0]["outcome"] == "right" for case in found["cases"])
        assert (found["of"], right / found["of"]) == (figure["n"], figure["value"])
        assert sum(answers.get(key, 0) for key, answers in found["confusion"].items()) == right
    cases = replay("rows", "v85", "tuned", "--against", "rule", "--json").json["cases"]
    outcomes = [[response["outcome"] == "right" for response in case["responses"]] for case in cases]
    compared = card["versus_control"]["held_out.accuracy"]
    assert (outcomes.count([True, False]), outcomes.count([False, True])) == (compared["gained"], compared["lost"])
    assert all(case["responses"][0]["answer"] != case["responses"][1]["answer"] for case in cases)
    assert "Did you mean 'held_out.accuracy'" in replay.refused("rows", "v85", "tuned", "held_out.acuracy")
    assert "no order 9" in replay.refused("rows", "v85", "tuned", "--order", 9)
    assert "no run 7" in replay.refused("rows", "v85", "tuned", "--run", 7)


def test_drill_compare_history_and_export_with_no_sealed_row(lab, console):
    def write(mistakes):
        rows = [{"input": f"request {n}", "target": MODES[n % 3], "split": "test"} for n in range(12)]
        rows.append({"input": "a secret", "target": "open", "split": "sealed"})
        for n, row in enumerate(rows):
            row |= {"old": "exact" if n < 6 else row["target"], "new": "open" if n in mistakes else row["target"]}
        lab.table("rows.csv", rows)

    criteria = ["s.accuracy >= 80%", "s.accuracy >= control - 5%"]
    lab.declare(
        ROWS + 'sealed = "sealed"', MODE, recorded("old", "new"), choice_suite(), gate(["new"], criteria, "old")
    )
    for mistakes in ([0, 1, 3], [0]):
        write(mistakes)
        lab("run")

    @console
    async def _(user):
        await user.does("3", r"new pass +91\.7% pass", r"old .*●.*│.* 66\.7%", r"\+25\.0")
        await user.does("j\n", "12 rows: 1 wrong, 11 right", r"exact +3 +\. +1|exact +\. +3 +1", "Prompt: request 0")
        await user.does("okey open\n", "Rows: key open, answer open", " 1/4")
        await user.does("oall\n/secret\n", "Nothing matches")
        await user.does("qc", "They differ on 5 of 12: 1 wrong/right, 4 right/wrong")
        await user.does("qH", r"2 .* new +the rows of rows", r"new, run 1 .*75\.0%", r"new, run 2 .*91\.7%")
        await user.does("j\n", "Gate g, run 1", r"new fail +75\.0%")
        await user.does("qqy", "Saved scorecards/g-run-2.md")
        assert user.app.clipboard == (lab.root / "scorecards/g-run-2.md").read_text()
        assert user.app.clipboard == lab("scorecard", "g", "--format", "md").out
        lab.write("scorecards/g-run-2.md", "my notes")
        await user.does("y", "Saved scorecards/g-run-2-2.md")
        await user.does("p↓↓it is cheaper\n", "In service at g: new")

    assert "secret" not in lab("rows", "g", "new", "--json").out
    assert [run["verdicts"]["new"] for run in lab("history", "g", "--json").json] == ["pass", "fail"]


def test_a_judges_reasoning_is_shown_and_a_models_text_stays_text(lab, endpoint, console):
    def judge(body):
        reply = completion(json.dumps({"reasoning": "It [misses] the point.", "answer": "miss"}))
        reply["choices"][0]["message"]["reasoning"] = "It [misses] the point."
        return reply

    endpoint.script = judge
    lab.write("rows.jsonl", json.dumps({"input": "[b]Why?", "target": "Because.", "said": NASTY}))
    suite = '[data.rows]\npath = "rows.jsonl"\n[suites.s]\nkind = "keyed"\ndata = "rows"\njudge = "hosted"'
    lab.declare(suite, endpoint.model(), recorded("said"), gate(["said"], ["s.match >= 50%"]))
    lab("run")

    async def session(user):
        await user.does("3", "said fail")
        await user.does("\n", r"Prompt: \[b\]Why\?", r"Key: Because\.", re.escape("[/x] [bold]答案"))
        await user.does("\nG", r"The judge, on said: It \[misses\] the point")
        assert "\x1b" not in user.screen and "\x07" not in user.screen
        await user.does("qy", "Sent row")
        assert NASTY in user.app.clipboard

    console(session, size=(160, 48))


def test_on_surfaces_long_names_stay_apart_and_each_meets_the_control_on_its_own(lab, endpoint, console):
    name = "a_stance_with_a_very_long_name"
    lab.table("rows.csv", [{"input": f"probe {n}", "target": "yes"} for n in range(8)])
    lab.write("easy.md", "easy")
    lab.write("stance.md", "stance")
    tables = f'[candidates.{name}]\nkind = "prompted"\nmodel = "hosted"\nsystem = "stance.md"\n'
    tables += '[surfaces.bare]\n[surfaces.easy]\nsystem = "easy.md"\n'
    crossed = gate([name], ["s.match >= 10%"], "hosted", extra='surfaces = ["bare", "easy"]')
    lab.declare(ROWS, KEYED, endpoint.model(), tables, crossed)
    endpoint.script = lambda body: "yes" if body["messages"][0]["content"] in ("easy", "stance") else "no"
    lab("run")

    @console
    async def _(user):
        await user.does("3", r"a_st\S+…\S+@bare +pass", r"a_st\S+…\S+@easy +fail", "Holm p 0.016")
        # The control gets none right on one surface, and all on the other.
        await user.sees(r"@bare +: +│ +━+●", r"…\S+@easy +●\S* +:  0\.0%")
        await user.does("H", r"@bare, run 1 +━+●", r"…\S+@easy, run 1 +●")


def test_an_unfinished_gate_with_no_job_says_what_to_press(lab, endpoint, console):
    probes(lab, 2, endpoint.model(), gate(["hosted"], ["s.match >= 50%"]))
    lab("pause")
    lab("run", "--detach")
    lab("cancel", 1)

    @console
    async def _(user):
        await user.does("3", "PROVISIONAL +2 answers pending", "No job is under way: 2 shows why, and R runs")
