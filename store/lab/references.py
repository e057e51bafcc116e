"""How the tables of a lab file name each other."""

import re
from collections.abc import Iterable
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

from gatelab.store.content import fold
from gatelab.store.errors import LabError, suggest
from gatelab.store.folder import LAB_FILE
from gatelab.store.lab.candidates import Person, Recorded
from gatelab.store.lab.criteria import HEADLINES, OUTCOMES, Criterion, MetricName
from gatelab.store.lab.families import Written
from gatelab.store.lab.fields import Role, split_source
from gatelab.store.lab.gates import Gate
from gatelab.store.lab.schema import Lab
from gatelab.store.lab.variation import ARM

_SECTIONS: dict[Role, tuple[str, ...]] = {
    "rows": ("data", "labels", "families"),
    "table": ("data",),
    "texts": ("data", "corpora"),
    "corpus": ("corpora",),
    "calibration": ("calibrations",),
    "choice": ("choices",),
    "model": ("models",),
    "weights": ("models",),
    "bench": ("benches",),
    "surface": ("surfaces",),
    "candidate": ("candidates", "models", "train"),
    "suite": ("suites",),
}


def refusal(place: str, problem: object) -> LabError:
    return LabError(f"{LAB_FILE}, {place}: {problem}")


def names_for(lab: Lab, role: Role) -> list[str]:
    named = [name for section in _SECTIONS[role] for name in getattr(lab, section)]
    return named + list(filter(lab.is_model, lab.train)) if role in ("model", "weights") else named


def require_name(name: str, what: str, valid: Iterable[str]) -> str:
    valid = list(valid)
    if name not in valid:
        raise LabError(f"{LAB_FILE} has no {what} named {name!r}. {suggest(name, valid)}")
    return name


def closure(lab: Lab, names: Iterable[str]) -> set[str]:
    """Return the names and all that they lean on."""
    tables, found, frontier = lab.tables(), set(), list(names)
    while frontier:
        name = frontier.pop()
        if name in tables and name not in found:
            found.add(name)
            frontier += [reference.name for reference in lab.links(name, tables[name])]
    return found


def underlying_data(lab: Lab, source: str) -> str:
    """Return the data table or the corpus that rows come from, through any ledgers and families."""
    name = split_source(source)[0]
    return underlying_data(lab, table.data) if (table := lab.derived(name)) else name


def writing_family(lab: Lab, source: str) -> Written | None:
    """Return the family, if any, whose model wrote these rows."""
    table = lab.derived(split_source(source)[0])
    return table if isinstance(table, Written) else writing_family(lab, table.data) if table else None


def has_recorded_judge(lab: Lab, suite: str) -> bool:
    parts = closure(lab, [getattr(lab.suites[suite], "judge", None) or ""])
    return any(isinstance(lab.candidates.get(part), Recorded) for part in parts)


def check_references(lab: Lab) -> None:
    sections: dict[str, str] = {}
    for section, name, _ in lab.entries():
        if not re.fullmatch(r"\w[\w-]*(@\w[\w-]*|~\d+)?", name):
            raise refusal(f"[{section}]", f"the name {name!r} may hold only letters, digits, _ and -.")
        if sections.setdefault(name, section) != section:
            raise refusal(f"[{section}.{name}]", f"[{sections[name]}.{name}] has the same name. Rename one.")
    for section, name, table in lab.entries():
        for reference in lab.links(name, table):
            valid = names_for(lab, reference.role)
            if reference.name not in valid and (reference.required or reference.name in sections):
                wanted = " or ".join(f"[{section}]" for section in _SECTIONS[reference.role])
                problem = f"nothing under {wanted} is named {reference.name!r}. {suggest(reference.name, valid)}"
                raise refusal(f"[{section}.{name}] {reference.key}", problem)
            if ARM in reference.name and reference.name in sections and reference.key != "sweep":
                raise refusal(
                    f"[{section}.{name}] {reference.key}", "a sweep's arm cannot be used. Name the sweep's table."
                )
            if isinstance(lab.candidates.get(reference.name), Person) and reference.key != "sources":
                raise refusal(f"[{section}.{name}] {reference.key}", "a person can only be among a ledger's `sources`.")
    graph = {name: [reference.name for reference in lab.links(name, table)] for name, table in lab.tables().items()}
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        raise refusal(" -> ".join(error.args[1]), "these depend on each other in a circle. Break it.") from None
    homes: dict[object, str] = {}
    for name, corpus in lab.corpora.items():
        home = (
            (corpus.postgres_env, corpus.table or "corpus")
            if corpus.postgres_env
            else corpus.file and Path(corpus.file)
        )
        if home and homes.setdefault(home, name) != name:
            raise refusal(f"[corpora.{name}]", f"{homes[home]} lives there too. Give each its own `table` or `file`.")
    for name, spec in lab.train.items():
        try:
            if spec.select:
                _check_selection(lab, MetricName.parse(spec.select))
        except LabError as error:
            raise refusal(f"[train.{name}] select", error) from None
    for name, gate in lab.gates.items():
        try:
            _check_gate(lab, gate)
        except LabError as error:
            raise refusal(f"[gates.{name}]", error) from None


