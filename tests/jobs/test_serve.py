"""`gatelab serve`, on a real llama-server."""

import json
import shutil
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from gatelab.backends.servers.starting import free_port
from gatelab.jobs.api.standalone import Exported
from gatelab.store.errors import WorkError
from real import chat, http, program, require_llama_cpp, server
from support import MODE, MODES, ROWS, eventually, gate, last_text, probes, unlike

PATH = "/v1/chat/completions"


@pytest.fixture
def port(lab):
    yield free_port()
    lab("stop")
    assert lab.processes("llama-server") == []


def servers(lab):
    return [process.pid for process in lab.processes("--alias")]


def served(port):
    return json.loads(http(port, "/v1/models")[1])["data"][0]["id"]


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
    lab.write("held", f'#!/bin/sh\nuntil test -e seen; do sleep 0.1; done\nexec {program("llama-server")} "$@"\n')
    (lab.root / "held").chmod(0o755)
    models = server("m", tiny_gguf), server("other", tiny_gguf, 'context = 256\nprogram = "held"'), through_the_port
    probes(lab, 60, *models, gate(["other"], ["s.match >= 0%"]))
    lab("serve", "m", "--port", port)
    first = servers(lab)
    lab("ask", "m", "Hello", status=None)
    assert ("Using the server that is up" in lab("logs").out, servers(lab)) == (True, first)

    lab("run", "--detach")
    eventually(lambda: state(lab) == "paused" and http(port, "/health")[0] == 503)
    (lab.root / "seen").touch()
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
    assert served(port) == "stance"


def test_a_decision_is_trained_and_answers_on_the_port(lab, port):
    lab.table("rows.csv", [{"input": f"{MODES[n % 3]} {unlike(n)}", "target": MODES[n % 3]} for n in range(30)])
    lab.declare(ROWS, MODE, '[train.words]\nkind = "words"\ndata = "rows"\nchoice = "mode"')
    lab("serve", "words", "--port", port)
    (choice,) = chat(port, "action now")["choices"]
    assert (choice["message"]["content"], set(choice["probabilities"])) == ("action", set(MODES))


def test_a_cascade_of_two_servers_is_served(lab, tiny_gguf, port):
    cascade = '[candidates.c]\nkind = "compose"\nof = ["a", "b"]\nunsure_below = 0.99'
    lab.declare(MODE, server("a", tiny_gguf), server("b", tiny_gguf, 'quantize = "Q8_0"'), cascade)
    lab("serve", "c", "--port", port)
    assert (chat(port, "Hello")["choices"][0]["message"]["content"] in MODES, len(servers(lab))) == (True, 2)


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


def test_no_connection_is_refused_or_dropped_during_a_switch(lab, endpoint, port):
    endpoint.script = lambda body: (404, {}, {}) if body["model"] == "bad" else "Hello"
    lab.declare(*map(endpoint.model, ("a", "b", "bad")))
    lab("serve", "a", "--port", port)
    done = threading.Event()

    def knock():
        statuses = set()
        while not done.wait(0.005):
            statuses.add(http(port, "/health")[0])
        return statuses

    with ThreadPoolExecutor() as pool:
        seen = pool.submit(knock)
        try:
            lab("serve", "b"), lab("serve", "bad", status=4), lab("serve", "a")
        finally:
            done.set()
    assert (seen.result(), served(port)) == ({200, 503}, "a")

    lab("serve", "b", "--host", "localhost")
    assert served(port) == "b"
    lab("serve", "a", "--port", other := free_port())
    assert (http(port, "/health")[0], served(other)) == (0, "a")


def test_only_a_port_that_has_served_is_remembered(lab, endpoint, port):
    endpoint.script = lambda body: (404, {}, {}) if body["model"] == "bad" else "Hello"
    lab.declare(endpoint.model("a"), endpoint.model("bad"))
    lab("serve", "a", "--port", port), lab("stop")
    lab("serve", "bad", "--port", free_port(), status=4)
    assert f"127.0.0.1:{port}/v1" in lab("serve", "a").out


def test_a_killed_keeper_leaves_no_lock_behind(lab, endpoint, port, tmp_path):
    lab.declare(endpoint.model("a"), endpoint.model("b"))
    lab("serve", "a", "--port", port)
    lab("serve", "b", "--detach")
    lab.kill("gatelab.jobs.serving")
    lab("stop")
    eventually(lambda: lab("serve") and not list((tmp_path / "machine/serving").glob("keeper-*")))


def wrapper(lab, name, script=""):
    lab.write(name, f'#!/bin/sh\n{script}\nexec {program("llama-server")} "$@"\n')
    (lab.root / name).chmod(0o755)


@pytest.mark.long
def test_a_restart_that_fails_waits_before_the_next(lab, tiny_gguf, port):
    wrapper(lab, "server", "date +%s.%N >> starts; if rm jammed; then exit 1; fi")
    lab.declare(server("m", tiny_gguf, 'program = "server"'))
    lab("serve", "m", "--port", port)
    (lab.root / "jammed").touch()
    lab.kill("--alias")
    eventually(lambda: len((lab.root / "starts").read_text().split()) == 3 and state(lab) == "ready", 60)
    _, failed, again = map(float, (lab.root / "starts").read_text().split())
    assert again - failed >= 5


