"""A lab as it stood when work was submitted. Jobs and scorecards read this, never the user's files."""

from contextlib import suppress

from pydantic import BaseModel, ConfigDict

from gatelab.backends.local.decisions.manifest import Manifest
from gatelab.backends.machine.weights import Weights
from gatelab.backends.servers.runtimes import Runtime
from gatelab.jobs.plan.places import relative, with_paths
from gatelab.store.content import digest
from gatelab.store.corpus.chunks import Address
from gatelab.store.data.rows import Dataset, Row
from gatelab.store.data.sidecars import Operation, RecordedAnswers
from gatelab.store.errors import LabError
from gatelab.store.files import write_whole
from gatelab.store.folder import LabFolder
from gatelab.store.lab.schema import Lab
from gatelab.store.records import Option

ERRAND = "(errand)"
"""The goal of `gatelab try` and `gatelab ask`. No table can have this name."""


class _Frozen(BaseModel):
    model_config = ConfigDict(defer_build=True)


class Errand(_Frozen):
    candidate: str
    suite: str | None = None
    limit: int | None = None
    against: str | None = None
    choice: str | None = None
    rows: list[Row] = []
    whole: bool = False
    """Whether it is to leave the lab or be served, so that all its weights must be made."""


class Adapter(_Frozen):
    base: str
    """As written."""
    plain: bool
    """Whether vLLM can apply it without a merge."""


class FrozenCorpus(_Frozen):
    """As it will be once it is refreshed."""

    address: Address
    folder: str | None
    version: str
    embedding: str
    stale: bool
    documents: int
    repeats: int
    """Documents whose URL an earlier one has."""
    skipped: int
    """Files of other kinds."""
    empty: list[str]
    """Files, or rows of them, that gave no text."""
    sealed: list[str]
    """The URLs of documents that are sealed rows."""


class Incumbent(_Frozen):
    """A promoted candidate, as it was then."""

    candidate: str
    content: str
    snapshot: Snapshot | None


class Snapshot(_Frozen):
    lab: Lab
    base: str = "."
    """The folder that its paths start from, relative to the lab's."""
    data: dict[str, Dataset] = {}
    test_only: list[str] = []
    """Data tables without splits that a gate scores, and that training must therefore not resemble."""
    sealed: list[str] = []
    nearly_sealed: list[str] = []
    """Digests: of the sealed texts, and of the open ones that nearly repeat one."""
    corpora: dict[str, FrozenCorpus] = {}
    documents: dict[str, list[Row]] = {}
    """Of the corpora that families are made from."""
    options: dict[str, list[Option]] = {}
    texts: dict[str, str] = {}
    operations: dict[str, list[Operation]] = {}
    recorded: dict[str, RecordedAnswers] = {}
    kept_answers: dict[str, RecordedAnswers] = {}
    """Those of a promoted recorded candidate, by the rows' texts."""
    weights: dict[str, Weights] = {}
    adapters: dict[str, Adapter] = {}
    runtimes: dict[str, Runtime] = {}
    """Both by the model's name."""
    manifests: dict[str, Manifest] = {}
    dtype: str = "float32"
    hardware: str = ""
    machine: str = ""
    """What a bench ran on."""
    versions: dict[str, str] = {}
    incumbents: dict[str, Incumbent] = {}
    errand: Errand | None = None
    fail_fast: bool = False

    def save(self, folder: LabFolder, key: str | None = None) -> str:
        content = with_paths(self, lambda path: relative(path, folder.root)).model_dump_json(exclude_defaults=True)
        key = key or digest(content)
        if not (path := folder.snapshot(key)).exists() or path.read_bytes() != content.encode():
            write_whole(path, content.encode())
        return key

    @classmethod
    def load(cls, folder: LabFolder, key: str) -> Snapshot:
        with suppress(FileNotFoundError, ValueError):
            content = folder.snapshot(key).read_text(encoding="utf-8")
            # What is promoted or served is stored under a name, and any other under its own hash.
            if "-" in key or digest(content) == key:
                return with_paths(cls.model_validate_json(content), lambda path: str(folder.root / path))
        raise LabError(f"{folder.snapshot(key)} is missing or damaged. Restore it, or delete it and run again.")
