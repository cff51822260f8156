"""Validation on sentence pairs: retrieval, the TLM gain, and maps of sentence embeddings."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from xlm.data.dataset import Corpus
from xlm.evaluation.alignment import Pool, gain_scores, pool_vectors, pools_of, retrieval_scores
from xlm.tasks.multitask import MultiTaskModel
from xlm.text.tokenizer import Tokenizer

Found = tuple[dict[str, float], list[dict[str, Any]]]  # scores, and 2-D maps of sentences

_BATCH_TOKENS = 4096
_MAPPED_PAIRS = 30


class PairValidation:
    def __init__(
        self,
        network: MultiTaskModel,
        corpus: Corpus,
        autocast: Callable[[], AbstractContextManager[Any]],
    ) -> None:
        self._network, self._autocast = network, autocast
        self._pools = pools_of(network, corpus, network.options.valid_pairs)

    @property
    def tokens_read(self) -> int:
        """Each pair is read once for retrieval, and twice for the gain."""
        return 3 * sum(len(ids) for pool in self._pools for side in pool.sides for ids in side)

    def jobs(self, most: int | None) -> list[Callable[[], Found]]:
        pools = [pool.first(most) for pool in self._pools]
        return [partial(job, pool) for pool in pools for job in (self._gain, self._retrieval)]

    def _rows(self, pool: Pool) -> int:
        longest = sum(max(map(len, side)) for side in pool.sides)
        return self._network.options.micro_batch_size or max(1, _BATCH_TOKENS // longest)

    def _gain(self, pool: Pool) -> Found:
        with self._autocast():
            return gain_scores(self._network, pool, self._rows(pool)), []

    def _retrieval(self, pool: Pool) -> Found:
        with self._autocast():
            vectors = pool_vectors(self._network, pool, True, self._rows(pool))
        is_finite = all(side.isfinite().all() for side in vectors)
        maps = [_sentence_map(pool, vectors, self._network.tokenizer)] if is_finite else []
        return retrieval_scores(pool, vectors), maps


def _sentence_map(pool: Pool, vectors: Sequence[Tensor], tokenizer: Tokenizer) -> dict[str, Any]:
    """Project some sentence pairs to 2-D, by PCA of their last-layer embeddings."""
    chosen = range(0, len(pool), -(-len(pool) // _MAPPED_PAIRS))
    points = torch.cat([side[-1, chosen] for side in vectors])
    directions, sizes, _ = torch.linalg.svd(points - points.mean(0), full_matrices=False)
    placed = (directions * sizes)[:, :2].view(2, len(chosen), 2)
    return {
        "languages": list(pool.languages),
        "texts": [[tokenizer.decode(side[row]) for row in chosen] for side in pool.sides],
        "points": placed.double().round(decimals=4).tolist(),
    }
