"""The tables of `lab.toml`. docs/lab-file.md explains each key, and a test keeps the two in step."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import Field, field_validator, model_validator

from gatelab.store.lab.fields import Count, Names, Positive, Reference, Share, Size, SomeNames, Table


class Data(Table):
    path: str
    sheet: str | None = None
    id: str | None = None
    input: SomeNames = Field(default=["input"])
    target: str | None = None
    group: str | None = None
    split: str | None = None
    held_out: Names | None = None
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


class Decodes(Table):
    temperature: Annotated[float, Field(ge=0)] | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    max_tokens: Count | None = None
    seed: int | None = None

    def decoding(self) -> dict[str, Any]:
        return {key: value for key in Decodes.model_fields if (value := getattr(self, key)) is not None}


class LocalModel(Decodes):
    backend: Literal["transformers"]
    weights: str
    dtype: Literal["auto", "bfloat16", "float32"] = "auto"


class Price(Table):
    input: Annotated[float, Field(ge=0)]
    output: Annotated[float, Field(ge=0)]

    def of(self, tokens_in: int, tokens_out: int) -> float:
        return (tokens_in * self.input + tokens_out * self.output) / 1e6


class EndpointModel(Decodes):
    backend: Literal["openai"]
    url: str
    name: str
    key_env: str | None = None
    concurrency: Count = 32
    timeout: Positive = 300
    retries: Annotated[int, Field(ge=0)] = 4
    price: Price | None = None

    @field_validator("url")
    @classmethod
    def _plain_http(cls, url: str) -> str:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError("is not a web address. Write it as http://127.0.0.1:8000/v1.")
        if parts.username or parts.password or parts.query:
            raise ValueError("holds a login or a query, which would be stored. Put the key in `key_env`.")
        return url.rstrip("/").removesuffix("/chat/completions")

    @field_validator("key_env")
    @classmethod
    def _a_variable_name(cls, name: str | None) -> str | None:
        if name is not None and not re.fullmatch(r"[A-Za-z_]\w*", name):
            raise ValueError("must be the name of an environment variable, not the key itself.")
        return name


class Prompted(Decodes):
    kind: Literal["prompted"]
    model: str
    system: Names = Field(default=[])
    examples: str | None = None
    shots: Count = 6
    debias: str | None = None

    def references(self) -> Iterator[Reference]:
        yield Reference("model", self.model, "model")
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


class Learns(OverRows):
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


class ChoiceSuite(OverRows, Decodes):
    kind: Literal["choice"]
    orders: Count | None = None
    in_sample: bool = False


class KeyedSuite(Decodes):
    kind: Literal["keyed"]
    data: str
    grader: Literal["exact"] = "exact"
    loop_threshold: Share = 0.15
    in_sample: bool = False

    def references(self) -> Iterator[Reference]:
        yield Reference("data", self.data, "rows")


class Gate(Table):
    candidates: SomeNames
    control: str | None = None
    suites: SomeNames
    criteria: SomeNames
    primary: str | None = None
    margin: Share | None = None
    require: Literal["value", "interval"] = "value"

    @property
    def entrants(self) -> list[str]:
        """The control first, then the candidates."""
        return list(dict.fromkeys([*([self.control] if self.control else []), *self.candidates]))

    def references(self) -> Iterator[Reference]:
        yield from (Reference("candidates", name, "candidate") for name in self.candidates)
        yield from (Reference("suites", name, "suite") for name in self.suites)
        if self.control:
            yield Reference("control", self.control, "candidate")


Model = LocalModel | EndpointModel
Training = Words | Encoder | TwoStage
Suite = ChoiceSuite | KeyedSuite
Candidate = Prompted | Rule | Recorded | Python | Person | Decision | Compose


class Lab(Table):
    data: dict[str, Data] = Field(default={})
    choices: dict[str, Choice] = Field(default={})
    models: dict[str, Annotated[Model, Field(discriminator="backend")]] = Field(default={})
    candidates: dict[str, Annotated[Candidate, Field(discriminator="kind")]] = Field(default={})
    labels: dict[str, Labels] = Field(default={})
    train: dict[str, Annotated[Training, Field(discriminator="kind")]] = Field(default={})
    suites: dict[str, Annotated[Suite, Field(discriminator="kind")]] = Field(default={})
    gates: dict[str, Gate] = Field(default={})

    def entries(self) -> Iterator[tuple[str, str, Table]]:
        """Yield each table with its section and name."""
        for section in Lab.model_fields:
            yield from ((section, name, table) for name, table in getattr(self, section).items())

    def tables(self) -> dict[str, Table]:
        return {name: table for _, name, table in self.entries()}

    def only(self, names: set[str]) -> "Lab":
        kept = {
            section: {name: table for name, table in getattr(self, section).items() if name in names}
            for section in Lab.model_fields
        }
        return self.model_copy(update=kept)
