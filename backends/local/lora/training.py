"""The training loop. A step depends only on the seed and its number, so a resumed run ends as an unbroken one."""

import json
import math
import random
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import psutil
import safetensors.torch
import torch
from transformers import AutoTokenizer

from gatelab.backends.local import memory
from gatelab.backends.local.learning import clipping_divisor, precision, share_of_rate
from gatelab.backends.local.loading import DEVICE, ON_GPU, batches_by_length, load
from gatelab.backends.local.lora.adapting import Tokens, adapted, completion_logits, summed_loss
from gatelab.backends.local.lora.lanes import Lanes, Pass
from gatelab.backends.local.lora.step import CHECKPOINT, Job, Trained
from gatelab.backends.local.prompting import Prompter
from gatelab.backends.machine.cards import best_dtype
from gatelab.backends.protocol import Frame, Progress, Request
from gatelab.store.errors import LabError, WorkError
from gatelab.store.files import staged_file
from gatelab.store.records import Option

# Short rows share a pass. On a CPU, padding soon costs more than that saves.
_PASS_TOKENS = 4096 if ON_GPU else 512
_WARM_UP = 0.05
_PROBE_TOKENS = 64
_SLACK = 1.5
_LEAST_BETWEEN_CHECKPOINTS = 5.0
_MOST_SPENT_ON_CHECKPOINTS = 0.02
_ROWS_TO_CHECK_FIT = 200


def train_lora(job: Job, out: Path, progress: Progress) -> Trained:
    dtype, baseline = best_dtype(), memory.in_use()
    model = adapted(job.base, job.settings, getattr(torch, dtype))
    context = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    limit = min(job.settings.max_length, context or job.settings.max_length)
    tokenised = _tokenised(job)
    too_long = [index for index, row in enumerate(tokenised) if row.size > limit]
    if not (rows := [row for row in tokenised if row.size <= limit]):
        shortest = min(row.size for row in tokenised)
        raise LabError(f"Every row is over {limit} tokens; the shortest has {shortest}. Raise `max_length`.")
    print(f"Training on {DEVICE} in {dtype}. Rows left out for being over {limit} tokens: {len(too_long)}.", flush=True)

    run = _Run(job, model, rows)
    run.fit_into_memory()
    run.resume()
    run.to_the_end(progress)
    config = model.peft_config["default"]
    config.base_model_name_or_path, config.revision = job.named_base.location, job.named_base.revision
    model.save_pretrained(out, save_embedding_layers=False)
    (out / "README.md").unlink(missing_ok=True)
    return Trained(
        too_long=too_long,
        max_length=limit,
        tokens=sum(row.size for row in rows),
        completion_tokens=sum(len(row.completion) for row in rows),
        losses=run.losses,
        steps_per_epoch=run.steps_per_epoch,
        dtype=dtype,
        gradient_checkpointing=run.checkpoints_gradients,
        fit=run.fit() if job.options else None,
        memory_peak=memory.peak_so_far(baseline),
        seconds=run.seconds,
    )


def _tokenised(job: Job) -> list[Tokens]:
    prompter = Prompter(load(AutoTokenizer, job.base), encoder_decoder=False, thinking=job.thinking)
    options = tuple(map(Option, job.options))
    return [
        Tokens(*prompter.with_completion(Request(Frame(options, system, exchanges), text), completion))
        for system, exchanges, text, completion in job.examples
    ]


