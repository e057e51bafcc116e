"""Beyond one fit on one box: seeds, a sweep, and a Ray cluster."""

import math
from itertools import product
from typing import Annotated, Any, Self
from urllib.parse import urlsplit

from pydantic import Field, JsonValue, field_validator, model_validator

from gatelab.store.errors import LabError, suggest
from gatelab.store.lab.criteria import MetricName
from gatelab.store.lab.fields import Positive, Reference, Table
from gatelab.store.lab.models import KEY_NAME, Decodes, Place

ARM = "~"
"""Joins a table's name to the number of one of its sweep's arms."""
MOST_FITS = 100
_RUNTIME_KEYS = ("pip", "uv", "conda", "env_vars", "image_uri", "py_executable", "config")


class Cluster(Table):
    address: str
    cpus: Positive = 1
    gpus: Annotated[float, Field(ge=0)] | None = None
    resources: dict[str, Positive] = Field(default={})
    runtime_env: dict[str, JsonValue] = Field(default={})

    @field_validator("runtime_env")
    @classmethod
    def _uploads_nothing(cls, settings: dict[str, JsonValue]) -> dict[str, JsonValue]:
        for key in settings.keys() - set(_RUNTIME_KEYS):
            raise ValueError(
                f"{key!r} is not taken, since the lab's files must stay here. {suggest(key, _RUNTIME_KEYS)}"
            )
        if isinstance(variables := settings.get("env_vars"), dict):
            for name in filter(KEY_NAME.search, variables):
                raise ValueError(f"{name} would be stored. Set it where the cluster's nodes are started instead.")
            return settings | {"env_vars": {name: str(value) for name, value in variables.items()}}
        return settings

    @field_validator("resources")
    @classmethod
    def _custom_only(cls, resources: dict[str, float]) -> dict[str, float]:
        for key in resources.keys() & {"CPU", "GPU"}:
            raise ValueError(f"write {key} as `{key.lower()}s`.")
        return resources

    @field_validator("address")
    @classmethod
    def _of_a_client_server(cls, address: str) -> str:
        parts = urlsplit(address)
        if parts.scheme != "ray" or not parts.hostname or parts.username:
            raise ValueError("is not the address of Ray's client server. Write it as ray://HOST:10001.")
        return address if parts.port else f"{address.rstrip('/')}:10001"


class Varied(Place):
    seeds: Annotated[int, Field(ge=1, le=MOST_FITS)] = 1
    sweep: dict[str, Annotated[list[JsonValue], Field(min_length=1)]] = Field(default={})
    select: str | None = None

    @model_validator(mode="after")
    def _can_vary(self) -> Self:
        if self.seeds > 1 and not getattr(self, "base", None):
            raise ValueError("a word unit has nothing random in it, so `seeds` would train one fit. Leave it out.")
        if bool(self.sweep) != bool(self.select):
            raise ValueError('`sweep` and `select` go together, as in select = "dev.accuracy".')
        fixed = {
            "kind",
            "choice",
            *Decodes.model_fields,
            *Varied.model_fields,
            *(["base"] * (getattr(self, "kind", "") == "lora")),
        }
        settings = [key for key in type(self).model_fields if key not in fixed]
        for key in self.sweep.keys() - set(settings):
            remedy = {"seed": "Use `seeds`.", "base": "Give each base a table of its own."}.get(key)
            raise ValueError(f"`sweep` cannot vary {key!r}. {remedy or suggest(key, settings)}")
        if (arms := math.prod(map(len, self.sweep.values()))) > MOST_FITS:
            raise ValueError(f"`sweep` has {arms} combinations, and the limit is {MOST_FITS}. Try fewer values.")
        try:
            self.choosing("")
        except LabError as error:
            raise ValueError(f"`select`: {error}") from None
        return self

    def arms(self, name: str) -> dict[str, dict[str, Any]]:
        """Return each combination of the sweep's settings, by the name of its table."""
        combinations = product(*self.sweep.values()) if self.sweep else ()
        return {f"{name}{ARM}{n}": dict(zip(self.sweep, each, strict=True)) for n, each in enumerate(combinations, 1)}

    def choosing(self, name: str) -> list[Reference]:
        """Return what a sweep leans on."""
        if not self.select:
            return []
        suite = Reference("select", MetricName.parse(self.select).suite, "suite")
        return [suite, *(Reference("sweep", arm, "candidate") for arm in self.arms(name))]
