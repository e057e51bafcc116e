"""Commands that bring work up to date."""

import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import click

from gatelab.console.cli.common import emit, emit_json, following, json_option, open_lab, report, say
from gatelab.console.exports.document import Document, counted

if TYPE_CHECKING:
    from gatelab.jobs.api.reports import RunReport

_SECTIONS = {"labels": "ledger", "train": "training", "benches": "bench", "gates": "gate"}


def _queueing(command: Callable[..., None]) -> Callable[..., None]:
    for option in (
        click.option("--priority", type=click.IntRange(-1000, 1000), default=0, help="Higher goes first."),
        click.option("--fresh", is_flag=True, help="Ask endpoints and run benches again, though results are stored."),
        click.option("--fail-fast", is_flag=True, help="Stop asking a candidate once it can no longer pass its gate."),
        click.option("--detach", is_flag=True, help="Return once the jobs are queued."),
        json_option,
    ):
        command = option(command)
    return command


def run_and_report(
    names: Sequence[str],
    as_json: bool,
    detach: bool = False,
    fresh: bool = False,
    priority: int = 0,
    section: str = "",
    fail_fast: bool = False,
) -> RunReport | None:
    """With a section, the one name must be in it, and its report stands alone."""
    from gatelab.jobs.api import reruns, running
    from gatelab.store.lab.references import require_name

    workspace = open_lab()
    if section:
        require_name(names[0], _SECTIONS[section], getattr(workspace.lab, section))
    rerun = reruns.Rerun(workspace, running.goals_for(workspace.lab, names), fail_fast)
    found = None if fresh else rerun.as_before()
    submitted = None if found else running.submit(workspace, names, fresh, priority, fail_fast)
    job_ids = [job.id for job in running.jobs_of(workspace, submitted)] if submitted else []
    if not job_ids:
        say(f"Nothing is stale, so no job is needed.{' --fresh times it again.' * (section == 'benches')}")
    if detach:
        if job_ids:
            say(f"Queued {counted(len(job_ids), 'job')}. `gatelab wait` follows the queue.")
        if as_json:
            emit_json({"jobs": job_ids})
        return None
    if submitted:
        with following() as watch:
            found = rerun.report(running.finish(workspace, submitted, watch))
    assert found
    report(getattr(found, section)[names[0]] if section else found, as_json, lambda: _document(found))
    return found


def _document(found: RunReport) -> Document:
    from gatelab.console.exports.bench import bench_document
    from gatelab.console.exports.building import corpus_document, family_document
    from gatelab.console.exports.ledger import ledger_document
    from gatelab.console.exports.scorecard import scorecard_document
    from gatelab.console.exports.training import training_document
    from gatelab.console.exports.written import calibration_document

    parts = [*map(corpus_document, found.corpora.values())]
    parts += [ledger_document(ledger, brief=bool(found.gates)) for ledger in found.labels.values()]
    parts += map(family_document, found.families.values())
    # A scorecard shows its benches and calibrations itself.
    shown = {name: len(bench.models) for card in found.gates.values() for name, bench in card.benches.items()}
    benches = [bench for name, bench in found.benches.items() if len(bench.models) > shown.get(name, 0)]
    parts += [*map(training_document, found.train.values()), *map(bench_document, benches)]
    on_cards = {name for card in found.gates.values() for name in card.calibrations}
    parts.append(calibration_document((card for name, card in found.calibrations.items() if name not in on_cards), 1))
    parts += map(scorecard_document, found.gates.values())
    return [block for part in parts for block in part]


@click.command()
@click.argument("names", nargs=-1)
@_queueing
def run(names: tuple[str, ...], **options: Any) -> None:
    """Bring these names, or everything, up to date."""
    run_and_report(names, **options)


@click.command()
@click.argument("name")
@_queueing
def label(name: str, **options: Any) -> None:
    """Label a ledger's rows, blind, and admit those agreed."""
    run_and_report([name], section="labels", **options)


@click.command()
@click.argument("name")
@_queueing
def train(name: str, **options: Any) -> None:
    """Train a Decision or a LoRA, after whatever it needs."""
    run_and_report([name], section="train", **options)


@click.command()
@click.argument("name")
@_queueing
def bench(name: str, **options: Any) -> None:
    """Time a bench's models. A result is kept until --fresh, or a change."""
    run_and_report([name], section="benches", **options)


@click.command()
@click.argument("name")
@_queueing
def gate(name: str, **options: Any) -> None:
    """Lock and run a gate.

    Exits 0 if a candidate passed, 1 if all failed, and 3 otherwise.
    """
    if found := run_and_report([name], section="gates", **options):
        sys.exit(found.gates[name].exit_status)


@click.command()
@click.argument("names", nargs=-1)
@json_option
def check(names: tuple[str, ...], as_json: bool) -> None:
    """Validate; show what is stale, its cost, and what can be settled."""
    from gatelab.console.exports.previews import check_document
    from gatelab.jobs.api import checking

    found = checking.check(open_lab(), names)
    report(found, as_json, lambda: check_document(found))


@click.command()
@click.argument("name", metavar="GATE")
@click.option("--format", "form", type=click.Choice(["text", "md", "json", "junit"]), default="text")
@json_option
def scorecard(name: str, form: str, as_json: bool) -> None:
    """Show or export the scorecard of a gate's last run."""
    from gatelab.console.exports.junit import to_junit
    from gatelab.console.exports.markdown import to_markdown
    from gatelab.console.exports.scorecard import scorecard_document
    from gatelab.jobs.api.reruns import latest_scorecard

    card = latest_scorecard(open_lab(), name)
    if as_json or form == "json":
        emit_json(card)
    elif form == "text":
        emit(scorecard_document(card))
    else:
        click.echo(to_junit(card) if form == "junit" else to_markdown(scorecard_document(card, True)), nl=False)
