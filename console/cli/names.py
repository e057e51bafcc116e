"""The names that a command's parameter can take, for a shell's completion and the console's forms."""

from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import click
from click.types import StringParamType

from gatelab.store.errors import LabError

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem

    from gatelab.store.lab.schema import Lab


def names_taken(lab: Lab | None, command: str, parameter: click.Parameter) -> list[str]:
    from gatelab.jobs.api.starting import examples
    from gatelab.store.lab.references import names_for
    from gatelab.store.lab.variation import ARM

    if parameter.name == "example":
        return examples()
    if not lab:
        return []
    candidates, gates = names_for(lab, "candidate"), [*lab.gates]
    by_parameter = {"gate": gates, "candidate": candidates, "against": candidates, "names": lab.runnable()}
    by_parameter |= {"suite": [*lab.suites], "choice": [*lab.choices]}
    by_command = {"gate": gates, "scorecard": gates, "label": [*lab.labels], "train": [*lab.train]}
    by_command |= {"bench": [*lab.benches], "serve": candidates + gates, "review": [*lab.labels, *lab.families, *gates]}
    by_command["export"] = candidates + by_command["review"]
    names = by_command.get(command) if parameter.name == "name" else by_parameter.get(parameter.name or "")
    return [name for name in names or () if ARM not in name]


class CompletedText(StringParamType):
    def shell_complete(self, ctx: click.Context, param: click.Parameter, incomplete: str) -> list[CompletionItem]:
        from click.shell_completion import CompletionItem

        from gatelab.store.folder import LabFolder
        from gatelab.store.lab.load import load_lab

        lab = None
        with suppress(LabError, OSError):  # Tab is no place for an error
            lab = load_lab(LabFolder.find(ctx.find_root().params["lab"] or Path()).root)
        names = names_taken(lab, ctx.command.name or "", param)
        return [CompletionItem(name) for name in names if name.startswith(incomplete)]
