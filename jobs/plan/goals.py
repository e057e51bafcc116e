"""What it takes to bring a name up to date."""

from collections.abc import Iterable

from gatelab.jobs.candidates.compose import Composition
from gatelab.jobs.plan.book import Answer
from gatelab.jobs.plan.experiment import Experiment
from gatelab.jobs.plan.snapshot import ERRAND, Errand
from gatelab.jobs.scoring.calibration import calibration
from gatelab.jobs.scoring.contest import contest
from gatelab.jobs.scoring.suites import sit


def pursue(experiment: Experiment, goals: Iterable[str]) -> None:
    """Read every answer that the goals rest on, which leaves those that are missing in the book."""
    errand = experiment.snapshot.errand
    for goal in goals:
        if goal == ERRAND and errand:
            if errand.suite:
                opponent = experiment.candidate(errand.against) if errand.against else None
                sit(experiment, experiment.candidate(errand.candidate), errand.suite, errand.limit, opponent)
            else:
                errand_answers(experiment, errand)
        elif goal in experiment.lab.corpora:
            experiment.corpus(goal)
        elif goal in experiment.lab.families:
            experiment.family(goal)
        elif goal in experiment.lab.calibrations:
            calibration(experiment, goal)
        elif goal in experiment.lab.labels:
            experiment.ledger(goal)
        elif goal in experiment.lab.train:
            experiment.fits(goal)
        elif goal in experiment.lab.benches:
            experiment.bench(goal)
        else:
            contest(experiment, goal)


def errand_answers(experiment: Experiment, errand: Errand) -> list[Answer]:
    candidate = experiment.candidate(errand.candidate)
    for model in candidate.models() if errand.whole else ():
        experiment.book.convert(model)
    if errand.choice:
        # An export needs every threshold, even of a member that these rows never reach.
        for part in candidate.whole():
            if isinstance(part, Composition) and part.spec.calibrate:
                part.threshold(experiment.question(errand.choice))
        return candidate.choose(errand.rows, experiment.question(errand.choice))
    return candidate.generate(errand.rows, {})
