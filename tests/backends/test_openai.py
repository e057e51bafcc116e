import json
import math
import socket
import threading
import time

import pytest

from gatelab.backends.http.openai import OpenAIBackend
from gatelab.backends.protocol import Decoding, Frame, Request
from gatelab.store.errors import WorkError
from gatelab.store.lab.models import EndpointModel
from gatelab.store.records import Option
from support import completion, event_stream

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


def test_a_choice_that_was_drawn_from_scores_that_are_not_numbers_is_unscored(endpoint):
    token = {"token": "open", "logprob": None, "top_logprobs": [{"token": "the", "logprob": None}]}
    endpoint.script = lambda body: completion("open", logprobs={"content": [token]})
    assert ask(endpoint.url).cause == "the model's scores are not numbers"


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


def test_an_answer_lost_to_reasoning_is_tried_once_more_with_a_larger_budget(endpoint):
    def script(body):
        done = completion("Paris") | {"choices": [{"message": {"content": "Paris", "reasoning": "Rome? No."}}]}
        return done if body["max_tokens"] > 1024 else completion(None, "length")

    endpoint.script = script
    reply = ask(endpoint.url, Frame())
    assert (reply.text, reply.reasoning, reply.cause, reply.tokens_out) == ("Paris", "Rome? No.", None, 20)
    assert [body["max_tokens"] for body in endpoint.requests] == [1024, 4096]


@pytest.mark.parametrize(
    "response",
    [
        completion("<think>it may be open", "length"),
        completion("<|channel>thought\nopen", "length"),
        {"choices": [{"finish_reason": "length"}]},
        completion("") | {"usage": {"prompt_tokens": 9, "completion_tokens": 0, "total_tokens": 5000}},
    ],
)
def test_reasoning_that_never_ends_is_unscored_and_never_read_as_the_answer(endpoint, response):
    endpoint.script = lambda body: response
    reply = ask(endpoint.url)
    assert (reply.text, reply.cause, len(endpoint.requests)) == ("", "reasoning used all of max_tokens", 2)


QUOTING = "End it with </think>, as usual."


@pytest.mark.parametrize(
    "message",
    [
        {"content": f"<think>Hm.</think>{QUOTING}"},
        {"content": f"Hm.</think>{QUOTING}"},
        {"content": QUOTING, "reasoning": "Hm."},
        {"content": QUOTING, "reasoning_content": "Hm."},
    ],
)
def test_an_answer_that_quotes_the_closing_mark_is_kept_whole(endpoint, message):
    endpoint.script = lambda body: {"choices": [{"message": message, "finish_reason": "stop"}]}
    reply = ask(endpoint.url, Frame())
    assert (reply.text, reply.reasoning) == (QUOTING, "Hm.")


def test_an_expired_token_is_renewed_once_for_all_requests(endpoint, tmp_path):
    issued = tmp_path / "issued"
    endpoint.script = lambda body: refusal("expired", 401) if endpoint.keys[-1] == "Bearer token1" else "open"
    assert ask(
        endpoint.url, count=8, concurrency=1, key_command=f"echo >> {issued}; echo token$(wc -l < {issued})"
    ).text
    assert (endpoint.keys, issued.read_text()) == (["Bearer token1", *["Bearer token2"] * 8], "\n\n")


@pytest.mark.parametrize(
    ("command", "problem"),
    [("echo log in first >&2; exit 3", "status 3: log in first"), ("true", "key alone"), ("echo x", "was refused")],
)
def test_a_key_command_that_gives_no_good_key_fails_the_job(endpoint, command, problem):
    endpoint.script = lambda body: refusal("no", 401)
    with pytest.raises(WorkError, match=problem):
        ask(endpoint.url, count=20, key_command=command)


def gemini(status, message, *details):
    return status, [{"error": {"code": status, "message": message, "details": details}}], {}


@pytest.mark.parametrize(
    "limited",
    [gemini(429, "Slow down", {"retryDelay": "1.4s"}), (429, {}, {"retry-after-ms": 1400, "Retry-After": 99})],
)
def test_each_way_of_asking_for_a_wait_is_obeyed(endpoint, limited):
    moments = []
    endpoint.script = lambda body: moments.append(time.monotonic()) or ("open" if moments[1:] else limited)
    assert ask(endpoint.url).text == "open"
    assert 1.4 <= moments[1] - moments[0] < 60


@pytest.mark.parametrize(
    ("response", "problem"),
    [
        (gemini(429, "Quota", {"violations": [{"quotaId": "GenerateRequestsPerDayPerProject"}]}), "used up its quota"),
        ((429, {"error": {"message": "Pay up", "code": "insufficient_quota"}}, {}), "used up its quota"),
        (gemini(400, "API key not valid. Please pass a valid API key."), "was refused.*API key not valid"),
    ],
)
def test_what_no_retry_can_mend_fails_the_job_at_once(endpoint, response, problem):
    endpoint.script = lambda body: response
    with pytest.raises(WorkError, match=problem):
        ask(endpoint.url)
    assert len(endpoint.requests) == 1


def test_refused_decoding_settings_are_dropped_and_recorded(endpoint):
    def script(body):
        if "seed" in body:
            return gemini(400, 'Invalid JSON payload received. Unknown name "seed": Cannot find field.')
        return refusal("Unsupported value: 'temperature' does not support 0.5") if "temperature" in body else "fine"

    endpoint.script = script
    reply = ask(endpoint.url, Frame(decoding=Decoding(temperature=0.5)), extra_body={"reasoning_effort": "low"})
    assert (reply.text, reply.refused_settings) == ("fine", ("temperature", "seed"))
    assert endpoint.requests[-1]["reasoning_effort"] == "low"