@pytest.mark.long
def test_what_is_served_comes_back_only_after_what_was_evicted(lab, tiny_gguf, port):
    wrapper(lab, "server", "echo start >> events")
    evict = '[evict.own]\nstop = "true"\nrestore = "sleep 6; echo restore >> events"'
    lab.declare(server("m", tiny_gguf, 'program = "server"'), server("other", tiny_gguf, "context = 256"), evict)
    lab("serve", "m", "--port", port)
    lab("ask", "other", "Hello", status=None)
    eventually(lambda: state(lab) == "ready")
    assert (lab.root / "events").read_text().split() == ["start", "restore", "start"]


def promoted(lab, weights, extra=""):
    probes(lab, 2, server("m", weights, extra), gate(["m"], ["s.match >= 0%"]))
    promote(lab)


def promote(lab):
    lab.card(), lab("promote", "g", "m", "--override", "to be served")


def alter(file):
    with file.open("r+b") as opened:
        opened.seek(-4, 2)
        opened.write(b"\0\0\0\0")


@pytest.mark.long
def test_weights_that_changed_since_the_promotion_are_refused_before_anything_stops(lab, tiny_gguf, port):
    shutil.copy(tiny_gguf, lab.root / "m.gguf")
    promoted(lab, "m.gguf")
    lab("serve", "g", "--port", port)
    first = servers(lab)
    alter(lab.root / "m.gguf")
    for command in (["serve", "g"], ["ask", "g", "Hello"]):
        error = lab(*command, status=4).err
        assert "m.gguf has changed since it was promoted" in error and "`gatelab gate g`" in error
    assert servers(lab) == first

    lab.kill("--alias")
    eventually(lambda: "m.gguf has changed since m was frozen" in lab("serve", "--json").json["detail"])
    assert servers(lab) == []

    promote(lab)
    lab("serve", "g")
    assert chat(port, "Hello")["model"] == "g"


def test_changed_weights_are_never_converted_under_the_old_key(lab, tiny_gguf):
    shutil.copy(tiny_gguf, lab.root / "m.gguf")
    lab.declare(server("m", "m.gguf", 'quantize = "Q8_0"'))
    with Exported(lab.root) as exported:
        alter(lab.root / "m.gguf")
        with pytest.raises(WorkError, match="has changed since m was frozen"):
            exported.ask(["Hello"])
    assert not list(lab.root.glob(".gatelab/artifacts/*/model.gguf"))


def test_a_promoted_model_follows_its_program_when_that_is_upgraded_or_moved(lab, tiny_gguf, port):
    wrapper(lab, "server")
    promoted(lab, tiny_gguf, 'program = "server"')
    lab("serve", "g", "--port", port)
    lab("ask", "g", "Hello", status=None)
    first, jobs = servers(lab), len(lab.jobs())

    wrapper(lab, "server", "# a newer build")
    lab("serve", "g")
    lab("ask", "g", "Hello", status=None)
    assert (servers(lab) != first, len(lab.jobs())) == (True, jobs + 1)

    lab("stop")
    (lab.root / "server").rename(lab.root / "moved")
    error = lab("serve", "g", status=4).err
    assert "could not be started: No such file" in error and "name it with `program`" in error
    lab.edit('program = "server"', 'program = "moved"')
    lab("serve", "g")
    assert chat(port, "Hello")["model"] == "g"


def test_a_bench_on_what_is_served_waits_for_requests_under_way(lab, tiny_gguf, port):
    bench = '[benches.speed]\nmodels = "m"\ntokens = 8\nprompt_tokens = 0\nconcurrency = [1]\nrepeats = 1'
    lab.declare(server("m", tiny_gguf), bench)
    lab("serve", "m", "--port", port)
    (held,) = lab.processes("--alias")
    held.suspend()
    with socket.create_connection(("127.0.0.1", port)) as client:
        body = json.dumps({"messages": [{"role": "user", "content": "Hello"}], "stream": True})
        client.sendall(f"POST {PATH} HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
        try:
            lab("run", "--detach")
            eventually(lambda: "waiting for requests under way" in lab("jobs").out)
            assert http(port, PATH, json.loads(body))[0] == 503
        finally:
            held.resume()
        assert client.recv(12) == b"HTTP/1.1 200"
        lab("wait")
    assert lab("bench", "speed", "--json").json["models"]["m"]["tokens"] == 8


@pytest.mark.long
def test_a_request_right_after_a_stream_is_answered(lab, tiny_gguf):
    lab.declare(server("a", tiny_gguf))
    lab("serve", "a", "--port", port := free_port())
    body = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}
    answers = [http(port, PATH, body | {"stream": number % 2 == 0}) for number in range(300)]
    lab("stop")
    assert [text for status, text in answers if status != 200] == []
