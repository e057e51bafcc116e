"""The `[candidates]` tables."""

import re
from collections.abc import Iterator
from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from gatelab.store.lab.fields import Count, Names, Positive, Reference, Share, SomeNames, Table
from gatelab.store.lab.models import Decodes

CONTENT_FREE = "content-free"


class Prompted(Decodes):
    kind: Literal["prompted"]
    model: str
    system: Names = Field(default=[])
    examples: str | None = None
    shots: Count = 6
    debias: str | None = None
    retrieve: str | None = None
    top_k: Count = 4

    def references(self) -> Iterator[Reference]:
        yield Reference("model", self.model, "model")
        if self.retrieve:
            yield Reference("retrieve", self.retrieve, "corpus")
        if self.examples:
            yield Reference("examples", self.examples, "rows")
        if self.debias and self.debias != CONTENT_FREE:
            yield Reference("debias", self.debias, "rows")


class Rule(Table):
    kind: Literal["rule"]
    table: str
    stem: str
    min_similarity: Annotated[float, Field(ge=-1, le=1)] | None = None
    written_by: Names = Field(default=[])

    def references(self) -> Iterator[Reference]:
        yield Reference("stem", self.stem, "candidate", required=False)


class Recorded(Table):
    kind: Literal["recorded"]
    column: str | None = None
    path: str | None = None

    @model_validator(mode="after")
    def _one_place(self) -> Self:
        if (self.column is None) == (self.path is None):
            raise ValueError("needs either `column` or `path`, and not both.")
        return self

    def columns(self) -> list[str]:
        return [self.column] if self.column else []


class Python(Table):
    kind: Literal["python"]
    function: str

    @field_validator("function")
    @classmethod
    def _file_and_name(cls, function: str) -> str:
        if not re.fullmatch(r".+\.py:\w+", function):
            raise ValueError("must be FILE.py:FUNCTION, as in router.py:decide.")
        return function

    @property
    def file(self) -> str:
        return self.function.rpartition(":")[0]


class Person(Table):
    kind: Literal["person"]


class Decision(Table):
    kind: Literal["decision"]
    path: str


class Compose(Table):
    kind: Literal["compose"]
    of: SomeNames
    blend: list[Positive] | None = None
    unsure_below: Share | None = None
    prefer: str | None = None
    threshold: Share | None = None
    max_miss: Share | None = None
    calibrate: str | None = None

    @model_validator(mode="after")
    def _settings_agree(self) -> Self:
        if self.blend is not None and len(self.blend) != len(self.of):
            raise ValueError("`blend` takes one weight for each member, as in blend = [1, 1].")
        if (self.max_miss is None) != (self.calibrate is None):
            raise ValueError("`max_miss` and `calibrate` go together: the target, and the rows to calibrate on.")
        if self.max_miss is not None and self.threshold is not None:
            raise ValueError("has both `threshold` and `max_miss`, which calibrates one. Keep one.")
        if self.max_miss in (0, 1):
            raise ValueError("no threshold can promise that `max_miss`. Give a share above 0 and below 1.")
        if self.prefer is None and (self.max_miss is not None or self.threshold is not None):
            raise ValueError("a threshold needs `prefer`, the option that it protects.")
        if self.unsure_below is not None and (self.blend or self.prefer):
            raise ValueError("a cascade (`unsure_below`) takes no `blend` or `prefer`. Nest two compositions.")
        return self

    def references(self) -> Iterator[Reference]:
        yield from (Reference("of", member, "candidate") for member in self.of)
        if self.calibrate:
            yield Reference("calibrate", self.calibrate, "rows")


Candidate = Prompted | Rule | Recorded | Python | Person | Decision | Compose
