"""Logistic regression on the TF-IDF of character n-grams: a classifier's floor, and its partner.

It knows each word of the training rows, however rare or oddly spelt, which a small network does
not. The n-grams are stored as hashes. scikit-learn is slow to import, so that waits until needed.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from xlm.tasks.regression import (
    HASHES,
    commonest_hashes,
    fit_regression,
    known_columns,
    regression_logits,
)

_LENGTHS = (2, 5)
_INVERSE_PENALTY = 30  # scikit-learn's C
_ITERATIONS = 300
# These bound the fit's time and memory.
_MOST_CHARACTERS = 10_000_000
_MOST_WORK = 100_000_000  # characters times labels
# Of the usual share of known n-grams: a text with under the first is foreign, such as one in
# another language, and one with over the second is like the training rows.
_FAMILIAR_SHARES = (0.6, 0.9)


@dataclass(frozen=True)
class NgramModel:
    hashes: Tensor  # [n-grams], sorted
    idf: Tensor  # [n-grams]
    weights: Tensor  # [n-grams, labels]
    bias: Tensor  # [labels]
    label_rows: Tensor  # [labels]; how many training rows have each
    known_share: Tensor  # of a new row's n-grams, how many it can expect to know

    @classmethod
    def fit(cls, texts: Sequence[str], targets: Sequence[int], labels: int) -> "NgramModel":
        """`targets` are numbers below `labels`. Of very many rows, a random part is taken."""
        order = np.random.default_rng(0).permutation(len(texts))
        starts = np.cumsum([0, *(len(texts[row]) for row in order[:-1])])
        rows = np.sort(order[starts < min(_MOST_CHARACTERS, _MOST_WORK // labels)])
        counts = _count([texts[row] for row in rows])
        row_targets = np.asarray(targets)[rows]

        hashes, frequencies = commonest_hashes(counts, labels)
        idf = 1 + np.log((1 + len(rows)) / (1 + frequencies))
        # If its own row were new, an n-gram would be known only if another row has it too.
        known = frequencies[frequencies > 1].sum()
        columns = _tf_idf(counts, hashes, idf)
        weights, bias = fit_regression(columns, row_targets, labels, _INVERSE_PENALTY, _ITERATIONS)
        return cls(
            hashes=torch.tensor(hashes, dtype=torch.int32),
            idf=torch.tensor(idf, dtype=torch.float32),
            weights=weights,
            bias=bias,
            label_rows=torch.tensor(row_targets).bincount(minlength=labels),
            known_share=torch.tensor(max(1, known) / max(1, counts.nnz), dtype=torch.float32),
        )

    @classmethod
    def from_state(cls, state: Mapping[str, Tensor]) -> "NgramModel":
        return cls(**state)

    def to_state(self) -> dict[str, Tensor]:
        return dict(vars(self))

    def logits(self, texts: Sequence[str]) -> Tensor:
        """Return [texts, labels]."""
        columns = _tf_idf(_count(texts), self.hashes.numpy(), self.idf.numpy())
        return regression_logits(columns, self.weights, self.bias)

    def familiarity(self, texts: Sequence[str]) -> Tensor:
        """Return [texts], from 0 to 1. In a foreign text, the n-grams that it knows mislead it."""
        entries = _count(texts).tocoo()
        is_known = np.isin(entries.col, self.hashes.numpy())
        known = np.bincount(entries.row, is_known, minlength=len(texts))
        shares = known / np.bincount(entries.row, minlength=len(texts)).clip(min=1)
        familiarity = np.interp(shares / float(self.known_share), _FAMILIAR_SHARES, (0, 1))
        return torch.tensor(familiarity, dtype=torch.float32)


def _count(texts: Sequence[str]) -> Any:
    """Return a sparse matrix [texts, hashes] of the n-grams within each lower-cased word."""
    from sklearn.feature_extraction.text import HashingVectorizer

    vectorizer = HashingVectorizer(
        analyzer="char_wb",
        ngram_range=_LENGTHS,
        n_features=HASHES,
        alternate_sign=False,
        norm=None,
    )
    return vectorizer.transform(texts)


def _tf_idf(counts: Any, hashes: np.ndarray, idf: np.ndarray) -> Any:
    """Return a sparse matrix [texts, n-grams] of the known `hashes`, with rows of length 1."""
    from sklearn.preprocessing import normalize

    columns = known_columns(counts, hashes)
    columns.data = (1 + np.log(columns.data)) * idf[columns.indices]
    return normalize(columns) if len(hashes) else columns
