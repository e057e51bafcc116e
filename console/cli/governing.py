"""Commands in which a person decides."""

from typing import TYPE_CHECKING

import click

from gatelab.console.cli.common import json_option, open_lab, report, say
from gatelab.console.exports.document import Paragraph, counted, printable

if TYPE_CHECKING:
    from gatelab.jobs.api.reviewing import Item


@click.command()
@click.argument("gate")
@click.option("--amend", metavar="REASON", help="Accept a change to a locked gate, on the record.")
def lock(gate: str, amend: str | None) -> None:
    """Lock a gate ahead of its first run, or amend its lock."""
    from gatelab.jobs.api import governing

    changes = governing.lock(open_lab(), gate, amend)
    lines = (
        [f"Amended {gate}:", *(f"  - {change}" for change in changes)]
        if changes
        else [f"{gate} is locked as it stands."]
    )
    click.echo(printable("\n".join(lines)))


@click.command()
@click.argument("source", metavar="DATA:SPLIT")
@click.argument("reason")
def unseal(source: str, reason: str) -> None:
    """Open a sealed split for good, on the record."""
    from gatelab.jobs.api import governing

    click.echo(printable(f"{governing.unseal(open_lab(), source, reason)} is open, and gates.lock says so."))


@click.command()
@click.argument("gate", required=False)
@click.argument("candidate", required=False)
@click.option("--override", metavar="REASON", help="Promote although the evidence falls short, on the record.")
@click.option("--rollback", is_flag=True, help="Put back what was in service before.")
@json_option
def promote(gate: str | None, candidate: str | None, override: str | None, rollback: bool, as_json: bool) -> None:
    """Put a candidate into service, if the evidence allows."""
    from gatelab.jobs.api import governing

    if rollback and (candidate or override):
        raise click.UsageError("--rollback takes only a gate.")
    workspace = open_lab()
    gate, candidate = governing.gate_of(workspace, gate, candidate)
    if rollback:
        in_service, grounds = governing.roll_back(workspace, gate), "rolled back"
    else:
        promotion = governing.promote(workspace, gate, candidate, override)
        in_service, grounds = promotion.candidate, promotion.grounds
    outcome = {"gate": gate, "in_service": in_service, "grounds": grounds}
    report(outcome, as_json, lambda: [Paragraph(f"In service at {gate}: {in_service or 'nothing'} ({grounds}).")])


@click.command()
@click.argument("name")
@click.option("--audit", type=click.IntRange(min=1), metavar="N", help="Read a sample of N rows that were let in.")
@click.option("--source", metavar="PERSON", help="Label every row, as this source of the ledger.")
@click.option("--again", is_flag=True, help="Look again at the pairs of a family that were rejected.")
@json_option
def review(name: str, audit: int | None, source: str | None, again: bool, as_json: bool) -> None:
    """Settle a ledger's disputes, audit a ledger or a family, or read a gate's answers. All blind.

    Each answer is saved at once, so you can stop and go on later.
    """
    from gatelab.console.exports.reviews import review_document
    from gatelab.jobs.api import reviewing

    if audit and source:
        raise click.UsageError("Give --audit or --source, not both.")
    workspace = open_lab()
    items = reviewing.items_to_review(workspace, name, audit, source, again)
    say(f"{counted(len(items), 'row')} to review.")
    position = 0
    while position < len(items):
        entered = _prompt(items[position], f"{position + 1}/{len(items)}")
        if entered == "quit":
            break
        if entered not in ("skip", "back"):
            reviewing.record(workspace, items[position], None if entered == "none" else entered.removeprefix("="))
        position = max(position - 1, 0) if entered == "back" else position + 1
    if found := reviewing.report_after_review(workspace, name):
        report(found, as_json, lambda: review_document(found))


def _prompt(item: Item, progress: str) -> str:
    """Return = and an option's name, or none, skip, back or quit."""
    from gatelab.store.content import fold

    options = item.question.options
    # Numbers would be ambiguous beside options that are numbers.
    numbered = not any(option.name.isdigit() for option in options)
    say(f"\n[{progress}] {item.text}\n\n{item.question.text}")
    for number, option in enumerate(options, 1):
        say(f"  {number if numbered else '-'} {option.name}{f': {option.description}' if option.description else ''}")
    words = ["none"] * item.may_fit_none + ["skip", "back", "quit"]
    replies = {key: word for word in words for key in (word, word[0], f"/{word[0]}")}
    replies |= {str(number): f"={option.name}" for number, option in enumerate(options, 1) if numbered}
    replies |= {fold(option.name): f"={option.name}" for option in options}
    while True:
        try:
            entered = click.prompt(
                f"Option (or {'n: none fits, ' * item.may_fit_none}s: skip, b: back, q: quit)", err=True
            )
        except click.Abort:
            return "quit"
        if fold(entered) in replies:
            return replies[fold(entered)]
        say("That is not one of the options.")
