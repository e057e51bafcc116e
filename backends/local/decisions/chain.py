"""Runs a trained Decision. Every Decision is a chain; most have a single link."""

from collections.abc import Sequence
from pathlib import Path

from gatelab.backends.local.classifier import Classifier
from gatelab.backends.local.decisions.manifest import Manifest
from gatelab.backends.local.decisions.unit import Unit
from gatelab.backends.protocol import NO_MATCH, Frame
from gatelab.store.content import fold
from gatelab.store.records import Option, Reply


def branch_options(branches: list[list[str]], options: Sequence[Option]) -> list[Option]:
    """Describe each branch as an option."""
    descriptions = {option.name: option.description for option in options}
    return [Option(" or ".join(names), "; ".join(filter(None, map(descriptions.get, names)))) for names in branches]


def link_folder(folder: Path, number: int) -> Path:
    return folder / f"link-{number + 1}"


class DecisionBackend(Classifier):
    def __init__(self, folder: Path) -> None:
        self._manifest = Manifest.read(folder)
        links = enumerate(self._manifest.links)
        self._units = [self._load(link_folder(folder, number), len(link.branches)) for number, link in links]

    def _load(self, folder: Path, branches: int) -> Unit:
        if self._manifest.unit == "words":
            from gatelab.backends.local.decisions.words import WordUnit

            return WordUnit(folder)
        from gatelab.backends.local.decisions.encoder import EncoderUnit

        return EncoderUnit.load(folder, branches, self._manifest.reads_options, self._manifest.max_length)

    def reply_to(self, texts: list[str], frame: Frame) -> list[Reply]:
        position = {fold(name): place for place, name in enumerate(frame.names)}
        learned = [name for branch in self._manifest.links[0].branches for name in branch]
        shares = [dict.fromkeys(learned, 1.0) for _ in texts]
        cut = set()
        for link, unit in zip(self._manifest.links, self._units, strict=True):
            places = [min(position.get(fold(name), len(position)) for name in branch) for branch in link.branches]
            order = sorted(range(len(places)), key=places.__getitem__)
            for row, by_branch, was_cut in unit.predict(
                texts, branch_options(link.branches, self._manifest.options), order
            ):
                cut |= {row} if was_cut else set()
                for branch, share in zip(link.branches, by_branch, strict=True):
                    for name in branch:
                        shares[row][name] *= share
        # As a rule's stem, it may have learned an operation that is not on offer.
        offered = {name: frame.names[position[fold(name)]] if fold(name) in position else NO_MATCH for name in learned}
        replies = []
        for row, by_name in enumerate(shares):
            probabilities = dict.fromkeys(frame.names, 0.0)
            for name, share in by_name.items():
                probabilities[offered[name]] += share
            replies.append(Reply.likeliest(probabilities, input_cut=row in cut))
        return replies
