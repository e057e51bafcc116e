"""The tables of a lab whose candidates write: corpora, families, LoRA, judges and their suites."""

import re
from collections.abc import Iterator
from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from gatelab.store.lab.fields import Count, Names, Positive, Reference, Share, Size, SomeNames, Table
from gatelab.store.lab.models import Decodes, VariableName
from gatelab.store.lab.variation import Varied

LOOP_THRESHOLD = 0.15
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


class LoraSettings(Table):
    rank: Count = 16
    alpha: Positive | None = None
    learning_rate: Positive = 2e-4
    epochs: Count = 2
    batch_size: Count = 8
    max_length: Annotated[int, Field(ge=8)] = 4096
    modules: Names = Field(default=[])
    memory: Size | None = None
    seed: int = 0


class Lora(LoraSettings, Varied, Decodes):
    kind: Literal["lora"]
    base: str
    data: SomeNames
    choice: str | None = None

    def references(self) -> Iterator[Reference]:
        yield Reference("base", self.base, "weights", required=False)
        yield from (Reference("data", source, "rows") for source in self.data)
        if self.choice:
            yield Reference("choice", self.choice, "choice")


class Judges(Table):
    judge: str | None = None
    rubric: str | None = None
    reasoning: bool = True


class Calibration(Judges):
    judge: str
    data: str
    answers: Annotated[SomeNames, Field(max_length=2)]
    label: str = "label"

    @property
    def kind(self) -> str:
        return "keyed" if len(self.answers) == 1 else "pairwise"

    def columns(self) -> list[str]:
        return [*self.answers, self.label]

    def references(self) -> Iterator[Reference]:
        yield Reference("data", self.data, "table")
        yield Reference("judge", self.judge, "candidate")


class Tagged(Table):
    by: Names = Field(default=[])

    @field_validator("by")
    @classmethod
    def _without_dots(cls, columns: list[str]) -> list[str]:
        if any(re.search(r"[.<>=]", column) for column in columns):
            raise ValueError("a tag's column becomes part of a metric's name, so it cannot hold . < > or =. Rename it.")
        return columns

    def columns(self) -> list[str]:
        return self.by


class WrittenSuite(Decodes, Judges, Tagged):
    data: str
    loop_threshold: Share = LOOP_THRESHOLD
    in_sample: bool = False
    calibrations: Names = Field(default=[])
    read: Count | None = None

    def references(self) -> Iterator[Reference]:
        yield Reference("data", self.data, "rows")
        yield from (Reference("calibrations", name, "calibration") for name in self.calibrations)
        if self.judge:
            yield Reference("judge", self.judge, "candidate")


class KeyedSuite(WrittenSuite):
    kind: Literal["keyed"]
    grader: Literal["exact", "contains", "pattern", "declines"] = "exact"

    @model_validator(mode="after")
    def _one_way_to_grade(self) -> Self:
        if self.judge and "grader" in self.model_fields_set:
            raise ValueError("has both `judge` and `grader`. Keep one.")
        if self.rubric and not self.judge:
            raise ValueError("a `rubric` is for a `judge`. Name one.")
        return self


class PairwiseSuite(WrittenSuite):
    kind: Literal["pairwise"]
    judge: str


class Surface(Table):
    system: Names = Field(default=[])
