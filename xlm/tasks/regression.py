"""Logistic regression on hashed features, which a classifier and a tagger add to their networks.

scikit-learn and SciPy are slow to import, so that waits until they are needed.
"""

import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor

HASHES = 2**31 - 1  # so many that features hardly ever share one
_MOST_WEIGHTS = 2_000_000  # bounds the fit's memory, and the checkpoint's size
_UNSEEN_LOGIT = -20.0  # of a label that no training row has


def commonest_hashes(features: Any, labels: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the hashes to keep of sparse `features` [rows, hashes], sorted, and their rows."""
    hashes, frequencies = np.unique(features.indices, return_counts=True)
    commonest = np.sort(np.argsort(-frequencies, kind="stable")[: _MOST_WEIGHTS // labels])
    return hashes[commonest], frequencies[commonest]


def known_columns(features: Any, hashes: np.ndarray) -> Any:
    """Reduce sparse `features` to a column for each of the sorted `hashes`."""
    from scipy.sparse import csr_matrix

    entries = features.tocoo()
    is_known = np.isin(entries.col, hashes)
    places = (entries.row[is_known], np.searchsorted(hashes, entries.col[is_known]))
    return csr_matrix((entries.data[is_known], places), (features.shape[0], len(hashes)))


def fit_regression(
    columns: Any, targets: np.ndarray, labels: int, inverse_penalty: float, iterations: int
) -> tuple[Tensor, Tensor]:
    """Return the weights [features, labels] and the bias [labels]."""
    from sklearn.linear_model import LogisticRegression

    weights = np.zeros((columns.shape[1], labels))
    bias = np.full(labels, _UNSEEN_LOGIT)
    seen = np.unique(targets)
    bias[seen] = 0
    if len(seen) > 1 and len(weights):
        regression = LogisticRegression(C=inverse_penalty, max_iter=iterations)
        with warnings.catch_warnings(action="ignore"):  # of not having fully converged
            regression.fit(columns, targets)
        # Of two labels, only the second has weights.
        fitted = seen[-len(regression.coef_) :]
        weights[:, fitted] = regression.coef_.T
        bias[fitted] = regression.intercept_
    return torch.tensor(weights, dtype=torch.float16), torch.tensor(bias, dtype=torch.float32)


def regression_logits(columns: Any, weights: Tensor, bias: Tensor) -> Tensor:
    """Return [rows, labels]."""
    used = np.unique(columns.indices)
    products = columns[:, used] @ weights[used].double().numpy()
    return torch.tensor(products, dtype=torch.float32) + bias
