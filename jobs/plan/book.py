"""Looks answers up, and notes what is missing.

There is no separate description of the work. Planning runs the same code as scoring, and what that code could
not find is the plan; a job runs it again, and asks for what is missing from its own model.
"""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import NamedTuple

from sqlite_utils import Database

from gatelab.backends.conversion.plan import Conversion
from gatelab.backends.machine.weights import Weights
from gatelab.backends.models import Endpoint, Model, OnThisMachine, Retriever
from gatelab.backends.protocol import Progress, Request
from gatelab.store.content import digest
from gatelab.store.db.answers import Stored, last_answer_id, latest_replies
from gatelab.store.db.runs import Window
from gatelab.store.lab.gates import Bench
from gatelab.store.records import Reply

PENDING = "not asked yet"
JUDGE = "judge"


class Need(NamedTuple):
    subject: str
    after: Waits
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
    def pending(cls, waits: Waits) -> Answer:
        return cls(cause=PENDING, waits=waits)

    @property
    def written(self) -> str:
        """Its text, even if that was cut off."""
        return self.value or (self.cause and self.calls and self.calls[-1].stored.reply.text) or ""

    @property
    def reasoning(self) -> str:
        return (self.calls[-1].stored.reply.reasoning or "") if self.calls else ""

    @property
    def evidence(self) -> str:
        """The passages that were retrieved for it."""
        return "\n\n".join(call.stored.reply.text or "" for call in self.calls if isinstance(call.model, Retriever))


def waits_of(answers: Iterable[Answer]) -> Waits:
    return NOTHING.union(*{answer.waits for answer in answers})


@dataclass
class Work:
    kind: str
    name: str
    needs_card: bool
    model: Model | None = None
    """None for a training, a conversion or a refresh, and for a model that is not trained yet."""
    requests: dict[str, Request] = field(default_factory=dict)
    benches: dict[str, Bench] = field(default_factory=dict)
    conversion: Conversion | None = None
    reads: Sequence[Weights] = ()
    uses_torch: bool = True
    secrets: Sequence[str] = ()
    task: Callable[[Progress], None] | None = None
    """A training or a refresh."""


def runtime_key(model: Model) -> str:
    """Names the memo of which version or image gave a model's answers."""
    return digest("runtime", model.key)


def request_key(model_key: str, request: Request) -> str:
    return hashlib.sha256(f"{model_key}{request.frame.key}{request.text}".encode()).hexdigest()[:32]


