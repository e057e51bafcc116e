"""Commands that fit gatelab into a machine: its disk, its service manager, a shell and an editor."""

from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING

import click

from gatelab.console.cli.common import emit, emit_json, json_option, open_lab, say
from gatelab.console.exports.document import Table, counted

if TYPE_CHECKING:
    from gatelab.jobs.api.cleaning import Unused


@click.command()
@click.option("--yes", is_flag=True, help="Free them without asking.")
@json_option
@click.pass_obj
def gc(start: Path, yes: bool, as_json: bool) -> None:
    """Show the weights that nothing uses, and free them.

    Stored answers stay. With --json nothing is asked, so only --yes frees.
    """
    from rich.filesize import decimal

    from gatelab.jobs.api import cleaning

    def total(artifacts: list[Unused]) -> str:
        return f"{counted(len(artifacts), 'artifact')} ({decimal(sum(each.bytes for each in artifacts))})"

    found = cleaning.unused(open_lab())
    if found and not as_json:
        rows = [[a.name, a.kind, f"{datetime.fromtimestamp(a.made):%Y-%m-%d %H:%M}", decimal(a.bytes)] for a in found]
        emit([Table(["Artifact", "Kind", "Made", "Size"], rows)])
        with suppress(click.Abort):
            yes = yes or click.confirm(f"Free {total(found)}?", err=True)
    freed = cleaning.free(start, found) if found and yes else []
    if as_json:
        emit_json({"unused": found, "freed": [each.name for each in freed]})
    elif freed:
        say(f"Freed {total(freed)}.")
    else:
        say("Nothing was freed. `gatelab gc --yes` does not ask." if found else "Every artifact is in use.")


@click.command()
@click.option("--unit", is_flag=True, help="Print a systemd user unit that runs this command.")
@click.pass_obj
def worker(start: Path, unit: bool) -> None:
    """Keep the lab's worker running, until stopped."""
    from gatelab.jobs.api.residing import keep_worker, systemd_unit
    from gatelab.store.folder import LabFolder

    if unit:
        click.echo(systemd_unit(LabFolder.find(start)), nl=False)
    else:
        with suppress(KeyboardInterrupt):
            keep_worker(open_lab())


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print a shell's completion script."""
    from click.shell_completion import shell_complete

    shell_complete(context.find_root().command, {}, "gatelab", "_GATELAB_COMPLETE", f"{shell}_source")


@click.command()
def schema() -> None:
    """Print the JSON Schema of lab.toml, for an editor."""
    from gatelab.store.lab.editors import schema_text

    click.echo(schema_text(), nl=False)
