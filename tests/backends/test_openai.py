import math
import socket
import threading
import time

import pytest

from gatelab.backends.http.openai import OpenAIBackend
from gatelab.backends.protocol import Frame, Request
from gatelab.store.errors import WorkError
from gatelab.store.lab.models import EndpointModel
from gatelab.store.records import Option
from support import completion

CHOICE = Frame(tuple(map(Option, ["card", "card_lost", "open"])))


def ask(url, frame=CHOICE, count=1, **settings):
    """Return the first row's reply."""
    replies = {}
    spec = EndpointModel(backend="openai", url=url, name="m", **{"retries": 1} | settings)
    OpenAIBackend("m", spec).ask([Request(frame, f"row {n}") for n in range(count)], replies.__setitem__)
    assert len(replies) == count
    return replies[0]


def refusal(message, status=400):
    return status, {"error": {"message": message}}, {}


@pytest.mark.parametrize(
    "content",
    [
        "open",
        " Open.\n",
        "**open**",
        '{"answer": "open"}',
        '```json\n{"answer":"open"}\n```',
        "<think>card?</think>open",
    ],
)
def test_an_option_is_read_however_it_is_dressed(endpoint, content):
    endpoint.script = lambda body: content
    reply = ask(endpoint.url)
    assert (reply.text, reply.cause) == ("open", None)


@pytest.mark.parametrize(
    ("response", "cause", "transient"),
    [
        ("It is not open", "not an option", False),
        ('{"verdict": "open"}', "not an option", False),
        (completion(None), "empty", False),
        (completion("open", "length"), "cut off", False),
        (completion("<think>it may be open", "length"), "reasoning used all", False),
        (completion("open", "content_filter"), "content filter", False),
        (refusal("This model's maximum context length is 8 tokens"), "too long", False),
        ((200, b"<html>gateway</html>", {}), "not a chat completion", True),
        ((200, {"choices": []}, {}), "not a chat completion", True),
        ((200, b"{", {"Content-Length": 99, "Connection": "close"}), "connection lost", True),
        ((500, {}, {}), "HTTP 500", True),
    ],
)
def test_a_bad_response_is_unscored_with_its_cause(endpoint, response, cause, transient):
    endpoint.script = lambda body: response
    reply = ask(endpoint.url)
    assert cause in reply.cause
    assert (reply.transient, len(endpoint.requests)) == (transient, 1 + transient)


def test_a_stall_times_out_and_is_tried_again(endpoint):
    endpoint.script = lambda body: time.sleep(3 * (len(endpoint.requests) == 1)) or "open"
    assert (ask(endpoint.url, timeout=1).text, len(endpoint.requests)) == ("open", 2)


def test_retry_after_is_obeyed(endpoint):
    moments = []
    endpoint.script = lambda body: (
        moments.append(time.monotonic()) or ("open" if moments[1:] else (429, {}, {"Retry-After": 1}))
    )
    assert ask(endpoint.url).text == "open"
    assert moments[1] - moments[0] >= 1


def test_requests_are_concurrent(endpoint):
    together = threading.Barrier(8, timeout=20)
    endpoint.script = lambda body: str(together.wait())
    assert ask(endpoint.url, Frame(), count=16, concurrency=8).cause is None


def test_a_refused_field_is_dropped_or_renamed(endpoint):
    def script(body):
        if "max_tokens" in body:
            return refusal("Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.")
        return refusal("logprobs are not supported") if "logprobs" in body else "open"

    endpoint.script = script
    assert ask(endpoint.url).text == "open"
    assert endpoint.requests[-1]["max_completion_tokens"] == 1024


def test_probabilities_follow_the_answers_tokens(endpoint):
    def token(text, **alternatives):
        top = [{"token": other, "logprob": math.log(share)} for other, share in alternatives.items()]
        return {"token": text, "logprob": math.log(alternatives.get(text, 1)), "top_logprobs": top}

    tokens = [
        token('{"answer":"'),
        token("card", card=0.6, op=0.2, the=0.2),
        token("_l", _l=0.8, **{'"}': 0.2}),
        token('ost"}'),
    ]
    endpoint.script = lambda body: completion('{"answer":"card_lost"}', logprobs={"content": tokens})
    assert ask(endpoint.url).probabilities == pytest.approx({"open": 0.25, "card": 0.15, "card_lost": 0.6})


def test_a_wrong_key_fails_at_once_without_showing_it(endpoint, monkeypatch):
    monkeypatch.setenv("KEY", "sk-secret")
    endpoint.script = lambda body: refusal("Incorrect key: sk-secret", 401)
    with pytest.raises(WorkError, match=r"Incorrect key: \[key\].*Check the key in KEY"):
        ask(endpoint.url, key_env="KEY")


def test_a_redirect_is_not_followed(endpoint):
    endpoint.script = lambda body: (307, {}, {"Location": f"{endpoint.url}/elsewhere"})
    with pytest.raises(WorkError, match="HTTP 307"):
        ask(endpoint.url)
    assert len(endpoint.requests) == 1


def test_a_server_that_is_down_fails_the_job():
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        with pytest.raises(WorkError, match="cannot connect"):
            ask(f"http://127.0.0.1:{not_listening.getsockname()[1]}/v1")


def test_settings_that_get_every_request_refused_fail_the_job(endpoint):
    endpoint.script = lambda body: refusal("'max_tokens' is too large for the maximum context length")
    with pytest.raises(WorkError, match="'max_tokens' is too large"):
        ask(endpoint.url, count=10)


@pytest.mark.parametrize("message", ["over the context length", "invalid prompt"])
def test_one_refused_row_in_many_orders_fails_no_job(endpoint, message):
    endpoint.script, replies = lambda body: refusal(message), {}
    backend = OpenAIBackend("m", EndpointModel(backend="openai", url=endpoint.url, name="m"))
    backend.ask([Request(CHOICE, f"the row\n\norder {n}") for n in range(70)], replies.__setitem__)
    assert sum(bool(reply.cause) for reply in replies.values()) == 70
