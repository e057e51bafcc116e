"""Times a loaded model: one stream, a long prompt, and many streams at once."""

import random
import secrets
from collections.abc import Callable

from gatelab.backends.machine.cards import own_card, usable_cards
from gatelab.backends.machine.facts import Facts
from gatelab.backends.machine.memory import bandwidth_of, held_on_gpu, resident
from gatelab.backends.measurement import Measurement
from gatelab.backends.protocol import Backend, Progress, Timing
from gatelab.store.errors import LabError, WorkError
from gatelab.store.lab.gates import Bench

_PROMPT_ROOM = 128
_TOKENS_PER_SENTENCE = 17
_PREFILL_TOKENS = 2
# Natural text, since random tokens mislead speculative decoding and the routing of experts.
_TOPICS = ("bread", "lighthouses", "the bicycle", "maps", "paper", "clocks", "bridges", "tea", "glass", "railways")
_SUBJECTS = ("The harbour master", "A young engineer", "Our oldest neighbour", "The night baker", "A passing trader")
_DEEDS = ("wrote a long letter about", "made careful notes on", "spoke for an hour about", "began a small book on")
_TIMES = ("before the winter storms came", "while the town was asleep", "on the first warm day of spring")


def _opening() -> str:
    """A cache matches prompts from their start."""
    return f"Request {secrets.randbelow(10**9)}."


def _essay(number: int, tokens: int) -> str:
    topic = _TOPICS[number % len(_TOPICS)]
    return f"{_opening()} Write a detailed history of {topic}, at least {2 * tokens} words long. Do not stop early."


def _long_prompt(number: int, tokens: int) -> str:
    pick = random.Random(number).choice
    sentences = [
        f"{pick(_SUBJECTS)} {pick(_DEEDS)} {pick(_TOPICS)} {pick(_TIMES)}."
        for _ in range(max(tokens // _TOKENS_PER_SENTENCE, 1))
    ]
    return " ".join([_opening(), *sentences, "Summarise this."])


def measure(backend: Backend, name: str, bench: Bench, facts: Facts | None, progress: Progress) -> Measurement:
    if backend.context and (needed := max(bench.tokens, bench.prompt_tokens) + _PROMPT_ROOM) > backend.context:
        raise LabError(
            f"The bench needs a context of {needed} tokens, and {name} has {backend.context}. "
            "Lower `tokens` and `prompt_tokens`, or raise the model's `context`."
        )
    sweep = bench.sweep(backend.streams)
    found = Measurement(streams=backend.streams, runtime=backend.runtime)
    total, done = (len(sweep) + bool(bench.prompt_tokens)) * (bench.warmup + bench.repeats), 0

    def rounds(title: str, prompt: Callable[[int], str], streams: int, tokens: int) -> list[list[Timing]]:
        nonlocal done
        kept: list[list[Timing]] = []
        for number in range(bench.warmup + bench.repeats):
            rate = kept and tokens == bench.tokens and kept[-1][0].decode_rate
            note = "warming up" if number < bench.warmup else f"{rate:.1f} tok/s a stream" if rate else "measuring"
            progress(done, total, f"{title}: {note}")
            timings = backend.time([prompt(number + stream) for stream in range(streams)], tokens)
            kept += [timings] if number >= bench.warmup else []
            done += 1
        _note_memory(found, backend)
        return kept

    for level in sweep:
        title = "decode" if level == 1 else f"{level} streams"
        timed = rounds(title, lambda n: _essay(n, bench.tokens), level, bench.tokens)
        found.throughput_tok_s[level] = [_throughput(timings) for timings in timed]
        if level == 1:
            _note_decoding(found, name, [timings[0] for timings in timed])
    if bench.prompt_tokens:
        for (timing,) in rounds("prefill", lambda n: _long_prompt(n, bench.prompt_tokens), 1, _PREFILL_TOKENS):
            found.prefill_tok_s.append((timing.prompt_tokens - timing.cached_tokens) / timing.first_token)
            found.prompt_tokens.append(timing.prompt_tokens)
            found.cached_tokens = max(found.cached_tokens, timing.cached_tokens)
    if facts:
        found.disk_bytes, found.bytes_per_token = facts.disk_bytes or None, facts.bytes_per_token
        found.format, found.card = facts.quantisation, own_card().name if found.on_gpu else "CPU"
        one_gpu = found.on_gpu and len(usable_cards(own_torch=False)) == 1
        found.bandwidth = bandwidth_of(own_card()) if one_gpu else None
    return found


def _throughput(timings: list[Timing]) -> float:
    return sum(timing.tokens + timing.hidden_tokens for timing in timings) / max(t.last_token for t in timings)


def _note_decoding(found: Measurement, name: str, timings: list[Timing]) -> None:
    for timing in timings:
        if not timing.decode_rate:
            raise WorkError(
                f"{name} cannot be timed: its answer came in one piece, with {timing.tokens} tokens shown and "
                f"{timing.hidden_tokens} of hidden reasoning. Raise `tokens`, or turn off what holds its stream back."
            )
        found.decode_tok_s.append(timing.decode_rate)
        found.ttft_s.append(timing.first_token)
        found.tokens.append(timing.tokens)
        found.own_decode_tok_s += filter(None, [timing.own_decode_rate])
        found.hidden_tokens = max(found.hidden_tokens, timing.hidden_tokens)


def _note_memory(found: Measurement, backend: Backend) -> None:
    if pids := backend.pids():
        on_gpu = sum(held_on_gpu(card, pids) for card in usable_cards(own_torch=False))
        found.on_gpu = bool(on_gpu)
        found.memory_bytes = max(found.memory_bytes or 0, on_gpu or resident(pids))
