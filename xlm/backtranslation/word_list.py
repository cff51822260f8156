"""Word-by-word translation, by a list that is induced from plain text and the user's dictionary."""

import hashlib
import logging
import math
import random
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from xlm.backtranslation.induction import UNLISTED, Entries, Text, commonest, induce
from xlm.backtranslation.words import Word, Words
from xlm.data.cache import Cache
from xlm.data.dataset import Corpus
from xlm.data.dictionaries import is_entry
from xlm.data.iterators import Spans
from xlm.errors import DataError
from xlm.lexicon.learning import WordLinks
from xlm.lexicon.words import capitalised
from xlm.tasks.pairs import Direction

log = logging.getLogger(__name__)

_MOST_TOKENS = 3_000_000  # of a language, to count words in; this keeps induction to seconds
_ROWS_AT_ONCE = 1000  # rows are read with padding, which would waste memory on all at once
_FEWEST_SEEDS = 20  # from fewer known pairs of words, induction often goes astray
_LINKS_PER_ENTRY = 1.5  # An entry tells about as much as this many links in aligned sentences.
# The ranks of the words that a run's header shows. The first are punctuation and function words.
_SHOWN_RANKS = range(10, 400, 50)

_Sentences = list[list[Word]]


class _Translations(NamedTuple):
    words: list[Word]  # the likeliest first
    weights: list[float]


