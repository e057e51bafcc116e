"""`gatelab serve`, on a real llama-server."""

import json

import pytest

from real import chat, free_port, http, require_llama_cpp, server
from support import MODE, MODES, ROWS, eventually, gate, last_text, probes, unlike

PATH = "/v1/chat/completions"


@pytest.fixture
def port(lab):
    yield free_port()
    lab("stop")
    assert lab.processes("llama-server") == []


def servers(lab):
    return [process.pid for process in lab.processes("--alias")]


def state(lab):
    return lab("serve", "--json").json["state"]


def test_a_switch_keeps_the_port_and_a_failed_one_brings_the_old_back(lab, tiny_gguf, port):
    models = server("a", tiny_gguf), server("b", tiny_gguf, "context = 256"), server("bad", tiny_gguf, 'flags = "--no"')
    lab.declare(*models)
    assert f"a is served at http://127.0.0.1:{port}/v1" in lab("serve", "a", "--port", port).out
    assert chat(port, "Hello")["model"] == "a"
    first = servers(lab)
    lab("serve", "a")
    assert servers(lab) == first

    lab("serve", "b")
    assert (chat(port, "Hello", model="anything")["model"], len(servers(lab))) == ("b", 1)
    status, stream = http(port, PATH, {"messages": [{"role": "user", "content": "Hello"}], "stream": True})
    assert (status, stream.count("data: ") > 3, stream.endswith("[DONE]\n\n")) == (200, True, True)
    assert http(port, PATH, {"messages": [{"role": "user", "content": "word " * 400}]})[0] == 400

    error = lab("serve", "bad", status=4).err
    assert "has no flag --no" in error and "b is served again" in error
    assert (chat(port, "Hello")["model"], "invalid argument: --no" in lab("logs", "--served").out) == ("b", True)
    lab("stop")
    assert (http(port, "/health")[0], lab("serve", "--json").json) == (0, None)


def test_a_job_borrows_the_served_model_and_pauses_it_for_another(lab, tiny_gguf, port):
    through_the_port = (
        f'[models.via]\nbackend = "openai"\nurl = "http://127.0.0.1:{port}/v1"\nname = "m"\nretries = 0\nmax_tokens = 2'
    )
    models = server("m", tiny_gguf), server("other", tiny_gguf, "context = 256"), through_the_port
    probes(lab, 60, *models, gate(["other"], ["s.match >= 0%"]))
    lab("serve", "m", "--port", port)
    first = servers(lab)
    lab("ask", "m", "Hello", status=None)
    assert ("Using the server that is up" in lab("logs").out, servers(lab)) == (True, first)

    lab("run", "--detach")
    eventually(lambda: state(lab) == "paused" and http(port, "/health")[0] == 503)
    # This waits for the model to come back, and is not unscored for want of it.
    assert lab("ask", "via", "Hello", "--json", status=None).json[0]["unscored"] == "cut off at max_tokens"
    assert [job["state"] for job in lab.jobs()] == ["done"] * 3
    assert (state(lab), len(servers(lab)), servers(lab) == first) == ("ready", 1, False)

    lab("serve", "other")
    assert "serves 'other'" in lab("ask", "via", "Hello again", status=4).err


def test_what_is_served_comes_back_after_a_kill(lab, tiny_gguf, port):
    lab.declare(server("m", tiny_gguf))
    lab("serve", "m", "--port", port)
    for killed in ("--alias", "gatelab.jobs.serving"):
        first = servers(lab)
        lab.kill(killed)
        eventually(lambda: state(lab) == "ready" and servers(lab) not in ([], first))  # noqa: B023
        eventually(lambda: http(port, "/health")[0] == 200)
        assert (chat(port, "Hello")["model"], len(servers(lab))) == ("m", 1)


def test_a_candidates_prompt_is_served_as_it_was_frozen(lab, endpoint, port, monkeypatch):
    monkeypatch.setenv("KEY", "sk-secret")
    lab.write("stance.md", "Take a side.")
    stance = '[candidates.stance]\nkind = "prompted"\nmodel = "hosted"\nsystem = "stance.md"\nmax_tokens = 77'
    lab.declare(endpoint.model(extra='key_env = "KEY"'), stance)
    lab("serve", "stance", "--port", port)
    lab.write("stance.md", "Changed since.")
    messages = [{"role": "system", "content": "In French."}, {"role": "user", "content": "Tea?"}]
    assert http(port, PATH, {"messages": messages, "temperature": 0.5})[0] == 200
    sent = endpoint.requests[-1]
    assert (sent["messages"][0]["content"], last_text(sent)) == ("Take a side.\n\nIn French.", "Tea?")
    assert (sent["max_tokens"], sent["temperature"], endpoint.keys[-1]) == (77, 0.5, "Bearer sk-secret")
    assert b"sk-secret" not in lab.stored_bytes() + (lab.root.parent / "machine/serving/wishes.json").read_bytes()

    assert http(port, PATH, {"messages": messages}, {"Origin": "https://some.site"})[0] == 403
    assert [http(port, PATH, body)[0] for body in (b"{", [], {"messages": "hi"})] == [400] * 3
    monkeypatch.delenv("KEY")
    assert "needs its key" in lab.refused("serve", "hosted")
    assert json.loads(http(port, "/v1/models")[1])["data"][0]["id"] == "stance"


def test_a_decision_is_trained_and_answers_on_the_port(lab, port):
    lab.table("rows.csv", [{"input": f"{MODES[n % 3]} {unlike(n)}", "target": MODES[n % 3]} for n in range(30)])
    lab.declare(ROWS, MODE, '[train.words]\nkind = "words"\ndata = "rows"\nchoice = "mode"')
    lab("serve", "words", "--port", port)
    (choice,) = chat(port, "action now")["choices"]
    assert (choice["message"]["content"], set(choice["probabilities"])) == ("action", set(MODES))


def test_a_model_in_process_answers_a_conversation(lab, tiny_gguf, port):
    require_llama_cpp()
    lab.declare(server("m", tiny_gguf, backend="llama-cpp"))
    lab("serve", "m", "--port", port)
    turns = [{"role": role, "content": "Hello"} for role in ("user", "assistant", "user")]
    short, long = chat(port, "Hello", max_tokens=3), chat(port, "", messages=turns)
    assert (short["usage"]["completion_tokens"], short["choices"][0]["finish_reason"]) == (3, "length")
    assert long["usage"]["prompt_tokens"] > short["usage"]["prompt_tokens"]


def test_a_port_that_is_taken_is_refused_before_anything_stops(lab, endpoint, port):
    lab.declare(endpoint.model())
    lab("serve", "hosted", "--port", port)
    assert "cannot be opened" in lab.refused(
        "serve", "hosted", "--port", endpoint.url.split(":")[2].removesuffix("/v1")
    )
    assert state(lab) == "ready"
