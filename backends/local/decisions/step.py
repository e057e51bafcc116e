"""Fitting a Decision as a step, which may run in another environment."""

from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from gatelab.backends.elsewhere.steps import OUR_LIBRARIES, TORCH_LIBRARIES, Step, within_reach
from gatelab.backends.machine.weights import Weights
from gatelab.backends.protocol import Progress
from gatelab.store.lab.training import DecisionTable
from gatelab.store.records import Option

_Job = tuple[DecisionTable, Weights | None, list[Option], list[tuple[str, str]]]


def fitting_step(
    spec: DecisionTable, base: Weights | None, options: list[Option], examples: list[tuple[str, str]]
) -> Step:
    base, reads = within_reach(base, spec) if base else (None, [])
    needs = TORCH_LIBRARIES if base else ("scikit-learn>=1.6",)
    job = spec.model_dump(mode="json", exclude_defaults=True), base, options, examples
    return Step(_fit, {"job": job}, reads, (*OUR_LIBRARIES, *needs), ours_will_do=True)


def _fit(out: Path, progress: Progress, job: Any) -> None:
    from gatelab.backends.local.decisions.fitting import fit_decision

    checked: _Job = TypeAdapter(_Job).validate_python(job)
    fit_decision(*checked, out, progress)