class WordList:
    """The translations of two languages' words into each other, each with its probability."""

    def __init__(
        self, words: Words, pair: Direction, lines: Sequence[Spans], corpus: Corpus, cache: Cache
    ) -> None:
        """`lines` has each language's plain text, and `corpus` any dictionary."""
        self._words = words
        self._pair = pair
        texts = [self._sample(language_lines) for language_lines in lines]
        dictionary = self._dictionary(corpus, cache)

        digest = hashlib.sha256(repr([texts, dictionary]).encode()).hexdigest()
        cache_key = [digest, words.tokenizer.fingerprint]
        induced, self._seed_count = cache.json(
            "word-list", cache_key, lambda: self._induce(texts, dictionary)
        )
        first, second = pair
        backwards = [(translation, word) for word, translation in dictionary]
        self._tables = {
            first: _table(induced[0], dictionary),
            second: _table(induced[1], backwards),
        }

        # In tokens, of which a phrase has at least as many as words and punctuation marks.
        self._longest_phrase = 1
        for word, translation in dictionary:
            self._longest_phrase = max(self._longest_phrase, len(word), len(translation))

    # Making the list

    def _sample(self, lines: Spans) -> _Sentences:
        """Return the words of evenly spread lines, which have about `_MOST_TOKENS` at most."""
        step = math.ceil(int(lines.lengths.sum()) / _MOST_TOKENS)
        rows = np.arange(0, len(lines), step)
        sentences = []
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            tokens = lines.read(rows[start : start + _ROWS_AT_ONCE], self._words.tokenizer.pad_id)
            sentences += self._words.split(tokens)
        return sentences

    def _dictionary(self, corpus: Corpus, cache: Cache) -> list[tuple[Word, Word]]:
        """Return the user's entries as ids, without repeats."""
        entries = [texts for texts in corpus.pair_texts(*self._pair) if is_entry(texts)]
        if not entries:
            return []
        cache_key = [entries, self._words.tokenizer.fingerprint]
        encoded = cache.json("dictionary", cache_key, lambda: self._encode(entries))
        # JSON has turned the tuples into lists.
        return [(tuple(word), tuple(translation)) for word, translation in encoded]

    def _encode(self, entries: Sequence[tuple[str, str]]) -> list[tuple[Word, Word]]:
        """Encode the entries as they are written, and as they would begin a sentence."""
        first_texts = []
        second_texts = []
        for first_text, second_text in entries:
            first_texts.append(first_text)
            second_texts.append(second_text)
            if first_text[0].islower() and second_text[0].islower():
                first_texts.append(capitalised(first_text))
                second_texts.append(capitalised(second_text))

        encodings = zip(
            self._words.within_sentence(first_texts),
            self._words.within_sentence(second_texts),
            self._words.at_line_start(first_texts),
            self._words.at_line_start(second_texts),
            strict=True,
        )
        pairs = []
        for first, second, first_at_start, second_at_start in encodings:
            pairs.append((first, second))
            # If the tokenizer puts no space before a line, a word has other tokens at its start.
            if first_at_start != first and second_at_start != second:
                pairs.append((first_at_start, second_at_start))
        return list(dict.fromkeys(pairs))

    def _induce(
        self, texts: Sequence[_Sentences], dictionary: Sequence[tuple[Word, Word]]
    ) -> list[Any]:
        """Return the rows of both directions, and the number of seeds, for the cache."""
        log.info("Inducing a word list for %s-%s", *self._pair)
        first_ranks, first_text = self._ranked(texts[0], self._pair[0])
        second_ranks, second_text = self._ranked(texts[1], self._pair[1])
        known = []
        for word, translation in dictionary:
            if word in first_ranks and translation in second_ranks:
                known.append((first_ranks[word], second_ranks[translation]))

        (forward, backward), seed_count = induce([first_text, second_text], known)
        first_words = list(first_ranks)
        second_words = list(second_ranks)
        forward_rows = _rows(forward, first_words, second_words)
        backward_rows = _rows(backward, second_words, first_words)
        return [[forward_rows, backward_rows], seed_count]

    def _ranked(self, sentences: _Sentences, language: str) -> tuple[dict[Word, int], Text]:
        """Return the ranks of the commonest words, and the sentences in terms of them."""
        words = commonest(sentences)
        if not words:
            raise DataError(
                f"no word of the {language} text occurs twice, so no word list can be induced. "
                "Give more text, or --word-list-share 0."
            )
        ranks = {word: rank for rank, word in enumerate(words)}
        ranked_sentences = []
        for sentence in sentences:
            ranked_sentences.append([ranks.get(word, UNLISTED) for word in sentence])
        spellings = [self._words.tokenizer.decode(word) for word in words]
        return ranks, Text(spellings, ranked_sentences)

    # Describing it

    def warning(self) -> str | None:
        if self._seed_count >= _FEWEST_SEEDS:
            return None
        first, second = self._pair
        return (
            f"The {first} and {second} texts share too little to start from: {self._seed_count} of "
            "their common words are spelt alike or in a dictionary, so the word list may be wrong. "
            "Check its entries in the header, and give --train a dictionary of more of them, as in "
            f"{first},{second}=words.tsv."
        )

    def examples(self, language: str) -> str:
        """Return some entries for the run's header, from common words to rarer ones."""
        table = self._tables[language]
        words = list(table)
        shown_words = [words[rank] for rank in _SHOWN_RANKS if rank < len(words)]
        if not shown_words:
            shown_words = words[-1:]
        decode = self._words.tokenizer.decode
        examples = [f"{decode(word)} → {decode(table[word].words[0])}" for word in shown_words]
        first, second = self._pair
        other_language = second if language == first else first
        return f"{len(table):,} words listed in {other_language} ({', '.join(examples)})"

    def word_links(self) -> WordLinks:
        links = {}
        for table in self._tables.values():
            for word, translations in table.items():
                for translation, weight in zip(*translations, strict=True):
                    links[word, translation] = _LINKS_PER_ENTRY * weight
        return links

    # Translating

    def translate(self, tokens: Tensor, language: str, rng: random.Random) -> Tensor:
        """Replace each word of padded rows in `language`. One that is not listed stays."""
        table = self._tables[language]
        rows = []
        for words in self._words.split(tokens):
            ids: list[int] = []
            for phrase in self._phrases(words, table):
                if phrase in table:
                    translations = table[phrase]
                    ids += rng.choices(translations.words, translations.weights)[0]
                else:
                    ids += phrase
            rows.append(torch.tensor(ids, dtype=torch.long))
        return pad_sequence(rows, batch_first=True, padding_value=self._words.tokenizer.pad_id)

    def _phrases(self, words: Sequence[Word], table: dict[Word, _Translations]) -> Iterator[Word]:
        """Yield the longest listed phrase at each place, or else the single word there."""
        start = 0
        while start < len(words):
            phrase = words[start]
            end = start + 1
            candidate = phrase
            for last in range(start + 1, min(start + self._longest_phrase, len(words))):
                candidate += words[last]
                if candidate in table:
                    phrase = candidate
                    end = last + 1
            yield phrase
            start = end


def _rows(entries: Entries, words: Sequence[Word], other_words: Sequence[Word]) -> list[Any]:
    """Return rows that JSON can hold: a word, its translations, and their weights."""
    rows = []
    for word, entry in zip(words, entries, strict=True):
        translations = []
        weights = []
        for rank, probability in entry:
            translations.append(other_words[rank])
            weights.append(probability)
        rows.append([word, translations, weights])
    return rows


def _table(
    induced_rows: Sequence[Any], dictionary: Sequence[tuple[Word, Word]]
) -> dict[Word, _Translations]:
    """Return one direction's translations. A dictionary's replace the induced ones."""
    induced = {}
    for word, translations, weights in induced_rows:
        # JSON has turned the tuples into lists.
        induced[tuple(word)] = _Translations([tuple(ids) for ids in translations], weights)

    from_dictionary: dict[Word, _Translations] = {}
    for word, translation in dictionary:
        entry = from_dictionary.setdefault(word, _Translations([], []))
        entry.words.append(translation)
        entry.weights.append(1.0)
    return induced | from_dictionary
