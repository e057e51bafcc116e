"""Keeps held-out rows away from whatever is fitted: training, examples and calibration."""

from typing import TYPE_CHECKING

from gatelab.store.data.resemblance import remembered_resembling
from gatelab.store.data.rows import Row
from gatelab.store.data.seals import Seals
from gatelab.store.lab.references import underlying_data

if TYPE_CHECKING:
    from gatelab.jobs.plan.experiment import Experiment


def unlike_held_out(experiment: "Experiment", source: str, rows: list[Row], spare_own_splits: bool) -> list[Row]:
    """Leave out the rows of a source that nearly repeat a held-out or sealed one.

    Training spares nothing. Examples and calibration may come from a split such as dev, which is then not held
    against itself.
    """
    snapshot, own = experiment.snapshot, underlying_data(experiment.lab, source)
    spared = {row.split for row in experiment.declared_rows(source)} if spare_own_splits else set()
    same_file = {name for name, spec in experiment.lab.data.items() if spec.path == experiment.lab.data[own].path}
    held_out = [
        row.input
        for name, dataset in snapshot.data.items()
        for row in dataset.rows
        if (row.split in dataset.held_out and (name not in same_file or row.split not in spared))
        or (name != own and name in snapshot.test_only)
    ]
    leaks = set(remembered_resembling(experiment.book.db, [row.input for row in rows], held_out))
    nearly_sealed = Seals(snapshot.nearly_sealed)
    return [row for index, row in enumerate(rows) if index not in leaks and row.input not in nearly_sealed]
