"""Fitting a Decision as a step, which may run in another environment."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from gatelab.backends.elsewhere.steps import TORCH_LIBRARIES, Step
from gatelab.backends.machine.weights import Weights
from gatelab.backends.protocol import Progress
from gatelab.store.lab.schema import Training
from gatelab.store.records import Option

_Job = tuple[Training, Weights | None, list[Option], list[tuple[str, str]]]
_ALWAYS_NEEDED = ("pydantic>=2.11", "psutil>=6", "numpy", "safetensors>=0.5")


def fitting_step(spec: Training, base: Weights | None, options: list[Option], examples: list[tuple[str, str]]) -> Step:
    reads = []
    if base and (spec.image or spec.python):  # which then needs no key to the hub
        reads = [base.fetch()]
        base = replace(base, location=str(reads[0]), on_hub=False)
    needs = (*TORCH_LIBRARIES, "nvidia-ml-py") if base else ("scikit-learn>=1.6",)
    job = spec.model_dump(mode="json", exclude_defaults=True), base, options, examples
    return Step(_fit, {"job": job}, reads, (*_ALWAYS_NEEDED, *needs), ours_will_do=True)


def _fit(out: Path, progress: Progress, job: Any) -> None:
    from gatelab.backends.local.decisions.fitting import fit_decision

    checked: _Job = TypeAdapter(_Job).validate_python(job)
    fit_decision(*checked, out, progress)
