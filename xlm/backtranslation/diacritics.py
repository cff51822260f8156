"""Restoring the diacritics that plain text lacks, as the pairs write them.

Text from the web often omits tone marks or accents. It then shares few tokens with the pairs, so
the model can neither translate it nor learn from it how to write.

Words are compared in lower case and decomposed (NFD), where each mark is a character of its own.
"""

import dataclasses
import itertools
import math
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

import regex

from xlm.data.blocks import Block, Findings
from xlm.data.cache import Cache
from xlm.data.formats import DataFormat, Source
from xlm.data.reader import read_source

_WORD = regex.compile(r"\p{L}[\p{L}\p{M}]*")
_LETTER_WITH_MARKS = regex.compile(r".\p{M}*")
_LINE_START = ""  # the word before a line's first, for the bigram model

_SAMPLE_BLOCKS = 64  # of a source; about 16 million characters, which bounds the time
# A text lacks a mark if it has less than this share of the uses that are expected.
_LACKING_SHARE = 0.5
# A mark is judged only if it is expected this often in all, and for each shared word.
# A rarer one may be absent by chance, or belong to foreign names.
_FEWEST_EXPECTED_USES = 100
_LEAST_EXPECTED_RATE = 0.02
# Only a word's commonest spellings are weighed, since the search is quadratic in them.
_MOST_SPELLINGS = 5
# The unigram model counts as this many observations after each word, for unseen bigrams.
_UNIGRAM_WEIGHT = 8
_UNSEEN_WORD_COUNT = 0.5  # added to every word's count, so that none is impossible

_NOTE = (
    "lacks most of the diacritics that the pairs have, so it is trained on with theirs. "
    "--no-restore-diacritics leaves it as it is"
)


def _decomposed(text: str) -> str:
    return unicodedata.normalize("NFD", text)


def _words(decomposed: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(decomposed)]


# Finding the marks that a text lacks


class _MarkCounts:
    """How often a text has each word, and each mark on it. A word goes by its bare letters."""

    def __init__(self, lines: Iterable[str]) -> None:
        spellings: Counter[str] = Counter()
        for line in lines:
            spellings.update(_words(_decomposed(line)))

        self.words: Counter[str] = Counter()
        self._marks: dict[str, Counter[str]] = defaultdict(Counter)
        for spelling, count in spellings.items():
            word = "".join(itertools.filterfalse(unicodedata.combining, spelling))
            self.words[word] += count
            for character in spelling:
                if unicodedata.combining(character):
                    self._marks[word][character] += count

    def uses_in(self, word_counts: Counter[str]) -> dict[str, float]:
        """Return how often each mark would come in these words, spelt as in this text."""
        uses: dict[str, float] = defaultdict(float)
        for word, word_count in word_counts.items():
            for mark, mark_count in self._marks.get(word, Counter()).items():
                uses[mark] += word_count * mark_count / self.words[word]
        return uses


def lacking_marks(plain: Iterable[str], paired: Iterable[str]) -> str:
    """Return the marks that the lines of `plain` mostly omit, and those of `paired` have."""
    plain_counts = _MarkCounts(plain)
    paired_counts = _MarkCounts(paired)
    # Only shared words are compared, since topics change the rates of marks. Each has the smaller
    # of its two counts, so that one text's boilerplate cannot decide.
    shared_words = plain_counts.words & paired_counts.words
    actual_uses = plain_counts.uses_in(shared_words)
    expected_uses = paired_counts.uses_in(shared_words)

    fewest_uses = max(_FEWEST_EXPECTED_USES, _LEAST_EXPECTED_RATE * shared_words.total())
    marks = ""
    for mark, expected in sorted(expected_uses.items()):
        if expected >= fewest_uses and actual_uses.get(mark, 0) < _LACKING_SHARE * expected:
            marks += mark
    return marks


# Restoring them


