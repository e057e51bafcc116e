"""Reasoning: a second try for a model that spends its whole budget on it, and reasons before a choice."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from gatelab.backends.protocol import NAME_ONE, Frame, ReasonedFrame, Request, Sink
from gatelab.backends.replies import SPENT_ON_REASONING
from gatelab.store.records import Reply

_GROWTH = 4
_LEAST_BUDGET = 2048
_GIVE_REASONS = "First give your reasons, in two or three sentences."
_REASONED_AT_ONCE = 64
Asking = Callable[[Sequence[Request], Sink], None]


def second_try(request: Request, reply: Reply, context: int | None) -> Request | None:
    """Return the request to ask next, if the reply calls for one and the context has room."""
    if reply.cause != SPENT_ON_REASONING:
        return None
    before = request.frame.decoding
    budget = max(_GROWTH * before.max_tokens, _LEAST_BUDGET)
    if context:
        budget = min(budget, context - reply.tokens_in)
    if budget <= before.max_tokens:
        return None
    return Request(replace(request.frame, decoding=replace(before, max_tokens=budget)), request.text)


def of_both(first: Reply, second: Reply) -> Reply:
    """Both were paid for and waited for. A second try that was refused leaves the first one's cause."""
    outcome = second if second.text is not None or second.transient else first
    return replace(
        outcome,
        tokens_in=first.tokens_in + second.tokens_in,
        tokens_out=first.tokens_out + second.tokens_out,
        seconds=(first.seconds or 0) + (second.seconds or 0),
    )


def with_second_tries(generate: Asking, requests: Sequence[Request], sink: Sink, context: int | None) -> None:
    """For a backend that works in batches, so that the second tries form batches too."""
    held: list[tuple[int, Request, Reply]] = []

    def take(index: int, reply: Reply) -> None:
        if again := second_try(requests[index], reply, context):
            held.append((index, again, reply))
        else:
            sink(index, reply)

    generate(requests, take)
    generate([again for _, again, _ in held], lambda at, reply: sink(held[at][0], of_both(held[at][2], reply)))


def with_reasons(generate: Asking, choose: Asking, requests: Sequence[Request], sink: Sink) -> None:
    """For a model in process: it writes its reasons, and then chooses with those before it.

    So the verdict is read off its probabilities, and never out of a text that an answer could have shaped.
    """
    plain = [index for index, request in enumerate(requests) if not isinstance(request.frame, ReasonedFrame)]
    choose([requests[index] for index in plain], lambda at, reply: sink(plain[at], reply))
    reasoned = sorted(set(range(len(requests))).difference(plain))
    for start in range(0, len(reasoned), _REASONED_AT_ONCE):
        _reason_then_choose(generate, choose, requests, reasoned[start : start + _REASONED_AT_ONCE], sink)


def _reason_then_choose(
    generate: Asking, choose: Asking, requests: Sequence[Request], indices: list[int], sink: Sink
) -> None:
    frames, reasons = [requests[index].frame for index in indices], dict[int, Reply]()
    asked = [f"{requests[index].text}\n\n{_GIVE_REASONS}" for index in indices]
    writing = [
        Request(Frame((), f.system, f.examples, f.decoding), text) for f, text in zip(frames, asked, strict=True)
    ]
    generate(writing, reasons.__setitem__)
    said = [reasons[at].text or reasons[at].reasoning or "" for at in range(len(indices))]
    choosing = [
        Request(Frame(frame.options, frame.system, (*frame.examples, (text, given)), frame.decoding), NAME_ONE)
        for frame, text, given in zip(frames, asked, said, strict=True)
    ]

    def take(at: int, reply: Reply) -> None:
        both = of_both(reasons[at], replace(reply, text=reply.text or ""))
        sink(indices[at], replace(both, reasoning=said[at] or None))

    choose(choosing, take)
