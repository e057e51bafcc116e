"""What a scorecard cost, and what it was made from."""

import json
from dataclasses import asdict
from datetime import UTC, datetime
from typing import Any

from gatelab.backends.machine.cards import CPU
from gatelab.backends.models import Endpoint, Function, LanguageModel, OnThisMachine
from gatelab.backends.protocol import Decoding
from gatelab.jobs.candidates.prompted import PromptedCandidate
from gatelab.jobs.plan.book import Call, runtime_key, training_subject
from gatelab.jobs.scoring.card import Cost
from gatelab.jobs.scoring.contest import Contest
from gatelab.jobs.scoring.locks import definition
from gatelab.jobs.steps.lora import LoraTraining
from gatelab.store.content import digest
from gatelab.store.db.connection import recall
from gatelab.store.db.runs import Run, time_taken
from gatelab.store.lab.references import closure
from gatelab.store.lockfile import LockFile


def calls_of(contest: Contest) -> list[Call]:
    """Return each stored answer that the gate's figures rest on, once."""

    def gather() -> list[Call]:
        sittings = [s for entrant in (*contest.entrants.values(), *contest.bouts) for s in entrant.every_sitting]
        answers = [answer for sitting in sittings for answer in (*sitting.every_answer, *(sitting.marks or ()))]
        answers += [verdict for each in contest.calibrations.values() for verdict in each.verdicts]
        return list({call.stored.id: call for answer in answers for call in answer.calls}.values())

    return contest.experiment.once(("calls", contest.gate), gather)


def cost(contest: Contest, run: Run) -> Cost:
    experiment = contest.experiment
    for_data = [
        call for name in closure(experiment.lab, [contest.gate]) for call in experiment.calls_to_make.get(name, ())
    ]
    calls = list({call.stored.id: call for call in (*calls_of(contest), *for_data)}.values())
    replies = [call.stored.reply for call in calls]
    priced = [call.cost or 0 for call in calls if isinstance(call.model, Endpoint) and call.model.spec.price]
    trainings = [training for entrant in contest.entrants.values() for training in entrant.trainings]
    loras = [training_subject(training.content) for training in trainings if isinstance(training, LoraTraining)]
    wall, held = time_taken(contest.experiment.book.db, contest.gate, run.id, loras)
    return Cost(
        wall_seconds=wall or None,
        gpu_minutes=sum(seconds for cards, seconds in held.items() if json.loads(cards) != [CPU]) / 60,
        model_seconds=sum(reply.seconds or 0 for reply in replies),
        answers=len(calls),
        tokens_in=sum(reply.tokens_in for reply in replies),
        tokens_out=sum(reply.tokens_out for reply in replies),
        money=sum(priced) if priced else None,
    )


def _day(moment: float) -> str:
    return datetime.fromtimestamp(moment, UTC).date().isoformat()


def of_the_run(run: Run) -> dict[str, Any]:
    return {"run": run.id, "date": _day(run.at)}


def provenance(contest: Contest, lock: LockFile, run: Run) -> dict[str, Any]:
    experiment, snapshot = contest.experiment, contest.experiment.snapshot
    by_model: dict[str, list[Call]] = {}
    for call in calls_of(contest):
        by_model.setdefault(call.model.name, []).append(call)
    parts = {part.name: part for entrant in contest.entrants.values() for part in entrant.candidate.whole()}
    decoding = {name: Decoding(**p.decoding) for name, p in parts.items() if isinstance(p, PromptedCandidate)}
    by_suite = {name: settings for name in contest.spec.suites if (settings := experiment.lab.suites[name].decoding())}
    return {
        **of_the_run(run),
        "locked_at": lock.gates[contest.gate].locked_at if contest.gate in lock.gates else None,
        "lock": digest(definition(contest)),
        "data": {suite: experiment.rows_content(experiment.lab.suites[suite].data) for suite in contest.spec.suites},
        "weights": {name: _weights(contest, calls) for name, calls in by_model.items()},
        "decoding": {name: asdict(settings) for name, settings in decoding.items()} | by_suite,
        "versions": snapshot.versions,
        "hardware": snapshot.hardware or None,
    }


def _weights(contest: Contest, calls: list[Call]) -> str:
    model = calls[0].model
    if isinstance(model, Endpoint):
        days = dict.fromkeys(_day(pick(call.stored.at for call in calls)) for pick in (min, max))
        return f"{model.spec.name} behind an endpoint, asked {' to '.join(days)}"
    if isinstance(model, Function):
        return f"{model.file.name} {model.key}"
    origins = model.prepared.origins if isinstance(model, OnThisMachine) else model.reads
    named = " with the adapter ".join(f"{f'{w.location}@' if w.on_hub else ''}{w.content}" for w in origins)
    if not isinstance(model, OnThisMachine):
        return named
    named += "".join(f", to {step.label}" for step in model.prepared.steps)
    if isinstance(model, LanguageModel):
        return f"{named} in {model.dtype}"
    return f"{named}, on {recall(contest.experiment.book.db, runtime_key(model))}"