class _Run:
    def __init__(self, job: Job, model: Any, rows: list[Tokens]) -> None:
        self.losses: list[float] = []
        self.seconds = 0.0
        self.checkpoints_gradients = False
        self.steps_per_epoch = math.ceil(len(rows) / job.settings.batch_size)
        self._settings, self._model, self._rows = job.settings, model.train(), rows
        self._checkpoint = job.checkpoints / CHECKPOINT
        self._weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        self._optimizer = torch.optim.AdamW(self._weights.values(), weight_decay=0, fused=True)
        # Before any pass, which could leave in the model what cannot be copied.
        self._lanes = Lanes(model) if not ON_GPU and torch.get_num_threads() % 2 == 0 else None

    def _passes(self, rows: list[Tokens]) -> list[Pass]:
        batches = batches_by_length([row.size for row in rows], _PASS_TOKENS, len(rows))
        return [[rows[index] for index in batch] for batch in batches]

    def fit_into_memory(self) -> None:
        """Checkpointing costs a third more time, so it is on only if what the backward pass keeps would not fit.

        Two lanes need room for two passes.
        """
        longest, draws = max(self._rows, key=lambda row: row.size), torch.get_rng_state()

        def kept_for(tokens: int) -> int:
            probe = Tokens((longest.prompt * tokens)[:tokens], longest.completion[:1])
            with precision():
                return memory.saved_for_backward(self._model, lambda: summed_loss(self._model, [probe]))

        short, long = kept_for(_PROBE_TOKENS // 2), kept_for(_PROBE_TOKENS)
        in_a_pass = max(longest.size, min(_PASS_TOKENS, self._settings.batch_size * longest.size))
        activations = long + (long - short) / (_PROBE_TOKENS / 2) * in_a_pass
        together = min(self._settings.batch_size, in_a_pass // min(row.size for row in self._rows))
        learned = min(in_a_pass, together * max(len(row.completion) for row in self._rows))
        logits = 12 * self._model.config.get_text_config().vocab_size * learned
        needed = _SLACK * (activations + logits) + 3 * sum(weight.nbytes for weight in self._weights.values())
        held = torch.cuda.memory_reserved() if ON_GPU else memory.in_use()
        # A Spark's CUDA counts the page cache as taken, so its free figure is no guide.
        size = memory.card_size() if ON_GPU else held + psutil.virtual_memory().available
        if held + needed > (limit := min(self._settings.memory or size, size)):
            self._checkpoint_gradients(f"it would take {memory.gigabytes(held + needed)} of {memory.gigabytes(limit)}")
        # Lanes would take turns at a base's dropout in no fixed order.
        if held + 2 * needed > limit or not torch.equal(draws, torch.get_rng_state()):
            self._lanes = None
        if self._lanes:
            print("Passes of like size run two at a time.", flush=True)

    def _checkpoint_gradients(self, reason: str) -> None:
        print(f"Gradient checkpointing is on, since without it {reason}.", flush=True)
        self.checkpoints_gradients, self._lanes = True, None
        self._model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})

    def to_the_end(self, progress: Progress) -> None:
        settings, total = self._settings, self._settings.epochs * self.steps_per_epoch
        due = 0.0
        for step in range(len(self.losses), total):
            started, (epoch, within) = time.monotonic(), divmod(step, self.steps_per_epoch)
            order = random.Random(f"{settings.seed} {epoch}").sample(self._rows, len(self._rows))
            rate = settings.learning_rate * share_of_rate(step, total, _WARM_UP)
            self.losses.append(
                loss := self._step(order[within * settings.batch_size :][: settings.batch_size], step, rate)
            )
            self.seconds += time.monotonic() - started
            if not math.isfinite(loss):
                self._checkpoint.unlink(missing_ok=True)
                raise WorkError(f"The loss is not a number at step {step + 1}. Lower `learning_rate`.")
            if (now := time.monotonic()) >= due:
                self._save()
                due = now + max(_LEAST_BETWEEN_CHECKPOINTS, (time.monotonic() - now) / _MOST_SPENT_ON_CHECKPOINTS)
            progress(step + 1, total, f"epoch {epoch + 1} of {settings.epochs}, loss {loss:.3f}")

    def _step(self, batch: list[Tokens], step: int, rate: float) -> float:
        while (loss := self._gradients(batch, step)) is None:
            if self.checkpoints_gradients:
                raise WorkError("Training ran out of GPU memory, even with gradient checkpointing. Lower `max_length`.")
            self._checkpoint_gradients("the GPU ran out of memory")
        gradients = [weight.grad for weight in self._weights.values() if weight.grad is not None]
        torch._foreach_div_(gradients, clipping_divisor(gradients))
        self._optimizer.param_groups[0]["lr"] = rate
        self._optimizer.step()
        return loss

    def _gradients(self, batch: list[Tokens], step: int) -> float | None:
        """Return the mean loss of a completion's token, or None for lack of memory."""
        torch.manual_seed(self._settings.seed * 1_000_003 + step)  # for a base that has dropout
        self._optimizer.zero_grad()
        tokens, passes = sum(len(row.completion) for row in batch), self._passes(batch)

        def backward(model: Any, own: Sequence[Pass]) -> float:
            total = 0.0
            for rows in own:
                with precision():
                    loss = summed_loss(model, rows) / tokens
                loss.backward()
                total += loss.item()
            return total

        try:
            return self._lanes.share(backward, passes) if self._lanes else backward(self._model, passes)
        except torch.OutOfMemoryError:
            return None

    def _save(self) -> None:
        tensors = {f"weight {name}": weight.detach() for name, weight in self._weights.items()}
        for number, state in self._optimizer.state_dict()["state"].items():
            tensors |= {f"{key} {number}": value for key, value in state.items()}
        progress = json.dumps({"losses": self.losses, "seconds": self.seconds})
        with staged_file(self._checkpoint) as staging:
            safetensors.torch.save_file(tensors, staging, {"progress": progress})

    def resume(self) -> None:
        if not self._checkpoint.exists():
            return
        state: dict[int, dict[str, torch.Tensor]] = {}
        with safetensors.safe_open(self._checkpoint, "pt") as saved:
            for label in saved.keys():  # noqa: SIM118 - it is no dictionary
                key, name = label.split(" ")
                if key == "weight":
                    self._weights[name].data.copy_(saved.get_tensor(label))
                else:
                    state.setdefault(int(name), {})[key] = saved.get_tensor(label).clone()
            progress = json.loads(saved.metadata()["progress"])
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": state})
        self.losses, self.seconds = progress["losses"], progress["seconds"]
        print(f"Resuming after step {len(self.losses)}.", flush=True)

    def fit(self) -> tuple[int, int, int]:
        rows = random.Random(0).sample(self._rows, min(len(self._rows), _ROWS_TO_CHECK_FIT))
        self._model.eval()
        right = 0
        with torch.no_grad(), precision():
            for some in self._passes(rows):
                logits, wanted = completion_logits(self._model, some)
                hits = (logits.argmax(-1) == wanted).split([len(row.completion) for row in some])
                right += sum(bool(own.all()) for own in hits)
        return len(rows), right, max(Counter(tuple(row.completion) for row in rows).values())
