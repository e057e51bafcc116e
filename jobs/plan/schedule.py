"""Groups what is missing into jobs: one for each model, unless it is needed again after something else."""

from dataclasses import dataclass, field
from functools import cache

from gatelab.backends.models import Endpoint
from gatelab.backends.protocol import Request
from gatelab.jobs.plan.book import JUDGE, Book, Need, Work
from gatelab.store.lab.gates import Bench

_CHARACTERS_PER_TOKEN = 4
_TOKENS_PER_CHOICE = 10


@dataclass(eq=False)
class PlannedJob:
    subject: str
    work: Work
    requests: dict[str, Request] = field(default_factory=dict)
    benches: dict[str, Bench] = field(default_factory=dict)
    after: list[PlannedJob] = field(default_factory=list)

    @property
    def calls(self) -> int:
        return len(self.requests)

    @property
    def endpoint(self) -> Endpoint | None:
        return self.work.model if isinstance(self.work.model, Endpoint) else None

    def estimated_cost(self) -> float | None:
        """A generated answer is taken to use all of its max_tokens. None if an endpoint has no price."""
        if not self.endpoint:
            return 0.0
        requests = self.requests.values()
        characters = sum(len(message["content"]) for request in requests for message in request.messages())
        written = sum(_TOKENS_PER_CHOICE if frame.options else frame.decoding.max_tokens for frame, _ in requests)
        price = self.endpoint.spec.price
        read = characters // _CHARACTERS_PER_TOKEN
        for bench in self.benches.values():
            rounds = bench.warmup + bench.repeats
            read += rounds * bench.prompt_tokens
            written += rounds * bench.tokens * sum(bench.sweep(self.endpoint.spec.concurrency))
        return price.of(read, written) if price else None


def plan_jobs(book: Book) -> list[PlannedJob]:
    """Return the jobs, each after those that it needs."""

    awaited = {parent for need in book.missing for parent in need.after}

    @cache
    def depth(need: Need) -> int:
        # A judge that nothing waits for goes last, so that it is loaded once for all candidates.
        if book.missing[need].kind == JUDGE and need not in awaited:
            return len(book.missing)
        return max((depth(parent) + 1 for parent in need.after), default=0)

    jobs: dict[tuple[str, int], PlannedJob] = {}
    job_for: dict[Need, PlannedJob] = {}
    for need in sorted(book.missing, key=depth):
        work = book.missing[need]
        job = jobs.setdefault((need.subject, depth(need)), PlannedJob(need.subject, work))
        job.requests |= work.requests
        job.benches |= work.benches
        parents = {job_for[parent] for parent in need.after} | set(job.after)
        job.after = [other for other in jobs.values() if other in parents]
        job_for[need] = job
    return list(jobs.values())
