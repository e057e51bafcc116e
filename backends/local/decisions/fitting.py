"""Trains a Decision: rows and a recipe in, a folder out. It never opens the lab's database."""

from collections import Counter
from pathlib import Path

from gatelab.backends.local.decisions.chain import branch_options, link_folder
from gatelab.backends.local.decisions.manifest import MANIFEST, Link, Manifest
from gatelab.backends.machine.weights import Weights
from gatelab.backends.protocol import Progress
from gatelab.store.lab.training import DecisionTable, EncoderSettings, TwoStage
from gatelab.store.records import Option


def plan_links(spec: DecisionTable, targets: list[str]) -> list[list[list[str]]]:
    """Return each link's branches. Options without training rows are left out."""
    counts = Counter(targets)
    names = sorted(counts)
    stages = [names]
    if isinstance(spec, TwoStage):
        first = spec.first or [max(names, key=counts.__getitem__)]
        stages = [[name for name in names if name in first], [name for name in names if name not in first]]
    links = [[stage for stage in stages if stage], *([[name] for name in stage] for stage in stages)]
    return [branches for branches in links if len(branches) > 1]


def fit_decision(
    spec: DecisionTable,
    base: Weights | None,
    options: list[Option],
    examples: list[tuple[str, str]],
    folder: Path,
    progress: Progress,
) -> None:
    """Fit on (text, option) pairs: an encoder if there is a base, and otherwise words."""
    settings = spec if isinstance(spec, EncoderSettings) else EncoderSettings()
    links = []
    for number, branches in enumerate(plan_links(spec, [target for _, target in examples])):
        branch_of = {name: index for index, branch in enumerate(branches) for name in branch}
        texts = [text for text, target in examples if target in branch_of]
        labels = [branch_of[target] for _, target in examples if target in branch_of]
        shown = branch_options(branches, options)
        link = Link(branches=branches, rows=len(texts), correct=0, majority=max(Counter(labels).values()))
        place = link_folder(folder, number)
        place.mkdir()
        if base:
            from gatelab.backends.local.decisions.encoder_training import fit_encoder

            predicted = fit_encoder(base, settings, texts, labels, shown, place, link, progress)
        else:
            from gatelab.backends.local.decisions.words import WordUnit, fit_words

            fit_words(texts, labels, place)
            rows = WordUnit(place).predict(texts, shown, range(len(shown)))
            predicted = [shares.index(max(shares)) for _, shares, _ in rows]
        link.correct = sum(guess == label for guess, label in zip(predicted, labels, strict=True))
        print(f"Link {number + 1} fits {link.correct} of {link.rows} rows; the majority is {link.majority}.")
        links.append(link)
    manifest = Manifest(
        unit="encoder" if base else "words",
        options=options,
        reads_options=bool(base) and settings.reads_options,
        max_length=settings.max_length,
        links=links,
    )
    (folder / MANIFEST).write_text(manifest.model_dump_json(indent=2), encoding="utf-8")
