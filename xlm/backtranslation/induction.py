"""Inducing a word list from two unaligned texts, by matching co-occurrence counts.

A word is described by how often it occurs near each of some anchor words, whose translations are
known. Words with like descriptions become the next round's anchors. Low-dimensional word vectors
would need far more text than these counts do.

A word is its rank by frequency. Scores are [words of the first text, words of the second], and
pairs of words are [pairs, 2].
"""

import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from xlm.backtranslation.words import Word

UNLISTED = -1  # in a sentence, any word that is not among the commonest

_MOST_WORDS = 3000  # of a language; time and memory grow with the square of this
_LEAST_COUNT = 2  # one occurrence says next to nothing about a word's contexts

# Describing a word
_WINDOW = 10  # words on each side, which is most of a sentence
_ADJACENT_WEIGHT = 0.5  # of the next and of the previous word, beside the window's 1
# Associations are clipped at this quantile. The strongest are each language's own collocations.
_CLIPPED_QUANTILE = 0.99

# Two words are a seed if their spellings have this cosine, and their log-frequencies are this near.
_LEAST_SEED_LIKENESS = 0.7
_WIDEST_SEED_GAP = 1.5
# Among words that are spelt equally alike, as `Taxi` and `taxi`, the nearer frequency decides.
_TIE_BREAKING_WEIGHT = 0.01

# The commonest words have the surest counts, so they are matched first, and the list then grows.
_FIRST_SIZE = 10
_GROWTH = 1.5
_ROUNDS_PER_SIZE = 2  # the second round has the new words among its anchors
# Beside the cosine of two words' contexts, their spelling and frequency count a little.
_SPELLING_WEIGHT = 0.2
_FREQUENCY_WEIGHT = 0.03
_CSLS_NEIGHBOURS = 10  # as in Conneau et al., 2018

# A word keeps several translations, so that training sees the right one even if it came second.
_CANDIDATES = 4
_TEMPERATURE = 0.03  # low, since the scores are cosines and differ by hundredths

Entries = list[list[tuple[int, float]]]  # for each word: its translations, with probabilities


@dataclass(frozen=True)
class Text:
    """A language's commonest words, and its sentences as their ranks."""

    spellings: Sequence[str]
    sentences: Sequence[Sequence[int]]

    @property
    def boundary(self) -> int:
        """The start and the end of a sentence count as one further word, with this index."""
        return len(self.spellings)


def commonest(sentences: Sequence[Sequence[Word]]) -> list[Word]:
    counts: Counter[Word] = Counter()
    for sentence in sentences:
        counts.update(sentence)
    return [word for word, count in counts.most_common(_MOST_WORDS) if count >= _LEAST_COUNT]


def induce(texts: Sequence[Text], known: Sequence[tuple[int, int]]) -> tuple[list[Entries], int]:
    """Return the entries for both directions, and how many pairs of words they started from.

    `known` are the pairs of words that a dictionary gives.
    """
    first, second = texts
    first_contexts, first_frequencies = _describe_words(first)
    second_contexts, second_frequencies = _describe_words(second)
    likeness = _spelling_likeness(first.spellings, second.spellings)
    frequency_gaps = (first_frequencies[:, None] - second_frequencies).abs()

    known_pairs = torch.tensor(known, dtype=torch.long).view(-1, 2)
    seeds = torch.cat([known_pairs, _spelt_alike(likeness, frequency_gaps)]).unique(dim=0)
    prior = _SPELLING_WEIGHT * likeness**2 - _FREQUENCY_WEIGHT * frequency_gaps
    # A dictionary's word outweighs any cosine.
    prior[known_pairs[:, 0], known_pairs[:, 1]] += 1

    # The sentence boundary is the one anchor that any two texts have.
    boundaries = torch.tensor([[first.boundary, second.boundary]])
    matches = seeds
    for size in _round_sizes(max(likeness.shape)):
        anchors = torch.cat([boundaries, matches])
        first_vectors = _by_anchors(first_contexts[:size], anchors[:, 0])
        second_vectors = _by_anchors(second_contexts[:size], anchors[:, 1])
        scores = _csls(first_vectors @ second_vectors.T + prior[:size, :size])
        # A seed is trusted until the list has grown to include its words.
        unreached_seeds = seeds[(seeds >= size).any(1)]
        matches = torch.cat([_mutual_best(scores), unreached_seeds])
    return [_entries(scores), _entries(scores.T)], len(seeds)


def _round_sizes(word_count: int) -> list[int]:
    """Return how many of the commonest words each round matches. The last matches all."""
    sizes = [_FIRST_SIZE] * _ROUNDS_PER_SIZE
    while sizes[-1] < word_count:
        sizes += [round(sizes[-1] * _GROWTH)] * _ROUNDS_PER_SIZE
    return sizes


# Contexts


def _describe_words(text: Text) -> tuple[Tensor, Tensor]:
    """Return the words' contexts [words, 3, words + 1] and their log-frequencies [words].

    The three contexts are a word's associations with those near it, after it and before it.
    """
    word_count = len(text.spellings)
    stream = _stream(text)
    next_counts = _cooccurrences(stream, 1, word_count)
    later_counts = next_counts.clone()
    for distance in range(2, _WINDOW + 1):
        later_counts += _cooccurrences(stream, distance, word_count)

    near = _associations(later_counts + later_counts.T)
    after = _ADJACENT_WEIGHT * _associations(next_counts)
    before = _ADJACENT_WEIGHT * _associations(next_counts.T)
    # The boundary describes words, but needs no description itself.
    contexts = torch.stack([near, after, before], dim=1)[:word_count]

    words = stream[(stream != UNLISTED) & (stream != text.boundary)]
    counts = words.bincount(minlength=word_count)
    return contexts, (counts / counts.sum()).log()


