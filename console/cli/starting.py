"""Commands that start a lab."""

from pathlib import Path

import click

from gatelab.console.cli.common import json_option, say
from gatelab.console.cli.work import run_and_report

_FOLDER = click.Path(file_okay=False, path_type=Path)
_DEMO = "output-mode"


@click.command()
@click.argument("folder", type=_FOLDER, default="gatelab-demo")
@json_option
@click.pass_context
def demo(context: click.Context, folder: Path, as_json: bool) -> None:
    """Run a whole example lab on real models."""
    from gatelab.jobs.api.starting import from_example

    context.obj = from_example(context.obj / folder, _DEMO, reuse=True).folder
    say(f"Running the {_DEMO} example in {context.obj}. The first run downloads about 2 GB of models.")
    run_and_report([], as_json)


@click.command()
@click.argument("folder", type=_FOLDER, default=".")
@click.option("--example", metavar="NAME", help="Copy an example lab.")
@click.option("--from", "table", type=click.Path(path_type=Path), metavar="FILE", help="Write a lab around your table.")
@click.option("--input", "inputs", multiple=True, metavar="COLUMN", help="The text, if it cannot be told.")
@click.option("--target", metavar="COLUMN", help="The label, if it cannot be told.")
@click.option("--group", metavar="COLUMN", help="What makes rows related, such as a customer.")
@click.pass_obj
def init(
    start: Path,
    folder: Path,
    example: str | None,
    table: Path | None,
    inputs: tuple[str, ...],
    target: str | None,
    group: str | None,
) -> None:
    """Start a lab from an example, or from your own table."""
    from gatelab.jobs.api.starting import examples, from_example, from_table

    if example and not table:
        started = from_example(start / folder, example)
    elif table and not example:
        started = from_table(start / folder, table, list(inputs), target, group)
    else:
        raise click.UsageError(f"Give either --from FILE or --example NAME. The examples: {', '.join(examples())}.")
    for note in started.notes:
        say(note)
    say(f"Wrote {started.folder / 'lab.toml'}. There, `gatelab check` shows the plan and `gatelab run` runs it.")