class Restorer:
    """Adds `marks` to a line as a bigram model of the words of `lines` finds likeliest."""

    def __init__(self, lines: Iterable[str], marks: str) -> None:
        self._marks = marks
        self._unigrams: Counter[str] = Counter()
        self._bigrams: Counter[tuple[str, str]] = Counter()
        for line in lines:
            words = [_LINE_START, *_words(_decomposed(line))]
            self._unigrams.update(words)
            self._bigrams.update(itertools.pairwise(words))
        self._total_words = self._unigrams.total()

        # From a word without `marks` to its spellings, the commonest first.
        self._spellings: dict[str, list[str]] = defaultdict(list)
        delete_marks = str.maketrans("", "", marks)
        for spelling, _ in self._unigrams.most_common():
            self._spellings[spelling.translate(delete_marks)].append(spelling)

    def __call__(self, line: str) -> str:
        """A word that has one of the marks stays as it is, and so does a line that has most."""
        text = _decomposed(line)
        spellings = iter(self._likeliest_spellings(_words(text)))
        restored = _WORD.sub(lambda match: _respelt(match[0], next(spellings)), text)
        if self._count_marks(text) >= _LACKING_SHARE * self._count_marks(restored):
            return line
        return unicodedata.normalize("NFC", restored)

    def _count_marks(self, text: str) -> int:
        return sum(text.count(mark) for mark in self._marks)

    def _likeliest_spellings(self, words: Sequence[str]) -> list[str]:
        """Return a spelling for each word, by a Viterbi search."""
        # For each spelling of the last word: the best path to it, after its log-probability.
        paths = [(0.0, [_LINE_START])]
        for word in words:
            longer_paths = []
            for spelling in self._spellings.get(word, [word])[:_MOST_SPELLINGS]:
                candidates = []
                for score, path in paths:
                    candidates.append((score + self._log_probability(spelling, path[-1]), path))
                best_score, best_path = max(candidates)
                longer_paths.append((best_score, [*best_path, spelling]))
            paths = longer_paths
        _, best_path = max(paths)
        return best_path[1:]

    def _log_probability(self, word: str, previous: str) -> float:
        prior = _UNIGRAM_WEIGHT * (self._unigrams[word] + _UNSEEN_WORD_COUNT) / self._total_words
        count = self._bigrams[previous, word] + prior
        return math.log(count / (self._unigrams[previous] + _UNIGRAM_WEIGHT))


def _respelt(word: str, spelling: str) -> str:
    """Return `word` in its own case, with the marks of the lower-case `spelling`."""
    if len(spelling) == len(word):
        return word
    letters = _LETTER_WITH_MARKS.findall(word)
    marked_letters = _LETTER_WITH_MARKS.findall(spelling)
    respelt = ""
    for letter, marked_letter in zip(letters, marked_letters, strict=True):
        respelt += letter[0] + marked_letter[1:]
    return respelt


# Reading a source with them


def with_diacritics(plain: Source, sources: Sequence[Source], cache: Cache) -> Source:
    """Return `plain`, to be read with any diacritics of the pairs in `sources` that it lacks."""
    (language,) = plain.languages
    pairs = [source for source in sources if source.parallel_sides and language in source.languages]
    if not pairs:
        return plain

    def find_marks() -> str:
        return lacking_marks(_sample_lines([plain], language), _sample_lines(pairs, language))

    keys = [source.cache_key for source in [plain, *pairs]]
    marks = cache.json("marks", keys, find_marks)
    if not marks:
        return plain
    return dataclasses.replace(plain, format=_RestoredText(pairs, language, marks, cache))


def _sample_lines(sources: Iterable[Source], language: str) -> Iterator[str]:
    for source in sources:
        for block in itertools.islice(read_source(source), _SAMPLE_BLOCKS):
            yield from block.sides[source.languages.index(language)]


class _RestoredText(DataFormat):
    """Plain text that is read with its diacritics restored. Its files stay as they are."""

    def __init__(self, pairs: Sequence[Source], language: str, marks: str, cache: Cache) -> None:
        self._pairs = pairs
        self._language = language
        self._marks = marks
        self._cache = cache

    @cached_property
    def _restorer(self) -> Restorer:
        """It is built only if some block is not in the cache."""
        return Restorer(_sample_lines(self._pairs, self._language), self._marks)

    def digest(self, source: Source) -> list[object]:
        # Other pairs would give the same file other marks.
        return [paired.digest for paired in self._pairs]

    def edit(self, source: Source, block: Block, findings: Findings) -> Block:
        (lines,) = block.sides

        def restore() -> list[str]:
            return [self._restorer(line) for line in lines]

        # A run reads its text several times, and restoring is the slowest part of that.
        restored = self._cache.json("restored", [source.cache_key, block.file, lines], restore)
        note = (block.file, _NOTE)
        if restored != list(lines) and note not in findings.notes:
            findings.notes.append(note)
        return dataclasses.replace(block, sides=[restored])
