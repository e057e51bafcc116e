"""What every table of the lab file is made of."""

import re
import shlex
from collections.abc import Iterator
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from gatelab.store.content import digest
from gatelab.store.errors import LabError, suggest
from gatelab.store.lab.criteria import parse_share

Role = Literal[
    "rows",
    "table",
    "texts",
    "choice",
    "model",
    "weights",
    "candidate",
    "suite",
    "bench",
    "corpus",
    "calibration",
    "surface",
]
_MISPLACED = {
    "max_cost": "It is for the whole lab, so put it above the first table.",
    "quantize": 'It is for a model whose backend is "llama-server", "llama-cpp" or "vllm".',
    "python": "A server's environment is chosen by `program`, and a conversion's by convert = { python = ... }.",
}


class Reference(NamedTuple):
    """A table's use of another one's name."""

    key: str
    target: str
    role: Role
    required: bool = True
    """False where the text may be something other than a name, such as a file."""

    @property
    def name(self) -> str:
        return split_source(self.target)[0] if self.role in ("rows", "table", "texts") else self.target


class Table(BaseModel):
    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True, defer_build=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, given: Any) -> Any:
        for key in given if isinstance(given, dict) else ():
            if key not in cls.model_fields:
                hint = _MISPLACED.get(key) or suggest(key, cls.model_fields)
                raise ValueError(f"unknown key {key!r}. {hint}")
        return given

    def references(self) -> Iterator[Reference]:
        return iter(())

    def columns(self) -> list[str]:
        """Those that it reads of a data table, besides the usual ones."""
        return []

    def fingerprint(self, *leaving_out: str) -> str:
        """Hash the settings. Defaults are skipped, so that adding a setting to gatelab makes nothing stale."""
        settings = self.model_dump(mode="json", exclude=set(leaving_out), exclude_defaults=True)
        return digest(sorted(settings.items()))


def split_source(source: str) -> tuple[str, str | None]:
    """Split NAME:SPLIT."""
    name, colon, split = source.partition(":")
    return name, split if colon else None


def _share(written: Any) -> Any:
    try:
        return parse_share(written) if isinstance(written, str | int | float) else written
    except LabError as error:
        raise ValueError(str(error)) from None


def _size(written: Any) -> Any:
    if isinstance(written, int) and written >= 1 << 20:
        return written
    match = re.fullmatch(r"(\d+\.?\d*)\s*([mg])i?b", str(written).strip().lower())
    if not match:
        raise ValueError(f'{written!r} is not a size. Write it as "4GB" or "500MB".')
    # Cards are sold in binary units, so a "4GB" card has 4 GiB.
    return int(float(match[1]) * (1 << 30 if match[2] == "g" else 1 << 20))


def as_list(given: Any) -> Any:
    return [given] if isinstance(given, str | int) else given


def _as_arguments(given: Any) -> Any:
    """Split a string as a shell would. In a list, "--flag value" is split too, as no program takes it whole."""
    if isinstance(given, str):
        return shlex.split(given)
    if not isinstance(given, list):
        return given
    return [
        part for item in map(str, given) for part in (item.split(None, 1) if re.match(r"-[\w-]+ ", item) else [item])
    ]


def _distinct(names: list[str]) -> list[str]:
    for name in names:
        if names.count(name) > 1:
            raise ValueError(f"{name!r} is listed twice. List it once.")
    return names


Share = Annotated[float, BeforeValidator(_share)]
Size = Annotated[int, BeforeValidator(_size)]
Count = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(gt=0)]
Names = Annotated[list[str], BeforeValidator(as_list), AfterValidator(_distinct)]
Arguments = Annotated[list[str], BeforeValidator(_as_arguments)]
SomeNames = Annotated[Names, Field(min_length=1)]
