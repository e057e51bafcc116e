"""A snapshot, read against the stored answers. Each ledger, training and suite is worked out once."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from gatelab.jobs.candidates.base import Candidate, Question
from gatelab.jobs.candidates.kinds import build_candidate, build_model
from gatelab.jobs.families.family import Family
from gatelab.jobs.families.sources import starting_rows
from gatelab.jobs.plan.book import NOTHING, Book, Call, Waits
from gatelab.jobs.plan.leaks import unlike_held_out
from gatelab.jobs.plan.snapshot import Snapshot
from gatelab.jobs.steps.benches import Timed
from gatelab.jobs.steps.decision import DecisionTraining
from gatelab.jobs.steps.fits import Fit
from gatelab.jobs.steps.ledger import Ledger
from gatelab.jobs.steps.lora import LoraTraining
from gatelab.jobs.steps.refresh import Refresh
from gatelab.jobs.steps.training import Training
from gatelab.store.content import digest, fold
from gatelab.store.data.rows import Row, pick_split, with_option_targets
from gatelab.store.folder import LabFolder
from gatelab.store.lab.fields import split_source
from gatelab.store.lab.references import underlying_data
from gatelab.store.lab.training import Lora

if TYPE_CHECKING:
    from gatelab.jobs.scoring.sweep import Sweep


class Rows(NamedTuple):
    rows: list[Row]
    waits: Waits
    """If any, a ledger or a family is unfinished, and `rows` are those that it may admit."""


class Experiment:
    def __init__(self, snapshot: Snapshot, folder: LabFolder, book: Book) -> None:
        self.snapshot = snapshot
        self.lab = snapshot.lab
        self.folder = folder
        self.book = book
        self.calls_to_make: dict[str, list[Call]] = {}
        """The answers that each ledger and family rests on."""
        self._worked_out: dict[Hashable, Any] = {}

    def once[T](self, key: Hashable, work_out: Callable[[], T], kind: str = "ask") -> T:
        if key not in self._worked_out:
            # What it needs does not depend on who happens to ask first.
            with self.book.context(NOTHING, kind), self.book.wanting(True):
                self._worked_out[key] = work_out()
        return cast(T, self._worked_out[key])

    def candidate(self, name: str) -> Candidate:
        return self.once(("candidate", name), lambda: build_candidate(self, name))

    def ledger(self, name: str) -> Ledger:
        return self.once(("ledger", name), lambda: self._noting_calls(Ledger, name), kind="label")

    def family(self, name: str) -> Family:
        return self.once(("family", name), lambda: self._noting_calls(Family, name), kind="write")

    def _noting_calls[T](self, make: Callable[[Experiment, str], T], name: str) -> T:
        with self.book.noting(self.calls_to_make.setdefault(name, [])):
            return make(self, name)

    def corpus(self, name: str) -> Refresh:
        return self.once(("corpus", name), lambda: Refresh(self, name))

    def training(self, name: str) -> Training:
        return self.once(("training", name), lambda: self._training(name, 0))

    def _training(self, name: str, number: int) -> Training:
        fit = Fit(name, number, self.sweep(name) if self.lab.train[name].sweep else None)
        spec = self.lab.train[fit.table]
        spec = spec.model_copy(update={"seed": getattr(spec, "seed", 0) + number}) if number else spec
        return LoraTraining(self, fit, spec) if isinstance(spec, Lora) else DecisionTraining(self, fit, spec)

    def sweep(self, name: str) -> Sweep:
        from gatelab.jobs.scoring.sweep import Sweep

        return self.once(("sweep", name), lambda: Sweep(self, name))

    def reseeded(self, name: str) -> list[Experiment]:
        """Return the experiment once more for each further seed of the trainings that a candidate is made of."""
        trainings = [part.training for part in self.candidate(name).whole() if part.training]
        seeds = max((self.lab.train[training.name].seeds for training in trainings), default=1)
        return [self.once(("reseeded", number), partial(_Reseeded, self, number)) for number in range(1, seeds)]

    def fits(self, name: str) -> list[Training]:
        return [each.training(name) for each in (self, *self.reseeded(name))]

    def decision(self, name: str) -> DecisionTraining:
        return cast(DecisionTraining, self.training(name))

    def lora(self, name: str) -> LoraTraining:
        return cast(LoraTraining, self.training(name))

    def bench(self, name: str) -> dict[str, Timed]:
        bench = self.lab.benches[name]
        return {m: Timed(self.book, build_model(self, m), bench, self.snapshot.machine) for m in bench.models}

    def question(self, choice: str) -> Question:
        return Question(self.lab.choices[choice].question, tuple(self.snapshot.options[choice]), choice)

    def declared_rows(self, source: str) -> list[Row]:
        """Return the rows of a data table or a corpus, or those that a ledger or a family starts from."""
        name, split = split_source(source)
        if name in self.lab.corpora:
            return pick_split(name, self.snapshot.documents[name], split)
        if name in self.lab.families:
            return pick_split(name, [row for row, rejected in self.starting_rows(name) if not rejected], split)
        if name in self.lab.labels:
            return pick_split(name, self.declared_rows(self.lab.labels[name].data), split)
        dataset = self.snapshot.data[name]
        return pick_split(name, dataset.rows, split, dataset.sealed)

    def held_out_splits(self, source: str) -> list[str]:
        """A corpus has none."""
        dataset = self.snapshot.data.get(underlying_data(self.lab, source))
        return dataset.held_out if dataset else []

    def starting_rows(self, family: str) -> list[tuple[Row, str | None]]:
        spec = self.lab.families[family]
        return self.once(("starting rows", family), lambda: starting_rows(family, spec, self.declared_rows(spec.data)))

    def rows(self, source: str, choice: str | None = None) -> Rows:
        """With a choice, each target is checked against its options."""
        name, split = split_source(source)
        rows, waits = self.declared_rows(source), NOTHING
        if self.lab.derived(name):
            made = self.ledger(name) if name in self.lab.labels else self.family(name)
            # An unfinished family's rows are stand-ins, but as many as it may have.
            if not (waits := made.waits) or name in self.lab.families:
                rows = [row for row in made.admitted if split is None or row.split == fold(split)]
        return Rows(
            with_option_targets(rows, self.question(choice).names, f"[choices.{choice}]") if choice else rows, waits
        )

    def rows_content(self, source: str) -> str:
        """Name rows by what they say, before any labelling is done. Their order and ids do not count."""
        name, split = split_source(source)
        if name in self.lab.labels:
            return digest(self.ledger(name).content, fold(split or ""))
        rows = self.declared_rows(source)
        spelt = str if name in self.lab.families else fold
        said = digest(sorted((row.input, spelt(row.target), row.group, *row.earlier) for row in rows))
        return digest(said, self.family(name).content(rows)) if name in self.lab.families else said

    def rows_to_fit_on(self, source: str) -> Rows:
        """Return the rows that may serve as examples, or for calibration."""
        rows, waits = self.rows(source)
        return self.once(("to fit on", source), lambda: Rows(unlike_held_out(self, source, rows, True), waits))

    def content_to_fit_on(self, source: str) -> str:
        usable = unlike_held_out(self, source, self.declared_rows(source), spare_own_splits=True)
        return digest(self.rows_content(source), sorted(row.input for row in usable))


class _Reseeded(Experiment):
    """Only the trainings differ. Rows, labels and a sweep's choice are the first seed's."""

    def __init__(self, first: Experiment, number: int) -> None:
        super().__init__(first.snapshot, first.folder, first.book)
        self._first, self._number = first, number
        for shared in ("ledger", "family", "corpus", "sweep", "starting_rows", "rows_to_fit_on"):
            setattr(self, shared, getattr(first, shared))

    def training(self, name: str) -> Training:
        if not (number := self._number % self.lab.train[name].seeds):
            return self._first.training(name)
        return self._first.once(("training", name, number), lambda: self._first._training(name, number))
