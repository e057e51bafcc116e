"""Each way in which an endpoint misbehaves, through a whole gate run, for each kind of request."""

import json
import time

import pytest

from support import MODE, ROWS, choice_suite, completion, gate, last_text, recorded

pytestmark = pytest.mark.long

ONCE = "retries = 1\ntimeout = 2\nconcurrency = 16"
KINDS = {
    "choice": ("hosted", "s.accuracy", MODE + choice_suite(extra="orders = 1")),
    "generation": ("hosted", "s.match", '[suites.s]\nkind = "keyed"\ndata = "rows"'),
    "judge": ("said", "s.match", recorded("said") + '[suites.s]\nkind = "keyed"\ndata = "rows"\njudge = "hosted"'),
}
each_kind = pytest.mark.parametrize("kind", KINDS)


def error(status, message, **headers):
    return status, {"error": {"message": message}}, headers


def right(kind):
    return completion(json.dumps({"reasoning": "So.", "answer": "match"}) if kind == "judge" else "exact")


def cut_short(kind, promised):
    return 200, (part for part in [json.dumps(right(kind)).encode()[:-9]]), {"Connection": "close", **promised}


LOST = {
    "limited": lambda kind: error(429, "Slow down"),
    "limited_for_a_time": lambda kind: error(429, "Slow down", **{"Retry-After": 1}),
    "broken": lambda kind: error(500, "Oops"),
    "gateway": lambda kind: (502, b"<html>Bad gateway</html>", {}),
    "stalled": lambda kind: time.sleep(2.5) or right(kind),
    "cut": lambda kind: cut_short(kind, {"Content-Length": 9999}),
    "cut_unannounced": lambda kind: cut_short(kind, {}),
    "html": lambda kind: (200, b"<html>Sign in to the Wi-Fi</html>", {}),
}
LASTING = {
    "null": lambda kind: completion(None),
    "too_long": lambda kind: error(400, "This model's maximum context length is 8 tokens"),
    "unconstrained": lambda kind: completion("It is exact, a match.", "length" if kind == "generation" else "stop"),
}


def declare(lab, endpoint, kind, names, settings=ONCE):
    candidate, metric, suite = KINDS[kind]
    lab.table("rows.csv", [{"input": f"row <{name}>", "target": "exact", "said": "exact"} for name in names])
    lab.declare(ROWS, endpoint.model(extra=settings), suite, gate([candidate], [f"{metric} >= 99%"]))


def row_of(body):
    return last_text(body).partition("row <")[2].partition(">")[0]


def entry(lab, kind):
    candidate, metric, _ = KINDS[kind]
    card = lab.card()["candidates"][candidate]
    return card["metrics"][metric], card


@each_kind
def test_a_fault_is_retried_or_unscored_and_only_what_was_lost_is_asked_again(lab, endpoint, kind):
    faults = LOST | LASTING
    declare(lab, endpoint, kind, ["sound", *faults, *(f"once {name}" for name in LOST)])

    def script(body):
        name = row_of(body)
        is_first = [*map(row_of, endpoint.requests)].count(name) == 1
        return faults.get(name.removeprefix("once ") if is_first else name, right)(kind)

    endpoint.script = script
    figure, card = entry(lab, kind)
    assert (figure["unscored"], card["verdict"]) == (len(faults), "undecided")
    causes = ["HTTP 429", "HTTP 500", "HTTP 502", "no reply within 2 s", "connection lost", "not a chat completion"]
    causes += ["empty answer", "too long", "cut off" if kind == "generation" else "not an option"]
    report = lab("scorecard", "g", "--format", "md").out
    assert [cause for cause in causes if cause not in report] == []

    endpoint.requests.clear()
    endpoint.script = lambda body: right(kind)
    figure, card = entry(lab, kind)
    assert sorted(map(row_of, endpoint.requests)) == sorted(LOST)
    assert (figure["unscored"], card["verdict"]) == (len(LASTING), "undecided")


@each_kind
@pytest.mark.parametrize(
    ("fault", "remedy"),
    [
        (lambda kind: error(401, "Incorrect key: sk-secret"), "Check the key in KEY"),
        (lambda kind: right(kind) | {"model": "other.gguf"}, "answers with 'other.gguf'"),
    ],
    ids=["wrong key", "another model"],
)
def test_what_no_retry_mends_fails_the_job_at_once_and_stores_nothing(lab, endpoint, monkeypatch, kind, fault, remedy):
    monkeypatch.setenv("KEY", "sk-secret")
    declare(lab, endpoint, kind, range(30), 'concurrency = 2\nkey_env = "KEY"')
    endpoint.script = lambda body: fault(kind)
    assert remedy in lab("gate", "g", status=4).err
    assert len(endpoint.requests) <= 4 and b"sk-secret" not in lab.stored_bytes()

    endpoint.requests.clear()
    endpoint.script = lambda body: right(kind) | {"model": "hosted"}
    figure, _ = entry(lab, kind)
    assert (figure["value"], figure["unscored"], len(endpoint.requests)) == (1, 0, 30)
