"""Word links from the similarity of hidden states. Each side of a pair is read alone."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from xlm.align.gold import Link
from xlm.align.hmm import link_probabilities
from xlm.align.options import AlignOptions
from xlm.align.pairs import Pair, refuse_long_pairs
from xlm.config import EmbedOptions
from xlm.inference.pooling import embedding_task, layer_index
from xlm.inference.words import Pieces, piece_states, split_words
from xlm.tasks.multitask import MultiTaskModel
from xlm.text.tokenizer import checked

# awesome-align's threshold, which a link's probability must pass in both directions.
_SOFTMAX_THRESHOLD = 1e-3
# The HMM links two words if that is likelier than not.
_HMM_THRESHOLD = 0.5
# The hidden states of this many pairs are in memory together, or of fewer if they are long.
_PAIRS_AT_ONCE = 256
_CHARACTERS_AT_ONCE = 200_000


@dataclass(frozen=True)
class _Sentence:
    pieces: Pieces
    states: Tensor  # [pieces, layers, dim]


class Aligner:
    """Call it with sentence pairs, to get the links of each. Words are split at spaces."""

    def __init__(
        self, network: MultiTaskModel, options: AlignOptions, languages: Sequence[str] = ()
    ) -> None:
        """`languages` are those of the two sides, for a model with language embeddings."""
        self._task = embedding_task(network.by_name.values())
        self._batch_size = options.batch_size
        self._languages: Sequence[str | None] = languages or (None, None)
        # A published encoder tells words apart by their context. A small one needs their order.
        self._method = options.method or ("softmax" if network.imported else "hmm")
        self._layers = _compared_layers(
            options.layer, self._method, network.transformer.config.layers
        )

    def __call__(self, pairs: Sequence[Pair]) -> Iterator[list[Link]]:
        refuse_long_pairs(pairs)
        source_language, target_language = self._languages
        for group in _groups(pairs):
            source_texts, target_texts = zip(*group, strict=True)
            sources = self._encode(source_texts, source_language)
            targets = self._encode(target_texts, target_language)
            for source, target in zip(sources, targets, strict=True):
                yield self._links(source, target)

    def _encode(self, texts: Sequence[str], language: str | None) -> list[_Sentence]:
        task = self._task
        all_pieces = split_words(task.tokenizer, [checked(text).split() for text in texts])
        # A language that is not named is guessed from all of the texts together.
        all_ids = []
        for pieces in all_pieces:
            all_ids += pieces.ids
        language = task.layout.input_language(all_ids, EmbedOptions(lang=language))
        all_states = piece_states(task, all_pieces, language, self._layers, self._batch_size)
        sentences = []
        for pieces, states in zip(all_pieces, all_states, strict=True):
            sentences.append(_Sentence(pieces, states))
        return sentences

    def _links(self, source: _Sentence, target: _Sentence) -> list[Link]:
        if not source.pieces.ids or not target.pieces.ids:
            return []
        if self._method == "hmm":
            return _hmm_links(source, target)
        return _softmax_links(source, target)


def _groups(pairs: Sequence[Pair]) -> Iterator[list[Pair]]:
    group: list[Pair] = []
    characters = 0
    for source, target in pairs:
        group.append((source, target))
        characters += len(source) + len(target)
        if len(group) == _PAIRS_AT_ONCE or characters >= _CHARACTERS_AT_ONCE:
            yield group
            group = []
            characters = 0
    if group:
        yield group


def _compared_layers(layer: int | None, method: str, blocks: int) -> range:
    """Return the layers whose states are compared. Layer 0 is the embeddings."""
    if layer is not None:
        index = layer_index(layer, blocks)
        return range(index, index + 1)
    # awesome-align takes the 8th of mBERT's 12 layers: the later ones serve the prediction.
    top = round(2 * blocks / 3)
    if method == "hmm":
        return range(top + 1)
    return range(top, top + 1)


def _hmm_links(source: _Sentence, target: _Sentence) -> list[Link]:
    layers = source.states.size(1)
    # Each layer's part of a vector has unit length, so the product sums the layers' cosines.
    cosines = _word_vectors(source) @ _word_vectors(target).T / layers
    probabilities = link_probabilities(cosines.double().numpy())
    return [(i, j) for i, j in np.argwhere(probabilities > _HMM_THRESHOLD).tolist()]


def _word_vectors(sentence: _Sentence) -> Tensor:
    """Return each word's unit vectors at all layers, joined end to end: [words, layers * dim]."""
    return F.normalize(sentence.pieces.by_word(sentence.states), dim=2).flatten(1)


def _softmax_links(source: _Sentence, target: _Sentence) -> list[Link]:
    """Link two words if any of their pieces are likely for each other (Dou and Neubig, 2021)."""
    scores = source.states[:, 0] @ target.states[:, 0].T  # [source pieces, target pieces]
    is_likely_source = scores.softmax(0) > _SOFTMAX_THRESHOLD
    is_likely_target = scores.softmax(1) > _SOFTMAX_THRESHOLD
    source_pieces, target_pieces = (is_likely_source & is_likely_target).nonzero(as_tuple=True)
    source_words = source.pieces.owners[source_pieces].tolist()
    target_words = target.pieces.owners[target_pieces].tolist()
    return sorted(set(zip(source_words, target_words, strict=True)))
