"""The tables of rows, of what is asked of them, and of ledgers."""

from collections.abc import Iterator
from typing import Annotated, Any, Self

from pydantic import Field, field_validator, model_validator

from gatelab.store.lab.fields import Count, Names, Reference, Share, SomeNames, Table


class Data(Table):
    path: str
    sheet: str | None = None
    id: str | None = None
    input: SomeNames = Field(default=["input"])
    target: str | None = None
    group: str | None = None
    split: str | None = None
    held_out: Names | None = None
    held_out_groups: Names = Field(default=[])
    sealed: Names | None = None
    draw: dict[str, Share] | None = None
    date: str | None = None
    date_format: str | None = None
    seed: int = 0
    written_by: Names = Field(default=[])

    @model_validator(mode="after")
    def _one_source_of_splits(self) -> Self:
        if self.draw is not None and self.split:
            raise ValueError("has both `split` and `draw`. Keep one.")
        if self.held_out_groups and (self.draw or self.split):
            raise ValueError("`held_out_groups` makes the splits itself. Leave out `draw` and `split`.")
        if self.draw is not None and abs(sum(self.draw.values()) - 1) > 0.011:
            raise ValueError(f"the shares in `draw` add up to {sum(self.draw.values()):g}. Make them add up to 1.")
        if self.date and not self.draw:
            raise ValueError("`date` orders a `draw`. Add one, such as draw = { train = 0.8, held_out = 0.2 }.")
        return self


class Choice(Table):
    question: str
    options: dict[str, str] | str

    @field_validator("options", mode="before")
    @classmethod
    def _list_as_table(cls, given: Any) -> Any:
        if not isinstance(given, list):
            return given
        return {str(name).lower() if isinstance(name, bool) else str(name): "" for name in given}

    def references(self) -> Iterator[Reference]:
        if isinstance(self.options, str):
            yield Reference("options", self.options, "rows", required=False)


class OverRows(Table):
    """A table that puts a choice to some rows."""

    data: str
    choice: str

    def references(self) -> Iterator[Reference]:
        yield Reference("data", self.data, "rows")
        yield Reference("choice", self.choice, "choice")


class Twins(Table):
    writer: str
    per_row: Count = 1
    limit: Count | None = None


class Labels(OverRows):
    sources: Annotated[Names, Field(min_length=2)]
    consensus_only_cap: Share = 0.5
    orders: Count = 1
    twins: Twins | None = None

    def references(self) -> Iterator[Reference]:
        yield from super().references()
        yield from (Reference("sources", source, "candidate") for source in self.sources)
        if self.twins:
            yield Reference("twins.writer", self.twins.writer, "candidate")
