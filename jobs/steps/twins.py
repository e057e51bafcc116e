"""Contrastive requests: near-twins of training rows that need another option."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from gatelab.jobs.plan.book import Waits, waits_of
from gatelab.store.content import bare_words, draw
from gatelab.store.data.rows import Row
from gatelab.store.data.seals import Seals
from gatelab.store.lab.rows import Labels
from gatelab.store.records import Option

if TYPE_CHECKING:
    from gatelab.jobs.plan.experiment import Experiment

_BRIEF = """\
{question}

For the text below, the answer is {own}.

Text: {text}

Write a near-twin of this text: keep its subject and as much of its wording as you can, but change it so that the \
answer becomes {wanted}. Reply with the new text and nothing else."""


@dataclass
class TwinTally:
    asked: int = 0
    unscored: int = 0
    duplicates: int = 0
    kept: int = 0


def write_twins(
    experiment: Experiment, spec: Labels, parents: list[Row], originals: list[Row], waits: Waits
) -> tuple[list[Row], Waits, TwinTally]:
    """Return the twins, each with its brief as its target. While any wait remains, they are stand-ins."""
    assert spec.twins
    question = experiment.question(spec.choice)
    held_out = experiment.held_out_splits(spec.data)
    briefs = []
    for parent in sorted(
        (row for row in parents if row.split not in held_out), key=lambda row: draw("twin", row.input)
    ):
        own = next((option for option in question.options if option.name == parent.target), question.options[0])
        others = sorted(set(question.options) - {own}, key=lambda option: draw(parent.input, option.name))
        for wanted in others[: spec.twins.per_row]:
            text = _BRIEF.format(question=question.text, own=_spelt(own), text=parent.input, wanted=_spelt(wanted))
            twin_id = f"{parent.id}~{wanted.name}"
            briefs.append(parent._replace(id=twin_id, input=text, target=wanted.name, cells=None, generated=True))
    briefs = briefs[: spec.twins.limit]

    with experiment.book.later(waits):
        answers = experiment.candidate(spec.twins.writer).generate(briefs, {})
    tally = TwinTally(asked=len(briefs))
    if waits := waits | waits_of(answers):
        return briefs, waits, tally
    # Only repeats are dropped here, since a twin is meant to be near its parent.
    seen = {bare_words(row.input) for row in originals}
    seals, twins = Seals(experiment.snapshot.sealed), []
    for brief, answer in zip(briefs, answers, strict=True):
        text = (answer.value or "").removeprefix("Text:").strip().strip('"“”').strip()
        if not text:
            tally.unscored += 1
        elif bare_words(text) in seen or text in seals:
            tally.duplicates += 1
        else:
            seen.add(bare_words(text))
            twins.append(brief._replace(input=text))
    tally.kept = len(twins)
    return twins, waits, tally


def _spelt(option: Option) -> str:
    return f'"{option.name}" ({option.description})' if option.description else f'"{option.name}"'