def timed(endpoint, *arguments, **options):
    endpoint.script = lambda body: event_stream(*arguments, **options)
    return OpenAIBackend("m", EndpointModel(backend="openai", url=endpoint.url, name="m")).time(["Write."], 50)[0]


def test_a_streams_tokens_are_counted_from_its_usage(endpoint):
    timing = timed(
        endpoint, ["five tokens in one chunk"] * 10, {"prompt_tokens": 7, "completion_tokens": 50}, 0.01, 0.2
    )
    assert (timing.tokens, timing.in_first_chunk, timing.prompt_tokens) == (50, 5, 7)
    assert timing.first_token >= 0.2  # the chunk with only a role is no token
    assert timing.decode_rate == 45 / (timing.last_token - timing.first_token)
    assert not endpoint.requests[0].keys() & {"ignore_eos", "cache_prompt", "min_tokens", "cache_salt"}


@pytest.mark.parametrize(("first", "shown", "hidden"), [({"reasoning_content": "hm"}, 12, 0), ({}, 4, 8)])
def test_reasoning_tokens_count_where_they_could_be_timed(endpoint, first, shown, hidden):
    usage = {"prompt_tokens": 7, "completion_tokens": 12, "completion_tokens_details": {"reasoning_tokens": 8}}
    timing = timed(endpoint, [first] * 8 + ["a"] * 4, usage)
    assert (timing.tokens, timing.hidden_tokens) == (shown, hidden)


def test_a_stream_without_usage_is_not_guessed_at(endpoint):
    with pytest.raises(WorkError, match="reports no usage"):
        timed(endpoint, ["a", "b"], None)


@pytest.mark.parametrize("signed", ["m", "M.gguf", "/models/m.gguf", None])
def test_a_model_that_signs_with_its_own_name_is_not_probed(endpoint, signed):
    endpoint.script = lambda body: completion("open") | {"model": signed}
    assert (ask(endpoint.url).text, len(endpoint.requests)) == ("open", 1)


def test_an_alias_counts_where_the_endpoint_refuses_other_names(endpoint):
    dated = completion("open") | {"model": "m-2026-08-06"}
    endpoint.script = lambda body: dated if body["model"] == "m" else refusal("no such model", 404)
    assert (ask(endpoint.url, count=5, concurrency=1).text, len(endpoint.requests)) == ("open", 6)


def test_a_model_that_is_swapped_during_a_job_fails_it(endpoint):
    endpoint.script = lambda body: completion("open") | {"model": "m" if len(endpoint.requests) < 3 else "fallback"}
    with pytest.raises(WorkError, match="answered with 'm', and now with 'fallback'"):
        ask(endpoint.url, count=5, concurrency=1)


def pings():
    while True:
        time.sleep(0.05)
        yield b": ping\n\n"


def events(*chunks):
    return (f"data: {json.dumps(chunk)}\n\n".encode() for chunk in chunks)


DONE = {"choices": [{"delta": {"content": "a"}, "finish_reason": "stop"}], "usage": {"completion_tokens": 1}}


@pytest.mark.parametrize(
    ("stream", "problem"),
    [
        (pings, "no reply within 0.5 s"),
        (lambda: events({"choices": [{"delta": {"content": "a"}}]}), "cut short"),
        (lambda: events({"error": "sk-secret is revoked"}), r"\[key\] is revoked"),
        (lambda: events(DONE | {"model": "other"}), "answers with 'other'"),
        (lambda: events("a" * 3_000_000), "not one of chat completions"),
    ],
)
def test_a_bad_stream_is_never_a_timing(endpoint, monkeypatch, stream, problem):
    monkeypatch.setenv("KEY", "sk-secret")
    endpoint.script = lambda body: (200, stream(), {"Connection": "close"})
    patience = 0.5 if stream is pings else 30
    spec = EndpointModel(backend="openai", url=endpoint.url, name="m", retries=0, timeout=patience, key_env="KEY")
    with pytest.raises(WorkError, match=problem):
        OpenAIBackend("m", spec).time(["Write."], 5)


def test_a_key_that_no_header_can_hold_is_refused_unseen(endpoint, monkeypatch):
    monkeypatch.setenv("KEY", "sk-sec\nret")
    with pytest.raises(WorkError, match=r"line break.*Check the key in KEY") as refused:
        ask(endpoint.url, key_env="KEY")
    assert ("sk-sec" in str(refused.value), endpoint.requests) == (False, [])


@pytest.mark.parametrize("status", [429, 502, 503])
def test_a_probe_that_is_lost_does_not_pass_another_model_for_an_alias(endpoint, status):
    def script(body):
        is_first_probe = len(endpoint.requests) == 2
        return refusal("Busy", status) if is_first_probe else completion("open") | {"model": "other"}

    endpoint.script = script
    with pytest.raises(WorkError, match="answers with 'other'"):
        ask(endpoint.url)


def test_a_gateway_may_refuse_other_names_with_a_5xx(endpoint):
    dated = completion("open") | {"model": "m-2026-08-06"}
    endpoint.script = lambda body: dated if body["model"] == "m" else refusal(f"No channel for {body['model']}", 503)
    assert ask(endpoint.url).text == "open"


def test_a_proxys_deployments_may_spell_one_model_with_and_without_their_provider(endpoint):
    endpoint.script = lambda body: completion("open") | {"model": ("m", "azure/m")[len(endpoint.requests) % 2]}
    assert (ask(endpoint.url, count=4, concurrency=1).text, len(endpoint.requests)) == ("open", 4)
