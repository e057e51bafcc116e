"""A snapshot is stored with the paths inside its lab made relative, so that the lab can be moved or copied."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gatelab.jobs.plan.snapshot import FrozenCorpus, Snapshot

Change = Callable[[str], str]


def relative(path: str, root: Path) -> str:
    return str(Path(path).relative_to(root)) if Path(path).is_relative_to(root) else path


def with_paths(snapshot: Snapshot, change: Change) -> Snapshot:
    weights = {
        name: each if each.on_hub else replace(each, location=change(each.location))
        for name, each in snapshot.weights.items()
    }
    runtimes = {
        name: replace(
            each,
            program=each.program and change(each.program),
            files={written: change(file) for written, file in each.files.items()},
        )
        for name, each in snapshot.runtimes.items()
    }
    corpora = {name: _corpus_with_paths(each, change) for name, each in snapshot.corpora.items()}
    incumbents = {
        gate: each.model_copy(update={"snapshot": each.snapshot and with_paths(each.snapshot, change)})
        for gate, each in snapshot.incumbents.items()
    }
    return snapshot.model_copy(
        update={"weights": weights, "runtimes": runtimes, "corpora": corpora, "incumbents": incumbents}
    )


def _corpus_with_paths(corpus: FrozenCorpus, change: Change) -> FrozenCorpus:
    address = corpus.address._replace(file=corpus.address.file and change(corpus.address.file))
    return corpus.model_copy(update={"address": address, "folder": corpus.folder and change(corpus.folder)})
