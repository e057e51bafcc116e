"""What the local models share: the device, loading, and batches of similar length."""

import ctypes
import os
from collections.abc import Iterator, Sequence
from inspect import signature
from typing import Any

import torch
import transformers
from torch import Tensor

from gatelab.backends.machine.weights import Weights
from gatelab.store.errors import LabError

# torch keeps a CPU kernel for each of its last 1,024 shapes, and batches of text seldom have the same one twice.
_KERNELS_KEPT = "ONEDNN_PRIMITIVE_CACHE_CAPACITY"
_USERS_OWN = os.environ.get(_KERNELS_KEPT)
os.environ.setdefault(_KERNELS_KEPT, "64")
os.environ.setdefault("LRU_CACHE_CAPACITY", "64")
# By default glibc hands a layer's activations back to the system, and the next layer faults the pages in again.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 256 << 20)
ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 32 << 20)

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
ON_GPU = DEVICE.type == "cuda"


def keep_more_kernels() -> None:
    """For short rows, whose shapes do come again. It counts only before the first product."""
    os.environ[_KERNELS_KEPT] = _USERS_OWN or "256"


def load(loader: Any, weights: Weights, **options: Any) -> Any:
    """Call a transformers Auto class. Code that ships with a model is never run."""
    if loader is not transformers.AutoTokenizer:
        options["attn_implementation"] = None  # or a checkpoint could name a kernel to be fetched from the hub
    try:
        return loader.from_pretrained(weights.location, revision=weights.revision, trust_remote_code=False, **options)
    except (OSError, ValueError) as error:
        raise LabError(
            f"Cannot load {weights.location}: {str(error).strip().splitlines()[0]} "
            "Check that it is a whole transformers checkpoint of the right kind."
        ) from error


def cache_name(model: Any) -> str:
    """It depends on the release of transformers."""
    return "cache" if "cache" in signature(model.forward).parameters else "past_key_values"


def batches_by_length(lengths: Sequence[int], tokens: int, rows: int) -> Iterator[list[int]]:
    """Yield indices, longest first so that a lack of memory shows at once."""
    order = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    start = 0
    while start < len(order):
        size = max(1, min(rows, tokens // max(lengths[order[start]], 1)))
        yield order[start : start + size]
        start += size


def padded(sequences: Sequence[Sequence[int]], pad: int | None, side: str = "right") -> dict[str, Tensor]:
    def stack(rows: list[Tensor], value: int) -> Tensor:
        return torch.nn.utils.rnn.pad_sequence(rows, True, value, side).to(DEVICE)

    rows = [torch.tensor(sequence, dtype=torch.long) for sequence in sequences]
    return {"input_ids": stack(rows, pad or 0), "attention_mask": stack([torch.ones_like(row) for row in rows], 0)}
