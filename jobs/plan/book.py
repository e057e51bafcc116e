"""Looks answers up, and notes what is missing.

There is no separate description of the work. Planning runs the same code as scoring, and what that code could
not find is the plan; a job runs it again, and asks for what is missing from its own model.
"""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from sqlite_utils import Database

from gatelab.backends.models import Endpoint, Model
from gatelab.backends.protocol import Request
from gatelab.store.db.answers import Stored, last_answer_id, latest_replies
from gatelab.store.db.runs import Window

PENDING = "not asked yet"


class Need(NamedTuple):
    step: Literal["ask", "train"]
    subject: str
    after: "Waits"
    """What must be done before this can be known exactly."""


Waits = frozenset[Need]
NOTHING: Waits = frozenset()


class Call(NamedTuple):
    model: Model
    stored: Stored

    @property
    def cost(self) -> float | None:
        if not isinstance(self.model, Endpoint):
            return 0.0
        reply, price = self.stored.reply, self.model.spec.price
        return price.of(reply.tokens_in, reply.tokens_out) if price and reply.tokens_in else None


class Answer(NamedTuple):
    """A candidate's answer to one row. With a cause it is unscored; with neither value nor cause, it abstained."""

    value: str | None = None
    probabilities: dict[str, float] | None = None
    cause: str | None = None
    waits: Waits = NOTHING
    calls: tuple[Call, ...] = ()
    handed_on: bool = False

    @classmethod
    def pending(cls, waits: Waits) -> "Answer":
        return cls(cause=PENDING, waits=waits)


def waits_of(answers: Iterable[Answer]) -> Waits:
    return NOTHING.union(*{answer.waits for answer in answers})


@dataclass
class Work:
    kind: str
    name: str
    needs_card: bool
    model: Model | None = None
    """None for a training, and for a model that is not trained yet."""
    requests: dict[str, Request] = field(default_factory=dict)


def request_key(model_key: str, request: Request) -> str:
    return hashlib.sha256(f"{model_key}{request.frame.key}{request.text}".encode()).hexdigest()[:32]


class Book:
    def __init__(self, db: Database, window: Window) -> None:
        self.db = db
        self.window = window
        self.upto = last_answer_id(db) if window.upto is None else window.upto
        self.missing: dict[Need, Work] = {}
        self._after = NOTHING
        self._kind = "ask"

    @contextmanager
    def context(self, after: Waits, kind: str) -> Iterator[None]:
        outer, (self._after, self._kind) = (self._after, self._kind), (after, kind)
        try:
            yield
        finally:
            self._after, self._kind = outer

    def later(self, waits: Waits) -> AbstractContextManager[None]:
        """Within this, requests are only a forecast: which are really needed depends on `waits`."""
        return self.context(self._after | waits, self._kind)

    def ask(self, model: Model, requests: Sequence[Request], subject: str | None = None) -> list[Answer]:
        keys = [request_key(model.key, request) for request in requests]
        found = latest_replies(self.db, keys, self.upto)
        need = Need("ask", subject or model.key, self._after)
        pending = Answer.pending(frozenset([need]))
        refresh = self.window.fresh and isinstance(model, Endpoint)
        answers, missing = [], {}
        for key, request in zip(keys, requests, strict=True):
            stored = found.get(key)
            if stored is None or (stored.id <= self.window.since and (refresh or stored.reply.transient)):
                missing[key] = request
                answers.append(pending)
            else:
                reply = stored.reply
                scored = (None, None) if reply.cause else (reply.text, reply.probabilities)
                answers.append(Answer(*scored, reply.cause, NOTHING, (Call(model, stored),)))
        if missing:
            self.missing.setdefault(need, Work(self._kind, model.name, model.needs_card, model)).requests |= missing
        return answers

    def expect(self, subject: str, name: str, needs_card: bool, waits: Waits, model: Model | None = None) -> Need:
        """Note that a model will have to be asked, though its requests are not known yet."""
        need = Need("ask", subject, self._after | waits)
        self.missing.setdefault(need, Work(self._kind, name, needs_card, model))
        return need

    def train(self, name: str, needs_card: bool, waits: Waits) -> Waits:
        need = Need("train", f"train {name}", waits)
        self.missing.setdefault(need, Work("train", name, needs_card))
        return frozenset([need])
