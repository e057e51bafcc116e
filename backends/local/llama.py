"""The `llama-cpp` backend: a GGUF model in this process, through llama-cpp-python."""

import io
import os
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import redirect_stderr
from dataclasses import replace
from itertools import islice
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import llama_cpp
import psutil
from llama_cpp.llama_chat_format import Jinja2ChatFormatter

from gatelab.backends.local.prompting import Prompter
from gatelab.backends.machine.cards import CPU, own_card
from gatelab.backends.machine.facts import context_for, facts_of
from gatelab.backends.protocol import Backend, Decoding, Frame, Request, Sink, TimedSink, Timing
from gatelab.backends.replies import TOO_LONG
from gatelab.backends.servers.diagnosis import failure
from gatelab.backends.thinking import with_reasons, with_second_tries
from gatelab.store.errors import LabError, suggest
from gatelab.store.lab.models import LlamaCppModel
from gatelab.store.records import Reply


class _Tokenizer:
    """A GGUF file's vocabulary and template, as `Prompter` expects those of transformers."""

    def __init__(self, llama: llama_cpp.Llama) -> None:
        self._llama = llama
        self.vocabulary = vocabulary = llama_cpp.llama_model_get_vocab(llama.model)
        assert vocabulary
        self.added_tokens_decoder = {
            token: SimpleNamespace(content=self.decode([token]), special=True)
            for token in range(llama.n_vocab())
            if llama_cpp.llama_vocab_is_control(vocabulary, token) and self.decode([token])
        }
        self.eos_token_id = llama.token_eos()
        self.chat_template = llama.metadata.get("tokenizer.chat_template")
        ends = [self.decode([token]) if token >= 0 else "" for token in (llama.token_eos(), llama.token_bos())]
        self._formatter = Jinja2ChatFormatter(self.chat_template or "", ends[0], ends[1])

    def apply_chat_template(self, messages: Any, tokenize: bool, add_generation_prompt: bool, **switches: Any) -> str:
        return str(self._formatter(messages=messages, **switches).prompt)

    def __call__(self, texts: list[str], add_special_tokens: bool, verbose: bool) -> dict[str, list[list[int]]]:
        return {"input_ids": [self._llama.tokenize(text.encode(), add_special_tokens, special=True) for text in texts]}

    def decode(self, tokens: list[int]) -> str:
        return str(self._llama.detokenize(tokens, special=True).decode(errors="replace"))

    def ends(self, token: int) -> bool:
        assert self.vocabulary
        return bool(llama_cpp.llama_vocab_is_eog(self.vocabulary, token))


class LlamaCppBackend(Backend):
    context: int

    def __init__(self, file: Path, spec: LlamaCppModel) -> None:
        settings: dict[str, Any] = spec.settings
        known = llama_cpp.Llama.__init__.__code__.co_varnames
        for name in settings.keys() - set(known):  # it would ignore them
            raise LabError(f"llama-cpp-python has no setting {name!r}. {suggest(name, known)}")
        cores = min(psutil.cpu_count(logical=False) or 1, len(os.sched_getaffinity(0)))
        layers = 0 if own_card().id == CPU else -1
        context = context_for(spec.context, facts_of(file))
        defaults = {"n_ctx": context, "n_gpu_layers": layers, "n_threads": cores, "n_threads_batch": cores}
        said = io.StringIO()
        try:
            with redirect_stderr(said):
                self._llama = llama_cpp.Llama(
                    str(file), **{"verbose": False, "flash_attn": True, **defaults, **settings}
                )
        except ValueError as error:
            raise failure("llama-cpp-python could not load the model", f"{said.getvalue()}\n{error}") from None
        finally:
            sys.stderr.write(said.getvalue())
        self.context, self.runtime = self._llama.n_ctx(), f"llama-cpp-python {llama_cpp.__version__}"
        self._tokenizer = _Tokenizer(self._llama)
        self._prompter = Prompter(self._tokenizer, encoder_decoder=False, thinking=spec.thinking)
        on_gpu = layers and llama_cpp.llama_supports_gpu_offload()
        print(f"Loaded {file} on the {'GPU' if on_gpu else 'CPU'}, with {self.runtime}.", flush=True)

    def _tokenised(self, requests: Sequence[Request]) -> Iterator[tuple[int, str, list[int]]]:
        """In the order of their text, since each prompt reuses what it shares with the one before."""
        for rendered, index in sorted((self._prompter.render(request), n) for n, request in enumerate(requests)):
            yield index, rendered, self._prompter.tokenize([rendered])[0]

    def _logits(self, tokens: list[int], wanted: list[int]) -> list[float]:
        # `generate` is what knows how far each kind of model can roll its cache back.
        next(self._llama.generate(tokens, temp=0))
        logits = llama_cpp.llama_get_logits_ith(self._llama.ctx, -1)
        return [logits[token] for token in wanted]

    def choose(self, requests: Sequence[Request], sink: Sink) -> None:
        with_reasons(self._generate, self._choose, requests, sink)

    def _choose(self, requests: Sequence[Request], sink: Sink) -> None:
        timed = TimedSink(sink)
        for index, rendered, whole in self._tokenised(requests):
            tokens, paths = self._prompter.with_options(rendered, whole, requests[index].frame.names)
            if not (reply := paths.refusal(len(tokens), self.context)):
                logits = {path: self._logits([*tokens, *path], fork) for path, fork in sorted(paths.forks.items())}
                reply = Reply.likeliest(paths.probabilities(logits), tokens_in=len(tokens))
            timed([(index, reply)])

    def generate(self, requests: Sequence[Request], sink: Sink) -> None:
        with_second_tries(self._generate, requests, sink, self.context)

    def _stream(self, prompt: list[int], decoding: Decoding) -> Iterator[int]:
        self._llama.set_seed(decoding.seed)
        tokens = self._llama.generate(prompt, temp=decoding.temperature, top_p=decoding.top_p, top_k=0, min_p=0)
        return islice(tokens, min(decoding.max_tokens, self.context - len(prompt)))

    def _generate(self, requests: Sequence[Request], sink: Sink) -> None:
        timed = TimedSink(sink)
        for index, rendered, prompt in self._tokenised(requests):
            if len(prompt) >= self.context:
                timed([(index, Reply(cause=TOO_LONG))])
                continue
            written, ended = [], False
            for token in self._stream(prompt, requests[index].frame.decoding):
                if ended := self._tokenizer.ends(token):
                    break
                written.append(token)
            reply = self._prompter.reply(rendered, self._tokenizer.decode(written), cut_off=not ended)
            timed([(index, replace(reply, tokens_in=len(prompt), tokens_out=len(written)))])

    def time(self, prompts: Sequence[str], tokens: int) -> list[Timing]:
        started, timings = time.perf_counter(), []
        for _, _, prompt in self._tokenised([Request(Frame(), prompt) for prompt in prompts]):
            self._llama.reset()
            moments = [time.perf_counter() - started for _ in self._stream(prompt, Decoding(max_tokens=tokens))]
            timings.append(Timing(moments[0], moments[-1], len(moments), len(prompt)))
        return timings

    def close(self) -> None:
        self._llama.close()