def _check_selection(lab: Lab, metric: MetricName) -> None:
    dev = lab.suites[metric.suite]
    metric.check(dev.kind, dev.by)
    if not metric.can_be_primary or metric.base in ("win_rate", "read") or dev.in_sample:
        raise LabError(f"{metric} cannot choose a fit. Take a metric such as accuracy or match, on dev rows.")
    require_dev_rows(lab, dev.data)


def scored_sources(lab: Lab) -> list[tuple[str, str]]:
    """Return each gate with each source of rows that it holds out."""
    suites = [(name, lab.suites[suite]) for name, gate in lab.gates.items() for suite in gate.suites]
    return [(gate, suite.data) for gate, suite in suites if not suite.in_sample]


def require_dev_rows(lab: Lab, source: str) -> None:
    """What is chosen on a gate's rows, by a sweep or by a look, would bend its verdict."""
    for gate, scored in scored_sources(lab):
        own, theirs = _splits_of(lab, source), _splits_of(lab, scored)
        if _file_of(lab, source) == _file_of(lab, scored) and (not own or not theirs or own & theirs):
            raise LabError(f"{source} holds rows that the gate {gate!r} scores. Use dev rows that no gate scores.")


def _file_of(lab: Lab, source: str) -> object:
    name = underlying_data(lab, source)
    return (Path(data.path), data.sheet) if (data := lab.data.get(name)) else name


def _splits_of(lab: Lab, source: str) -> set[str]:
    name, split = split_source(source)
    return {fold(split)} if split else _splits_of(lab, table.data) if (table := lab.derived(name)) else set()


def _check_gate(lab: Lab, gate: Gate) -> None:
    if gate.candidates == [gate.control]:
        raise LabError("its only candidate is the control. Add another.")
    criteria = [Criterion.parse(text) for text in gate.criteria]
    for metric in [*(c.metric for c in criteria), *([MetricName.parse(gate.primary)] if gate.primary else [])]:
        if metric.suite not in (known := [*gate.suites, *lab.benches]):
            raise LabError(f"{metric} names a suite that is not in `suites`. {suggest(metric.suite, known)}")
        suite = lab.suites.get(metric.suite)
        metric.check(suite.kind if suite else "bench", suite.by if suite else [])
    alone = [
        n for n in gate.candidates if n != gate.control and not gate.opponent(n) and n not in gate.against.values()
    ]
    needing = [f"'{criterion}'" for criterion in criteria if criterion.against_control]
    needing += [f"the pairwise suite {name}" for name in gate.suites if lab.suites[name].kind == "pairwise"]
    if alone and needing:
        raise LabError(f"{needing[0]} needs a `control`. Name one, or give {alone[0]!r} an opponent with `against`.")
    for criterion in criteria:
        if criterion.against_control and criterion.metric.base in OUTCOMES:
            raise LabError(f"{criterion.metric} is against the opponent already. Compare it with a share.")
    for name in gate.suites:
        judged = list(filter(gate.opponent, gate.entrants)) if lab.suites[name].kind == "pairwise" else gate.entrants
        if len(judged) > 1 and has_recorded_judge(lab, name):
            raise LabError(f"the judge of {name} is recorded, so it has one verdict for a row. Gate one candidate.")
    if gate.primary and str(primary_metric(lab, gate)) != gate.primary.strip():
        raise LabError(f"{gate.primary} cannot be `primary`: it is in-sample or has no paired test. Choose another.")


def primary_metric(lab: Lab, gate: Gate) -> MetricName | None:
    """Return the metric that decides promotion. A gate of in-sample suites has none."""
    named = [MetricName.parse(gate.primary)] if gate.primary else []
    named += [Criterion.parse(text).metric for text in gate.criteria]
    named += [headline_metric(lab, suite) for suite in gate.suites]
    return next((metric for metric in named if metric.can_be_primary and not lab.suites[metric.suite].in_sample), None)


def headline_metric(lab: Lab, suite: str) -> MetricName:
    return MetricName(suite, HEADLINES[lab.suites[suite].kind])
