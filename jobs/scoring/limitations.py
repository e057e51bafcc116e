"""The limitations that apply to a scorecard."""

from collections.abc import Iterator
from datetime import datetime

from gatelab.backends.models import Retriever
from gatelab.jobs.candidates.base import Candidate
from gatelab.jobs.candidates.recorded import RecordedCandidate
from gatelab.jobs.plan.leaks import LONG_KEY
from gatelab.jobs.scoring.card import CandidateCard
from gatelab.jobs.scoring.contest import Contest
from gatelab.jobs.scoring.entrant import tested_rows
from gatelab.jobs.scoring.judges import Judge
from gatelab.jobs.scoring.locks import family
from gatelab.jobs.scoring.provenance import calls_of
from gatelab.jobs.steps.decision import DecisionTraining
from gatelab.jobs.steps.lora import LoraTraining
from gatelab.store.content import bare_words, digest
from gatelab.store.errors import listing
from gatelab.store.lab.candidates import Rule
from gatelab.store.lab.fields import split_source
from gatelab.store.lab.references import closure, underlying_data, writing_family
from gatelab.store.lab.written import WrittenSuite
from gatelab.store.lockfile import LockFile

_WIDE = 0.1


def limitations(contest: Contest, cards: dict[str, CandidateCard], lock: LockFile) -> list[str]:
    return [
        *_of_keys(contest),
        *_of_training(contest),
        *_of_judges(contest),
        *_of_retrieval(contest),
        *_of_answers(contest, cards),
        *_of_history(contest, lock),
    ]


def _of_keys(contest: Contest) -> Iterator[str]:
    experiment, lab = contest.experiment, contest.experiment.lab
    writers = set()
    for suite in (lab.suites[name] for name in contest.spec.suites if not lab.suites[name].in_sample):
        name = split_source(suite.data)[0]
        writers |= set(data.written_by if (data := lab.data.get(underlying_data(lab, name))) else ())
        if written := writing_family(lab, name):
            yield f"The rows of {suite.data} were written by {written.writer}."
            writers |= closure(lab, [written.writer]) & {*lab.models, *lab.candidates, *lab.train}
        if name in lab.labels:
            declared = {row.id for row in experiment.declared_rows(suite.data)}
            left = [e for e in experiment.ledger(name).entries if e.row.id in declared and e.fate != "admitted"]
            disputed = sum(entry.fate == "disputed" for entry in left)
            yield (
                f"The keys in {suite.data} are the consensus of {listing(lab.labels[name].sources)}, not independent "
                f"verification. Left out: {disputed} disputed rows, and {len(left) - disputed} others."
            )
            writers |= closure(lab, lab.labels[name].sources) & {*lab.models, *lab.candidates, *lab.train}
    involved = {entrant: closure(lab, [entrant]) for entrant in contest.entrants}
    rules = {n: rule for n, rule in lab.candidates.items() if isinstance(rule, Rule) and n in closure(lab, involved)}
    for writer in sorted(writers):
        favoured = [entrant for entrant, names in involved.items() if writer in names]
        tables = [name for name, rule in rules.items() if writer in rule.written_by]
        also = f", and also the table of {listing(tables)}" if tables else ""
        also += f". That favours {listing(favoured)}, whose answers rest on it" if favoured else ""
        if also or writer not in lab.tables():
            yield f"Keys were written by {writer}{also}."


def _of_training(contest: Contest) -> Iterator[str]:
    lab = contest.experiment.lab
    trainings = {training.name: training for entrant in contest.entrants.values() for training in entrant.trainings}
    if seeded := [name for name, training in trainings.items() if training.base and lab.train[name].seeds == 1]:
        yield f"One fit with one seed stands for {listing(seeded)}."
    plain = [entrant.candidate for entrant in contest.entrants.values() if not entrant.trainings]
    untuned = {weights for candidate in plain for model in candidate.models() for weights in model.rests_on}
    for name, training in trainings.items():
        report = training.report()
        if leaks := sum(count for reason, count in report.left_out.items() if "held-out" in reason):
            yield f"Training rows of {name} that were left out for being held out, or too like one that is: {leaks}."
        tested = {row.group for row in tested_rows(contest.experiment, contest.spec.suites)}
        taught, listed = (
            set(training.seen_texts()),
            training.table_rows if isinstance(training, DecisionTraining) else [],
        )
        if known := tested & {row.group for row in listed if row.input in taught}:
            yield (
                f"{name} also learned from an operation table that lists {len(known)} of the gate's groups. "
                "Like a rule, it knows those by name and example."
            )
        if (sweep := report.sweep) and sweep.chosen:
            yield f"{name} is the best of {len(sweep.arms)} settings on {sweep.metric}, which no gate scores."
        if report.lora and report.lora.too_long:
            yield f"Training rows of {name} that were left out for being too long: {len(report.lora.too_long)}."
        if isinstance(training, LoraTraining) and training.base.identity not in untuned:
            yield f"The base of {name} is not in the gate, so nothing here shows what the tuning added."
        if report.unlearned_options:
            yield f"{name} had no training rows for {listing(report.unlearned_options)}, and never answers so."
        if cut := max((link.rows_cut for link in report.links), default=0):
            yield f"Training rows of {name} that were cut to `max_length`: {cut}."


