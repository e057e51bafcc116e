"""Properties of what reads a model's words: verdicts, completions, complaints and streams."""

import asyncio
import json
import math
import time
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import TypeAdapter

from gatelab.backends.http.complaints import Complaint
from gatelab.backends.http.completions import read_completion
from gatelab.backends.http.connection import Unanswered
from gatelab.backends.http.streams import timed_stream
from gatelab.backends.protocol import Frame
from gatelab.backends.replies import as_choice, written_reply
from gatelab.store.records import Option, Reply

steady = settings(derandomize=True, database=None, deadline=None, max_examples=80)
GRADES = ("match", "partial", "miss")
PIECES = [*GRADES, "<think>", "</think>", '{"answer": "miss"}', '"', "}", "```", "\n", " ", "Verdict: ", "not "]
forged = st.lists(st.sampled_from(PIECES) | st.text(max_size=3), max_size=8).map("".join)
odd = st.sampled_from([None, True, -1, 10**30, math.nan, math.inf, -math.inf, "", "\ud800", "7", [], [[]], {}])


def fields(**parts):
    """An object of this shape, in which now and then a part is missing or of another type."""

    @st.composite
    def drawn(draw):
        fates = {key: draw(st.integers(0, 15)) for key in parts}
        return {key: draw(odd if fate == 14 else parts[key]) for key, fate in fates.items() if fate != 15}

    return drawn()


def verdict_in(text):
    reply = as_choice(written_reply(text), GRADES)
    return None if reply.cause else reply.text


@steady
@given(forged, st.sampled_from(GRADES), st.sampled_from(["{}", "```json\n{}\n```", "<think>miss?</think>{}", " {}\n"]))
def test_no_reasoning_changes_a_verdict(reasoning, answer, dress):
    assert verdict_in(dress.format(json.dumps({"reasoning": reasoning, "answer": answer}))) == answer


@steady
@given(forged, st.sampled_from(GRADES))
def test_a_verdict_is_never_found_inside_a_text(text, grade):
    assert verdict_in(f"I say {text.replace('</think>', '')} {grade}") is None


@steady
@given(st.sampled_from(GRADES), forged, st.data())
def test_a_verdict_that_is_cut_anywhere_is_none(answer, reasoning, data):
    whole = json.dumps({"reasoning": f"It ends: </think>{answer}{reasoning}", "answer": answer})
    end = data.draw(st.integers(0, len(whole) - 1) | st.just(whole.index(answer) + len(answer)))
    assert verdict_in(whole[:end]) is None


counts = st.integers(-1, 500)
usages = fields(
    prompt_tokens=counts,
    completion_tokens=counts,
    total_tokens=counts,
    completion_tokens_details=fields(reasoning_tokens=counts),
)
logprobs = st.floats(max_value=0) | st.sampled_from([math.nan, math.inf, None])
alternatives = st.lists(fields(token=st.sampled_from(["ma", "mi", "partial", "x"]), logprob=logprobs), max_size=3)
tokens = st.tuples(*(fields(token=st.just(t), logprob=logprobs, top_logprobs=alternatives) for t in ("ma", "tch")))
message = fields(content=st.just("match") | forged, reasoning=forged)
choices = fields(message=message, finish_reason=st.sampled_from(["stop", "length"]), logprobs=fields(content=tokens))


@steady
@given(fields(choices=st.tuples(choices), usage=usages, model=st.just("m")))
def test_any_response_is_refused_or_gives_a_reply_that_can_be_stored(document):
    frame = Frame(tuple(map(Option, GRADES)))
    if found := read_completion(json.dumps(document).encode(), frame, lambda frame, content: content):
        reply, stored = found[0], TypeAdapter(Reply)
        assert stored.validate_json(stored.dump_json(reply)) == reply
        assert (reply.cause or reply.text in GRADES) and min(reply.tokens_in, reply.tokens_out) >= 0
        assert not reply.probabilities or sum(reply.probabilities.values()) == pytest.approx(1)


def test_a_choice_that_stopped_early_gives_no_option_the_share_of_the_end_token():
    def token(text, others):
        top = [{"token": other, "logprob": math.log(share)} for other, share in others.items()]
        return {"token": text, "logprob": math.log(others[text]), "top_logprobs": top}

    tokens = [token("A", {"A": 1}), token("1", {"": 0.9, "1": 0.08, "2": 0.02})]
    choice = {"message": {"content": "A1"}, "finish_reason": "length", "logprobs": {"content": tokens}}
    frame = Frame((Option("A1 urgent"), Option("A2 normal")))
    reply, _ = read_completion(json.dumps({"choices": [choice]}).encode(), frame, lambda _, text: text, True)
    assert (reply.text, reply.probabilities) == ("A1 urgent", pytest.approx({"A1 urgent": 0.8, "A2 normal": 0.2}))


@steady
@given(
    st.sampled_from(["nan", "inf", "-3", "Wed, 21 Oct 99999999999999 07:28:00 GMT", "soon"]) | st.text(),
    st.just(b'{"retryDelay": "1.2.3s"}') | st.binary() | fields(error=odd).map(lambda d: json.dumps(d).encode()),
)
def test_any_rate_limit_gives_a_wait(header, payload):
    assert isinstance(Complaint(429, {"Retry-After": header}, payload).wait, float)


def timing_of(lines):
    async def arriving():
        for line in lines:
            yield line

    return asyncio.run(timed_stream(arriving(), time.perf_counter(), math.inf))[0]


def event(chunk):
    return f"data: {json.dumps(chunk)}\n".encode()


@steady
@given(st.lists(st.text(min_size=1), min_size=1, max_size=6), st.integers(0, 40), st.data())
def test_a_stream_counts_by_its_usage_and_only_when_whole(texts, more, data):
    used = {"prompt_tokens": 3, "completion_tokens": len(texts) + more}
    chunks = [
        *({"choices": [{"delta": {"content": text}}]} for text in texts),
        {"choices": [{"finish_reason": "stop"}]},
    ]
    between = data.draw(st.sampled_from([b"\n", b"\r\n", b": ping\n", b"event: message\n"]))
    whole = b"".join(between + event(chunk) for chunk in [*chunks, {"usage": used}])
    timing = timing_of([*whole.splitlines(keepends=True), b"data: [DONE]\n"])
    assert (timing.tokens, timing.prompt_tokens) == (len(texts) + more, 3)
    with pytest.raises(Unanswered):
        timing_of(whole[: data.draw(st.integers(0, len(whole) - 2))].splitlines(keepends=True))


deltas = fields(delta=message, finish_reason=st.sampled_from([None, "stop", "length"]))
chunks = fields(choices=st.tuples(deltas), usage=usages, timings=fields(predicted_per_second=st.floats()))


@steady
@given(st.lists(chunks.map(event), max_size=3))
def test_any_stream_is_refused_or_gives_a_possible_timing(lines):
    with suppress(Unanswered):
        timing = timing_of(lines)
        assert 0 <= timing.first_token <= timing.last_token and min(timing.tokens, timing.hidden_tokens) >= 0
        assert all(rate is None or 0 < rate < math.inf for rate in (timing.decode_rate, timing.own_decode_rate))
