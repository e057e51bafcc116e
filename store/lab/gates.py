"""The tables of suites, benches and gates."""

from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from gatelab.store.lab.expansion import ON
from gatelab.store.lab.fields import Count, Names, Positive, Reference, Share, SomeNames, Table, as_list
from gatelab.store.lab.models import Decodes
from gatelab.store.lab.rows import OverRows
from gatelab.store.lab.written import KeyedSuite, PairwiseSuite, Tagged


class ChoiceSuite(OverRows, Decodes, Tagged):
    kind: Literal["choice"]
    orders: Count | None = None
    in_sample: bool = False


class Bench(Table):
    models: Names = Field(default=[])
    tokens: Annotated[int, Field(ge=8)] = 700
    prompt_tokens: Annotated[int, Field(ge=0)] = 1024
    concurrency: Annotated[list[Annotated[int, Field(ge=1, le=1024)]], BeforeValidator(as_list)] | None = None
    repeats: Count = 6
    warmup: Annotated[int, Field(ge=0)] = 1
    bandwidth: Positive | None = None

    @property
    def method(self) -> str:
        """All that decides what is measured."""
        return self.fingerprint("models", "bandwidth")

    def sweep(self, most_streams: int) -> list[int]:
        return sorted({1, *(self.concurrency or [streams for streams in (4, 16) if streams <= most_streams])})

    def references(self) -> Iterator[Reference]:
        yield from (Reference("models", name, "model") for name in self.models)


class Gate(Table):
    candidates: SomeNames
    control: str | None = None
    against: dict[str, str] = Field(default={})
    surfaces: Names = Field(default=[])
    not_valid: dict[str, dict[str, str]] = Field(default={})
    suites: SomeNames
    benches: Names = Field(default=[])
    criteria: SomeNames
    primary: str | None = None
    margin: Share | None = None
    require: Literal["value", "interval"] = "value"

    @property
    def entrants(self) -> list[str]:
        """The control first, and each candidate after its opponent."""
        paired = [each for name in self.candidates for each in (self.against.get(name), name)]
        return list(dict.fromkeys(filter(None, [self.control, *paired])))

    def is_challenger(self, name: str) -> bool:
        return name in self.candidates and name != self.control

    def opponent(self, name: str) -> str | None:
        return self.against.get(name, self.control) if self.is_challenger(name) else None

    def excused(self, name: str) -> dict[str, str]:
        """Return the suites that are not valid for an entrant, each with the reason."""
        return self.not_valid.get(name.partition(ON)[2], {})

    def references(self) -> Iterator[Reference]:
        yield from (Reference("candidates", name, "candidate") for name in self.candidates)
        yield from (Reference("suites", name, "suite") for name in self.suites)
        yield from (Reference("benches", name, "bench") for name in self.benches)
        yield from (Reference("surfaces", name, "surface") for name in self.surfaces)
        yield from (Reference("against", name, "candidate") for name in self.against.values())
        if self.control:
            yield Reference("control", self.control, "candidate")


Suite = ChoiceSuite | KeyedSuite | PairwiseSuite
