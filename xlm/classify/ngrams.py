"""Logistic regression on the TF-IDF of character n-grams: a classifier's floor, and its partner.

It knows each word of the training rows, however rare or oddly spelt, which a small network does
not. The n-grams are stored as hashes. scikit-learn is slow to import, so that waits until needed.
"""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

_LENGTHS = (2, 5)
_HASHES = 2**31 - 1  # so many that n-grams hardly ever share one
_INVERSE_PENALTY = 30  # scikit-learn's C
_ITERATIONS = 300
# These bound the fit's time and memory.
_MOST_CHARACTERS = 10_000_000
_MOST_WORK = 100_000_000  # characters times labels
_MOST_WEIGHTS = 2_000_000
_UNSEEN_LOGIT = -20.0  # of a label that no training row has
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
        from sklearn.linear_model import LogisticRegression

        order = np.random.default_rng(0).permutation(len(texts))
        starts = np.cumsum([0, *(len(texts[row]) for row in order[:-1])])
        rows = np.sort(order[starts < min(_MOST_CHARACTERS, _MOST_WORK // labels)])
        counts = _count([texts[row] for row in rows])
        row_targets = np.asarray(targets)[rows]

        hashes, frequencies = np.unique(counts.indices, return_counts=True)
        commonest = np.sort(np.argsort(-frequencies, kind="stable")[: _MOST_WEIGHTS // labels])
        hashes = hashes[commonest]
        idf = 1 + np.log((1 + len(rows)) / (1 + frequencies[commonest]))
        # If its own row were new, an n-gram would be known only if another row has it too.
        known = frequencies[commonest][frequencies[commonest] > 1].sum()

        weights = np.zeros((len(hashes), labels))
        bias = np.full(labels, _UNSEEN_LOGIT)
        seen = np.unique(row_targets)
        bias[seen] = 0
        if len(seen) > 1 and len(hashes):
            regression = LogisticRegression(C=_INVERSE_PENALTY, max_iter=_ITERATIONS)
            with warnings.catch_warnings(action="ignore"):  # of not having fully converged
                regression.fit(_tf_idf(counts, hashes, idf), row_targets)
            # Of two labels, only the second has weights.
            fitted = seen[-len(regression.coef_) :]
            weights[:, fitted] = regression.coef_.T
            bias[fitted] = regression.intercept_
        return cls(
            hashes=torch.tensor(hashes, dtype=torch.int32),
            idf=torch.tensor(idf, dtype=torch.float32),
            weights=torch.tensor(weights, dtype=torch.float16),
            bias=torch.tensor(bias, dtype=torch.float32),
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
        if not len(self.hashes):
            return self.bias.expand(len(texts), -1)
        features = _tf_idf(_count(texts), self.hashes.numpy(), self.idf.numpy())
        used = np.unique(features.indices)
        products = features[:, used] @ self.weights[used].double().numpy()
        return torch.tensor(products, dtype=torch.float32) + self.bias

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
        n_features=_HASHES,
        alternate_sign=False,
        norm=None,
    )
    return vectorizer.transform(texts)


def _tf_idf(counts: Any, hashes: np.ndarray, idf: np.ndarray) -> Any:
    """Return a sparse matrix [texts, n-grams] of the known `hashes`, with rows of length 1."""
    from scipy.sparse import csr_matrix
    from sklearn.preprocessing import normalize

    entries = counts.tocoo()
    columns = np.searchsorted(hashes, entries.col).clip(max=len(hashes) - 1)
    is_known = hashes[columns] == entries.col
    columns = columns[is_known]
    values = (1 + np.log(entries.data[is_known])) * idf[columns]
    shape = (counts.shape[0], len(hashes))
    return normalize(csr_matrix((values, (entries.row[is_known], columns)), shape))
