"""The `gatelab` command. Each subcommand imports what it needs when it runs, as imports are most of its time."""

import io
import sys
import traceback
from pathlib import Path

import click

from gatelab.backends.machine.garbage import collect_seldom
from gatelab.console.cli import governing, looking, queue, serving, starting, upkeep, using, work
from gatelab.console.cli.common import say
from gatelab.console.cli.names import CompletedText
from gatelab.store.errors import LabError, WorkError
from gatelab.store.faults import FAULTS, explained


@click.group(invoke_without_command=True, context_settings={"help_option_names": ["-h", "--help"]})
@click.option(
    "-C", "--lab", type=click.Path(exists=True, file_okay=False, path_type=Path), default=".", help="The lab folder."
)
@click.version_option(package_name="gatelab", prog_name="gatelab")
@click.pass_context
def cli(context: click.Context, lab: Path) -> None:
    """Should this candidate replace what is in service? With no command, opens the console."""
    context.obj = lab
    if context.invoked_subcommand is None:
        if not (sys.stdin.isatty() and sys.stdout.isatty()):
            raise LabError("The console needs a terminal. `gatelab --help` lists the commands for scripts.")
        from gatelab.console.tui.app import Console

        # Without the mouse, the terminal's own selection keeps working.
        Console(lab).run(mouse=False)
    else:
        collect_seldom()


for _module in (starting, work, looking, using, serving, governing, queue, upkeep):
    for _command in vars(_module).values():
        if isinstance(_command, click.Command):
            cli.add_command(_command)
            for _parameter in _command.params:
                if _parameter.type is click.STRING:
                    _parameter.type = CompletedText()


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    try:
        cli()
    except LabError as error:
        say(f"Error: {error}")
        sys.exit(error.exit_status)
    except FAULTS as error:
        say(f"Error: {explained(error)}")
        sys.exit(LabError.exit_status)
    except Exception:
        # Python would exit with 1, which from `gatelab gate` means that every candidate failed.
        traceback.print_exc()
        sys.exit(WorkError.exit_status)


if __name__ == "__main__":
    main()