class Book:
    def __init__(self, db: Database, window: Window, first_rows: int | None = None) -> None:
        """With `first_rows`, only so many are noted of the requests that each question lacks."""
        self.db = db
        self.window = window
        self.upto = last_answer_id(db) if window.upto is None else window.upto
        self.missing: dict[Need, Work] = {}
        self._wanted = self.missing
        self._first_rows = first_rows
        self._lasting: set[int] = set()
        self._awaited: dict[str, Waits] = {}
        self._noted: list[Call] | None = None
        self._after = NOTHING
        self._kind = "ask"

    @contextmanager
    def context(self, after: Waits, kind: str) -> Iterator[None]:
        outer, (self._after, self._kind) = (self._after, self._kind), (after, kind)
        try:
            yield
        finally:
            self._after, self._kind = outer

    @contextmanager
    def wanting(self, wanted: bool) -> Iterator[None]:
        """What is missing and not wanted makes no job."""
        outer, self.missing = self.missing, self._wanted if wanted else {}
        try:
            yield
        finally:
            self.missing = outer

    @contextmanager
    def noting(self, calls: list[Call]) -> Iterator[None]:
        outer, self._noted = self._noted, calls
        try:
            yield
        finally:
            self._noted = outer

    def later(self, waits: Waits) -> AbstractContextManager[None]:
        """Within this, requests are only a forecast: which are really needed depends on `waits`."""
        return self.context(self._after | waits, self._kind)

    def judging(self, waits: Waits) -> AbstractContextManager[None]:
        return self.context(self._after | waits, JUDGE)

    def _look_up(self, keys: list[str]) -> dict[str, Stored]:
        found, since = latest_replies(self.db, keys, self.upto), self.window.since
        if self.upto > since:
            self._lasting.update(each.id for each in found.values() if each.id > since and not each.reply.transient)
        return found

    @property
    def holds_for_a_rerun(self) -> bool:
        """It does not if a request was lost, or if something else was stored meanwhile, such as a person's ruling."""
        return not self.missing and len(self._lasting) == self.upto - self.window.since

    def ask(self, model: Model, requests: Sequence[Request], subject: str | None = None) -> list[Answer]:
        keys = [request_key(model.key, request) for request in requests]
        found = self._look_up(keys)
        refresh = self.window.fresh and isinstance(model, Endpoint)
        answers: list[Answer | None] = []
        missing = {}
        for key, request in zip(keys, requests, strict=True):
            stored = found.get(key)
            if stored is None or (stored.id <= self.window.since and (refresh or stored.reply.transient)):
                missing[key] = request
                answers.append(None)
            else:
                reply = stored.reply
                scored = (None, None) if reply.cause else (reply.text, reply.probabilities)
                answers.append(Answer(*scored, reply.cause, NOTHING, (Call(model, stored),)))
        if self._noted is not None:
            self._noted += [call for answer in answers if answer for call in answer.calls]
        pending = Answer()
        if missing:
            need = self.expect_of(model, NOTHING, subject)
            work, pending = self.missing[need], Answer.pending(frozenset([need]))
            work.requests.update(islice(missing.items(), self._first_rows))
            work.kind = self._kind if work.kind == "bench" else work.kind
        return [pending if answer is None else answer for answer in answers]

    def measure(self, model: Model, bench: Bench, machine: str) -> tuple[Stored | None, Waits]:
        """A bench's result is stored as one more answer, so a run pins it like any other."""
        key = digest("bench", model.setup, bench.method, machine)
        stored = self._look_up([key]).get(key)
        if stored and not (self.window.fresh and stored.id <= self.window.since):
            return stored, NOTHING
        with self.context(NOTHING, "bench"):
            need = self.expect_of(model, NOTHING)
        self.missing[need].benches[key] = bench
        return None, frozenset([need])

    def convert(self, model: Model) -> Waits:
        """Return what the model's weights wait for. Once its answers are stored, nothing asks for those."""
        waits = NOTHING.union(*(self._awaited.get(name, NOTHING) for name in model.rests_on))
        for step in model.prepared.unmade if isinstance(model, OnThisMachine) else ():
            need = Need(f"convert {step.result.identity}", waits)
            reads = [step.source, *filter(None, [step.adapter])]
            name = f"{model.name} to {step.label}"
            self.missing.setdefault(need, Work("convert", name, True, conversion=step, reads=reads, uses_torch=False))
            waits = frozenset([need])
        return waits

    def expect_of(self, model: Model, waits: Waits, subject: str | None = None) -> Need:
        need = Need(subject or model.subject, self._after | waits | self.convert(model))
        self.missing.setdefault(need, _work_on(model, self._kind))
        return need

    def expect(self, subject: str, name: str, needs_card: bool, waits: Waits) -> Need:
        """Note that a model will have to be asked, though it is not trained yet."""
        need = Need(subject, self._after | waits)
        self.missing.setdefault(need, Work(self._kind, name, needs_card))
        return need

    def train(self, work: Work, waits: Waits, content: str = "") -> Waits:
        """Models that rest on this content wait for it."""
        need = Need(training_subject(content or work.name), waits)
        self.missing.setdefault(need, work)
        self._awaited[content] = frozenset([need])
        return frozenset([need])

    def refresh(self, key: str, retriever: Retriever, task: Callable[[Progress], None]) -> None:
        need = Need(f"refresh {key}", NOTHING)
        self.missing.setdefault(need, replace(_work_on(retriever, "refresh"), model=None, task=task))
        self._awaited[retriever.version] = frozenset([need])

    def done_in_this_run(self, key: str) -> Reply | None:
        """It is not noted as lasting, since what was done then may be due again."""
        stored = latest_replies(self.db, [key], self.upto).get(key)
        return stored.reply if stored and stored.id > self.window.since else None


def training_subject(name: str) -> str:
    return f"train {name}"


def _work_on(model: Model, kind: str) -> Work:
    return Work(
        kind, model.name, model.needs_card, model, reads=model.reads, uses_torch=model.uses_torch, secrets=model.secrets
    )
