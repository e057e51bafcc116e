"""A model's result on a bench, as it is reported."""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from statistics import median

from pydantic import TypeAdapter

from gatelab.backends.machine.memory import GB
from gatelab.backends.measurement import Measurement
from gatelab.backends.models import Model
from gatelab.jobs.plan.book import Book
from gatelab.store.lab.gates import Bench

# Further off, something stands between the server and the clock.
_CLOCKS_AGREE = 0.05


@dataclass
class Spread:
    """Over the repeats: the median, the least and the greatest."""

    median: float
    low: float
    high: float
    n: int

    @classmethod
    def of(cls, figures: list[float]) -> Spread | None:
        return cls(median(figures), min(figures), max(figures), len(figures)) if figures else None


@dataclass
class ModelReport:
    decode_tok_s: Spread | None
    ttft_s: Spread | None
    prefill_tok_s: Spread | None
    throughput_tok_s: Spread | None
    """At the best number of streams."""
    sweep: dict[int, Spread | None]
    server_decode_tok_s: Spread | None
    memory_gb: float | None
    disk_gb: float | None
    ceiling_tok_s: float | None
    tokens: int
    prompt_tokens: int | None
    format: str | None
    runtime: str
    card: str | None
    date: str
    notes: list[str] = field(default_factory=list)


@dataclass
class BenchReport:
    name: str
    tokens: int
    repeats: int
    warmup: int
    models: dict[str, ModelReport]


class Timed:
    """One model on one bench."""

    def __init__(self, book: Book, model: Model, bench: Bench, machine: str) -> None:
        self.model, self._bench = model, bench
        self._stored, self.waits = book.measure(model, bench, machine)

    @cached_property
    def _found(self) -> Measurement:
        return TypeAdapter(Measurement).validate_json(self._stored.reply.text or "") if self._stored else Measurement()

    @cached_property
    def figures(self) -> dict[str, list[float]]:
        """By metric. It is empty where nothing was measured."""
        found = self._found
        return {
            "decode_tok_s": found.decode_tok_s,
            "ttft_s": found.ttft_s,
            "prefill_tok_s": found.prefill_tok_s,
            "throughput_tok_s": max(found.throughput_tok_s.values(), key=median, default=[]),
            "memory_gb": [found.memory_bytes / GB] if found.memory_bytes else [],
            "disk_gb": [found.disk_bytes / GB] if found.disk_bytes else [],
        }

    def report(self) -> ModelReport | None:
        if not self._stored:
            return None
        found, figures = self._found, self.figures
        bandwidth = self._bench.bandwidth or found.bandwidth
        return ModelReport(
            Spread.of(found.decode_tok_s),
            Spread.of(found.ttft_s),
            Spread.of(found.prefill_tok_s),
            Spread.of(figures["throughput_tok_s"]),
            sweep={streams: Spread.of(rates) for streams, rates in found.throughput_tok_s.items()},
            server_decode_tok_s=Spread.of(found.own_decode_tok_s),
            memory_gb=next(iter(figures["memory_gb"]), None),
            disk_gb=next(iter(figures["disk_gb"]), None),
            ceiling_tok_s=bandwidth * 1e9 / found.bytes_per_token if bandwidth and found.bytes_per_token else None,
            tokens=min(found.tokens),
            prompt_tokens=round(median(found.prompt_tokens)) if found.prompt_tokens else None,
            format=found.format,
            runtime=found.runtime,
            card=found.card,
            date=datetime.fromtimestamp(self._stored.at, UTC).date().isoformat(),
            notes=self._notes(),
        )

    def _notes(self) -> list[str]:
        found, notes = self._found, []
        if min(found.tokens) + found.hidden_tokens < self._bench.tokens:
            notes.append(f"it stopped after as few as {min(found.tokens)} of the {self._bench.tokens} tokens")
        if found.hidden_tokens:
            notes.append(
                f"up to {found.hidden_tokens} reasoning tokens were not streamed. They count in throughput and in the "
                "time to the first token, and not in decode speed"
            )
        if found.prompt_tokens and found.cached_tokens > min(found.prompt_tokens) / 10:
            notes.append(f"up to {found.cached_tokens} prompt tokens were cached, and do not count in prefill")
        if max(found.throughput_tok_s) > found.streams and found.card:
            notes.append(f"it runs {found.streams} streams at once, so further ones waited their turn")
        if found.own_decode_tok_s:
            ours, theirs = median(found.decode_tok_s), median(found.own_decode_tok_s)
            if abs(ours / theirs - 1) > _CLOCKS_AGREE:
                notes.append(f"by the server's own clock it decodes {theirs:.1f} tok/s")
        if found.runtime.startswith("vllm"):
            notes.append("its memory includes the cache that vLLM sets aside, whatever the size of the model")
        return notes


def bench_report(name: str, bench: Bench, timed: dict[str, Timed]) -> BenchReport:
    reports = {model: report for model, each in timed.items() if (report := each.report())}
    return BenchReport(name, bench.tokens, bench.repeats, bench.warmup, reports)
