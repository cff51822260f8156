"""Logistic regression on a word's spelling and its neighbours: a tagger's floor, and its partner.

It sees capitals and whole words, with or without their accents, where a small network sees pieces.
The two err on different words, so together they are better than either.
"""

import itertools
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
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

Sentences = Sequence[Sequence[str]]  # of words
_Feature = tuple[str, float]

_LENGTHS = (2, 3, 4)  # of a word's character n-grams
_SPELLING_NORM = 1.5  # of all those together, where any other feature is 1
_BEFORE = 3  # words. What introduces a name, such as a title, tells more than what follows it.
_AFTER = 2
_INVERSE_PENALTY = 3  # scikit-learn's C
_ITERATIONS = 80
# These bound the fit's time.
_MOST_WORDS = 200_000
_MOST_WORK = 3_000_000  # words times labels
# Of the usual share of known words: a sentence with under the first is foreign, and one with over
# the second is like those of training.
_FAMILIAR_SHARES = (0.4, 0.7)


@dataclass(frozen=True)
class NgramTagger:
    hashes: Tensor  # [features], sorted
    weights: Tensor  # [features, labels]
    bias: Tensor  # [labels]
    known_share: Tensor  # of the training words, how many it knows

    @classmethod
    def fit(
        cls, sentences: Sentences, targets: Sequence[Sequence[int]], labels: int
    ) -> "NgramTagger":
        """`targets` are numbers below `labels`. Of very many sentences, a random part is taken."""
        order = np.random.default_rng(0).permutation(len(sentences))
        starts = np.cumsum([0, *(len(sentences[row]) for row in order[:-1])])
        rows = np.sort(order[starts < min(_MOST_WORDS, _MOST_WORK // labels)])
        sentences = [sentences[row] for row in rows]
        word_targets = np.concatenate([targets[row] for row in rows])

        features = _features(sentences)
        hashes, frequencies = commonest_hashes(features, labels)
        hashes = hashes[frequencies > 1]
        columns = known_columns(features, hashes)
        weights, bias = fit_regression(columns, word_targets, labels, _INVERSE_PENALTY, _ITERATIONS)
        known = max(1, _are_known(sentences, hashes).sum())
        return cls(
            hashes=torch.tensor(hashes, dtype=torch.int32),
            weights=weights,
            bias=bias,
            known_share=torch.tensor(known / len(word_targets), dtype=torch.float32),
        )

    @classmethod
    def from_state(cls, state: Mapping[str, Tensor]) -> "NgramTagger":
        return cls(**state)

    def to_state(self) -> dict[str, Tensor]:
        return dict(vars(self))

    def logits(self, sentences: Sentences) -> Tensor:
        """Return [words, labels], for the words of all sentences in turn."""
        columns = known_columns(_features(sentences), self.hashes.numpy())
        return regression_logits(columns, self.weights, self.bias)

    def familiarity(self, sentences: Sentences) -> Tensor:
        """Return [words]: that of each word's sentence, from 0 to 1."""
        lengths = np.array([len(words) for words in sentences])
        owners = np.repeat(np.arange(len(sentences)), lengths)  # each word's sentence
        known = np.bincount(owners, _are_known(sentences, self.hashes.numpy()), len(sentences))
        shares = known[owners] / lengths[owners]
        familiarity = np.interp(shares / float(self.known_share), _FAMILIAR_SHARES, (0, 1))
        return torch.tensor(familiarity, dtype=torch.float32)


def _features(sentences: Sentences) -> Any:
    """Return a sparse matrix [words, hashes]. A stored model depends on these features' names."""
    return _hashed(itertools.chain.from_iterable(map(_features_of_each_word, sentences)))


def _are_known(sentences: Sentences, hashes: np.ndarray) -> np.ndarray:
    words = itertools.chain.from_iterable(sentences)
    features = _hashed([(f"word0 {_bare(word).lower()}", 1.0)] for word in words)
    return np.isin(features.indices, hashes)


def _hashed(features_by_word: Iterator[list[_Feature]]) -> Any:
    from sklearn.feature_extraction import FeatureHasher  # slow to import

    hasher = FeatureHasher(HASHES, input_type="pair", alternate_sign=False)
    return hasher.transform(features_by_word)


def _features_of_each_word(sentence: Sequence[str]) -> Iterator[list[_Feature]]:
    bare = [""] * _BEFORE + [_bare(word) for word in sentence] + [""] * _AFTER
    words = [word.lower() for word in bare]
    shapes = [_shape(word) for word in bare]
    for here, written in enumerate(sentence, start=_BEFORE):
        before = here - 1
        after = here + 1
        names = [
            f"accented {written.lower()}",
            f"words-before {words[before]} {words[here]}",
            f"words-after {words[here]} {words[after]}",
            f"shapes-before {shapes[before]} {shapes[here]}",
            f"shapes-after {shapes[here]} {shapes[after]}",
            f"shapes-around {shapes[before]} {shapes[here]} {shapes[after]}",
            f"word-shape {words[before]} {shapes[here]}",
            f"word-shapes {words[before - 1]} {shapes[before]} {shapes[here]}",
            f"shape-word {shapes[here]} {words[after]}",
        ]
        for distance in range(-_BEFORE, _AFTER + 1):
            names.append(f"word{distance} {words[here + distance]}")
        for distance in range(-_AFTER, _AFTER + 1):
            names.append(f"shape{distance} {shapes[here + distance]}")
        yield [(name, 1.0) for name in names] + _spelling(words[here], shapes[here])


def _spelling(word: str, shape: str) -> list[_Feature]:
    """Return the character n-grams, which are told apart by whether the word has a capital."""
    framed = f"<{word}>"
    ngrams = []
    for length in _LENGTHS:
        for start in range(len(framed) - length + 1):
            ngrams.append(f"ngram {shape[:1]} {framed[start : start + length]}")
    return [(ngram, _SPELLING_NORM / len(ngrams) ** 0.5) for ngram in ngrams]


def _bare(word: str) -> str:
    letters = unicodedata.normalize("NFD", word)
    return "".join(letter for letter in letters if not unicodedata.combining(letter))


def _shape(word: str) -> str:
    """Write each run of capitals, of other letters or of digits as one sign: Covid-19 is Aa-0."""
    signs = []
    for character in word:
        if character.isupper():
            signs.append("A")
        elif character.isalpha():
            signs.append("a")
        elif character.isdigit():
            signs.append("0")
        else:
            signs.append(character)
    return "".join(sign for sign, _ in itertools.groupby(signs))
