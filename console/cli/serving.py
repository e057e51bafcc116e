"""Commands on what this machine serves, and can serve."""

from pathlib import Path

import click

from gatelab.console.cli.common import emit_json, following, json_option, open_lab, report, say, warn
from gatelab.console.cli.using import question_options
from gatelab.console.exports.document import Paragraph, printable


@click.command()
@click.argument("name", required=False)
@click.option("--port", type=click.IntRange(1, 65535), help="It is remembered once it has served. At first 8400.")
@click.option("--host", help="The address to listen on; 127.0.0.1 unless given. There is no login.")
@click.option("--detach", is_flag=True, help="Return once the switch has begun.")
@question_options
@json_option
def serve(
    name: str | None, port: int | None, host: str | None, detach: bool, choice: str | None, write: bool, as_json: bool
) -> None:
    """Serve a model, a candidate or a gate's choice on the stable port.

    If it does not start, the earlier one comes back. Without a name, show what is served.
    """
    from gatelab.console.exports.machine import served_text
    from gatelab.jobs.api import serving

    if not name and (port or host or choice or write):
        raise click.UsageError("Name what to serve.")
    if name:
        with following() as watch:
            wish = serving.make_wish(serving.wish_for(open_lab(), name, choice, write, host, port, watch))
        try:
            if not detach:
                serving.await_wish(wish, say)
        except KeyboardInterrupt:
            say("The switch goes on. `gatelab serve` shows how it stands, and `gatelab stop` ends it.")
            raise click.exceptions.Exit(130) from None
    else:
        warn(serving.reconcile())
    found = serving.served()
    report(found, as_json, lambda: [Paragraph(served_text(found))])


@click.command()
def stop() -> None:
    """Stop what is served."""
    from gatelab.jobs.api import serving

    stopped = serving.stop(say)
    say(f"Stopped {stopped.name}." if stopped else "Nothing is served.")


@click.command()
@json_option
@click.pass_obj
def doctor(start: Path, as_json: bool) -> None:
    """Show what this box can run, what has worked on it, and how to install the rest."""
    from gatelab.console.exports.machine import checkup_document
    from gatelab.jobs.api.machine import checkup

    found = checkup(start)
    report(found, as_json, lambda: checkup_document(found))


@click.command()
@click.argument("logfile", type=click.Path(allow_dash=True, path_type=Path))
@json_option
@click.pass_obj
def diagnose(start: Path, logfile: Path, as_json: bool) -> None:
    """Say why a server died, from its log. A dash reads standard input."""
    from gatelab.jobs.api import machine

    found = machine.diagnose(logfile, start)
    if as_json:
        emit_json(found)
    else:
        click.echo(printable(str(found)))
