"""Calls to other projects' converters. Each runs in a layer of its own, so this module imports them late."""

import ctypes
import os
import runpy
import sys
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

from gatelab.store.errors import WorkError

# What NVIDIA's and llm-compressor's own recipes leave in bf16.
_NOT_QUANTISED = ["lm_head", "re:.*embed.*", "re:.*router.*", r"re:.*\.gate$", "re:.*(vision|visual|audio|projector).*"]


def make_nvfp4(out: Path, _progress: object, source: str) -> None:
    """Weights only (NVFP4A16), which needs no calibration rows and no GPU."""
    scheme = import_module("compressed_tensors.quantization").preset_name_to_scheme("NVFP4A16", ["Linear"])
    # Its default searches for scales, twenty times as long, and stored answers would be those of other weights.
    scheme.weights.observer = "memoryless_minmax"
    import_module("llmcompressor").model_free_ptq(
        source, out, scheme=scheme, ignore=[*_NOT_QUANTISED, *_not_matrices(Path(source))], max_workers=1
    )


def _not_matrices(source: Path) -> list[str]:
    """llm-compressor knows a norm only by a name that ends in "norm", and fails on one such as post_layernorm_1."""
    from safetensors import safe_open

    found = []
    for file in source.glob("*.safetensors"):
        with safe_open(file, "pt") as tensors:
            shapes = {name: tensors.get_slice(name).get_shape() for name in tensors.keys()}  # noqa: SIM118
        found += [name for name, shape in shapes.items() if name.endswith(".weight") and len(shape) != 2]
    return [module for name in found if not (module := name.removesuffix(".weight")).endswith("norm")]


def make_gguf(out: Path, _progress: object, source: str, converter: str, file: str, form: str) -> None:
    import transformers

    # For some architectures the converter would run the code that ships with the model.
    for loader in (transformers.AutoTokenizer, transformers.AutoConfig):
        loader.from_pretrained = _without_remote_code(loader.from_pretrained)  # type: ignore[method-assign]
    script = str(Path(converter, "convert_hf_to_gguf.py"))
    sys.path.insert(0, converter)
    sys.argv = [script, source, "--outfile", str(out / file), "--outtype", form.lower()]
    runpy.run_path(script, run_name="__main__")


def _without_remote_code(load: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *arguments, **options: load(*arguments, **options | {"trust_remote_code": False})


def quantize_gguf(out: Path, _progress: object, source: str, file: str, form: str) -> None:
    import llama_cpp

    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_{'ALL' if form == 'F32' else 'MOSTLY'}_{form}")
    if llama_cpp.llama_model_quantize(os.fsencode(source), os.fsencode(out / file), ctypes.byref(settings)):
        raise WorkError(f"llama.cpp could not quantise to {form}. The log has its reason.")
