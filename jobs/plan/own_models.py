"""A model on this machine: from its table to its weights, its conversions and its runtime."""

from pathlib import Path
from typing import NamedTuple

from gatelab.backends.conversion.plan import prepare
from gatelab.backends.machine.hashing import Remember
from gatelab.backends.machine.weights import ADAPTER_CONFIG, Weights, resolve_language_weights, resolve_weights
from gatelab.backends.models import LanguageModel, LlamaCpp, OnThisMachine, Server
from gatelab.backends.servers.runtimes import Runtime, find_runtime, llama_cpp_runtime
from gatelab.jobs.plan.snapshot import Adapter, Snapshot
from gatelab.store.errors import LabError
from gatelab.store.folder import LabFolder
from gatelab.store.lab.models import NVFP4, LlamaCppModel, LocalModel, OwnModel, Place, ServerModel
from gatelab.store.lab.schema import Lab

_OWN_TOKENIZER = ("tokenizer_config.json", "tokenizer.json", "chat_template.jinja")


class Origin(NamedTuple):
    name: str
    """Of the table that names the files."""
    spec: OwnModel
    quantize: str | None


def origin_of(lab: Lab, name: str) -> Origin:
    """Follow `weights` through other models. The nearest `quantize` holds, and applies to the first weights."""
    spec = lab.model(name)
    if not isinstance(spec, OwnModel):
        raise LabError(f"the weights of {name!r} are behind an endpoint. Name a model on this machine.")
    quantize = getattr(spec, "quantize", None)
    if not lab.links(name, spec):
        return Origin(name, spec, quantize)
    origin = origin_of(lab, spec.weights)
    return origin._replace(quantize=quantize or origin.quantize)


def base_of(lab: Lab, lora: str) -> str:
    """Return the weights that a LoRA is trained on, as written."""
    if not lab.is_model(base := str(getattr(lab.train[lora], "base", ""))):
        return base
    if (origin := origin_of(lab, base)).name in lab.train:
        raise LabError(f"`base` rests on the LoRA {origin.name!r}. Train one LoRA, with the `data` of both.")
    return origin.spec.weights


def freeze_model(snapshot: Snapshot, name: str, root: Path, remember: Remember) -> None:
    spec, origin = snapshot.lab.model(name), origin_of(snapshot.lab, name)
    assert isinstance(spec, OwnModel)
    trained = origin.name in snapshot.lab.train
    written = base_of(snapshot.lab, origin.name) if trained else origin.spec.weights
    weights, base = resolve_language_weights(root, written, remember)
    snapshot.weights[written] = weights
    if trained and (weights.is_gguf or base is not None):
        raise LabError(f"a LoRA is trained on a transformers checkpoint, and {written} is none. Name one as `base`.")
    if spec.base and (base is None or origin.name != name):
        raise LabError("`base` is for `weights` that name a LoRA adapter's folder. Leave it out.")
    if base is not None:
        from gatelab.backends.servers.dialects import applies_adapter

        if not (base := origin.spec.base or base):
            raise LabError("the adapter does not say what it was trained on. Name that with `base`.")
        try:
            snapshot.weights[base] = resolve_weights(root, base, remember)
        except LabError as error:
            raise LabError(f"the adapter's base cannot be found, so name it with `base`. {error}") from None
        # vLLM would prompt it by the base's template, and an adapter that has its own was trained with that.
        plain = applies_adapter(weights.settings(ADAPTER_CONFIG)) and not any(map(weights.has, _OWN_TOKENIZER))
        snapshot.adapters[origin.name] = Adapter(base=base, plain=plain)
    _require_loadable(spec, weights.is_gguf, origin.quantize)
    if spec.convert:
        from gatelab.backends.elsewhere.steps import require_place

        require_place(spec.convert, root)
    if isinstance(spec, ServerModel):
        snapshot.runtimes[name] = find_runtime(spec, root, remember)
    elif isinstance(spec, LlamaCppModel):
        snapshot.runtimes[name] = llama_cpp_runtime()


def _loads_gguf(spec: OwnModel) -> bool:
    return isinstance(spec, LlamaCppModel) or (isinstance(spec, ServerModel) and spec.backend == "llama-server")


def _require_loadable(spec: OwnModel, is_gguf: bool, quantize: str | None) -> None:
    if is_gguf and quantize == NVFP4:
        raise LabError("NVFP4 is made from a transformers checkpoint, not from a GGUF file. Name one as `weights`.")
    formats = (None, "BF16", *([NVFP4] if isinstance(spec, ServerModel) else []))
    if not _loads_gguf(spec) and (is_gguf or quantize not in formats):
        instead = '"llama-server" or "llama-cpp"' + (', or "vllm"' if quantize == NVFP4 else "")
        raise LabError(f"this backend does not load {'GGUF' if is_gguf else quantize}. Set `backend` to {instead}.")


def own_model(snapshot: Snapshot, folder: LabFolder, name: str, trained: Weights | None) -> OnThisMachine:
    """`trained` is the adapter, if it comes from a LoRA of the lab."""
    spec, origin = snapshot.lab.model(name), origin_of(snapshot.lab, name)
    assert isinstance(spec, OwnModel)
    weights, adapter = trained or snapshot.weights[origin.spec.weights], snapshot.adapters.get(origin.name)
    if trained:
        adapter = Adapter(base=base_of(snapshot.lab, origin.name), plain=True)
    runtime = snapshot.runtimes.get(name, Runtime(""))
    prepared = prepare(
        snapshot.weights[adapter.base] if adapter else weights,
        weights if adapter else None,
        None if origin.quantize == "BF16" and not _loads_gguf(spec) else origin.quantize,
        gguf=_loads_gguf(spec),
        merge=not (isinstance(spec, ServerModel) and adapter and adapter.plain) or spec.merge,
        artifacts=folder.artifact(""),
        place=spec.convert or origin.spec.convert or Place(),
        program=runtime.program,
    )
    if isinstance(spec, LocalModel):
        return LanguageModel(name, prepared, snapshot.dtype if spec.dtype == "auto" else spec.dtype, spec.thinking)
    return (
        Server(name, prepared, spec, runtime)
        if isinstance(spec, ServerModel)
        else LlamaCpp(name, prepared, spec, runtime)
    )
