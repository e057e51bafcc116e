"""Reads the known failures: the lab's, the user's and ours."""

import os
import re
import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import Field, ValidationError, field_validator

from gatelab.store.errors import LabError
from gatelab.store.lab.fields import SomeNames, Table
from gatelab.store.text import read_text

SIGNATURES = "signatures.toml"


def with_plain_spaces(text: str) -> str:
    """What was pasted from a web page or a chat has spaces that do not break."""
    return text.replace("\xa0", " ")


class Signature(Table):
    patterns: SomeNames
    cause: str = Field(min_length=1)
    remedy: str = Field(min_length=1)
    weak: bool = False

    @field_validator("patterns")
    @classmethod
    def _expressions(cls, patterns: list[str]) -> list[str]:
        for pattern in patterns:
            try:
                if re.search(pattern, ""):
                    raise ValueError(f"{pattern!r} matches every line.")
            except (re.error, OverflowError, RecursionError) as error:
                raise ValueError(f"{pattern!r} is not a regular expression ({error}).") from None
        return patterns


@dataclass
class Signatures:
    known: dict[str, Signature] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    """What was left out. It is not raised, as that would hide the failure that is being diagnosed."""


def signatures(lab: Path) -> Signatures:
    """The lab's own come first, then the user's, and either replaces one of ours that has its name."""
    user = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "gatelab"
    found = Signatures()
    for path in dict.fromkeys((lab / SIGNATURES, user / SIGNATURES, Path(__file__).with_name(SIGNATURES))):
        for name, table in _tables(path, found.problems).items():
            try:
                found.known.setdefault(name, Signature.model_validate(table))
            except ValidationError as error:
                found.problems.append(
                    f"{path}, [{name}]: {_fault(error)}. It is left out until it is mended. "
                    "A signature is a table with `patterns`, `cause` and `remedy`."
                )
    return found


def _tables(path: Path, problems: list[str]) -> dict[str, Any]:
    try:
        return tomllib.loads(with_plain_spaces(read_text(path))) if path.exists() else {}
    except tomllib.TOMLDecodeError as error:
        problem = f"{path} is not valid TOML: {error}. Write a pattern in single quotes."
    except OSError as error:
        problem = f"{path} cannot be read: {error.strerror}."
    except LabError as error:
        problem = str(error)
    problems.append(f"{problem} Until it is mended, the built-in signatures are used without it.")
    return {}


def _fault(error: ValidationError) -> str:
    first = error.errors()[0]
    return f"{' '.join(map(str, first['loc']))} {first['msg'].removeprefix('Value error, ')}".strip().rstrip(".")
