"""Locks all that decides a gate's verdict, and refuses a change to it."""

from typing import Any

from gatelab.jobs.plan.experiment import Experiment
from gatelab.jobs.scoring.contest import Contest, rows_digest
from gatelab.jobs.scoring.suites import judge_of, suite_questions, suite_rows, tag_of
from gatelab.store.content import digest, fold
from gatelab.store.data.datasets import cuts_key
from gatelab.store.db.runs import looks_at
from gatelab.store.errors import LabError
from gatelab.store.lab.fields import split_source
from gatelab.store.lab.gates import ChoiceSuite
from gatelab.store.lab.references import writing_family
from gatelab.store.lab.written import KeyedSuite
from gatelab.store.lockfile import GateLock, LockFile, Seal, Try

_DIGEST = "sha256:"
_OPPONENT = "opponent of "
_WRITTEN, _LABELLED = ": the rows that a model wrote", ": the labels that its ledger gave"


def definition(contest: Contest) -> dict[str, Any]:
    return dict(contest.experiment.once(("definition", contest.gate), lambda: _definition(contest)))


def _definition(contest: Contest) -> dict[str, Any]:
    spec, experiment = contest.spec, contest.experiment
    locked: dict[str, Any] = {
        "criteria": sorted(criterion.canonical for criterion in contest.written_criteria),
        "primary": contest.primary and str(contest.primary),
        "margin": spec.margin,
        "require": spec.require,
        "control": spec.control,
        "control's content": contest.control and _DIGEST + contest.control.content,
        "suites": sorted(spec.suites),
    }
    locked |= {"surfaces": spec.surfaces or None, "not valid": spec.not_valid}
    for surface in spec.surfaces:
        blocks = [experiment.snapshot.texts[block] for block in experiment.lab.surfaces[surface].system]
        locked[f"surface {surface}"] = _DIGEST + digest(blocks)
    if contest.has_recorded_judge:
        contents = sorted(entrant.content for entrant in contest.entrants.values())
        locked["what the recorded judge saw"] = _DIGEST + digest(contents)
    for name, opponent in spec.against.items():
        locked[_OPPONENT + name] = f"{opponent} ({contest.entrants[opponent].content[:12]})"
    for name, each in contest.calibrations.items():
        locked[f"calibration {name}"] = _DIGEST + each.content
    for suite in sorted(spec.suites):
        locked |= {f"{suite}: {key}": value for key, value in suite_definition(experiment, suite).items()}
        locked |= _made_rows(experiment, suite)
    for bench in sorted(spec.benches):
        locked[f"{bench}: method"] = contest.experiment.lab.benches[bench].model_dump(exclude={"models", "bandwidth"})
    return {key: value for key, value in locked.items() if value not in (None, {})}


def _made_rows(experiment: Experiment, suite: str) -> dict[str, str]:
    """Rows that models write or label are locked once they exist, or asking again would deal the gate another hand."""
    lab, spec = experiment.lab, experiment.lab.suites[suite]
    is_written = writing_family(lab, spec.data)
    if spec.in_sample or not (is_written or split_source(spec.data)[0] in lab.labels):
        return {}
    rows, waits = suite_rows(experiment, suite)
    key = suite + (_WRITTEN if is_written else _LABELLED)
    return {} if waits else {key: _DIGEST + digest(sorted((row.input, row.target) for row in rows))}


def suite_definition(experiment: Experiment, suite: str) -> dict[str, Any]:
    spec = experiment.lab.suites[suite]
    locked: dict[str, Any] = {"kind": spec.kind, "decoding": spec.decoding()}
    if isinstance(spec, ChoiceSuite):
        questions = suite_questions(experiment, spec)
        options = sorted((option.name, option.description) for option in questions[0].options)
        locked |= {"question": questions[0].text, "options": dict(options), "orders": len(questions)}
    else:
        locked |= {"loop_threshold": spec.loop_threshold, "read": spec.read}
        if judge := judge_of(experiment, suite):
            content = digest(judge.candidate.content(experiment.declared_rows(spec.data)))
            locked |= {
                "judge": _DIGEST + content,
                "rubric": _DIGEST + digest(judge.rubric),
                "reasoning": spec.reasoning,
            }
        elif isinstance(spec, KeyedSuite):
            locked["grader"] = spec.grader
    if spec.in_sample:
        return locked | {"in_sample": spec.data}
    rows = experiment.declared_rows(spec.data)
    # In a pattern, letter case is meaning.
    spelt = str if isinstance(spec, KeyedSuite) and spec.grader == "pattern" else fold
    for column in spec.by:
        locked[f"tags in {column}"] = _DIGEST + digest(sorted((row.input, tag_of(row, column)) for row in rows))
    if any(row.earlier for row in rows):
        locked["earlier messages"] = _DIGEST + digest(sorted((row.input, row.earlier) for row in rows))
    keys = (
        experiment.rows_content(spec.data)
        if experiment.lab.derived(split_source(spec.data)[0])
        else digest(sorted((r.input, spelt(r.target)) for r in rows))
    )
    return locked | {
        "row count": len(rows),
        "rows": _DIGEST + rows_digest(experiment, suite),
        "keys": _DIGEST + keys,
        "groups": _DIGEST + digest(sorted((row.input, row.group) for row in rows)),
    }


