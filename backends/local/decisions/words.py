"""The word unit: logistic regression on word and character features. It trains in seconds on a CPU."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file, save_file
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_union
from sklearn.utils.extmath import softmax

from gatelab.store.records import Option

_MOST_FEATURES = 20_000
_INVERSE_PENALTY = 20


def _vectorizers() -> list[Any]:
    shared = {"sublinear_tf": True, "max_features": _MOST_FEATURES, "dtype": np.float32}
    return [
        TfidfVectorizer(ngram_range=(1, 2), token_pattern=r"\w+|[^\w\s]", **shared),
        TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), **shared),
    ]


def fit_words(texts: Sequence[str], labels: Sequence[int], folder: Path) -> None:
    vectorizers = _vectorizers()
    model = LogisticRegression(C=_INVERSE_PENALTY, max_iter=500).fit(
        make_union(*vectorizers).fit_transform(texts), labels
    )
    weight, bias = model.coef_, model.intercept_
    if len(weight) == 1:  # two classes get one row
        weight, bias = np.vstack([np.zeros_like(weight), weight]), np.append(0, bias)
    arrays = {"weight": weight, "bias": bias} | {f"idf{n}": vectorizer.idf_ for n, vectorizer in enumerate(vectorizers)}
    save_file({name: np.ascontiguousarray(array) for name, array in arrays.items()}, folder / "words.safetensors")
    terms = [vectorizer.get_feature_names_out().tolist() for vectorizer in vectorizers]
    (folder / "terms.json").write_text(json.dumps(terms))


class WordUnit:
    def __init__(self, folder: Path) -> None:
        self._arrays = load_file(folder / "words.safetensors")
        vectorizers = _vectorizers()
        for number, terms in enumerate(json.loads((folder / "terms.json").read_text())):
            vectorizers[number].set_params(vocabulary=terms).idf_ = self._arrays[f"idf{number}"]
        self._features = make_union(*vectorizers)

    def predict(
        self, texts: Sequence[str], branches: Sequence[Option], order: Sequence[int]
    ) -> Iterator[tuple[int, list[float], bool]]:
        scores = self._features.transform(texts) @ self._arrays["weight"].T + self._arrays["bias"]
        return ((index, shares, False) for index, shares in enumerate(softmax(scores).tolist()))