def _of_judges(contest: Contest) -> Iterator[str]:
    experiment, lab = contest.experiment, contest.experiment.lab
    suites = {name: spec for name in contest.spec.suites if isinstance(spec := lab.suites[name], WrittenSuite)}
    for judge in dict.fromkeys(spec.judge for spec in suites.values() if spec.judge):
        own = {name: spec for name, spec in suites.items() if spec.judge == judge}
        if bare := [name for name, spec in own.items() if not spec.calibrations]:
            yield f"The judge {judge} was never calibrated for {listing(bare)}, so it cannot show parity."
        for each in dict.fromkeys(name for spec in own.values() for name in spec.calibrations):
            if writers := lab.data[underlying_data(lab, lab.calibrations[each].data)].written_by:
                yield f"The labels of the calibration {each} were written by {listing(writers)}."
        weights = _weights_of(experiment.candidate(judge))
        if kin := [name for name, entrant in contest.entrants.items() if weights & _weights_of(entrant.candidate)]:
            yield f"The judge {judge} is also the model behind {listing(kin)}, and may favour its own answers."
        for name, spec in own.items():
            rubrics = {contest.calibrations[each].judge.rubric for each in spec.calibrations}
            if rubrics and Judge(experiment, spec, lab.suites[name].kind).rubric not in rubrics:
                yield f"The judge {judge} was calibrated under another rubric than that of {name}."


def _of_retrieval(contest: Contest) -> Iterator[str]:
    for name, entrant in contest.entrants.items():
        if any(isinstance(model, Retriever) for model in entrant.candidate.models()):
            pairs = [pair for s in entrant.sittings.values() for pair in zip(s.rows, s.answers[0], strict=True)]
            keyed = [(bare_words(row.target), answer) for row, answer in pairs if len(row.target) >= LONG_KEY]
            if found := sum(key in bare_words(answer.evidence) for key, answer in keyed):
                yield f"For {found} rows, {name} retrieved the reference answer itself."


def _weights_of(candidate: Candidate) -> set[str]:
    return {name for model in candidate.models() for name in model.rests_on or [digest(model.content)]}


def _of_answers(contest: Contest, cards: dict[str, CandidateCard]) -> Iterator[str]:
    figures = [card.metrics[name] for card in cards.values() if (name := str(contest.primary)) in card.metrics]
    widest = max((f.high - f.low for f in figures if f.high is not None and f.low is not None), default=0)
    if widest > _WIDE:
        yield f"Intervals on {contest.primary} are up to {widest * 100:.0f} points wide."
    for name, card in cards.items():
        if card.unscored:
            causes = "; ".join(f"{count} {cause}" for cause, count in card.unscored.items())
            yield f"Unscored answers count against {name}: {causes}."
    if contest.primary and (kept := contest.incumbent) and kept not in contest.entrants.values():
        gaps = max((sample.unscored for sample in kept.samples.get(contest.primary, ())), default=0)
        if gaps:
            yield f"What is in service is unscored on {gaps} rows, which count in its favour."
    refused = {(call.model.name, call.stored.reply.refused_settings) for call in calls_of(contest)}
    for name, settings in sorted(refused):
        if settings:
            yield f"The endpoint of {name} refuses {listing(settings)}, and used its own. Its answers may vary."
    cut = [call.model.name for call in calls_of(contest) if call.stored.reply.input_cut]
    for name in dict.fromkeys(cut):
        yield f"Rows that were too long for {name}, which read only their start: {cut.count(name)}."


def _of_history(contest: Contest, lock: LockFile) -> Iterator[str]:
    entered = {entrant.content for entrant in contest.entrants.values()}
    if earlier := {tried.content: tried.candidate for tried in family(contest, lock) if tried.content not in entered}:
        names = listing(dict.fromkeys(earlier.values()))
        yield f"Earlier tries on these rows: {len(earlier)} ({names}). Holm's correction counts them."
    if gate_lock := lock.gates.get(contest.gate):
        locked_at = datetime.fromisoformat(gate_lock.locked_at).timestamp()
        before = {call.model.name for call in calls_of(contest) if call.stored.at < locked_at}
        parts = [part for entrant in contest.entrants.values() for part in entrant.candidate.whole()]
        before |= {part.name for part in parts if isinstance(part, RecordedCandidate)}
        if before:
            yield f"Answers of {listing(sorted(before))} were made elsewhere, or before the gate was locked."
        yield from (f"Before this gate was locked, {finding}." for finding in gate_lock.earlier_gates)
        if gate_lock.amendments:
            yield "The gate was amended after it was locked."
    for seal in lock.seals:
        if seal.opened_at and seal.data in contest.experiment.lab.data:
            yield f"{seal.data}:{seal.split} was unsealed on {seal.opened_at[:10]}: {seal.reason}"
    if contest.promoted and not contest.incumbent:
        yield (
            f"What is in service, {contest.promoted.candidate} as it was promoted, cannot be scored: "
            f"{contest.incumbent_problem}. Replacing it takes `gatelab promote --override`."
        )
