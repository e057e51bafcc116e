"""The `[models]` tables, and where work runs."""

import re
from collections.abc import Iterator
from itertools import pairwise
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue, ValidationInfo, field_validator, model_validator

from gatelab.store.errors import suggest
from gatelab.store.lab.fields import Arguments, Count, Names, Positive, Reference, Table

NVFP4 = "NVFP4"
GGUF_FLOATS = ("BF16", "F16", "F32")
GGUF_QUANTS = (
    *("Q8_0", "Q6_K", "Q5_K_M", "Q5_K_S", "Q5_1", "Q5_0", "Q4_K_M", "Q4_K_S", "Q4_1", "Q4_0", "IQ4_NL", "IQ4_XS"),
    *("Q3_K_L", "Q3_K_M", "Q3_K_S", "Q2_K"),
)
_OUR_CONTAINER_FLAGS = {
    "--rm": "a container that removes itself takes its log with it, and gatelab removes it once that is saved",
    "--log-driver": "gatelab must be able to read the log",
    "--restart": "gatelab restarts what it serves",
    "--name": "gatelab names its containers",
    "--creds": "the login would be stored and logged, so give it to the engine's own `login`",
}
_OUR_SERVER_FLAGS = ("--host", "--port", "--uds", "--alias", "-a", "--served-model-name", "--api-key", "--api-key-file")
KEY_NAME = re.compile(r"(TOKEN|KEY|SECRET|PASSWORD)$")
_OUR_FIELDS = (
    "model",
    "messages",
    "stream",
    "n",
    "temperature",
    "top_p",
    "seed",
    "max_tokens",
    "max_completion_tokens",
)


def flag_names(flags: list[str]) -> set[str]:
    return {flag.partition("=")[0].replace("_", "-") for flag in flags if flag.startswith("-")}


def _refuse_key(name: str, in_container: bool) -> None:
    if KEY_NAME.search(name):
        passed = f', and pass it on by name alone with container_flags = "--env {name}"' if in_container else ""
        raise ValueError(f"{name} would be stored and logged. Set it in your shell instead{passed}.")


def _container_flags(flags: list[str]) -> list[str]:
    for flag in flag_names(flags) & _OUR_CONTAINER_FLAGS.keys():
        raise ValueError(f"leave out {flag}: {_OUR_CONTAINER_FLAGS[flag]}.")
    for before, flag in pairwise(["", *flags]):
        if setting := re.match(r"(?:--env=|-[a-z]*?e=?)(\w+)=", f"-e{flag}" if before in ("--env", "-e") else flag):
            _refuse_key(setting[1], in_container=True)
    return flags


def _images(names: list[str]) -> list[str]:
    for name in names:
        if not re.fullmatch(r"\w[\w./:@-]*", name):
            raise ValueError(f"{name!r} is not an image's name. Write it as nvcr.io/nvidia/vllm:26.06-py3.")
    return names


def _quantisation(written: Any) -> Any:
    valid = {name.lower(): name for name in (*GGUF_QUANTS, *GGUF_FLOATS, NVFP4)}
    if (name := str(written).strip().lower()) not in valid:
        raise ValueError(f"unknown format {written!r}. {suggest(name, valid)}")
    return valid[name]


def _a_variable_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_]\w*", name):
        raise ValueError("must be the name of an environment variable, not the key itself.")
    return name


VariableName = Annotated[str, AfterValidator(_a_variable_name)]


class InContainer(Table):
    image: Annotated[Names, AfterValidator(_images)] = Field(default=[])
    engine: Literal["docker", "podman"] | None = None
    container_flags: Annotated[Arguments, AfterValidator(_container_flags)] = Field(default=[])

    @model_validator(mode="after")
    def _has_an_image(self) -> Self:
        if (self.engine or self.container_flags) and not self.image:
            raise ValueError("`engine` and `container_flags` are for a container. Name its `image`.")
        return self


