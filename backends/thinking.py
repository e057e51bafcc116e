"""A model that spends its whole budget on reasoning gets one more try, with a larger one."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from gatelab.backends.protocol import Request, Sink
from gatelab.backends.replies import SPENT_ON_REASONING
from gatelab.store.records import Reply

_GROWTH = 4
_LEAST_BUDGET = 2048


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


def with_second_tries(
    generate: Callable[[Sequence[Request], Sink], None], requests: Sequence[Request], sink: Sink, context: int | None
) -> None:
    """For a backend that works in batches, so that the second tries form batches too."""
    held: list[tuple[int, Request, Reply]] = []

    def take(index: int, reply: Reply) -> None:
        if again := second_try(requests[index], reply, context):
            held.append((index, again, reply))
        else:
            sink(index, reply)

    generate(requests, take)
    generate([again for _, again, _ in held], lambda at, reply: sink(held[at][0], of_both(held[at][2], reply)))
