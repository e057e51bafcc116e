"""Keeps held-out rows away from whatever is fitted: training, examples and calibration."""

from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING

from sqlite_utils import Database

from gatelab.store.data.datasets import group_key
from gatelab.store.data.resemblance import remembered_resembling
from gatelab.store.data.rows import Row
from gatelab.store.data.seals import Seals
from gatelab.store.lab.references import underlying_data

if TYPE_CHECKING:
    from gatelab.jobs.plan.experiment import Experiment

LONG_KEY = 100


def unlike_held_out(experiment: Experiment, source: str, rows: list[Row], spare_own_splits: bool) -> list[Row]:
    """Leave out the rows of a source that nearly repeat a held-out or sealed one.

    Training spares nothing. Examples and calibration may come from a split such as dev, which is then not held
    against itself.
    """
    snapshot, lab, own = experiment.snapshot, experiment.lab, underlying_data(experiment.lab, source)
    spared = {row.split for row in experiment.declared_rows(source)} if spare_own_splits else set()
    same_file = {name for name, spec in lab.data.items() if own in lab.data and spec.path == lab.data[own].path}
    tables = [(name, dataset.rows) for name, dataset in snapshot.data.items()]
    tables += [(underlying_data(lab, name), experiment.declared_rows(name)) for name in lab.templates()]
    held_out = [
        row
        for name, rows_of_table in tables
        for row in rows_of_table
        if (row.split in snapshot.data[name].held_out and (name not in same_file or row.split not in spared))
        or (name != own and name in snapshot.test_only)
    ]
    leaks, nearly_sealed = giving_away(experiment.book.db, rows, held_out), Seals(snapshot.nearly_sealed)
    return [row for index, row in enumerate(rows) if index not in leaks and not nearly_sealed.hold(row)]


def giving_away(db: Database, rows: list[Row], held_out: list[Row]) -> set[int]:
    """Return the indices of the rows that would show a held-out row, or its reference answer."""

    def alike(texts_of: Callable[[Row], list[str]], others: list[str]) -> set[int]:
        owners = [(index, text) for index, row in enumerate(rows) for text in texts_of(row)] if others else []
        return {owners[at][0] for at in remembered_resembling(db, [text for _, text in owners], others)}

    plain, templated = ([row.input for row in held_out if bool(row.gist) == kind] for kind in (False, True))
    # A short key is a label, and one that several rows share is a stock answer.
    keyed = Counter(
        target for target, _ in {(row.target, row.place) for row in held_out if len(row.target) >= LONG_KEY}
    )
    return (
        alike(lambda row: row.exposes, [text for row in held_out for text in row.known_by])
        | alike(lambda row: [row.input] * bool(row.gist), plain if any(row.gist for row in rows) else [])
        | alike(lambda row: [] if row.gist else row.exposes, templated)
        | alike(lambda row: [row.target], sorted(target for target, count in keyed.items() if count == 1))
    )


def fit_for_training(
    experiment: Experiment, source: str, rows: list[Row], needs_target: bool = True
) -> tuple[list[Row], dict[str, int]]:
    """Return the rows that may be trained on, and how many were left out for each reason."""
    snapshot, own = experiment.snapshot, underlying_data(experiment.lab, source)
    labelled = free = [row for row in rows if row.target or not needs_target]
    if spec := experiment.lab.data.get(own):
        drawn_out = {group for dataset in snapshot.data.values() for group in dataset.drawn_out_groups}
        groups = {row.group: row for row in rows if row.group}
        held_groups = {name for name, row in groups.items() if group_key(spec, row) in drawn_out}
        free = [row for row in labelled if row.group not in held_groups]
    # What a model wrote from a held-out row need not resemble it.
    held_splits = experiment.held_out_splits(source)
    usable = unlike_held_out(experiment, source, [row for row in free if row.split not in held_splits], False)
    return usable, {
        "without a target": len(rows) - len(labelled),
        "of a held-out group": len(labelled) - len(free),
        "resembling a held-out row": len(free) - len(usable),
    }
