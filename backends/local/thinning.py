"""Greedy writing in which a batch sheds its finished rows. transformers would compute them until the last one ends."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from gatelab.backends.local.loading import DEVICE, cache_name


def write_thinning(model: Any, inputs: dict[str, Tensor], max_tokens: int) -> list[list[int]]:
    """Return each row's tokens, with anything after its end. The model's cache must be of keys and values alone."""
    start, ends = inputs["input_ids"].shape[1], torch.tensor(model.generation_config.eos_token_id, device=DEVICE)
    rows, written, cache = torch.arange(len(inputs["input_ids"]), device=DEVICE), dict[int, list[int]](), None

    def going(sequences: Tensor) -> Tensor:
        return ~torch.isin(sequences[:, start:], ends).any(1)

    def half_have_ended(sequences: Tensor, *_: object, **__: object) -> Tensor:
        return (2 * going(sequences).sum() <= len(sequences)).expand(len(sequences))

    while True:
        output = model.generate(
            **inputs,
            **{cache_name(model): cache},
            max_new_tokens=start + max_tokens - inputs["input_ids"].shape[1],
            do_sample=False,
            stopping_criteria=[half_have_ended],
            return_dict_in_generate=True,
        )
        sequences, cache = output.sequences, getattr(output, cache_name(model))
        written.update(zip(rows.tolist(), sequences[:, start:].tolist(), strict=True))
        if sequences.shape[1] == start + max_tokens or not len(kept := going(sequences).nonzero().flatten()):
            return list(written.values())
        added = torch.arange(1, sequences.shape[1] - inputs["input_ids"].shape[1] + 1, device=DEVICE)
        longer = {"input_ids": sequences, "attention_mask": pad(inputs["attention_mask"], (0, len(added)), value=1)}
        if (positions := inputs.get("position_ids")) is not None:
            longer["position_ids"] = torch.cat([positions, positions[:, -1:] + added], 1)
        cache.batch_select_indices(kept)
        rows, inputs = rows[kept], {name: each[kept] for name, each in longer.items()}