def _stream(text: Text) -> Tensor:
    """Join the sentences, so far apart that no window reaches from one into the next."""
    gap = [text.boundary] + [UNLISTED] * _WINDOW + [text.boundary]
    stream = list(gap)
    for sentence in text.sentences:
        stream += sentence
        stream += gap
    return torch.tensor(stream)


def _cooccurrences(stream: Tensor, distance: int, word_count: int) -> Tensor:
    """Count how often the column's word comes `distance` places after the row's."""
    size = word_count + 1  # with the boundary
    earlier = stream[:-distance]
    later = stream[distance:]
    are_listed = (earlier != UNLISTED) & (later != UNLISTED)
    cells = (earlier * size + later)[are_listed]
    return cells.bincount(minlength=size * size).view(size, size).float()


def _associations(counts: Tensor) -> Tensor:
    """Turn co-occurrence counts into associations that can be compared between languages."""
    # The root tames the commonest words, and the centring removes what all words have in common.
    associations = F.normalize(counts.sqrt(), dim=1)
    associations = F.normalize(associations - associations.mean(0), dim=1)
    # The ceiling is a quantile of each word's own quantile.
    word_count = len(counts) - 1
    rank = max(1, round(_CLIPPED_QUANTILE * word_count))
    word_ceilings = associations.kthvalue(rank, dim=1).values
    return associations.clamp(max=word_ceilings.quantile(_CLIPPED_QUANTILE))


def _by_anchors(contexts: Tensor, anchors: Tensor) -> Tensor:
    """Return unit vectors [words, 3 * anchors], whose dimensions both languages share."""
    return F.normalize(contexts[:, :, anchors].flatten(1), dim=1)


# Spelling


def _spelling_likeness(first: Sequence[str], second: Sequence[str]) -> Tensor:
    """Return the cosines of the words' sets of character n-grams."""
    first_ngrams = [_ngrams(spelling) for spelling in first]
    second_ngrams = [_ngrams(spelling) for spelling in second]
    # Only an n-gram of both languages can add to a cosine, so the others need no column.
    shared = set().union(*first_ngrams) & set().union(*second_ngrams)
    columns = {ngram: column for column, ngram in enumerate(sorted(shared))}
    return _ngram_vectors(first_ngrams, columns) @ _ngram_vectors(second_ngrams, columns).T


def _ngrams(spelling: str) -> set[str]:
    """Return a word's bigrams and trigrams, without case and accents. < and > mark its ends."""
    characters = unicodedata.normalize("NFKD", spelling.strip().casefold())
    letters = [character for character in characters if not unicodedata.combining(character)]
    word = "<" + "".join(letters) + ">"
    ngrams = set()
    for length in (2, 3):
        for start in range(len(word) - length + 1):
            ngrams.add(word[start : start + length])
    return ngrams


def _ngram_vectors(words: Sequence[set[str]], columns: dict[str, int]) -> Tensor:
    vectors = torch.zeros(len(words), len(columns))
    for row, ngrams in enumerate(words):
        word_columns = [columns[ngram] for ngram in ngrams if ngram in columns]
        vectors[row, word_columns] = len(ngrams) ** -0.5  # unit length, over all its n-grams
    return vectors


def _spelt_alike(likeness: Tensor, frequency_gaps: Tensor) -> Tensor:
    """Return the pairs of words that are likely the same, such as names, numbers and loans."""
    pairs = _mutual_best(likeness - _TIE_BREAKING_WEIGHT * frequency_gaps)
    is_alike = (likeness > _LEAST_SEED_LIKENESS) & (frequency_gaps < _WIDEST_SEED_GAP)
    return pairs[is_alike[pairs[:, 0], pairs[:, 1]]]


# Matching


def _csls(scores: Tensor) -> Tensor:
    """Cross-domain similarity local scaling: lower the scores of hubs, which are near to all."""
    return scores - (_mean_of_nearest(scores, dim=1) + _mean_of_nearest(scores, dim=0)) / 2


def _mean_of_nearest(scores: Tensor, dim: int) -> Tensor:
    neighbours = min(_CSLS_NEIGHBOURS, scores.size(dim))
    return scores.topk(neighbours, dim).values.mean(dim, keepdim=True)


def _mutual_best(scores: Tensor) -> Tensor:
    """Return the pairs of words that are each other's best match."""
    rows = torch.arange(len(scores))
    best_columns = scores.argmax(1)
    best_rows = scores.argmax(0)
    is_mutual = best_rows[best_columns] == rows
    return torch.stack([rows, best_columns], dim=1)[is_mutual]


def _entries(scores: Tensor) -> Entries:
    best = scores.topk(min(_CANDIDATES, scores.size(1)))
    probabilities = (best.values / _TEMPERATURE).softmax(1)
    entries = []
    for words, chances in zip(best.indices.tolist(), probabilities.tolist(), strict=True):
        entries.append(list(zip(words, chances, strict=True)))
    return entries