class Place(InContainer):
    """Where a training or a conversion runs. By default, in gatelab's own environment."""

    python: str | None = None

    @model_validator(mode="after")
    def _one_place(self) -> Self:
        if len(self.image) > 1:
            raise ValueError("only a server can try several images. Name one.")
        return self


class Decodes(Table):
    temperature: Annotated[float, Field(ge=0)] | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    max_tokens: Count | None = None
    seed: int | None = None

    def decoding(self) -> dict[str, Any]:
        return {key: value for key in Decodes.model_fields if (value := getattr(self, key)) is not None}


class OwnModel(Decodes):
    """A model whose weights are on this machine."""

    weights: str
    base: str | None = None
    thinking: bool | None = None
    convert: Place | None = None

    def references(self) -> Iterator[Reference]:
        yield Reference("weights", self.weights, "weights", required=False)


class LocalModel(OwnModel):
    backend: Literal["transformers"]
    dtype: Literal["auto", "bfloat16", "float32"] = "auto"


class Quantisable(OwnModel):
    quantize: Annotated[str, BeforeValidator(_quantisation)] | None = None
    context: Annotated[int, Field(ge=128)] | None = None


class LlamaCppModel(Quantisable):
    backend: Literal["llama-cpp"]
    settings: dict[str, JsonValue] = Field(default={})


class OverHttp(Decodes):
    timeout: Positive = 300
    retries: Annotated[int, Field(ge=0)] = 4
    extra_body: dict[str, JsonValue] = Field(default={})

    @field_validator("extra_body")
    @classmethod
    def _not_our_fields(cls, fields: dict[str, JsonValue]) -> dict[str, JsonValue]:
        for field in fields.keys() & _OUR_FIELDS:
            raise ValueError(f"gatelab sets {field!r} itself. Leave it out; decoding settings have keys of their own.")
        return fields


class ServerModel(Quantisable, OverHttp, InContainer):
    backend: Literal["vllm", "llama-server"]
    program: str | None = None
    concurrency: Count | None = None
    flags: Arguments = Field(default=[])
    env: dict[str, str] = Field(default={})
    merge: bool = False
    gpus: Count = 1
    start_timeout: Positive = 900

    @field_validator("flags")
    @classmethod
    def _not_our_flags(cls, flags: list[str]) -> list[str]:
        for flag in flag_names(flags).intersection(_OUR_SERVER_FLAGS):
            raise ValueError(f"leave out {flag}: gatelab sets the address and the name. See `gatelab serve --help`.")
        for flag in flag_names(flags) & {"--hf-token", "-hft"}:
            raise ValueError(f"leave out {flag}, which would be stored and logged. Set HF_TOKEN in your shell instead.")
        return flags

    @field_validator("env")
    @classmethod
    def _no_keys(cls, env: dict[str, str], info: ValidationInfo) -> dict[str, str]:
        for name in env:
            _refuse_key(name, in_container=bool(info.data.get("image")))
        return env


class Price(Table):
    input: Annotated[float, Field(ge=0)]
    output: Annotated[float, Field(ge=0)]

    def of(self, tokens_in: int, tokens_out: int) -> float:
        return (tokens_in * self.input + tokens_out * self.output) / 1e6


class EndpointModel(OverHttp):
    backend: Literal["openai"]
    url: str
    name: str
    concurrency: Count = 32
    key_env: VariableName | None = None
    key_command: str | None = None
    price: Price | None = None
    routed: bool = False

    @field_validator("url")
    @classmethod
    def _plain_http(cls, url: str) -> str:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError("is not a web address. Write it as http://127.0.0.1:8000/v1.")
        if parts.username or parts.password or parts.query:
            raise ValueError("holds a login or a query, which would be stored. Put the key in `key_env`.")
        return url.rstrip("/").removesuffix("/chat/completions")

    @model_validator(mode="after")
    def _one_key(self) -> Self:
        if self.key_env and self.key_command:
            raise ValueError("has both `key_env` and `key_command`. Keep one.")
        return self


Model = LocalModel | LlamaCppModel | ServerModel | EndpointModel
