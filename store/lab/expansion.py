"""Fills in what the lab file leaves unsaid. A snapshot holds the result, so each of these may run twice."""

from typing import TYPE_CHECKING

from pydantic import ValidationError

from gatelab.store.errors import suggest
from gatelab.store.lab.candidates import Prompted
from gatelab.store.lab.written import WrittenSuite

if TYPE_CHECKING:
    from gatelab.store.lab.gates import Gate
    from gatelab.store.lab.schema import Lab

ON = "@"
"""Joins a candidate's name to a surface's."""


def expand(lab: "Lab") -> None:
    for name, spec in list(lab.train.items()):
        for arm, settings in spec.arms(name).items():
            given = spec.model_dump(exclude={"seeds", "sweep", "select"}, exclude_defaults=True)
            try:
                lab.train[arm] = spec.model_validate(given | settings)
            except ValidationError as error:
                problem = error.errors()[0]
                raise ValueError(f"[train.{name}] sweep, with {settings}: {problem['msg']}") from None
    for name, gate in lab.gates.items():
        try:
            lab.gates[name] = _crossed(lab, _with_benches(lab, gate))
        except ValueError as error:
            raise ValueError(f"[gates.{name}] {error}") from None
    for name, bench in lab.benches.items():
        entrants = [entrant for gate in lab.gates.values() if name in gate.benches for entrant in gate.entrants]
        behind = [getattr(lab.candidates.get(entrant), "model", entrant) for entrant in entrants]
        if not (models := bench.models or list(filter(lab.is_model, dict.fromkeys(behind)))):
            raise ValueError(f"[benches.{name}] has no `models`, and is in no gate that has any. Name some.")
        lab.benches[name] = bench.model_copy(update={"models": models})
    for name, suite in lab.suites.items():
        if isinstance(suite, WrittenSuite):
            # All of them, so that a poor one cannot be left out.
            own = [
                n
                for n, each in lab.calibrations.items()
                if each.kind == suite.kind and _same(lab, each.judge, suite.judge)
            ]
            if stray := next((named for named in suite.calibrations if named not in own), None):
                raise ValueError(
                    f"[suites.{name}] {stray!r} is no {suite.kind} calibration of its judge. Leave it out."
                )
            lab.suites[name] = suite.model_copy(update={"calibrations": own})


def _same(lab: "Lab", one: str, other: str | None) -> bool:
    """Another name for a judge is still that judge."""

    def plain(name: str) -> object:
        spec = Prompted(kind="prompted", model=name) if lab.is_model(name) else lab.candidates.get(name, name)
        if isinstance(spec, Prompted) and lab.is_model(spec.model):
            return spec.fingerprint("model"), lab.model(spec.model)
        return spec

    return other is not None and plain(one) == plain(other)


def _with_benches(lab: "Lab", gate: "Gate") -> "Gate":
    named = [*gate.suites, *(criterion.strip().partition(".")[0] for criterion in gate.criteria)]
    benches = list(dict.fromkeys([*gate.benches, *(each for each in named if each in lab.benches)]))
    if not (suites := [suite for suite in gate.suites if suite not in lab.benches]):
        raise ValueError("has only benches. Speed alone cannot promote, so add a suite.")
    return gate.model_copy(update={"benches": benches, "suites": suites})


def _crossed(lab: "Lab", gate: "Gate") -> "Gate":
    """Enter each candidate once for each surface, against its opponent on the same one."""
    for name, opponent in gate.against.items():
        if name not in gate.candidates or name in (opponent, gate.control):
            problem = suggest(name, gate.candidates) if name not in gate.candidates else "Leave it out."
            raise ValueError(f"`against` cannot give {name!r} the opponent {opponent!r}. {problem}")
    for surface, suites in gate.not_valid.items():
        for given, valid in (([surface], gate.surfaces), (suites, gate.suites)):
            if stray := next((each for each in given if each not in valid), None):
                raise ValueError(f"`not_valid` names {stray!r}, which is not in this gate. {suggest(stray, valid)}")
        if not all(map(str.strip, suites.values())):
            raise ValueError("`not_valid` needs a reason for each suite, which goes on the scorecard.")
    if not gate.surfaces or all(ON in name for name in gate.candidates):
        return gate
    for surface in gate.surfaces:
        if surface not in lab.surfaces:
            raise ValueError(f"nothing under [surfaces] is named {surface!r}. {suggest(surface, lab.surfaces)}")
        for name in gate.entrants:
            spec = Prompted(kind="prompted", model=name) if lab.is_model(name) else lab.candidates.get(name)
            if not isinstance(spec, Prompted):
                raise ValueError(f"a surface is a prompt, and {name!r} is neither a model nor a prompted candidate.")
            blocks = list(dict.fromkeys([*lab.surfaces[surface].system, *spec.system]))
            lab.candidates[f"{name}{ON}{surface}"] = spec.model_copy(update={"system": blocks})
    control = gate.control and f"{gate.control}{ON}{gate.surfaces[0]}"
    pairs = [(name, surface) for surface in gate.surfaces for name in gate.candidates if name != gate.control]
    against = {f"{n}{ON}{s}": f"{gate.opponent(n)}{ON}{s}" for n, s in pairs if gate.opponent(n)}
    candidates = [f"{name}{ON}{surface}" for name, surface in pairs]
    return gate.model_copy(update={"candidates": candidates, "control": control, "against": against})
