"""Word links from the similarity of hidden states. Each side of a pair is read alone."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from xlm.align.gold import Gold, Link, diagonal
from xlm.align.hmm import link_probabilities
from xlm.align.options import AlignOptions
from xlm.config import EmbedOptions
from xlm.inference.pooling import embedding_task, layer_index
from xlm.inference.words import Pieces, piece_states, split_words
from xlm.tasks.multitask import MultiTaskModel
from xlm.text.tokenizer import checked

Pair = tuple[str, str]

_THRESHOLD = 1e-3  # of a link's probability, in both directions
_PAIRS_AT_ONCE = 256


class Aligner:
    def __init__(
        self, network: MultiTaskModel, options: AlignOptions, languages: Sequence[str] = ()
    ) -> None:
        """`languages` are those of the two sides, for a model with language embeddings."""
        self._task, self._options = embedding_task(network.by_name.values()), options
        layers, asked = network.transformer.config.layers, options.layer
        layer = layer_index(round(2 * layers / 3) if asked is None else asked, layers)
        is_hmm = options.method == "hmm" if options.method else not network.imported
        self._layers = range(0 if is_hmm and asked is None else layer, layer + 1)
        self._links, self._languages = _by_hmm if is_hmm else _by_softmax, languages

    def __call__(self, pairs: Sequence[Pair]) -> Iterator[list[Link]]:
        for start in range(0, len(pairs), _PAIRS_AT_ONCE):
            sides = zip(*pairs[start : start + _PAIRS_AT_ONCE], strict=True)
            first, second = (self._read(texts, side) for side, texts in enumerate(sides))
            for a, b in zip(first, second, strict=True):
                yield self._links(*a, *b) if a[0].ids and b[0].ids else []

    def _read(self, texts: Sequence[str], side: int) -> list[tuple[Pieces, Tensor]]:
        task = self._task
        split = split_words(task.tokenizer, [checked(text).split() for text in texts])
        named = EmbedOptions(lang=self._languages[side] if self._languages else None)
        language = task.layout.input_language([i for each in split for i in each.ids], named)
        states = piece_states(task, split, language, self._layers, self._options.batch_size)
        return list(zip(split, states, strict=True))


def _by_hmm(first: Pieces, queries: Tensor, second: Pieces, keys: Tensor) -> list[Link]:
    a, b = (
        F.normalize(x, dim=2).flatten(1) for x in (first.by_word(queries), second.by_word(keys))
    )
    cosines = (a @ b.T / queries.size(1)).double().numpy()  # the mean over the layers
    return [(i, j) for i, j in np.argwhere(link_probabilities(cosines) > 0.5).tolist()]


def _by_softmax(first: Pieces, queries: Tensor, second: Pieces, keys: Tensor) -> list[Link]:
    """Link two words if any of their pieces are likely for each other (Dou and Neubig, 2021)."""
    scores = queries[:, 0] @ keys[:, 0].T
    rows, columns = (
        ((scores.softmax(0) > _THRESHOLD) & (scores.softmax(1) > _THRESHOLD)).nonzero().T
    )
    return sorted({*zip(first.owners[rows].tolist(), second.owners[columns].tolist(), strict=True)})


class Scorer:
    """Scores links against --gold. It reads that file first, so that a fault in it shows early."""

    def __init__(self, pairs: Sequence[Pair], gold: Path, base: int | None, name: str) -> None:
        self._sizes, self._name = [(len(a.split()), len(b.split())) for a, b in pairs], name
        self._gold = Gold(gold, self._sizes, base)

    def __call__(self, links: Sequence[Sequence[Link]]) -> dict[str, float]:
        floor = self._gold.scores([diagonal(*size) for size in self._sizes])["aer"]
        scores = self._gold.scores(links) | {"aer_diagonal": floor}
        return {f"align/{self._name}/{metric}": score for metric, score in scores.items()}
