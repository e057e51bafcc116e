"""A rule's stem that needs no training: the operation whose name, description and examples are nearest."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from gatelab.backends.local.classifier import Classifier
from gatelab.backends.local.encoding import TextEncoder
from gatelab.backends.machine.weights import Weights
from gatelab.backends.protocol import NO_MATCH, Frame
from gatelab.store.records import Reply, top_option

# Similarities are taken about the table's mean, which puts every embedder on a like scale.
_SHARPNESS = 20
# The share of the table's own texts that would be taken for no match.
_GIVEN_UP = 0.03
# With names alone: how far from a typical pair of names towards a perfect match.
_NAMES_ONLY_FLOOR = 0.2
# About the mean of fewer texts than this, every direction looks like a match.
_LEAST_TO_CENTRE = 3
_UNCENTRED_FLOOR = 0.3
_NEGLIGIBLE = 1e-7


class EmbedderBackend(Classifier):
    def __init__(self, weights: Weights, min_similarity: float | None) -> None:
        self._embed = TextEncoder(weights).for_answering().embed
        self._min_similarity = min_similarity
        self._table_vectors: dict[str, Tensor] = {}

    def reply_to(self, texts: list[str], frame: Frame) -> list[Reply]:
        operations = [option for option in frame.options if option.name != NO_MATCH]
        if not operations:
            return [Reply(NO_MATCH)] * len(texts)
        listed = [(number, text) for number, operation in enumerate(operations) for text in operation.texts]
        if unseen := sorted({text for _, text in listed} - self._table_vectors.keys()):
            self._table_vectors.update(zip(unseen, self._embed(unseen)[0], strict=True))
        table = torch.stack([self._table_vectors[text] for _, text in listed])
        owners = torch.tensor([number for number, _ in listed])
        centred = len(operations) >= _LEAST_TO_CENTRE
        centre = table.mean(0) if centred else 0
        table = normalize(table - centre)
        sums = torch.zeros(len(operations), table.shape[1]).index_add_(0, owners, table)
        floor = self._min_similarity
        if floor is None:
            floor = _floor(table, owners, sums) if centred else _UNCENTRED_FLOOR

        vectors, cut = self._embed(texts)
        similarities = normalize(vectors - centre) @ normalize(sums).T
        replies = []
        for best, shares, was_cut in zip(
            similarities.amax(1).tolist(), (_SHARPNESS * similarities).softmax(1).tolist(), cut, strict=True
        ):
            probabilities = {
                op.name: share for op, share in zip(operations, shares, strict=True) if share > _NEGLIGIBLE
            }
            replies.append(
                Reply(top_option(probabilities) if best >= floor else NO_MATCH, probabilities, input_cut=was_cut)
            )
        return replies


def _floor(table: Tensor, owners: Tensor, sums: Tensor) -> float:
    """Return the least similarity that is a match, from how well the table's own texts match when left out."""
    has_company = torch.bincount(owners)[owners] > 1
    if not has_company.any():
        typical = float(((table @ table.T).sum() - len(table)) / (len(table) * (len(table) - 1)))
        return typical + _NAMES_ONLY_FLOOR * (1 - typical)
    similarities = table @ normalize(sums).T
    similarities[range(len(table)), owners] = (table * normalize(sums[owners] - table)).sum(1)
    return float(similarities.amax(1)[has_company].quantile(_GIVEN_UP))
