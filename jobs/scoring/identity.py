"""Tells a candidate from another that came of the same definition.

Its definition is known before any work. But a sweep's choice, and the rows of a ledger or a family, rest on answers,
and asking again can change them. The first outcome goes by the definition's name, and each other gets its own.
"""

from collections.abc import Iterator, Sequence

from gatelab.jobs.candidates.base import Candidate
from gatelab.jobs.candidates.compose import Composition
from gatelab.jobs.candidates.prompted import PromptedCandidate
from gatelab.jobs.plan.experiment import Experiment
from gatelab.store.content import digest, fold
from gatelab.store.data.rows import Row
from gatelab.store.lab.references import closure
from gatelab.store.lockfile import LockFile, Making, read_lock


class Identity:
    def __init__(self, experiment: Experiment, seeds: Sequence[Candidate], rows: list[Row], complete: bool) -> None:
        lab = experiment.lab
        self.content = self._defined = digest(*(candidate.content(rows) for candidate in seeds))
        self._outcome = None
        if any(lab.derived(n) or (n in lab.train and lab.train[n].sweep) for n in closure(lab, [seeds[0].name])):
            self._outcome = digest([*_learned_from(experiment, seeds[0])]) if complete else None
            # Until its answers are in, it is taken to come out as it last did.
            making = read_lock(experiment.folder).makings.get(self._defined)
            if making and (outcome := self._outcome or making.latest) != making.first:
                self.content = digest(self._defined, outcome)

    @property
    def came_out_otherwise(self) -> bool:
        return self.content != self._defined

    def record(self, lock: LockFile) -> None:
        if outcome := self._outcome:
            lock.makings.setdefault(self._defined, Making(first=outcome, latest=outcome)).latest = outcome


def _learned_from(experiment: Experiment, candidate: Candidate) -> Iterator[object]:
    for part in candidate.whole():
        if part.training:
            yield part.training.folder.name  # a digest of its settings and its final rows
        if isinstance(part, PromptedCandidate):
            yield _said(part.examples), _said(part.debias_rows)
        if isinstance(part, Composition) and part.spec.calibrate:
            yield _said(experiment.rows_to_fit_on(part.spec.calibrate).rows)


def _said(rows: list[Row]) -> list[tuple[str, str]]:
    return sorted((row.input, fold(row.target)) for row in rows)
