"""Decisions that go on the record in `gates.lock`."""

import shutil

from gatelab.jobs.api.workspace import Workspace, service_key
from gatelab.jobs.candidates.recorded import RecordedCandidate
from gatelab.jobs.scoring import locks
from gatelab.jobs.scoring.contest import Contest, contest
from gatelab.jobs.scoring.scorecard import scorecard
from gatelab.store.content import fold
from gatelab.store.db.runs import latest_run
from gatelab.store.errors import LabError, listing, suggest
from gatelab.store.lab.fields import split_source
from gatelab.store.lab.gates import ChoiceSuite
from gatelab.store.lab.references import require_name
from gatelab.store.lockfile import Amendment, Promotion, editing_lock, now


def _as_it_stands(workspace: Workspace, gate: str) -> Contest:
    workspace.close_finished_runs()
    require_name(gate, "gate", workspace.lab.gates)
    return contest(workspace.draft(workspace.freeze([gate])), gate)


def _require_reason(reason: str) -> str:
    if not reason.strip():
        raise LabError("The reason is empty. It goes on the record, so say why.")
    return reason.strip()


def lock(workspace: Workspace, gate: str, amend: str | None) -> list[str]:
    """Lock a gate before its first run, or amend its lock. Return what changed."""
    held = _as_it_stands(workspace, gate)
    with editing_lock(workspace.folder) as lock_file:
        gate_lock = lock_file.gates.get(gate)
        changed = locks.changes(held, gate_lock) if gate_lock else []
        if gate_lock and changed and amend is not None:
            amendment = Amendment(reason=_require_reason(amend), changes=changed, verdicts_before=gate_lock.verdicts)
            gate_lock.amendments.append(amendment)
            gate_lock.definition, gate_lock.verdicts = locks.definition(held), {}
        locks.lock_gate(held, lock_file)
        locks.record_data(held.experiment, lock_file)
    return changed


def unseal(workspace: Workspace, source: str, reason: str) -> str:
    """Open NAME:SPLIT, or a data table's only sealed split. Return which it was."""
    name, split = split_source(source)
    with editing_lock(workspace.folder) as lock_file:
        locks.record_data(workspace.draft(workspace.freeze([])), lock_file)
        # A seal outlives the name of its table.
        path = workspace.lab.data[name].path if name in workspace.lab.data else ""
        seals = [seal for seal in lock_file.seals_on(name, path) if not seal.opened_at]
        named = [seal for seal in seals if split is None or seal.split == fold(split)]
        if len({seal.split for seal in named}) != 1:
            closed = [f"{seal.data}:{seal.split}" for seal in lock_file.seals if not seal.opened_at]
            raise LabError(f"{source} does not name one sealed split. {suggest(source, closed)}")
        for seal in named:
            seal.opened_at, seal.reason, seal.texts = now(), _require_reason(reason), ""
    return f"{name}:{named[0].split}"


def gate_of(workspace: Workspace, name: str | None, candidate: str | None) -> tuple[str, str | None]:
    """Let a gate go unnamed where only one could be meant."""
    gates = workspace.lab.gates
    if name and (name in gates or candidate):
        return require_name(name, "gate", gates), candidate
    if name:
        require_name(name, "gate or candidate", [*gates, *(e for gate in gates.values() for e in gate.entrants)])
    possible = [gate for gate, spec in gates.items() if not name or name in spec.entrants]
    if len(possible) != 1:
        raise LabError(f"Name the gate first. {suggest('', possible)}")
    return possible[0], name


def promote(workspace: Workspace, gate: str, candidate: str | None, override: str | None) -> Promotion:
    """Put a candidate into service; without a name, the one that qualifies."""
    now_held, run = _as_it_stands(workspace, gate), latest_run(workspace.db, gate)
    with editing_lock(workspace.folder) as lock_file:
        locks.require_unchanged(now_held, lock_file)
        if candidate in now_held.entrants and now_held.entrants[candidate] is now_held.incumbent:
            raise LabError(f"{candidate!r} is already in service.")
        held = contest(workspace.experiment(run), gate) if run else None
        if not (run and held and held.complete and gate in lock_file.gates and _same(held, now_held)):
            raise LabError(f"The gate {gate!r} has no finished run of the lab as it stands. Run `gatelab gate {gate}`.")
        card = scorecard(held, lock_file, run)
        qualified = [name for name, entry in card.candidates.items() if entry.promotable]
        if candidate is None and len(qualified) > 1:
            raise LabError(f"{listing(qualified)} all qualify. Name one: `gatelab promote {gate} CANDIDATE`.")
        if candidate is None and (override is not None or not qualified):
            standings = "".join(f"\n  - {name}: {entry.grounds}" for name, entry in card.challengers.items())
            raise LabError(
                f"Nothing was promoted, and {card.in_service or 'nothing'} stays in service.{standings}\n"
                f"To decide yourself, on the record: `gatelab promote {gate} CANDIDATE --override REASON`."
            )
        name = require_name(candidate or qualified[0], f"candidate of {gate}", card.candidates)
        entry = card.candidates[name]
        if not entry.promotable and override is None:
            raise LabError(
                f"{name!r} cannot be promoted: {entry.grounds}. {card.in_service or 'Nothing'} stays in service. "
                "To decide yourself, on the record, add --override REASON."
            )
        grounds = entry.grounds if override is None else f"override ({entry.grounds}): {_require_reason(override)}"
        _keep(workspace, held, name)
        promotion = Promotion(candidate=name, content=entry.content, grounds=grounds)
        lock_file.gates[gate].promotions.append(promotion)
    return promotion


def _same(then: Contest, now: Contest) -> bool:
    def facts(held: Contest) -> object:
        entrants = {name: entrant.content for name, entrant in held.entrants.items()}
        return locks.definition(held), entrants, held.promoted and held.promoted.content

    return facts(then) == facts(now)


def _keep(workspace: Workspace, held: Contest, name: str) -> None:
    """Export what is promoted, so that later candidates meet it as it was, whatever becomes of its table."""
    key = service_key(held.entrants[name].content)
    folder, experiment = workspace.folder.artifact(key), held.experiment
    suite = experiment.lab.suites[held.primary.suite if held.primary else held.spec.suites[0]]
    choice = suite.choice if isinstance(suite, ChoiceSuite) else None
    shutil.rmtree(folder, ignore_errors=True)
    kept = workspace.export_within(experiment, name, choice, key)
    parts = held.entrants[name].candidate.whole()
    kept.kept_answers = {
        part.name: part.to_keep(held.declared_rows) for part in parts if isinstance(part, RecordedCandidate)
    }
    workspace.folder.snapshot(key).unlink(missing_ok=True)
    kept.save(workspace.folder, key)


def roll_back(workspace: Workspace, gate: str) -> str | None:
    """Undo the last promotion, and return what is in service again."""
    with editing_lock(workspace.folder) as lock_file:
        if not (promoted := lock_file.promoted_at(gate)):
            raise LabError(f"Nothing has been promoted at the gate {gate!r}, so there is nothing to roll back.")
        promoted.rolled_back = now()
        earlier = lock_file.promoted_at(gate)
    return earlier.candidate if earlier else workspace.lab.gates[gate].control
