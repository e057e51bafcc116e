"""Only what is stale is done, in as few jobs as it can be."""

import time

from support import MODE, MODES, ROWS, choice_suite, gate, last_text, probes


def prompted(name):
    return f'[candidates.{name}]\nkind = "prompted"\nmodel = "hosted"\nsystem = ["{name}.md"]\n'


def test_prompts_share_a_job_and_only_a_changed_one_runs_again(lab, endpoint):
    for name in "abc":
        lab.write(f"{name}.md", f"You are {name}.")
    price = "price = { input = 10, output = 100 }"
    probes(lab, 5, endpoint.model(extra=price), *map(prompted, "abc"), gate(list("abc"), ["s.match >= 50%"]))
    endpoint.script = last_text
    ahead = lab("check", "--json").json
    assert (ahead["calls"], len(ahead["stale"])) == (15, 1)
    assert 15 * 1024 * 100 / 1e6 < ahead["cost"] < 1.6
    card = lab.card()
    assert (len(endpoint.requests), len(lab.jobs())) == (15, 1)
    assert card["candidates"]["a"]["metrics"]["s.cost_per_1k"]["value"] == 2

    lab.kill()
    lab("run")
    assert (len(endpoint.requests), len(lab.jobs()), lab.processes()) == (15, 1, [])

    lab.write("b.md", "You are new.")
    lab("run")
    assert [body["messages"][0]["content"] for body in endpoint.requests[15:]] == ["You are new."] * 5


def test_a_finished_run_keeps_its_answers_and_fresh_asks_again(lab, endpoint):
    other = gate(["hosted"], ["s.match >= 10%"]).replace("gates.g", "gates.other")
    probes(lab, 4, endpoint.model(), gate(["hosted"], ["s.match >= 50%"]), other)
    endpoint.script = last_text
    lab("gate", "g")
    endpoint.script = lambda body: "changed behind the same name"
    lab("gate", "other", "--fresh", status=1)
    assert lab("scorecard", "g", "--json").json["candidates"]["hosted"]["verdict"] == "pass"
    lab("gate", "g", status=1)
    assert len(endpoint.requests) == 8


def test_a_rerun_asks_again_only_where_transport_failed(lab, endpoint):
    probes(lab, 6, endpoint.model(extra="retries = 0"), gate(["hosted"], ["s.match >= 80%"]))
    faults = {"probe 1": (503, {}, {}), "probe 2": ""}
    endpoint.script = lambda body: faults.get(last_text(body), last_text(body))
    entry = lab("gate", "g", "--json", status=3).json["candidates"]["hosted"]
    assert entry["unscored"] == {"HTTP 503": 1, "empty answer": 1}
    endpoint.script = last_text
    lab("gate", "g")
    assert [last_text(body) for body in endpoint.requests[6:]] == ["probe 1"]


def test_a_model_that_picks_the_first_option_is_shown_up_by_the_orders(lab, endpoint):
    lab.table("rows.csv", [{"input": f"row {n}", "target": target} for n, target in enumerate(["exact", *MODES])])
    lab.declare(ROWS, MODE, choice_suite(), endpoint.model(), gate(["hosted"], ["s.order_range <= 3%"]))
    endpoint.script = lambda body: last_text(body).partition("\n- ")[2].partition(":")[0]
    metrics = lab("gate", "g", "--json", status=1).json["candidates"]["hosted"]["metrics"]
    values = [metrics[f"s.{name}"]["value"] for name in ("first_option", "accuracy", "order_range")]
    assert (values, metrics["s.accuracy"]["n"], len(endpoint.requests)) == ([1, 0.25, 0.25], 4, 24)


def test_a_failed_job_exits_4_and_an_unknown_served_model_2(lab, endpoint):
    probes(lab, 2, endpoint.model(), gate(["hosted"], ["s.match >= 50%"]))
    endpoint.script = lambda body: (401, {"error": {"message": "bad key"}}, {})
    assert "Set `key_env`" in lab("gate", "g", status=4).err
    endpoint.script = lambda body: (404, {"error": {"message": "no such model"}}, {})
    assert "has no model 'hosted'" in lab.refused("gate", "g")
    assert [job["state"] for job in lab.jobs()] == ["failed", "failed"]


def test_a_refused_row_is_unscored_once_and_its_text_stays_off_the_scorecard(lab, endpoint):
    probes(lab, 20, endpoint.model(), gate(["hosted"], ["s.match >= 90%"]))
    refusal = (400, {"error": {"message": "Invalid input: probe 7"}}, {})
    endpoint.script = lambda body: refusal if last_text(body) == "probe 7" else time.sleep(0.1) or last_text(body)
    lab("gate", "g")
    lab("gate", "g")
    markdown = lab("scorecard", "g", "--format", "md").out
    assert (len(endpoint.requests), "probe 7" in markdown, "looped" in markdown) == (20, False, False)
    assert "| 19/0/0, 1 unscored |" in markdown
    assert "Invalid input" in lab("logs").out


def test_retry_asks_again_for_what_failed_the_job(lab, endpoint):
    probes(lab, 100, endpoint.model(extra="retries = 0"), gate(["hosted"], ["s.match >= 100%"]))
    endpoint.script = lambda body: (503, {"error": {"message": "out of quota"}}, {})
    assert "out of quota" in lab("gate", "g", status=4).err
    endpoint.script = last_text
    lab("retry", 1)
    assert lab("scorecard", "g", "--json").json["candidates"]["hosted"]["verdict"] == "pass"


def test_a_run_whose_jobs_leave_answers_missing_does_not_pass_for_done(lab):
    lab.write("f.py", "import os\ndef f(text):\n    os._exit(0)\n")
    probes(lab, 2, '[candidates.f]\nkind = "python"\nfunction = "f.py:f"', gate(["f"], ["s.match >= 0"]))
    assert "still missing" in lab("run", status=4).err
