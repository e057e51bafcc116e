"""How vLLM and llama-server differ: in their command lines, and in the fields that they obey."""

import json
import os
import secrets
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, ClassVar, Protocol

from gatelab.backends.machine.cards import CPU, Card
from gatelab.backends.machine.facts import Facts, context_for
from gatelab.backends.machine.memory import memory_of
from gatelab.backends.machine.weights import ADAPTER_CONFIG, read_settings
from gatelab.backends.protocol import Request
from gatelab.store.lab.models import ServerModel, flag_names

_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
_BEYOND_PLAIN_LORA = (
    *("use_dora", "modules_to_save", "rank_pattern", "alpha_pattern", "lora_bias", "target_parameters"),
    "trainable_token_indices",
)
# Gemma 4 marks its reasoning with control tokens, which vLLM drops unless it has a parser for them.
_REASONING_PARSERS = {"gemma4": "gemma4", "gemma4_text": "gemma4"}


class Get(Protocol):
    def __call__(self, path: str, body: object = None) -> dict[str, Any]:
        """Return the server's JSON, or nothing if it refuses. A body makes it a POST."""


@dataclass(frozen=True)
class Load:
    """What one server is to load, and where."""

    spec: ServerModel
    weights: Path
    adapter: Path | None
    facts: Facts
    card: Card
    alias: str
    """Unlike any other, so that a stranger on the port is never taken for it."""
    beside: Sequence[int] = ()
    """The bytes of the other models that are to share the card."""
    more_cards: Sequence[Card] = ()

    @property
    def cards(self) -> list[Card]:
        return [self.card, *self.more_cards]

    @property
    def context(self) -> int:
        return context_for(self.spec.context, self.facts)

    def unless_given(self, *defaults: tuple[str, object]) -> list[str]:
        """Take each flag, with its other spellings after a space, and its value. None leaves it out."""
        given = flag_names(self.spec.flags)
        wanted = [(flags.split(), value) for flags, value in defaults if value is not None]
        return [word for flags, value in wanted if given.isdisjoint(flags) for word in (flags[0], str(value))]


class Dialect(ABC):
    install: ClassVar[str]
    slots: ClassVar[int]
    env: ClassVar[dict[str, str]]
    ambient: ClassVar[tuple[str, ...]]
    """Variables of the user's shell that would change it unseen."""
    sampling: ClassVar[dict[str, Any]] = {}

    @abstractmethod
    def lead(self, load: Load, entrypoint: Sequence[str]) -> list[str]:
        """Return what names the program and the weights, less what an image's entrypoint says already."""

    @abstractmethod
    def flags(self, load: Load) -> list[str]: ...

    @abstractmethod
    def constraint(self, names: Sequence[str]) -> dict[str, Any]: ...

    @abstractmethod
    def uncached(self) -> dict[str, Any]: ...

    @abstractmethod
    def describe(self, load: Load, get: Get) -> tuple[str, int | None, int]:
        """Return the version, the context and the slots that it really has."""

    @abstractmethod
    def prompt_for(self, chat: dict[str, Any], get: Get) -> str:
        """Return a request's messages as its chat template spells them."""

    def local_env(self, load: Load, program: str) -> dict[str, str]:
        return {}

    def container_flags(self) -> list[str]:
        return []


class Vllm(Dialect):
    install = "Install it into an environment of its own with `pip install vllm`, and name it with `program`"
    slots = 32
    env: ClassVar = {
        **dict.fromkeys(("VLLM_NO_USAGE_STATS", "DO_NOT_TRACK", "HF_HUB_DISABLE_TELEMETRY", "PYTHONUNBUFFERED"), "1"),
        # Its workers talk to each other over the network, without any login.
        **{"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"},
    }
    ambient = ("VLLM_API_KEY",)

    def lead(self, load: Load, entrypoint: Sequence[str]) -> list[str]:
        words = [Path(word).name for word in entrypoint]
        if any("api_server" in word for word in words):
            return ["--model", str(load.weights)]
        said = 2 if words[-2:] == ["vllm", "serve"] else 1 if words[-1:] == ["vllm"] else 0
        return ["vllm", "serve", str(load.weights)][said:]

    def flags(self, load: Load) -> list[str]:
        names = ["--served-model-name", load.alias]
        if load.adapter:
            names = ["--served-model-name", "base", "--enable-lora", "--lora-modules", f"{load.alias}={load.adapter}"]
        return names + load.unless_given(
            ("--max-model-len", load.context),
            ("--generation-config", "vllm"),  # or each checkpoint would bring its own sampling
            ("--gpu-memory-utilization", _memory_share(load)),
            ("--tensor-parallel-size -tp", len(load.cards) if load.more_cards else None),
            ("--max-lora-rank", load.adapter and _rank_cap(load.adapter)),
            ("--reasoning-parser", _REASONING_PARSERS.get(load.facts.architecture)),
        )

    def local_env(self, load: Load, program: str) -> dict[str, str]:
        # It compiles kernels with its environment's tools, and older versions cannot read a GPU's UUID.
        env = {"PATH": f"{Path(program).parent}:{os.environ.get('PATH', os.defpath)}"}
        by_index = {
            "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
            "CUDA_VISIBLE_DEVICES": ",".join(str(c.index) for c in load.cards),
        }
        return env if load.card.index is None else env | by_index

    def prompt_for(self, chat: dict[str, Any], get: Get) -> str:
        tokens = get("tokenize", chat).get("tokens", [])
        return str(get("detokenize", {"model": chat["model"], "tokens": tokens}).get("prompt", ""))

    def container_flags(self) -> list[str]:
        return ["--shm-size=8g"]

    def constraint(self, names: Sequence[str]) -> dict[str, Any]:
        return {"structured_outputs": {"choice": list(names)}}

    def uncached(self) -> dict[str, Any]:
        return {"cache_salt": secrets.token_hex(16)}

    def describe(self, load: Load, get: Get) -> tuple[str, int | None, int]:
        lengths = [model.get("max_model_len") for model in get("v1/models").get("data", [])]
        return get("version").get("version", ""), next(filter(None, lengths), None), load.spec.concurrency or self.slots


