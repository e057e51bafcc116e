"""A candidate that was frozen long ago, to be promoted or served. Its weights must not change; its program may."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial

from sqlite_utils import Database

from gatelab.backends.machine.artifacts import require_as_made
from gatelab.backends.machine.hashing import Remember
from gatelab.backends.models import Model, OnThisMachine
from gatelab.backends.servers.runtimes import Runtime, find_runtime, llama_cpp_runtime
from gatelab.jobs.plan.snapshot import Snapshot
from gatelab.store.db.connection import remember
from gatelab.store.errors import LabError
from gatelab.store.folder import LabFolder
from gatelab.store.lab.load import load_lab
from gatelab.store.lab.models import ServerModel


def load_kept(folder: LabFolder, db: Database, key: str) -> Snapshot:
    """Find its programs again. One that is gone stays as it was, so that its stored answers still count."""
    kept = Snapshot.load(folder, key)
    for name in kept.runtimes:
        kept.runtimes[name] = next(_runtimes(folder, kept, name, partial(remember, db)), kept.runtimes[name])
    return kept


def _runtimes(folder: LabFolder, kept: Snapshot, name: str, memo: Remember) -> Iterator[Runtime]:
    """Where it was, and then wherever the lab now says that it is."""
    spec = kept.lab.model(name)
    if not isinstance(spec, ServerModel):
        with suppress(LabError):
            yield llama_cpp_runtime()
        return
    with suppress(LabError):
        yield find_runtime(spec, folder.root / kept.base, memo, kept.runtimes[name])
    if not spec.image:
        with suppress(LabError):
            now = lab.model(name) if (lab := load_lab(folder.root)).is_model(name) else None
            program = now.program if isinstance(now, ServerModel) and now.backend == spec.backend else None
            # The files that its flags name were kept with their full paths.
            yield find_runtime(spec.model_copy(update={"program": program}), folder.root, memo, kept.runtimes[name])


def require_unchanged(model: Model, db: Database, complaint: str) -> None:
    """Check what it loads, and what any conversion would read, whose result would be kept under the old key."""
    unmade = model.prepared.unmade if isinstance(model, OnThisMachine) else ()
    for weights in [*model.reads, *(each for step in unmade for each in (step.source, step.adapter) if each)]:
        weights.require_unchanged(partial(remember, db), complaint)
        require_as_made(weights, partial(remember, db))


def require_as_promoted(models: list[Model], db: Database, gate: str) -> None:
    complaint = (
        f"has changed since it was promoted at the gate {gate!r}. Put the earlier files back; or put the new ones "
        f"through `gatelab gate {gate}` and `gatelab promote {gate}`; or run `gatelab promote {gate} --rollback`."
    )
    for model in models:
        require_unchanged(model, db, complaint)
