"""Commands that try, use and export a candidate."""

import sys
from collections.abc import Callable
from pathlib import Path

import click

from gatelab.console.cli.common import emit_json, following, json_option, open_lab, report, say
from gatelab.console.exports.document import counted, printable
from gatelab.store.errors import LabError, WorkError


def question_options(command: Callable[..., None]) -> Callable[..., None]:
    command = click.option("--write", is_flag=True, help="Have it write an answer, not choose one.")(command)
    return click.option("--choice", metavar="NAME", help="The choice, where the lab does not tell.")(command)


@click.command("try")
@click.argument("candidate")
@click.option("--suite", required=True, metavar="NAME", help="A suite that no gate scores.")
@click.option("--limit", type=click.IntRange(min=1), help="Only a seeded sample of this many rows.")
@click.option("--against", metavar="CANDIDATE", help="Its opponent, in a pairwise suite.")
@json_option
def try_candidate(candidate: str, suite: str, limit: int | None, against: str | None, as_json: bool) -> None:
    """Take a quick look at a candidate. Locks nothing."""
    from gatelab.console.exports.previews import look_document
    from gatelab.jobs.api import trying

    with following() as watch:
        look = trying.try_candidate(open_lab(), candidate, suite, limit, watch, against)
    report(look, as_json, lambda: look_document(look))


@click.command()
@click.argument("candidate")
@click.argument("texts", nargs=-1)
@click.option("--table", type=click.Path(path_type=Path), metavar="FILE", help="Answer every row, and print CSV.")
@click.option("--input", "columns", multiple=True, metavar="COLUMN", help="The table's text.")
@question_options
@json_option
def ask(
    candidate: str,
    texts: tuple[str, ...],
    table: Path | None,
    columns: tuple[str, ...],
    choice: str | None,
    write: bool,
    as_json: bool,
) -> None:
    """Use a candidate on texts, a table or standard input.

    A gate's name stands for what is in service there. Exits 4 if any answer is unscored.
    """
    from gatelab.console.exports.tables import to_csv
    from gatelab.jobs.api import errands
    from gatelab.store.text import decoded

    if (table and texts) or (not table and not texts and (not sys.stdin or sys.stdin.isatty())):
        raise click.UsageError("Give either a text or --table FILE.")
    workspace = open_lab()
    if table:
        rows, sealed = errands.rows_from_table(workspace, table, list(columns))
        if sealed:
            say(f"Left out for being sealed: {counted(sealed, 'row')}.")
    else:
        rows = errands.rows_from_texts(workspace, list(texts) or [decoded(sys.stdin.buffer.read(), "standard input")])
    with following() as watch:
        answers = errands.ask(workspace, candidate, rows, choice, write, watch)
    if as_json:
        emit_json(answers)
    elif table:
        records = [
            {"id": said.id, "input": said.input, "answer": said.answer}
            | {"probability": (said.probabilities or {}).get(said.answer or ""), "unscored": said.unscored}
            for said in answers
        ]
        text = to_csv(records)
        click.echo(printable(text) if sys.stdout.isatty() else text, nl=False, color=True)
    else:
        for said in answers:
            click.echo(printable(f"(unscored: {said.unscored})" if said.unscored else said.answer or "(abstains)"))
    if unscored := [said.unscored for said in answers if said.unscored]:
        raise WorkError(f"{len(unscored)} of {len(answers)} answers are unscored; the first because: {unscored[0]}.")


@click.command()
@click.argument("name")
@click.argument("folder", metavar="DIR", type=click.Path(file_okay=False, path_type=Path))
@question_options
def export(name: str, folder: Path, choice: str | None, write: bool) -> None:
    """Take a candidate, a ledger, a family or a gate's answers out of the lab."""
    from gatelab.console.exports.tables import answer_tables, family_tables, ledger_record, write_tables
    from gatelab.jobs.api import drilling, errands, reports

    if folder.exists() and any(folder.iterdir()):
        raise LabError(f"{folder} is not empty. Name a new folder.")
    workspace = open_lab()
    with following() as watch:
        if name in workspace.lab.labels:
            entries = errands.brought_up_to_date(workspace, name, watch).ledger(name).entries
            write_tables(folder, {name: list(map(ledger_record, entries))})
        elif name in workspace.lab.families:
            write_tables(folder, family_tables(errands.brought_up_to_date(workspace, name, watch).family(name)))
        elif name in workspace.lab.gates:
            held, _ = reports.latest_contest(workspace, name)
            tables, sealed = answer_tables(held), drilling.sealed_since(held)
            write_tables(
                folder, {suite: [r for r in tables[suite] if r["id"] not in sealed[suite]] for suite in tables}
            )
        else:
            errands.export_candidate(workspace, name, folder.resolve(), choice, write, watch)
    say(f"Exported {name} to {folder}.")