def changes(contest: Contest, lock: GateLock) -> list[str]:
    before, now = lock.definition, definition(contest)
    changed = [key for key in dict.fromkeys([*before, *now]) if before.get(key) != now.get(key)]
    # A candidate that leaves takes its opponent along.
    changed = [
        k for k in changed if not k.startswith(_OPPONENT) or k.removeprefix(_OPPONENT) in contest.spec.candidates
    ]
    changed = [key for key in changed if not key.endswith((_WRITTEN, _LABELLED)) or (key in before and key in now)]
    # Other rows have other keys and groups, which goes without saying.
    implied = {
        f"{key.removesuffix('rows')}{part}" for key in changed if key.endswith(": rows") for part in ("keys", "groups")
    }
    return [_described(key, before.get(key), now.get(key)) for key in changed if key not in implied]


def _described(key: str, before: Any, now: Any) -> str:
    if isinstance(before, dict) and isinstance(now, dict):
        before, now = ([f"{name} = {value!r}" for name, value in table.items()] for table in (before, now))
    if isinstance(before, list) and isinstance(now, list):
        parts = [f"removed {item}" for item in before if item not in now]
        return f"{key}: {', '.join(parts + [f'added {item}' for item in now if item not in before])}"
    if str(before).startswith(_DIGEST) or str(now).startswith(_DIGEST):
        return f"{key} changed"
    return f"{key}: was {'unset' if before is None else before}, now {'unset' if now is None else now}"


def require_unchanged(contest: Contest, lock: LockFile) -> None:
    if contest.gate in lock.gates and (changed := changes(contest, lock.gates[contest.gate])):
        raise LabError(
            f"The gate {contest.gate!r} is locked in gates.lock, and has changed:\n"
            + "".join(f"  - {change}\n" for change in changed)
            + f"Undo that, or put it on the record with `gatelab lock {contest.gate} --amend REASON`."
        )


def lock_gate(contest: Contest, lock: LockFile) -> None:
    require_unchanged(contest, lock)
    if contest.gate not in lock.gates:
        earlier = [
            f"the gate {name} had judged these rows by {', '.join(other.definition['criteria'])}: "
            + ", ".join(f"{candidate} {verdict}" for candidate, verdict in other.verdicts.items())
            for name, other in lock.gates.items()
            if other.verdicts and _DIGEST + contest.rows in other.definition.values()
        ]
        lock.gates[contest.gate] = GateLock(definition=definition(contest), earlier_gates=earlier)
    for suite in contest.spec.suites:
        lock.gates[contest.gate].definition |= _made_rows(contest.experiment, suite)
    for entrant in contest.entrants.values():
        entrant.identity.record(lock)
    # That it is another try could not be known when the run began.
    if any(entrant.identity.came_out_otherwise for entrant in contest.entrants.values()):
        record_tries(contest, lock)


def record_tries(contest: Contest, lock: LockFile) -> None:
    """Before any answer is asked for, so that a run that is watched and cancelled still counts."""
    entered = {entrant.content: name for name, entrant in contest.entrants.items() if contest.spec.is_challenger(name)}
    for content, name in (looks_at(contest.experiment.book.db, contest.rows) | entered).items():
        if not any(
            (tried.gate, tried.rows, tried.content) == (contest.gate, contest.rows, content) for tried in lock.tries
        ):
            lock.tries.append(Try(gate=contest.gate, rows=contest.rows, candidate=name, content=content))


def family(contest: Contest, lock: LockFile) -> list[Try]:
    """Return every try on these rows. Renaming the gate, or amending its rows, does not forget them."""
    return [tried for tried in lock.tries if tried.rows == contest.rows or tried.gate == contest.gate]


def record_data(experiment: Experiment, lock: LockFile) -> None:
    """Keep seals and date cuts, so that editing the lab file or adding rows cannot move them."""
    for name, dataset in experiment.snapshot.data.items():
        spec = experiment.lab.data[name]
        for split, texts in dataset.sealed.items():
            seal = next((seal for seal in lock.seals_on(name, spec.path) if seal.split == split), None)
            if not seal:
                lock.seals.append(seal := Seal(data=name, path=spec.path, split=split))
            seal.texts = " ".join(sorted({*seal.texts.split(), *texts}))
            if spec.input not in seal.inputs:
                seal.inputs.append(spec.input)
        if dataset.date_cuts:
            lock.date_cuts.setdefault(cuts_key(name, spec), dataset.date_cuts)
