"""The tables of `lab.toml`. docs/lab-file.md explains each key, and a test keeps the two in step."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from gatelab.store.lab.expansion import ON, expand
from gatelab.store.lab.fields import (
    Arguments,
    Count,
    Names,
    Positive,
    Reference,
    Share,
    Size,
    SomeNames,
    Table,
    as_list,
    split_source,
)
from gatelab.store.lab.generative import (
    Calibration,
    Corpus,
    Family,
    KeyedSuite,
    Lora,
    PairwiseSuite,
    Surface,
    Tagged,
    Template,
)
from gatelab.store.lab.models import Decodes, LocalModel, Model
from gatelab.store.lab.variation import ARM, Cluster, Varied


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


CONTENT_FREE = "content-free"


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


class Learns(OverRows, Varied):
    table: str | None = None


class Words(Learns):
    kind: Literal["words"]


class EncoderSettings(Table):
    top_layers: Count | None = None
    memory: Size | None = None
    reads_options: bool = False
    epochs: Count | None = None
    learning_rate: Positive | None = None
    batch_size: Count = 16
    max_length: Annotated[int, Field(ge=8)] = 512
    seed: int = 0


class Encoder(Learns, EncoderSettings):
    kind: Literal["encoder"]
    base: str


class TwoStage(Learns, EncoderSettings):
    kind: Literal["two-stage"]
    first: Names = Field(default=[])
    base: str | None = None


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


class Evict(Table):
    workloads: Names = Field(default=[])
    namespace: str | None = None
    context: str | None = None
    kubeconfig: str | None = None
    kubectl: Arguments = Field(default=["kubectl"])
    stop: str | None = None
    restore: str | None = None
    timeout: Positive = 300

    @field_validator("workloads")
    @classmethod
    def _kind_and_name(cls, workloads: list[str]) -> list[str]:
        for workload in workloads:
            if not re.fullmatch(r"(deployment|statefulset|replicaset|pod)/[a-z0-9][a-z0-9.-]*", workload):
                raise ValueError(
                    f"write {workload!r} as deployment/NAME, statefulset/NAME, replicaset/NAME or pod/NAME."
                )
        return workloads

    @model_validator(mode="after")
    def _one_way(self) -> Self:
        if bool(self.stop) != bool(self.restore) or bool(self.stop) == bool(self.workloads):
            raise ValueError("needs either `workloads`, or both `stop` and `restore`.")
        return self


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


DecisionTraining = Words | Encoder | TwoStage
Training = DecisionTraining | Lora
Suite = ChoiceSuite | KeyedSuite | PairwiseSuite
Candidate = Prompted | Rule | Recorded | Python | Person | Decision | Compose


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
