"""What a checkpoint is, from its headers: its architecture, its format and its size."""

import json
import re
import struct
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from gatelab.backends.machine.weights import CONFIG, files_of, read_settings
from gatelab.store.content import digest
from gatelab.store.files import write_whole
from gatelab.store.folder import cache_folder

_DEFAULT_CONTEXT = 8192
_EXPERTS = re.compile(r"(?<!shared_)experts\.|_exps\.")
_NOT_FOR_TEXT = re.compile(r"vision|visual|audio|per_layer_token_embd|embed_tokens_per_layer|\bmtp\.")
_EMBEDDING = re.compile(r"(embed_tokens|token_embd|wte)\.weight")
_HEAD = re.compile(r"lm_head\.weight|^output\.weight")


class Facts(BaseModel):
    architecture: str = "unknown"
    quantisation: str = "unknown"
    context: int | None = None
    disk_bytes: int = 0
    bytes_per_token: int | None = None
    """The weights that decoding one token must read."""
    control_tokens: list[str] = []


def context_for(wanted: int | None, facts: Facts) -> int:
    """A model's own limit may be a million tokens, which would take all the memory."""
    return wanted or min(facts.context or _DEFAULT_CONTEXT, _DEFAULT_CONTEXT)


def facts_of(path: Path) -> Facts:
    """A checkpoint that cannot be read has unknown facts. The program that loads it will say why."""
    try:
        return _of_folder(path) if path.is_dir() else _of_gguf_remembered(path)
    except (OSError, ValueError, LookupError, TypeError, struct.error, MemoryError, OverflowError):
        return Facts()


def _of_folder(folder: Path) -> Facts:
    config = read_settings(folder / CONFIG)
    text = config | (config.get("text_config") or {})
    files = sorted(folder.glob("*.safetensors"))
    sizes = {name: size for file in files for name, size in _tensor_sizes(file).items()}
    used = text.get("num_experts_per_tok") or text.get("top_k_experts")
    experts = text.get("num_experts") or text.get("num_local_experts") or text.get("n_routed_experts")
    tokenizer = folder / "tokenizer.json"
    added = read_settings(tokenizer).get("added_tokens", []) if tokenizer.exists() else []
    return Facts(
        architecture=config.get("model_type", "unknown"),
        quantisation=_quantisation(folder, text),
        context=text.get("max_position_embeddings") or text.get("n_positions"),
        disk_bytes=sum(file.stat().st_size for file in files or folder.glob("*.bin")),
        bytes_per_token=_read_for_a_token(sizes, used, experts),
        control_tokens=[token["content"] for token in added if token.get("special")],
    )


def _tensor_sizes(file: Path) -> dict[str, int]:
    with file.open("rb") as opened:
        (length,) = struct.unpack("<Q", opened.read(8))
        header = json.loads(opened.read(length))
    spans = {name: entry["data_offsets"] for name, entry in header.items() if name != "__metadata__"}
    return {name: end - start for name, (start, end) in spans.items()}


def _quantisation(folder: Path, config: dict[str, Any]) -> str:
    beside = folder / "hf_quant_config.json"
    settings = config.get("quantization_config") or (read_settings(beside) if beside.exists() else None)
    if not settings:
        dtype = str(config.get("dtype") or config.get("torch_dtype") or "unknown")
        return {"bfloat16": "BF16", "float16": "F16", "float32": "F32"}.get(dtype, dtype)
    method = settings.get("quant_method", "modelopt")
    return f"NVFP4 ({method})" if "nvfp4" in json.dumps(settings).lower() else str(method)


def _of_gguf_remembered(path: Path) -> Facts:
    """Reading a large vocabulary takes many seconds."""
    stat = path.stat()
    memo = cache_folder("facts") / digest(stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns)
    if not memo.exists():
        write_whole(memo, _of_gguf(path).model_dump_json().encode())
    return Facts.model_validate_json(memo.read_bytes())


def _of_gguf(path: Path) -> Facts:
    import gguf

    readers = [gguf.GGUFReader(part) for part in files_of(path)]

    def field(name: str) -> Any:
        return found.contents() if (found := readers[0].get_field(name)) else None

    architecture = field("general.architecture")
    sizes = {tensor.name: int(tensor.n_bytes) for reader in readers for tensor in reader.tensors}
    formats = {member.value: member.name.partition("_")[2] for member in gguf.LlamaFileType}
    vocabulary = zip(field("tokenizer.ggml.tokens") or (), field("tokenizer.ggml.token_type") or (), strict=False)
    fp4 = any(tensor.tensor_type.name == "NVFP4" for tensor in readers[0].tensors)
    return Facts(
        architecture=architecture,
        quantisation="NVFP4" if fp4 else formats.get(field("general.file_type"), "unknown"),
        context=field(f"{architecture}.context_length"),
        disk_bytes=sum(part.stat().st_size for part in files_of(path)),
        bytes_per_token=_read_for_a_token(
            sizes, field(f"{architecture}.expert_used_count"), field(f"{architecture}.expert_count")
        ),
        control_tokens=[token for token, kind in vocabulary if kind == gguf.TokenType.CONTROL],
    )


def _read_for_a_token(sizes: dict[str, int], used: int | None, experts: int | None) -> int | None:
    """A token reads one row of an embedding, unless that is also the head, and only the experts that it is sent to."""
    own_head = any(map(_HEAD.search, sizes))
    if any(map(_EXPERTS.search, sizes)) and not (used and experts):
        return None
    total = sum(
        size * (used / experts if used and experts and _EXPERTS.search(name) else 1)
        for name, size in sizes.items()
        if not _NOT_FOR_TEXT.search(name) and not (own_head and _EMBEDDING.search(name))
    )
    return int(total) or None
