"""Word-by-word translation, by a list that is induced from plain text and the user's dictionary."""

import hashlib
import itertools
import logging
import random
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from xlm.backtranslation.induction import Text, commonest, induce
from xlm.backtranslation.words import Word, Words
from xlm.data.cache import Cache
from xlm.data.dataset import Corpus
from xlm.data.iterators import Spans
from xlm.errors import DataError
from xlm.tasks.translation import Direction

log = logging.getLogger(__name__)

_MOST_TOKENS = 3_000_000  # of a language, to count words in
_ROWS_AT_ONCE = 1000
_FEWEST_SEEDS = 20
_LONGEST_ENTRY = 3  # words


class WordList:
    """The translations of two languages' words into each other, each with its probability."""

    def __init__(
        self, words: Words, pair: Direction, lines: Sequence[Spans], corpus: Corpus, cache: Cache
    ) -> None:
        """`lines` has each language's plain text, and `corpus` any dictionary."""
        self._words, self._pair = words, pair
        sentences = [self._sample(each) for each in lines]
        given = list(dict.fromkeys(self._dictionary(corpus)))
        # In tokens, of which a phrase has at least as many as words and punctuation marks.
        self._longest = max((len(side) for entry in given for side in entry), default=1)
        key = hashlib.sha256(repr([sentences, given]).encode()).hexdigest()
        inputs = [key, words.tokenizer.fingerprint]
        tables, self._seeds = cache.json(
            "word-list", inputs, lambda: self._induce(sentences, given)
        )
        self._tables: dict[str, dict[Word, tuple[list[Word], list[float]]]] = {}
        for side, (language, table) in enumerate(zip(pair, tables, strict=True)):
            own: dict[Word, list[Word]] = {}
            for entry in given:
                own.setdefault(entry[side], []).append(entry[1 - side])
            induced = {tuple(word): (list(map(tuple, to)), p) for word, to, p in table}
            self._tables[language] = induced | {w: (to, [1.0] * len(to)) for w, to in own.items()}

    def _sample(self, lines: Spans) -> list[list[Word]]:
        rows = np.arange(0, len(lines), -(-int(lines.lengths.sum()) // _MOST_TOKENS))
        chunks = np.array_split(rows, -(-len(rows) // _ROWS_AT_ONCE))
        pad_id = self._words.tokenizer.pad_id
        return [row for chunk in chunks for row in self._words.split(lines.read(chunk, pad_id))]

    def _dictionary(self, corpus: Corpus) -> Iterator[tuple[Word, Word]]:
        """Yield the entries as they are written, and as they would begin a sentence."""
        for entry in filter(is_entry, corpus.pair_texts(*self._pair)):
            capitalised = [text[0].upper() + text[1:] for text in entry]
            for texts in [entry, capitalised][: 1 + all(text[0].islower() for text in entry)]:
                first, second = map(self._words.encode, texts)
                yield first, second
                a, b = (tuple(self._words.tokenizer.encode(text)) for text in texts)
                if a != first and b != second:  # this tokenizer puts no space before a line
                    yield a, b

    def _induce(
        self, sentences: Sequence[list[list[Word]]], given: Sequence[tuple[Word, Word]]
    ) -> list[Any]:
        log.info("Inducing a word list for %s-%s", *self._pair)
        common = [commonest(side) for side in sentences]
        if not all(common):
            raise DataError(
                f"no word of the {self._pair[bool(common[0])]} text occurs twice, so no word list "
                "can be induced. Give more text, or --word-list-share 0."
            )
        ranks = [{word: rank for rank, word in enumerate(side)} for side in common]
        texts = [
            Text(
                [self._words.tokenizer.decode(word) for word in rank],
                [[rank.get(word, -1) for word in sentence] for sentence in side],
            )
            for side, rank in zip(sentences, ranks, strict=True)
        ]
        known = [(ranks[0][a], ranks[1][b]) for a, b in given if a in ranks[0] and b in ranks[1]]
        entries, seeds = induce(texts, known)
        tables = [
            [
                [word, [others[index] for index, _ in entry], [chance for _, chance in entry]]
                for word, entry in zip(own, side, strict=True)
            ]
            for own, others, side in zip(common, common[::-1], entries, strict=True)
        ]
        return [tables, seeds]

    def warning(self) -> str | None:
        if self._seeds >= _FEWEST_SEEDS:
            return None
        first, second = self._pair
        return (
            f"The {first} and {second} texts share too little to start from: {self._seeds} of "
            "their common words are spelt alike or in a dictionary, so the word list may be wrong. "
            "Check its entries in the header, and give --train a dictionary of more of them, as in "
            f"{first},{second}=words.tsv."
        )

    def examples(self, language: str) -> str:
        """Return some entries for the run's header, from common words to rarer ones."""
        table, decode = self._tables[language], self._words.tokenizer.decode
        chosen = list(table.items())[min(10, len(table) - 1) : 400 : 50]
        shown = ", ".join(f"{decode(word)} → {decode(to[0])}" for word, (to, _) in chosen)
        other = self._pair[language == self._pair[0]]
        return f"{len(table):,} words listed in {other} ({shown})"

    def translate(self, tokens: Tensor, language: str, rng: random.Random) -> Tensor:
        """Replace each word of padded rows in `language`. One that is not listed stays."""
        table, rows = self._tables[language], []
        for words in self._words.split(tokens):
            written: list[int] = []
            while words:  # the longest listed phrase first
                phrases = [*itertools.accumulate(words[: self._longest])]
                last = max((n for n, phrase in enumerate(phrases) if phrase in table), default=0)
                phrase, words = phrases[last], words[last + 1 :]
                written += rng.choices(*table[phrase])[0] if phrase in table else phrase
            rows.append(torch.tensor(written, dtype=torch.long))
        return pad_sequence(rows, batch_first=True, padding_value=self._words.tokenizer.pad_id)


def is_entry(sides: Sequence[str]) -> bool:
    """Whether a pair is a dictionary's entry: a word, and a word or a short phrase."""
    lengths = [len(side.split()) for side in sides]
    return min(lengths) == 1 and max(lengths) <= _LONGEST_ENTRY
