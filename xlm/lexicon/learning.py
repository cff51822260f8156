"""Aligning a run's training pairs, and learning their lexicons."""

import dataclasses
import itertools
import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from xlm.data.dataset import Corpus
from xlm.data.dictionaries import DICTIONARY
from xlm.data.iterators import Spans
from xlm.lexicon.alignment import Links, align
from xlm.lexicon.counts import count
from xlm.lexicon.guessing import learn_habits
from xlm.lexicon.lexicon import Lexicon
from xlm.lexicon.words import Word, WordSplitter, is_unspaced
from xlm.text.tokenizer import Tokenizer

Pair = tuple[str, str]
# How often a word and a translation, each as its tokens, are linked.
WordLinks = dict[tuple[tuple[int, ...], tuple[int, ...]], float]

# Aligning takes time and memory for each token of a source beside each of its target. This many
# are a whole Bible. Beyond that, the network needs little help, and a smaller sample will do.
MOST_CELLS = 48_000_000
_SAMPLE_SHARE = 1 / 3  # of that
_ANY_SENTENCE = [(1, 512)] * 2  # the fewest and the most tokens of each side
_LEAST_LINK = 0.2  # of the two directions' probabilities, multiplied
_ROWS_AT_ONCE = 1000  # Rows are read with padding, which would waste memory on all at once.


@dataclass(frozen=True)
class AlignedPairs:
    texts: list[Pair]
    sources: list[list[Word]]
    targets: list[list[Word]]
    links: list[Links]
    dictionary: Sequence[Pair]  # the user's own entries, which are among the pairs too
    pieces: Sequence[str]  # the words of any script without spaces
    share: float = 1.0  # of the corpus's pairs
    is_synthetic: bool = False

    @classmethod
    def of(
        cls, pairs: Sequence[Pair], dictionary: Sequence[Pair] = (), pieces: Sequence[str] = ()
    ) -> "AlignedPairs":
        # The dictionary knows better than the vocabulary what a word is.
        headwords = [side for entry in dictionary for side in entry if _is_unspaced_word(side)]
        pieces = list(dict.fromkeys([*pieces, *headwords]))
        split = WordSplitter(pieces)
        texts = [pair for pair in [*pairs, *dictionary] if pair[0].strip() and pair[1].strip()]
        sources = [split(source) for source, _ in texts]
        targets = [split(target) for _, target in texts]
        links = align(_keys(sources), _keys(targets)) if texts else []
        return cls(texts, sources, targets, links, dictionary, pieces)

    @classmethod
    def from_corpus(
        cls, corpus: Corpus, tokenizer: Tokenizer, languages: Pair, most_cells: float
    ) -> "AlignedPairs":
        sentences = corpus.only(lambda source: source.role != DICTIONARY)
        dictionaries = corpus.only(lambda source: source.role == DICTIONARY)
        pairs, share = _pairs(sentences, tokenizer, languages, most_cells)
        dictionary, _ = _pairs(dictionaries, tokenizer, languages, math.inf)
        aligned = cls.of(pairs, dictionary, _unspaced_pieces(corpus, tokenizer, languages))
        return dataclasses.replace(aligned, share=share)

    @classmethod
    def synthetic(
        cls, pairs: Sequence[Pair], corpus: Corpus, tokenizer: Tokenizer, languages: Pair
    ) -> "AlignedPairs":
        """Align `pairs` that a model has written, beside any dictionary in its `corpus`."""
        dictionaries = corpus.only(lambda source: source.role == DICTIONARY)
        dictionary, _ = _pairs(dictionaries, tokenizer, languages, math.inf)
        aligned = cls.of(pairs, dictionary, _unspaced_pieces(corpus, tokenizer, languages))
        return dataclasses.replace(aligned, is_synthetic=True)

    def reversed(self) -> "AlignedPairs":
        return dataclasses.replace(
            self,
            texts=[(target, source) for source, target in self.texts],
            sources=self.targets,
            targets=self.sources,
            links=[Links(forward=pair.backward.T, backward=pair.forward.T) for pair in self.links],
            dictionary=[(target, source) for source, target in self.dictionary],
        )

    def word_links(self, tokenizer: Tokenizer) -> WordLinks:
        counts: dict[Pair, float] = defaultdict(float)
        for source, target, links in zip(self.sources, self.targets, self.links, strict=True):
            agreed = links.forward * links.backward  # [target words, source words]
            for second, first in np.argwhere(agreed > _LEAST_LINK).tolist():
                counts[_spaced(source[first]), _spaced(target[second])] += agreed[second, first]
        texts = list(dict.fromkeys(itertools.chain(*counts)))
        encoded = tokenizer.splitter.encode(texts, continued=True) if texts else []
        ids = dict(zip(texts, map(tuple, encoded), strict=True))
        return {(ids[first], ids[second]): float(n) for (first, second), n in counts.items()}

    def lexicon(self) -> Lexicon:
        split = WordSplitter(self.pieces)
        single_words = []
        for source, target in self.dictionary:
            for headword, translation in itertools.product(_senses(source), _senses(target)):
                words = split(headword)
                if len(words) == 1:
                    single_words.append((words[0], translation))
        counts = count(self.sources, self.targets, self.links, single_words)
        counts.corpus_words = round(sum(counts.occurrences.values()) / self.share)
        counts.is_synthetic = self.is_synthetic
        return Lexicon.of(counts, learn_habits(counts, self.sources), self.pieces)


