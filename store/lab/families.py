"""The tables of corpora, and of the families that are made for training."""

import re
from collections.abc import Iterator
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from gatelab.store.lab.fields import Count, Reference, SomeNames, Table
from gatelab.store.lab.models import VariableName

PLACEHOLDER = re.compile(r"\{\{|\}\}|\{([^{}\n\"]+)\}")


class Corpus(Table):
    path: str | None = None
    url: str = ""
    embedder: str
    chunk_size: Annotated[int, Field(ge=50)] = 1000
    query_prefix: str = ""
    document_prefix: str = ""
    prune: bool = False
    file: str | None = None
    postgres_env: VariableName | None = None
    table: Annotated[str, Field(pattern=r"^[a-z_][a-z0-9_]{0,40}$")] | None = None

    @model_validator(mode="after")
    def _one_home(self) -> Self:
        if self.file and self.postgres_env:
            raise ValueError("has both `file` and `postgres_env`. Keep one.")
        if self.table and not self.postgres_env:
            raise ValueError("`table` is for Postgres. Name the variable that holds its address with `postgres_env`.")
        return self


class Normalise(Table):
    writer: str
    above: Annotated[float, Field(ge=0)] = 2


class _Family(Table):
    data: str
    limit: Count | None = None
    normalise: Normalise | None = None

    def references(self) -> Iterator[Reference]:
        yield Reference("data", self.data, "texts")
        for key in ("writer", "judge"):
            if name := getattr(self, key, None):
                yield Reference(key, name, "candidate")
        if self.normalise:
            yield Reference("normalise.writer", self.normalise.writer, "candidate")


class Template(_Family):
    kind: Literal["template"]
    prompt: str = "{input}"
    completion: str = "{target}"

    def columns(self) -> list[str]:
        named = PLACEHOLDER.findall(self.prompt + self.completion)
        return [name for name in dict.fromkeys(named) if name not in ("", "input", "target")]


class Written(_Family):
    writer: str
    brief: str | None = None
    per_row: Count = 1
    min_words: Count = 1
    max_words: Count = 1500

    @model_validator(mode="after")
    def _a_range(self) -> Self:
        if self.min_words > self.max_words:
            raise ValueError(f"`min_words` is {self.min_words}, above `max_words` of {self.max_words}. Mend one.")
        return self


class Questions(Written):
    kind: Literal["questions"]
    judge: str


class Phrasings(Written):
    kind: Literal["phrasings"]
    judge: str | None = None
    per_row: Count = 3


class Refusals(Written):
    kind: Literal["refusals"]
    axis: str = "axis"
    axes: Annotated[dict[str, SomeNames], Field(min_length=1)]
    min_words: Count = 60
    max_words: Count = 120

    def columns(self) -> list[str]:
        return [self.axis]


Family = Template | Questions | Phrasings | Refusals
