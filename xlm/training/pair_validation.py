"""Validation on sentence pairs: retrieval, the TLM gain, and maps of sentence embeddings."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from xlm.data.dataset import Corpus
from xlm.evaluation.alignment import Pool, gain_scores, pool_vectors, pools_of, retrieval_scores
from xlm.tasks.multitask import MultiTaskModel
from xlm.text.tokenizer import Tokenizer

_BATCH_TOKENS = 4096  # twice a default update's, as no activations are kept
_MAPPED_PAIRS = 30  # as many as a figure can label


@dataclass(frozen=True)
class JobResult:
    """What one of validation's slow jobs returns, from whichever process ran it."""

    scores: dict[str, float]
    maps: list[dict[str, Any]] = field(default_factory=list)  # sentences placed in two dimensions


class PairValidation:
    def __init__(
        self,
        network: MultiTaskModel,
        corpus: Corpus,
        autocast: Callable[[], AbstractContextManager[Any]],
    ) -> None:
        self._network = network
        self._autocast = autocast
        self._pools = pools_of(network, corpus, network.options.valid_pairs)

    @property
    def tokens_read(self) -> int:
        tokens = 0
        for pool in self._pools:
            for side in pool.sides:
                tokens += sum(len(ids) for ids in side)
        return 3 * tokens  # each pair is read once for retrieval, and twice for the gain

    def jobs(self, most_pairs: int | None) -> list[Callable[[], JobResult]]:
        jobs: list[Callable[[], JobResult]] = []
        for pool in self._pools:
            jobs.append(partial(self._gain, pool, most_pairs))
            jobs.append(partial(self._retrieval, pool.first(most_pairs)))
        return jobs

    def _batch_rows(self, pool: Pool) -> int:
        longest_pair = sum(max(map(len, side)) for side in pool.sides)
        return self._network.options.micro_batch_size or max(1, _BATCH_TOKENS // longest_pair)

    def _gain(self, pool: Pool, most_pairs: int | None) -> JobResult:
        with self._autocast():
            return JobResult(gain_scores(self._network, pool, self._batch_rows(pool), most_pairs))

    def _retrieval(self, pool: Pool) -> JobResult:
        with self._autocast():
            vectors = pool_vectors(self._network, pool, True, self._batch_rows(pool))
        maps = []
        if all(side.isfinite().all() for side in vectors):  # the SVD fails on a diverged model
            maps.append(_sentence_map(pool, vectors, self._network.tokenizer))
        return JobResult(retrieval_scores(pool, vectors), maps)


def _sentence_map(pool: Pool, vectors: Sequence[Tensor], tokenizer: Tokenizer) -> dict[str, Any]:
    """Project some sentence pairs to 2-D, by PCA of their last-layer embeddings."""
    rows = range(0, len(pool), math.ceil(len(pool) / _MAPPED_PAIRS))
    points = torch.cat([side[-1, rows] for side in vectors])  # [2 * rows, dim]
    directions, sizes, _ = torch.linalg.svd(points - points.mean(0), full_matrices=False)
    placed = (directions * sizes)[:, :2].view(2, len(rows), 2)  # [side, row, axis]
    texts = []
    for side in pool.sides:
        texts.append([tokenizer.decode(side[row]) for row in rows])
    return {
        "languages": list(pool.languages),
        "texts": texts,
        "points": placed.double().round(decimals=4).tolist(),
    }