def _spaced(word: Word) -> str:
    return " " + word.text if word.is_spaced else word.text


def _senses(side: str) -> list[str]:
    """A dictionary often lists several translations in one cell."""
    senses = [" ".join(sense.split()) for sense in re.split(r"[,;]\s|[，；、]", side)]
    return [sense for sense in senses if sense]


def _is_unspaced_word(text: str) -> bool:
    return len(text) > 1 and all(map(is_unspaced, text))


def _keys(sentences: Sequence[Sequence[Word]]) -> list[list[str]]:
    """Punctuation is aligned alike, whether or not a space comes before it."""
    keys = []
    for words in sentences:
        keys.append([word.key.strip() for word in words])
    return keys


def _pairs(
    corpus: Corpus, tokenizer: Tokenizer, languages: Pair, most_cells: float
) -> tuple[list[Pair], float]:
    """Return evenly spread pairs, as the network reads them, and their share of all."""
    if set(languages) not in map(set, corpus.language_pairs):
        return [], 1.0
    pairs = corpus.pairs(*languages, _ANY_SENTENCE)
    total = len(pairs.first)
    cells = int(pairs.first.lengths.astype(np.int64) @ pairs.second.lengths)
    share = 1.0 if cells <= most_cells else _SAMPLE_SHARE * most_cells / cells
    rows = np.linspace(0, total - 1, math.ceil(share * total)).round().astype(np.int64)
    firsts = texts_of(pairs.first, rows, tokenizer)
    seconds = texts_of(pairs.second, rows, tokenizer)
    return list(zip(firsts, seconds, strict=True)), share


def texts_of(sentences: Spans, rows: np.ndarray, tokenizer: Tokenizer) -> list[str]:
    texts = []
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        padded = sentences.read(rows[start : start + _ROWS_AT_ONCE], tokenizer.pad_id)
        texts += tokenizer.decode_rows(padded.tolist())
    return texts


def _unspaced_pieces(corpus: Corpus, tokenizer: Tokenizer, languages: Pair) -> list[str]:
    """Return the tokens that stand in for words, in the scripts that have no spaces."""
    pieces = set()
    for language in set(languages) & set(corpus.languages):
        for token in np.flatnonzero(corpus.counts(language)).tolist():
            text = tokenizer.decode([token]).strip()
            if _is_unspaced_word(text):
                pieces.add(text)
    return sorted(pieces)
