"""Puts adapters on a checkpoint's text layers, and computes the loss on completions alone."""

import re
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from peft import LoraConfig, get_peft_model
from peft.tuners.lora import Linear as AdaptedLinear
from transformers import AutoConfig
from transformers.pytorch_utils import Conv1D

from gatelab.backends.conversion.merge import own_class
from gatelab.backends.local.loading import DEVICE, ON_GPU, load, padded
from gatelab.backends.local.lora.attention import IN_BLOCKS
from gatelab.backends.local.lora.lean import make_lean
from gatelab.backends.local.prefix import prefix_limit
from gatelab.backends.machine.weights import Weights
from gatelab.store.errors import LabError, suggest
from gatelab.store.lab.training import LoraSettings

_IGNORED = -100
# A router that drifts sends tokens to experts that were never trained for them.
_LEFT_ALONE = re.compile(r"vision|visual|audio|projector|router|(^|\.)gate$|expert_gate|per_layer|\bmtp\.")


class Tokens(NamedTuple):
    prompt: list[int]
    completion: list[int]

    @property
    def size(self) -> int:
        return len(self.prompt) + len(self.completion)


def text_layers(model: Any, wanted: Sequence[str]) -> str:
    """Return a pattern for the linear modules within the text model's layers."""
    linear = [name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear | Conv1D)]
    names = [name for name in linear if re.search(r"\.\d+\.", name) and not _LEFT_ALONE.search(name)]
    kinds = sorted({name.rpartition(".")[2] for name in names})
    for kind in set(wanted) - set(kinds):
        raise LabError(f"The base has no module {kind!r} in its text layers. {suggest(kind, kinds)}")
    chosen = [name for name in names if not wanted or name.rpartition(".")[2] in wanted]
    return "|".join(sorted({re.sub(r"\\\.\d+\\\.", r"\\.\\d+\\.", re.escape(name)) for name in chosen}))


def adapted(base: Weights, settings: LoraSettings, dtype: torch.dtype) -> Any:
    config = load(AutoConfig, base)
    if config.is_encoder_decoder:
        raise LabError(f"{base.location} is an encoder-decoder. A LoRA is trained on a causal language model.")
    model = load(own_class(config), base, dtype=dtype, device_map=DEVICE)
    lora = LoraConfig(
        task_type="CAUSAL_LM",
        r=settings.rank,
        lora_alpha=settings.alpha or 2 * settings.rank,  # type: ignore[arg-type]
        target_modules=text_layers(model, settings.modules),
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
    )
    if not ON_GPU:
        make_lean(model)
        # In fp32 torch's own kernel is as fast, and keeps no scores.
        if dtype == torch.bfloat16 and prefix_limit(model):
            model.set_attn_implementation(IN_BLOCKS)
    # Given a slice of the positions, torch would copy the whole of a frozen output layer for each pass.
    model.get_output_embeddings().register_forward_pre_hook(
        lambda _, inputs: inputs[0].clone(memory_format=torch.contiguous_format)
    )
    torch.manual_seed(settings.seed)
    model = get_peft_model(model, lora)
    for layer in model.modules():
        if isinstance(layer, AdaptedLinear):
            vars(layer)["forward"] = partial(_adapted_output, layer)
    return model


def _adapted_output(layer: Any, inputs: torch.Tensor) -> torch.Tensor:
    """As peft's, but the adapter's last product adds into the base's output, with no copy in the adapter's fp32."""
    flat = inputs.flatten(0, -2)
    output: torch.Tensor = layer.base_layer(flat)
    down, up = (part["default"].weight.to(output.dtype) for part in (layer.lora_A, layer.lora_B))
    narrow = flat.to(output.dtype) @ down.T * layer.scaling["default"]
    return output.addmm_(narrow, up.T).view(*inputs.shape[:-1], -1)


def completion_logits(model: Any, rows: Sequence[Tokens]) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the logits of the completions' tokens, and those tokens.

    The prompts' logits would be most of the memory, and much of the time. So the rows end together, and only the
    last positions are projected.
    """
    inputs = padded([(row.prompt + row.completion)[:-1] for row in rows], 0, "left")
    if len({row.size for row in rows}) == 1:
        del inputs["attention_mask"]
    else:
        inputs["position_ids"] = (inputs["attention_mask"].cumsum(-1) - 1).clamp(min=0)
    wanted = padded([row.completion for row in rows], _IGNORED, "left")["input_ids"]
    logits = model(**inputs, use_cache=False, logits_to_keep=wanted.shape[1]).logits[:, -wanted.shape[1] :]
    return logits[wanted != _IGNORED], wanted[wanted != _IGNORED]


def summed_loss(model: Any, rows: Sequence[Tokens]) -> torch.Tensor:
    logits, wanted = completion_logits(model, rows)
    return torch.nn.functional.cross_entropy(logits.float(), wanted, reduction="sum")
