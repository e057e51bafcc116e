"""The `transformers` backend: a causal or encoder-decoder language model in this process."""

import time
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer, GenerationConfig

from gatelab.backends.local import scoring
from gatelab.backends.local.batching import Batching, Put
from gatelab.backends.local.loading import DEVICE, ON_GPU, load, padded
from gatelab.backends.local.packing import pack
from gatelab.backends.local.prefix import after_prefix, prefix_limit
from gatelab.backends.local.prompting import Prompter
from gatelab.backends.local.reach import sharing_limit
from gatelab.backends.local.thinning import write_thinning
from gatelab.backends.machine.weights import Weights
from gatelab.backends.protocol import Backend, Decoding, Frame, Request, Sink, TimedSink, Timing
from gatelab.backends.replies import TOO_LONG
from gatelab.backends.thinking import with_reasons, with_second_tries
from gatelab.store.errors import LabError
from gatelab.store.records import Reply

_TOKENISED_AT_ONCE = 2048
_STREAMS = 64 if ON_GPU else 16
# For models that state no limit, such as T5, whose memory grows with the square of the prompt.
_DEFAULT_CONTEXT = 4096


class TransformersBackend(Backend):
    context: int

    def __init__(self, weights: Weights, dtype: str, thinking: bool | None = None) -> None:
        config = load(AutoConfig, weights)
        self._encoder_decoder = bool(config.is_encoder_decoder)
        loader = AutoModelForSeq2SeqLM if self._encoder_decoder else AutoModelForCausalLM
        self.model, report = load(
            loader, weights, dtype=getattr(torch, dtype), device_map=DEVICE, output_loading_info=True
        )
        if report["missing_keys"]:  # transformers would fill them at random
            raise LabError(
                f"{weights.location} lacks weights that a language model needs, such as {min(report['missing_keys'])}. "
                "Name a chat or text-generation model."
            )
        # Not before a request: a bench comes first, and its memory and speed are those of the model as it is served.
        self._pack_once = cache(partial(pack, [self.model]))
        self._batching = Batching.for_model(self.model)
        self.tokenizer = load(AutoTokenizer, weights)
        self.prompter = Prompter(self.tokenizer, self._encoder_decoder, thinking)
        self.streams, self.runtime = _STREAMS, f"transformers {transformers.__version__} in {dtype}"
        self.context = getattr(config.get_text_config(), "max_position_embeddings", None) or _DEFAULT_CONTEXT
        # Only the checkpoint's special tokens carry over. Its sampling habits would differ between candidates.
        shipped = self.model.generation_config
        ends = shipped.eos_token_id if isinstance(shipped.eos_token_id, list) else [shipped.eos_token_id]
        self._ends = sorted({*ends, self.tokenizer.eos_token_id} - {None})
        self._pad = self._ends[0] if self.tokenizer.pad_token_id is None else self.tokenizer.pad_token_id
        self.model.generation_config = GenerationConfig(
            bos_token_id=shipped.bos_token_id,
            eos_token_id=self._ends,
            pad_token_id=self._pad,
            decoder_start_token_id=shipped.decoder_start_token_id,
        )
        print(f"Loaded {weights.location} on {DEVICE} in {dtype}.", flush=True)

    def _tokenised(self, requests: Sequence[Request]) -> Iterator[list[Put]]:
        order = sorted(range(len(requests)), key=lambda i: (requests[i].frame.system, requests[i].text))
        for start in range(0, len(order), _TOKENISED_AT_ONCE):
            indices = order[start : start + _TOKENISED_AT_ONCE]
            rendered = [self.prompter.render(requests[index]) for index in indices]
            frames = [requests[index].frame.key for index in indices]
            yield list(map(Put, indices, frames, rendered, self.prompter.tokenize(rendered)))

    def choose(self, requests: Sequence[Request], sink: Sink) -> None:
        with_reasons(self._generate, self._choose, requests, sink)

    @torch.inference_mode()
    def _choose(self, requests: Sequence[Request], sink: Sink) -> None:
        self._pack_once()
        timed = TimedSink(sink)
        for chunk in self._tokenised(requests):
            prompts = []
            for index, _, rendered, whole in chunk:
                tokens, paths = self.prompter.with_options(rendered, whole, requests[index].frame.names)
                if refusal := paths.refusal(len(tokens), self.context):
                    sink(index, refusal)
                else:
                    prompts.append(scoring.Prompt(index, tokens, paths))
            for scored in self._score(prompts):
                timed([(p.request, Reply.likeliest(shares, tokens_in=len(p.tokens))) for p, shares in scored])

    def _score(self, prompts: list[scoring.Prompt]) -> Iterator[scoring.Scored]:
        if self._encoder_decoder:
            yield from scoring.score_encoder_decoder(self.model, prompts)
            return
        limit = sharing_limit(self.model)
        if fitting := [prompt for prompt in prompts if len(prompt.tokens) + prompt.paths.depth <= limit]:
            yield from scoring.score_as_tree(self.model, fitting)
        yield from scoring.score_plainly(self.model, [p for p in prompts if len(p.tokens) + p.paths.depth > limit])

    def generate(self, requests: Sequence[Request], sink: Sink) -> None:
        with_second_tries(self._generate, requests, sink, self.context)

    @torch.inference_mode()
    def _generate(self, requests: Sequence[Request], sink: Sink) -> None:
        self._pack_once()
        timed = TimedSink(sink)
        for chunk in self._tokenised(requests):
            groups: dict[Decoding, list[Put]] = {}
            for put in chunk:
                decoding = requests[put.request].frame.decoding
                room = self.context - len(put.tokens)
                if room <= 0:
                    sink(put.request, Reply(cause=TOO_LONG))
                else:
                    limit = decoding.max_tokens if self._encoder_decoder else min(decoding.max_tokens, room)
                    groups.setdefault(replace(decoding, max_tokens=limit), []).append(put)
            for decoding, group in groups.items():
                reach = 0 if self._encoder_decoder else prefix_limit(self.model)
                for shared, prompts in self._batching.by_prefix(group, decoding.max_tokens, reach):
                    while prompts:
                        prompts = self._generate_alike(prompts, shared, decoding, timed)

    def _generate_alike(self, prompts: list[Put], shared: int, decoding: Decoding, timed: TimedSink) -> list[Put]:
        """Return the prompts that are left because the GPU ran out of memory."""
        batches = self._batching.batches(prompts, shared, decoding.max_tokens)
        try:
            with after_prefix(self.model, prompts[0].tokens[:shared]) if shared else nullcontext():
                while batches:
                    timed(self._generate_batch(batches[0], shared, decoding))
                    del batches[0]
        except torch.OutOfMemoryError:
            if len(batches[0]) == 1:
                raise
            self._batching.rows = len(batches[0]) // 2
            print(f"The GPU ran out of memory. Batches now have up to {self._batching.rows} rows.", flush=True)
        return [put for batch in batches for put in batch]

    def _generate_batch(self, prompts: list[Put], shared: int, decoding: Decoding) -> list[tuple[int, Reply]]:
        inputs = self._padded([put.tokens[shared:] for put in prompts])
        if shared:
            inputs["position_ids"] = inputs["attention_mask"].cumsum(-1) + shared - 1
        replies = []
        for (index, _, rendered, prompt), tokens in zip(prompts, self._written(inputs, shared, decoding), strict=True):
            end = next((position for position, token in enumerate(tokens) if token in self._ends), None)
            reply = self.prompter.reply(rendered, self.tokenizer.decode(tokens[:end]), cut_off=end is None)
            replies.append((index, replace(reply, tokens_in=len(prompt), tokens_out=len(tokens[:end]))))
        return replies

    def _written(self, inputs: dict[str, torch.Tensor], shared: int, decoding: Decoding) -> list[list[int]]:
        sampling: dict[str, Any] = {"do_sample": False}
        length = inputs["input_ids"].shape[1]
        if decoding.temperature > 0:  # a row's draws would depend on when the others end, if those were shed
            torch.manual_seed(decoding.seed)
            sampling = {"do_sample": True, "temperature": decoding.temperature, "top_p": decoding.top_p, "top_k": 0}
        elif not self._encoder_decoder and shared + length + decoding.max_tokens <= sharing_limit(self.model):
            return write_thinning(self.model, inputs, decoding.max_tokens)
        output = self.model.generate(**inputs, max_new_tokens=decoding.max_tokens, **sampling)
        return list(output[:, 1 if self._encoder_decoder else length :].tolist())

    def _padded(self, prompts: list[list[int]]) -> dict[str, torch.Tensor]:
        return padded(prompts, self._pad, "right" if self._encoder_decoder else "left")

    @torch.inference_mode()
    def time(self, prompts: Sequence[str], tokens: int) -> list[Timing]:
        started, moments = time.perf_counter(), list[float]()

        def clock(written: torch.Tensor, *_: object, **__: object) -> torch.Tensor:
            written[0, -1].item()  # waits for a GPU
            moments.append(time.perf_counter() - started)
            return torch.zeros(len(written), dtype=torch.bool, device=written.device)

        tokenised = self.prompter.tokenize([self.prompter.render(Request(Frame(), prompt)) for prompt in prompts])
        lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
        self.model.generate(**self._padded(tokenised), **lengths, do_sample=False, stopping_criteria=[clock])
        return [Timing(moments[0], moments[-1], len(moments), len(prompt)) for prompt in tokenised]
