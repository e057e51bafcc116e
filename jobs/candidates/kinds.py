"""Builds the candidate that a name stands for."""

from dataclasses import replace
from typing import TYPE_CHECKING

from gatelab.backends.models import DecisionModel, Embedder, Endpoint, Function, Model
from gatelab.jobs.candidates.base import Candidate
from gatelab.jobs.candidates.compose import Composition
from gatelab.jobs.candidates.direct import DecisionCandidate, FunctionCandidate, TrainedCandidate
from gatelab.jobs.candidates.prompted import PromptedCandidate
from gatelab.jobs.candidates.recorded import KeptCandidate, PersonCandidate, RecordedCandidate
from gatelab.jobs.candidates.rule import EmbeddingStem, RuleCandidate
from gatelab.jobs.plan.own_models import origin_of, own_model
from gatelab.store.lab.candidates import Compose, Decision, Person, Prompted, Python, Recorded, Rule
from gatelab.store.lab.models import EndpointModel

if TYPE_CHECKING:
    from gatelab.jobs.plan.experiment import Experiment
    from gatelab.jobs.steps.lora import LoraTraining


def build_candidate(experiment: Experiment, name: str) -> Candidate:
    lab, snapshot, book = experiment.lab, experiment.snapshot, experiment.book
    if name in lab.train and not lab.is_model(name):
        return TrainedCandidate(book, experiment.decision(name))
    spec = lab.candidates.get(name) or Prompted(kind="prompted", model=name)
    match spec:
        case Prompted():
            return PromptedCandidate(
                experiment, name, spec, build_model(experiment, spec.model), _lora(experiment, spec.model)
            )
        case Recorded() if name in snapshot.kept_answers:
            return KeptCandidate(name, spec, snapshot.kept_answers[name])
        case Recorded():
            return RecordedCandidate(name, spec, snapshot.recorded.get(name, {}))
        case Person():
            return PersonCandidate(name, book)
        case Compose():
            return Composition(experiment, name, spec)
        case Decision():
            return DecisionCandidate(book, DecisionModel(name, snapshot.weights[spec.path], snapshot.manifests[name]))
        case Python():
            file = (experiment.folder.root / snapshot.base / spec.file).resolve()
            function = Function(name, file, snapshot.texts[spec.file], spec.function.rpartition(":")[2])
            return FunctionCandidate(book, function)
        case Rule():
            if spec.stem in lab.tables():
                stem = experiment.candidate(spec.stem)
            else:
                stem = EmbeddingStem(book, Embedder(name, snapshot.weights[spec.stem], spec.min_similarity))
            return RuleCandidate(name, snapshot.operations[name], stem)


def _lora(experiment: Experiment, model: str) -> LoraTraining | None:
    """Return the training that a model's weights come from, if any."""
    lab = experiment.lab
    origin = None if isinstance(lab.model(model), EndpointModel) else origin_of(lab, model).name
    return experiment.lora(origin) if origin in lab.train else None


def build_model(experiment: Experiment, name: str) -> Model:
    if isinstance(spec := experiment.lab.model(name), EndpointModel):
        return Endpoint(name, spec)
    lora = _lora(experiment, name)
    model = own_model(experiment.snapshot, experiment.folder, name, lora.weights if lora else None)
    return replace(model, name=name + lora.fit.label.removeprefix(lora.name)) if lora else model
