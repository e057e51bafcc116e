"""Commands that print what the console shows."""

import click

from gatelab.console.cli.common import json_option, open_lab, report


@click.command()
@json_option
def status(as_json: bool) -> None:
    """Show each step: fresh, stale and why, queued, running or failed."""
    from gatelab.console.exports.steps import steps_document
    from gatelab.jobs.api.overview import steps

    found = steps(open_lab())
    report(found, as_json, lambda: steps_document(found))


@click.command()
@click.argument("gate")
@click.argument("candidate")
@click.argument("metric", required=False)
@click.option("--against", metavar="CANDIDATE", help="Only the rows on which the two differ.")
@click.option("--order", type=click.IntRange(min=1), metavar="N", help="Another order of the options than the worst.")
@click.option("--run", type=int, metavar="ID", help="An earlier run than the last.")
@click.option("--limit", type=click.IntRange(min=0), default=20, metavar="N", help="How many to print; JSON has all.")
@json_option
def rows(
    gate: str,
    candidate: str,
    metric: str | None,
    against: str | None,
    order: int | None,
    run: int | None,
    limit: int,
    as_json: bool,
) -> None:
    """Show the rows behind a scorecard's figure, the worst first."""
    from gatelab.console.exports.drilling import behind_document
    from gatelab.jobs.api.drilling import rows_behind
    from gatelab.jobs.api.history import scored

    found = rows_behind(scored(open_lab(), gate, run).held, candidate, metric, against, order)
    report(found, as_json, lambda: behind_document(found, limit))


@click.command()
@click.argument("gate")
@click.argument("metric", required=False)
@json_option
def history(gate: str, metric: str | None, as_json: bool) -> None:
    """Show a gate's verdicts across its runs, and what changed."""
    from gatelab.console.exports.drilling import history_document
    from gatelab.jobs.api import history

    found = history.history(open_lab(), gate, metric)
    report(found, as_json, lambda: history_document(found))
