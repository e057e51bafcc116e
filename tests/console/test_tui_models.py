"""The Models view."""

import socket
import threading

from gatelab.backends.servers.history import Start, remember_start
from support import event_stream, eventually, last_text

USAGE = {"prompt_tokens": 9, "completion_tokens": 8}


def test_serve_switch_try_and_stop(lab, endpoint, console):
    lab.table("rows.csv", [{"input": "a secret", "split": "sealed"}, {"input": "open", "split": "train"}])
    lab.declare('[data.rows]\npath = "rows.csv"\nsealed = "sealed"', endpoint.model("one"), endpoint.model("two"))
    endpoint.script = lambda body: (
        event_stream([body["model"], " heard [b]", last_text(body)], USAGE) if body.get("stream") else "ok"
    )
    remember_start(
        Start(card="A card", architecture="Gemma4", quantisation="NVFP4", backend="vllm", runtime="an-image")
    )
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    @console
    async def _(user):
        await user.does("4", "Nothing is served", "Gemma4 +NVFP4 +an-image +served")
        await user.does(f"S↓{port}\n", "serving one ready", r"Done\.")
        await user.does("\x1bjs", "serving two ready", "> two +ready", "a try")
        await user.does("ahello\n", r"two heard \[b\]hello", "answered in")
        await user.does("a secret\n", "is a sealed row", "Prompt: a secret")
        await user.does("\x1bx", r"Stop serving two\?")
        await user.does("y", "Nothing is served", "Stopped two")

    assert "secret" not in str(endpoint.requests)


def test_benches_are_plotted_side_by_side_while_they_run(lab, endpoint, console):
    bench = (
        '[benches.b]\nmodels = ["one", "two"]\ntokens = 8\nprompt_tokens = 0\nconcurrency = 1\nwarmup = 0\nrepeats = 3'
    )
    lab.declare(endpoint.model("one"), endpoint.model("two"), bench)
    go_on = threading.Event()

    def script(body):
        if body["model"] == "two" and sum(each["model"] == "two" for each in endpoint.requests) == 3:
            eventually(go_on.is_set)
        return event_stream(["word "] * 8, USAGE, pause=0.005)

    endpoint.script = script

    @console
    async def _(user):
        await user.does("4", "not timed yet +not timed yet")
        await user.does("b", r"\$ gatelab run b\b", "bench two")
        await user.does("y", r"tok/s +[\d.,]+ tok/s, live 2/3", "█")
        go_on.set()
        await user.sees(r"tok/s +[\d.,]+ tok/s +\n")
