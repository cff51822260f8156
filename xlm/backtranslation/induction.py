"""Inducing a word list from two unaligned texts, by matching co-occurrence counts.

A word is described by how often it occurs near each of some anchor words, whose translations are
known. Words with like descriptions become the next round's anchors. Low-dimensional word vectors
would need far more text than these counts do.
"""

import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from xlm.backtranslation.words import Word

_MOST_WORDS, _LEAST_COUNT = 3000, 2
_FIRST_WORDS, _GROWTH, _REPEATS = 10, 1.5, 2  # the commonest words are matched first
_WINDOW = 10  # words on each side
_SIDES = 0.5  # the weight of the next and of the previous word, beside the window's
_SPELLING, _FREQUENCY = 0.2, 0.03  # their weights, beside a cosine
_NEIGHBOURS = 10  # for CSLS
_CANDIDATES, _TEMPERATURE = 4, 0.03
_CLIP = 0.99  # a quantile; the strongest associations are each language's own collocations

Entries = list[list[tuple[int, float]]]  # for each word: its translations, with probabilities


@dataclass(frozen=True)
class Text:
    """A language's commonest words, and its sentences as their indices; -1 is any other word."""

    spellings: Sequence[str]
    sentences: Sequence[Sequence[int]]


def commonest(sentences: Sequence[Sequence[Word]]) -> list[Word]:
    counts = Counter(word for sentence in sentences for word in sentence)
    return [word for word, count in counts.most_common(_MOST_WORDS) if count >= _LEAST_COUNT]


def _contexts(text: Text) -> tuple[Tensor, Tensor]:
    """Return associations [words, kinds, words + 1] and log-frequencies. The 1 is a line's edge."""
    size = len(text.spellings)
    gap = [size] + [-1] * _WINDOW + [size]
    stream = torch.tensor([word for sentence in text.sentences for word in (*gap, *sentence)] + gap)

    def following(distance: int) -> Tensor:
        first, second = stream[:-distance], stream[distance:]
        cells = (first * (size + 1) + second)[(first >= 0) & (second >= 0)]
        return cells.bincount(minlength=(size + 1) ** 2).view(size + 1, -1).float()

    after = following(1)
    near = after + sum(following(distance) for distance in range(2, _WINDOW + 1))
    kinds = []
    for counts, weight in ((near + near.T, 1), (after, _SIDES), (after.T, _SIDES)):
        roots = F.normalize(counts.sqrt(), dim=1)
        roots = F.normalize(roots - roots.mean(0), dim=1)
        top = roots.kthvalue(max(1, round(_CLIP * size)), dim=1).values
        kinds.append(weight * roots.clamp(max=top.quantile(_CLIP)))
    counts = stream[(stream >= 0) & (stream < size)].bincount(minlength=size)
    return torch.stack(kinds, 1)[:-1], (counts / counts.sum()).log()


def _folded(spelling: str) -> str:
    letters = unicodedata.normalize("NFKD", spelling.strip().casefold())
    return "".join(letter for letter in letters if not unicodedata.combining(letter))


def _spelling_likeness(first: Sequence[str], second: Sequence[str]) -> Tensor:
    """Return the cosines of the words' character n-grams, without case and accents."""
    grams = [
        [
            {f"<{word}>"[at : at + n] for n in (2, 3) for at in range(len(word) + 3 - n)}
            for word in side
        ]
        for side in (map(_folded, first), map(_folded, second))
    ]
    shared = sorted(set[str]().union(*grams[0]) & set[str]().union(*grams[1]))
    columns = {gram: column for column, gram in enumerate(shared)}
    vectors = [torch.zeros(len(side), len(shared)) for side in grams]
    for side, matrix in zip(grams, vectors, strict=True):
        for row, own in enumerate(side):
            matrix[row, [columns[gram] for gram in own if gram in columns]] = len(own) ** -0.5
    return vectors[0] @ vectors[1].T


def _csls(scores: Tensor) -> Tensor:
    """Lower the scores of hubs, which are near to everything."""
    rows, columns = (
        scores.topk(min(_NEIGHBOURS, scores.size(axis)), axis).values.mean(axis, keepdim=True)
        for axis in (1, 0)
    )
    return scores - (rows + columns) / 2


def _mutual(scores: Tensor) -> Tensor:
    """Return the pairs of words [pairs, 2] that are each other's best match."""
    forward, backward, rows = scores.argmax(1), scores.argmax(0), torch.arange(len(scores))
    return torch.stack([rows, forward], 1)[backward[forward] == rows]


def induce(texts: Sequence[Text], known: Sequence[tuple[int, int]]) -> tuple[list[Entries], int]:
    """Return the entries for both directions, and how many pairs of words they started from."""
    (first, first_rates), (second, second_rates) = map(_contexts, texts)
    spelling = _spelling_likeness(texts[0].spellings, texts[1].spellings)
    gaps = (first_rates[:, None] - second_rates).abs()
    given = torch.tensor(known, dtype=torch.long).view(-1, 2)
    alike = _mutual(spelling - gaps / 100)
    alike = alike[((spelling > 0.7) & (gaps < 1.5))[alike.unbind(1)]]
    prior = _SPELLING * spelling**2 - _FREQUENCY * gaps
    prior[given.unbind(1)] += 1
    edge = torch.tensor([spelling.shape])
    anchors = seeds = torch.cat([given, alike]).unique(dim=0)
    sizes = [_FIRST_WORDS]
    while sizes[-1] < max(spelling.shape):
        sizes.append(round(sizes[-1] * _GROWTH))
    for size in (size for size in sizes for _ in range(_REPEATS)):
        columns = torch.cat([edge, anchors]).unbind(1)
        a, b = (
            F.normalize(side[:size, :, own].flatten(1), dim=1)
            for side, own in zip((first, second), columns, strict=True)
        )
        scores = _csls(a @ b.T + prior[:size, :size])
        unreached = seeds[(seeds >= size).any(1)]
        anchors = torch.cat([_mutual(scores), unreached])
    return [_entries(scores), _entries(scores.T)], len(seeds)


def _entries(scores: Tensor) -> Entries:
    best = scores.topk(min(_CANDIDATES, scores.size(1)))
    chances = (best.values / _TEMPERATURE).softmax(1)
    return [
        list(zip(*row, strict=True))
        for row in zip(best.indices.tolist(), chances.tolist(), strict=True)
    ]
