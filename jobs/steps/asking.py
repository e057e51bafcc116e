"""A job's work on one model: load it once, bench it, and ask for the missing answers."""

from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import closing, nullcontext
from functools import partial

from pydantic_core import to_json
from sqlite_utils import Database

from gatelab.backends.models import Model, OnThisMachine, Server
from gatelab.backends.protocol import Allowance, Backend, Request
from gatelab.jobs.plan.book import Work, runtime_key
from gatelab.jobs.scoring.suites import STOPPED
from gatelab.jobs.serving.sharing import Room, keeping_quiet
from gatelab.jobs.steps.progress import JobProgress
from gatelab.store.db.answers import store_reply
from gatelab.store.db.connection import remember
from gatelab.store.records import Reply

Rounds = Callable[[int], Iterable[dict[str, Request]]]
"""Takes how many requests the model runs side by side. Each round is worked out once the one before is stored."""


def work_on_model(
    db: Database, work: Work, rounds: Rounds, room: Room, allowance: Allowance | None, progress: JobProgress
) -> None:
    model = work.model
    assert model
    if work.requests:
        print(f"Asking {work.name}. Answers missing: {len(work.requests)}.")
    borrowed = room.borrow(model.setup) if isinstance(model, Server) else None
    if model.needs_card and not borrowed:
        room.clear(model.gpus)
    progress(0, len(work.requests), "loading")
    with closing(model.open(borrowed) if isinstance(model, Server) else model.open()) as backend:
        print(f"{work.name} is ready.", flush=True)
        backend.allowance = allowance
        if backend.runtime:
            remember(db, runtime_key(model), lambda: backend.runtime)
        # Benches first, while nothing else has warmed or filled the model.
        shared = isinstance(model, Server) and borrowed and work.benches and keeping_quiet(model.spec.timeout, progress)
        with shared or nullcontext():
            _bench(db, work, model, backend, progress)
        if work.requests:
            _ask(db, rounds(backend.streams), len(work.requests), backend, progress)


def _bench(db: Database, work: Work, model: Model, backend: Backend, progress: JobProgress) -> None:
    for key, bench in work.benches.items():
        from gatelab.backends.bench import measure
        from gatelab.backends.machine.facts import facts_of

        print(f"Benching {work.name}.")
        facts = facts_of(model.weights.fetch()) if isinstance(model, OnThisMachine) else None
        found = measure(backend, model.name, bench, facts, progress)
        store_reply(db, key, Reply(to_json(found).decode()))
        progress(1, 1, "", kept=True)


def _ask(
    db: Database, rounds: Iterable[dict[str, Request]], total: int, backend: Backend, progress: JobProgress
) -> None:
    causes = Counter[str | None]()
    progress(0, total, "")

    def keep(keys: list[str], index: int, reply: Reply) -> None:
        store_reply(db, keys[index], reply)
        causes[reply.cause] += 1
        progress(done := causes.total(), max(done, total), "", kept=True)

    for requests in rounds:
        backend.ask(list(requests.values()), partial(keep, list(requests)))
    print(f"Answers stored: {causes.total()}.")
    if causes.total() < total:
        print(f"{total - causes.total()} {STOPPED}.")
        progress(causes.total(), causes.total(), "")
    for cause, count in causes.items():
        if cause:
            print(f"{count} unscored: {cause}")
