"""The whole of `lab.toml`, and what can be asked of it."""

from collections.abc import Iterator
from typing import Annotated, Self

from pydantic import Field, model_validator

from gatelab.store.lab.candidates import Candidate
from gatelab.store.lab.eviction import Evict
from gatelab.store.lab.expansion import expand
from gatelab.store.lab.families import Corpus, Family, Template
from gatelab.store.lab.fields import Reference, Table, split_source
from gatelab.store.lab.gates import Bench, Gate, Suite
from gatelab.store.lab.models import LocalModel, Model
from gatelab.store.lab.rows import Choice, Data, Labels
from gatelab.store.lab.training import Lora, Training
from gatelab.store.lab.variation import ARM, Cluster, Varied
from gatelab.store.lab.written import Calibration, Surface

SECTIONS = (
    *("data", "corpora", "choices", "models", "surfaces", "candidates", "labels", "families", "train"),
    *("calibrations", "suites", "benches", "gates", "evict"),
)


class Lab(Table):
    data: dict[str, Data] = Field(default={})
    corpora: dict[str, Corpus] = Field(default={})
    choices: dict[str, Choice] = Field(default={})
    models: dict[str, Annotated[Model, Field(discriminator="backend")]] = Field(default={})
    surfaces: dict[str, Surface] = Field(default={})
    candidates: dict[str, Annotated[Candidate, Field(discriminator="kind")]] = Field(default={})
    labels: dict[str, Labels] = Field(default={})
    families: dict[str, Annotated[Family, Field(discriminator="kind")]] = Field(default={})
    train: dict[str, Annotated[Training, Field(discriminator="kind")]] = Field(default={})
    calibrations: dict[str, Calibration] = Field(default={})
    suites: dict[str, Annotated[Suite, Field(discriminator="kind")]] = Field(default={})
    benches: dict[str, Bench] = Field(default={})
    gates: dict[str, Gate] = Field(default={})
    evict: dict[str, Evict] = Field(default={})
    max_cost: Annotated[float, Field(ge=0)] | None = None
    ray: Cluster | None = None

    @model_validator(mode="after")
    def _expanded(self) -> Self:
        expand(self)
        return self

    def entries(self) -> Iterator[tuple[str, str, Table]]:
        """Yield each table with its section and name."""
        for section in SECTIONS:
            yield from ((section, name, table) for name, table in getattr(self, section).items())

    def runnable(self) -> list[str]:
        return [
            *self.corpora,
            *self.labels,
            *self.families,
            *(name for name in self.train if ARM not in name),
            *self.calibrations,
            *self.benches,
            *self.gates,
        ]

    def tables(self) -> dict[str, Table]:
        return {name: table for _, name, table in self.entries()}

    def is_model(self, name: str) -> bool:
        return name in self.models or isinstance(self.train.get(name), Lora)

    def model(self, name: str) -> Model:
        """A LoRA runs as its base does, if that is a model of the lab, so that the two differ in nothing else."""
        if not isinstance(lora := self.train.get(name), Lora):
            return self.models[name]
        like = self.models.get(lora.base) or LocalModel(backend="transformers", weights=name)
        decoding = {key: value for key, value in lora.decoding().items() if key != "seed"}  # that is the training's
        return like.model_copy(update={"weights": name, **decoding})

    def cluster_for(self, spec: Varied) -> Cluster | None:
        """A training that names its own environment stays on this machine."""
        return None if spec.image or spec.python else self.ray

    def derived(self, name: str) -> Labels | Family | None:
        """Return the table if it makes its rows from another's."""
        return self.labels.get(name) or self.families.get(name)

    def templates(self) -> dict[str, Template]:
        """Return the template families on data tables, which may hold rows out."""
        found = {name: family for name, family in self.families.items() if isinstance(family, Template)}
        return {name: family for name, family in found.items() if split_source(family.data)[0] in self.data}

    def links(self, name: str, table: Table) -> list[Reference]:
        """Return a table's references. Weights are one only where they name another model."""
        named = [*table.references(), *(table.choosing(name) if isinstance(table, Varied) else ())]
        return [r for r in named if r.role != "weights" or (r.target != name and self.is_model(r.target))]

    def only(self, names: set[str]) -> "Lab":
        kept = {
            section: {name: table for name, table in getattr(self, section).items() if name in names}
            for section in SECTIONS
        }
        return self.model_copy(update=kept)
