import pytest

from gatelab.jobs.stats.intervals import median_interval
from real import server
from support import event_stream, gate, last_text, probes, recorded

BENCH = "[benches.speed]\ntokens = 16\nprompt_tokens = 100\nconcurrency = [3]\n"


def test_a_bench_on_llama_server_reports_every_figure_and_is_kept_until_fresh(lab, tiny_gguf):
    lab.declare(server("m", tiny_gguf), BENCH + 'models = "m"\nbandwidth = 10\nrepeats = 3')
    found = lab("bench", "speed", "--json").json["models"]["m"]
    for spread in (*(found[name] for name in ("decode_tok_s", "ttft_s", "prefill_tok_s")), *found["sweep"].values()):
        assert 0 < spread["low"] <= spread["median"] <= spread["high"] and spread["n"] == 3
    assert (list(found["sweep"]), found["tokens"], found["format"]) == (["1", "3"], 16, "F32")
    size = tiny_gguf.stat().st_size
    assert found["disk_gb"] == size / 2**30 < found["memory_gb"] and found["server_decode_tok_s"]
    # Its input embedding is half of it, and a token reads one row of that.
    assert found["ceiling_tok_s"] == pytest.approx(10e9 / (49152 * 64 * 4), rel=0.05)

    assert (lab("bench", "speed", "--json").json["models"]["m"], len(lab.jobs())) == (found, 1)
    assert lab("bench", "speed", "--json", "--fresh").json["models"]["m"]["ttft_s"] != found["ttft_s"]
    lab.edit("tokens = 16", "tokens = 5000")
    assert "needs a context of 5128" in lab.refused("bench", "speed")


def test_a_gate_holds_criteria_on_a_bench_and_locks_its_method(lab, endpoint):
    def script(body):
        if not body.get("stream"):
            return last_text(body)
        usage = {"prompt_tokens": 30, "completion_tokens": body["max_tokens"]}
        return event_stream(["a"] * body["max_tokens"], usage, {"slow": 0.01, "fast": 0.0002}[body["model"]])

    endpoint.script = script
    held = gate(["slow", "fast", "target"], ["s.match >= 90%", "speed.decode_tok_s >= 200"])
    probes(lab, 4, endpoint.model("slow"), endpoint.model("fast"), recorded("target"), BENCH, held)
    card = lab.card()
    assert [entry["verdict"] for entry in card["candidates"].values()] == ["fail", "pass", "undecided"]
    assert card["candidates"]["slow"]["metrics"]["speed.decode_tok_s"]["n"] == 6
    assert [job["kind"] for job in lab.jobs()] == ["ask", "ask"]
    openings = [last_text(body)[:16] for body in endpoint.requests if body.get("stream")]
    assert len(set(openings)) == len(openings) == 2 * 7 * (1 + 3 + 1)
    assert "| Candidate | Format | s.match | tok/s | Memory GB |" in lab("scorecard", "g", "--format", "md").out

    lab.edit("tokens = 16", "tokens = 8")
    assert "speed: method: removed tokens = 16" in lab.refused("gate", "g")


def test_few_repeats_give_an_interval_wider_than_their_range():
    assert median_interval(range(10, 16)) == (10, 15)
    assert median_interval(range(1, 21)) == (6, 15)
    assert median_interval([10, 11, 12]) == pytest.approx((11 - 4.303 / 3**0.5, 11 + 4.303 / 3**0.5))
    assert median_interval([10]) == (0, float("inf"))


def test_max_cost_is_never_passed_and_a_run_resumes_once_it_is_raised(lab, endpoint):
    endpoint.script = last_text
    priced = "price = { input = 1000, output = 10000 }\nmax_tokens = 10"  # 0.2 an answer
    probes(lab, 20, endpoint.model("a", priced), endpoint.model("b", priced), gate(["a", "b"], ["s.match >= 100%"]))
    lab.edit("[data.rows]", "max_cost = 3\n[data.rows]")
    assert "Paused" in lab("run", status=4).err
    assert len(endpoint.requests) == 14
    lab("run", status=4)
    assert len(endpoint.requests) == 14

    lab.edit("max_cost = 3", "max_cost = 8.1")
    assert (lab.card()["cost"]["money"], len(endpoint.requests)) == (pytest.approx(8), 40)


def test_what_a_paused_errand_spent_counts_against_it_and_no_other(lab, endpoint):
    priced = "price = { input = 1000, output = 10000 }\nmax_tokens = 10\nconcurrency = 1"  # 0.2 an answer
    probes(lab, 20, endpoint.model("a", priced))
    lab.edit("[data.rows]", "max_cost = 1\n[data.rows]")
    assert "Paused" in lab("try", "a", "--suite", "s", status=4).err
    paid = len(endpoint.requests)
    lab("ask", "a", "Hello")
    assert "Paused" in lab("try", "a", "--suite", "s", status=4).err
    assert len(endpoint.requests) == paid + 1
    lab.edit("max_cost = 1", "max_cost = 1.2")
    lab("try", "a", "--suite", "s", status=4)
    assert len(endpoint.requests) == paid + 2


def test_max_cost_refuses_a_paid_endpoint_without_a_price(lab, endpoint):
    probes(lab, 1, endpoint.model(extra='key_command = "echo k"'), gate(["hosted"], ["s.match >= 100%"]))
    lab.edit("[data.rows]", "max_cost = 3\n[data.rows]")
    assert "no `price`" in lab.refused("run")
