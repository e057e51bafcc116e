"""Takes em-dashes out of completions. A model proposes, and a check lets only punctuation change."""

import re
import unicodedata
from dataclasses import dataclass
from statistics import median
from typing import TYPE_CHECKING

from gatelab.jobs.families.writing import Draft
from gatelab.jobs.plan.book import Waits, waits_of
from gatelab.store.data.rows import Row
from gatelab.store.lab.families import Normalise

if TYPE_CHECKING:
    from gatelab.jobs.plan.experiment import Experiment

_BRIEF = (
    "Rewrite the text below without em-dashes. Use commas, colons, brackets or full stops instead. Change nothing but "
    "punctuation and capitals: keep every word, in its order. Reply with the text and nothing else."
)
# A model that is told to drop the em-dash often types one in another way.
_DASH = re.compile(r"[\u2014\u2015]|(?<=\w) ?-- ?(?=\w)| \u2013 ")
_NUMBER = re.compile(r"(?:(?<![\w-])[-+\u2212$€£<>])?\d+(?:[.,:/]\d+)*%?")


@dataclass
class Normalising:
    above: int
    rewritten: int
    refused: int
    """Rewrites that changed more than punctuation, kept the dashes or never came. Their rows stay as they were."""
    rate_before: float
    rate_after: float
    median_before: float
    median_after: float


def dash_rate(text: str) -> float:
    """Em-dashes for 1,000 words."""
    return 1000 * len(_DASH.findall(text)) / max(len(_DASH.sub(" ", text).split()), 1)


def only_punctuation_differs(before: str, after: str) -> bool:
    """Equal letters are not enough: 1.5 may not become 15, "not able" "notable", nor C++ C."""

    def substance(text: str) -> tuple[list[str], list[str], list[str]]:
        symbols = [mark for mark in text if unicodedata.category(mark)[0] == "S" or mark in "#%&@"]
        return re.findall(r"[^\W_]+", text.lower()), _NUMBER.findall(text), symbols

    return substance(before) == substance(after)


def normalise(
    experiment: Experiment, spec: Normalise, drafts: list[Draft], waits: Waits
) -> tuple[Normalising | None, Waits]:
    before = [draft.row.target for draft in drafts]
    heavy = [draft for draft in drafts if waits or dash_rate(draft.row.target) > spec.above]
    briefs = [Row(draft.row.id, f"{_BRIEF}\n\n{draft.row.id if waits else draft.row.target}") for draft in heavy]
    with experiment.book.later(waits):
        answers = experiment.candidate(spec.writer).generate(briefs, {})
    if (waits := waits | waits_of(answers)) or not drafts:
        return None, waits
    rewritten = 0
    for draft, answer in zip(heavy, answers, strict=True):
        old, new = draft.row.target, answer.value
        if new and only_punctuation_differs(old, new) and len(_DASH.findall(new)) < len(_DASH.findall(old)):
            draft.row, rewritten = draft.row._replace(target=new), rewritten + 1
    after = [draft.row.target for draft in drafts]
    rates = dash_rate("\n".join(before)), dash_rate("\n".join(after))
    medians = median(map(dash_rate, before)), median(map(dash_rate, after))
    return Normalising(len(heavy), rewritten, len(heavy) - rewritten, *rates, *medians), waits
