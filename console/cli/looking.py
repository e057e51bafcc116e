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
