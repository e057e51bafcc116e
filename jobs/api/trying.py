"""A quick look at a candidate, on rows that no gate scores."""

from contextlib import suppress
from dataclasses import dataclass

from gatelab.jobs.api.errands import require_candidate, run_errand
from gatelab.jobs.api.running import Watcher, finish
from gatelab.jobs.api.workspace import Workspace
from gatelab.jobs.plan.leaks import giving_away
from gatelab.jobs.plan.snapshot import Errand, Snapshot
from gatelab.jobs.scoring.card import Figure
from gatelab.jobs.scoring.contest import rows_digest
from gatelab.jobs.scoring.entrant import Entrant
from gatelab.jobs.scoring.scorecard import plain_card
from gatelab.store.db.runs import record_look
from gatelab.store.errors import LabError
from gatelab.store.lab.fields import split_source
from gatelab.store.lab.references import require_dev_rows, require_name, scored_sources, underlying_data


@dataclass
class Look:
    candidate: str
    suite: str
    metrics: dict[str, Figure]
    unscored: dict[str, int]
    warnings: list[str]


def try_candidate(
    workspace: Workspace, candidate: str, suite: str, limit: int | None, watch: Watcher, against: str | None = None
) -> Look:
    lab = workspace.lab
    if (lab.suites[require_name(suite, "suite", lab.suites)].kind == "pairwise") != bool(against):
        raise LabError("A pairwise suite needs an opponent, and no other takes one. Name it with --against.")
    snapshot = workspace.freeze([suite, *(require_candidate(lab, name) for name in (candidate, against) if name)])
    looked_at = rows_digest(workspace.draft(snapshot), suite)
    dropped = _keep_gate_rows_from(workspace, snapshot, suite)
    errand = Errand(candidate=candidate, suite=suite, limit=limit, against=against)
    experiment = workspace.experiment(finish(workspace, run_errand(workspace, snapshot, errand), watch))
    opponent = experiment.candidate(against) if against else None
    entrant = Entrant(experiment, experiment.candidate(candidate), [suite], limit, opponent=opponent)
    record_look(workspace.db, looked_at, entrant.content, candidate)
    card = plain_card(experiment.lab, entrant, set())
    notes = [f"rows that were left out for repeating a gate's: {dropped}"] if dropped else []
    return Look(candidate, suite, card.metrics, card.unscored, notes + entrant.rows_seen())


def _keep_gate_rows_from(workspace: Workspace, snapshot: Snapshot, suite: str) -> int:
    """Drop the odd row that nearly repeats a gate's, and count those. Refuse a suite that is made of such rows."""
    lab, source = workspace.lab, workspace.lab.suites[suite].data
    require_dev_rows(lab, source)
    # Only a corpus's documents take more than the data, and a look must not need the gates' models.
    of_corpora = [split_source(s)[0] for _, s in scored_sources(lab) if underlying_data(lab, s) in lab.corpora]
    whole_lab = workspace.draft(workspace.freeze(of_corpora).model_copy(update={"lab": lab}))
    rows, table = workspace.draft(snapshot).declared_rows(source), split_source(source)[0]
    dropped: set[str] = set()
    for gate, scored in scored_sources(lab):
        alike = set[int]()
        with suppress(LabError):  # its rows are still sealed
            alike = giving_away(workspace.db, rows, whole_lab.declared_rows(scored))
        if alike and (lab.derived(table) or 2 * len(alike) > len(rows)):
            raise LabError(
                f"The suite {suite!r} holds rows that the gate {gate!r} scores, such as {rows[min(alike)].place}, and "
                "a look would bend its verdict. Try drafts on a suite of dev rows that no gate scores."
            )
        dropped |= {rows[index].place for index in alike}
    if dropped:
        kept = [row for row in snapshot.data[table].rows if row.place not in dropped]
        snapshot.data = snapshot.data | {table: snapshot.data[table]._replace(rows=kept)}
    return len(dropped)
