"""The tables of suites whose answers are written, their judges and their surfaces."""

import re
from collections.abc import Iterator
from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from gatelab.store.lab.fields import Count, Names, Reference, Share, SomeNames, Table
from gatelab.store.lab.models import Decodes

LOOP_THRESHOLD = 0.15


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
