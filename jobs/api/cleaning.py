"""Finds the artifacts that nothing uses, and frees them. What labs share, such as the model cache, is left alone."""

import shutil
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from gatelab.backends.local.decisions.manifest import MANIFEST
from gatelab.backends.machine.artifacts import Damaged
from gatelab.backends.machine.weights import ADAPTER_CONFIG
from gatelab.backends.models import OnThisMachine
from gatelab.jobs.api.workspace import Workspace, service_key
from gatelab.jobs.plan.book import Book
from gatelab.jobs.plan.experiment import Experiment
from gatelab.jobs.plan.snapshot import Snapshot
from gatelab.jobs.serving.wishes import read_wishes
from gatelab.store.db.jobs import active_jobs
from gatelab.store.db.runs import Window, get_run
from gatelab.store.errors import LabError, listing
from gatelab.store.flocks import is_held, locked
from gatelab.store.folder import LabFolder
from gatelab.store.lab.references import closure, names_for

_BY_PREFIX = {".": "unfinished", "checkpoint-": "checkpoint", "served-": "served copy"}
_BY_FILE = {MANIFEST: "Decision", ADAPTER_CONFIG: "LoRA"}


@dataclass
class Unused:
    name: str
    kind: str
    made: float
    bytes: int
    """That it would free. A file that is linked into something that stays frees none."""


def unused(workspace: Workspace) -> list[Unused]:
    if active := active_jobs(workspace.db):
        raise LabError(
            f"Nothing is freed while jobs are active: {listing(job.label for job in active)}. "
            "Follow them with `gatelab wait`, or cancel them."
        )
    artifacts = workspace.folder.artifact("").resolve()
    paths = (path.resolve() for path in (*_of_the_lab(workspace), *_of_runs(workspace), *_in_service(workspace)))
    used = {path.relative_to(artifacts).parts[0] for path in paths if artifacts in path.parents}
    found, links_seen = [], Counter[int]()
    for folder in sorted(path for path in artifacts.iterdir() if path.is_dir() and not path.is_symlink()):
        if folder.name.removeprefix("checkpoint-") not in used and not _is_being_made(folder):
            size = 0
            for stat in (file.lstat() for file in folder.rglob("*") if file.is_file()):
                links_seen[stat.st_ino] += 1
                size += stat.st_size * (links_seen[stat.st_ino] == stat.st_nlink)
            found.append(Unused(folder.name, _kind(folder), folder.stat().st_mtime, size))
    return sorted(found, key=lambda each: -each.bytes)


def free(start: Path, shown: list[Unused]) -> list[Unused]:
    """Free those that are still unused, as the lab may have changed while they were shown."""
    workspace, names = Workspace(start), {each.name for each in shown}
    with locked(workspace.folder.flock("worker-start")):  # which no job is queued without
        freed = [each for each in unused(workspace) if each.name in names]
        for each in freed:
            # Renamed first, or a half-deleted folder would be taken for a finished one.
            folder = workspace.folder.artifact(each.name)
            shutil.rmtree(folder.rename(folder.with_name(f".{each.name.lstrip('.')}.freed")))
    return freed


def _of_the_lab(workspace: Workspace) -> Iterator[Path]:
    # No answer is due again in this window, or one lost request would make all that was trained on it look stale.
    book = Book(workspace.db, Window(since=0))
    return _made_and_read(Experiment(workspace.freeze(workspace.lab.tables()), workspace.folder, book))


def _of_runs(workspace: Workspace) -> Iterator[Path]:
    """A scorecard finds a trained candidate's answers by its files. It needs no converted weights."""
    distinct = "select max(id) from runs group by snapshot, coalesce(upto, -id)"
    for (run_id,) in workspace.db.execute(distinct).fetchall():
        run = get_run(workspace.db, run_id)
        if workspace.folder.snapshot(run.snapshot).exists():
            snapshot = Snapshot.load(workspace.folder, run.snapshot)
            then = Experiment(snapshot, workspace.folder, Book(workspace.db, run.window))
            for name in closure(then.lab, then.lab.gates) & then.lab.train.keys():
                try:
                    yield from [fit.folder for fit in then.fits(name)]
                except Damaged:
                    raise
                except LabError:  # that run failed, and has no scorecard
                    continue


def _in_service(workspace: Workspace) -> Iterator[Path]:
    """All that was ever promoted, since a roll-back reaches it, and what is served, from whichever lab."""
    wishes = read_wishes()
    promoted = workspace.folder.artifact("").glob(service_key("*"))
    kept = [(workspace.folder, folder.name) for folder in promoted]
    kept += [(LabFolder(wish.lab), wish.snapshot) for wish in (wishes.current, wishes.fallback) if wish]
    for folder, key in kept:
        yield folder.artifact(key)
        if folder.snapshot(key).exists():
            yield from _made_and_read(Experiment(Snapshot.load(folder, key), folder, Book(workspace.db, Window(0))))


def _made_and_read(experiment: Experiment) -> Iterator[Path]:
    yield from (Path(weights.location) for weights in experiment.snapshot.weights.values() if not weights.on_hub)
    yield from (Path(file) for runtime in experiment.snapshot.runtimes.values() for file in runtime.files.values())
    for name in names_for(experiment.lab, "candidate"):
        for candidate in (each.candidate(name) for each in (experiment, *experiment.reseeded(name))):
            yield from (part.training.folder for part in candidate.whole() if part.training)
            for model in candidate.models():
                yield from (step.folder for step in model.prepared.steps) if isinstance(model, OnThisMachine) else ()


def _is_being_made(folder: Path) -> bool:
    """`serve` and `promote` make their copies with no job."""
    return is_held(folder.with_name(f".{folder.name.lstrip('.').partition('.')[0]}-lock"))


def _kind(folder: Path) -> str:
    kinds = [kind for prefix, kind in _BY_PREFIX.items() if folder.name.startswith(prefix)]
    return [*kinds, *(kind for file, kind in _BY_FILE.items() if (folder / file).exists()), "conversion"][0]