def template_switches(spec: ServerModel, request: Request) -> dict[str, Any]:
    given = spec.extra_body.get("chat_template_kwargs")
    return {**(given if isinstance(given, dict) else {}), **request.template_switches(spec.thinking)}


def _memory_share(load: Load) -> float | None:
    """Left to itself vLLM takes it all, which on unified memory starves the system."""
    if load.card.id == CPU:
        return None
    total, free, unified = memory_of(load.card)
    sizes = [size / total for size in (load.facts.disk_bytes / len(load.cards), *load.beside)]
    # Each model gets room for its weights, and an equal part of the rest for its cache.
    share = sizes[0] + ((0.6 if unified else 0.9) - sum(sizes)) / len(sizes)
    return round(max(min(share, free / total - 0.03), 0.05), 2)


def applies_adapter(settings: dict[str, Any]) -> bool:
    """Say whether vLLM computes this adapter as peft does. Any other is merged first."""
    plain = not any(map(settings.get, _BEYOND_PLAIN_LORA)) and settings.get("bias", "none") == "none"
    return plain and bool(settings.get("r", 8) <= _LORA_RANKS[-1])


def _rank_cap(adapter: Path) -> int:
    return min(cap for cap in _LORA_RANKS if cap >= read_settings(adapter / ADAPTER_CONFIG).get("r", 8))


class LlamaServer(Dialect):
    install = "Install llama.cpp (conda-forge has it, or build it), and put it on PATH or name it with `program`"
    slots = 4
    # As variables, which a build that lacks the setting ignores. The first is a prompt cache of 8 GB.
    env: ClassVar = {"LLAMA_ARG_CACHE_RAM": "0", "LLAMA_ARG_NO_WEBUI": "1", "LLAMA_ARG_JINJA": "1"}
    ambient = ("LLAMA_ARG_", "LLAMA_API_KEY")
    sampling: ClassVar = {"top_k": 0, "min_p": 0}

    def lead(self, load: Load, entrypoint: Sequence[str]) -> list[str]:
        last = Path(entrypoint[-1]).name if entrypoint else ""
        program = {"llama-server": [], "tools.sh": ["--server"]}.get(last, ["llama-server"])
        return [*program, "--model", str(load.weights)]

    def flags(self, load: Load) -> list[str]:
        # With a number of slots, each has its own share of the context, and a long prompt cannot fail the others.
        slots = _value(load.spec.flags, "-np", "--parallel") or load.spec.concurrency or self.slots
        return [
            *("--alias", load.alias),
            *load.unless_given(("--parallel -np", slots), ("--ctx-size -c", slots * load.context)),
        ]

    def constraint(self, names: Sequence[str]) -> dict[str, Any]:
        return {"grammar": "root ::= " + " | ".join(json.dumps(name, ensure_ascii=False) for name in names)}

    def uncached(self) -> dict[str, Any]:
        return {"cache_prompt": False}

    def prompt_for(self, chat: dict[str, Any], get: Get) -> str:
        return str(get("apply-template", chat).get("prompt", ""))

    def describe(self, load: Load, get: Get) -> tuple[str, int | None, int]:
        facts = get("props")
        context = facts.get("default_generation_settings", {}).get("n_ctx")
        return facts.get("build_info", ""), context, facts.get("total_slots") or self.slots


def _value(flags: list[str], *spellings: str) -> int | None:
    given = [value for flag, value in pairwise(flags) if flag in spellings and value.isdecimal()]
    return int(given[-1]) if given else None


DIALECTS: dict[str, Dialect] = {"vllm": Vllm(), "llama-server": LlamaServer()}
