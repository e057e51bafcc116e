"""Merges a LoRA adapter into its base, as a bf16 checkpoint that serves wherever the base does."""

import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from gatelab.store.errors import LabError

_BESIDE_THE_WEIGHTS = (".json", ".txt", ".model", ".jinja", ".tiktoken")
_OF_A_TOKENIZER = ("tokenizer", "special_tokens", "added_tokens", "vocab", "merges", "chat_template")


def own_class(config: Any) -> Any:
    """A text-only class would drop a multimodal model's towers, and give its layers other names."""
    import transformers

    return getattr(transformers, (config.architectures or [""])[0], transformers.AutoModelForCausalLM)


def merge_adapter(out: Path, progress: Callable[[int, int, str], None], base: str, adapter: str) -> None:
    import torch
    import transformers
    from peft import PeftConfig, get_peft_model

    transformers.logging.disable_progress_bar()
    progress(0, 3, "loading")
    config = transformers.AutoConfig.from_pretrained(base, trust_remote_code=False)
    # Left to themselves, the checkpoint and transformers could each name a kernel to be fetched from the hub.
    model = own_class(config).from_pretrained(
        base, dtype=torch.bfloat16, trust_remote_code=False, attn_implementation=None, use_kernels=False
    )
    progress(1, 3, "merging")
    try:
        tuned: Any = get_peft_model(model, PeftConfig.from_pretrained(adapter))
        report = tuned.load_adapter(adapter, "default", torch_device="cpu")
    except (ValueError, RuntimeError) as error:
        raise _misfit(adapter, base, " ".join(str(error).split())[:300]) from None
    # peft only warns, and the merged model would then be the base under another name.
    if strays := [*report.unexpected_keys, *report.missing_keys]:
        raise _misfit(adapter, base, f"{len(strays)} tensors have no match, such as {strays[0]}")
    merged = tuned.merge_and_unload(safe_merge=True)
    progress(2, 3, "saving")
    merged.save_pretrained(out)
    _carry_over(Path(base), Path(adapter), out)


def _misfit(adapter: str, base: str, finding: str) -> LabError:
    return LabError(f"The adapter {adapter} does not fit {base}: {finding}. Name what it was trained on with `base`.")


def _carry_over(base: Path, adapter: Path, out: Path) -> None:
    """Copy the tokenizer, the chat template and the processors' files, which saving a model leaves out."""
    for file in base.iterdir():
        if (
            file.suffix in _BESIDE_THE_WEIGHTS
            and not file.name.endswith(".index.json")
            and not (out / file.name).exists()
        ):
            shutil.copyfile(file, out / file.name)
    # An adapter that was saved with a tokenizer was trained with that one.
    if (settings := adapter / "tokenizer_config.json").exists() and json.loads(settings.read_bytes()).get(
        "chat_template"
    ):
        for template in out.glob("chat_template.*"):  # such a file would win over the adapter's own template
            template.unlink()
    for file in adapter.iterdir():
        if file.suffix in _BESIDE_THE_WEIGHTS and file.name.startswith(_OF_A_TOKENIZER):
            shutil.copyfile(file, out / file.name)
