"""Restoring the diacritics that plain text lacks, as the pairs write them.

Text from the web often omits tone marks or accents. It then shares few tokens with the pairs, so
the model can neither translate it nor learn from it how to write.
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

_WORD, _LETTER = regex.compile(r"\p{L}[\p{L}\p{M}]*"), regex.compile(r".\p{M}*")
_SAMPLE_BLOCKS = 64  # of a source; about 16 million characters
_COMMON, _FEWEST = 0.02, 100  # the least that a mark is expected: for each known word; in all
_LACKING = 0.5  # of the marks that are expected
_SPELLINGS, _SMOOTHING = 5, 8  # the most that are weighed for a word; the unigram's pseudo-count


def _decomposed(text: str) -> str:
    return unicodedata.normalize("NFD", text)


def _words(decomposed: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(decomposed)]


def _sample(sources: Iterable[Source], language: str) -> Iterator[str]:
    for source in sources:
        for block in itertools.islice(read_source(source), _SAMPLE_BLOCKS):
            yield from block.sides[source.languages.index(language)]


def _usage(lines: Iterable[str]) -> dict[str, Counter[str]]:
    """Count each word without its marks, under the key "", and each mark that it has."""
    usage: dict[str, Counter[str]] = defaultdict(Counter)
    for word, count in Counter(w for line in lines for w in _words(_decomposed(line))).items():
        own = usage["".join(itertools.filterfalse(unicodedata.combining, word))]
        for mark in ["", *filter(unicodedata.combining, word)]:
            own[mark] += count
    return usage


def lacking_marks(plain: Iterable[str], paired: Iterable[str]) -> str:
    """Return the marks that `plain` mostly omits. Only shared words count: topics change rates."""
    own, usual = _usage(plain), _usage(paired)
    found, expected = defaultdict[str, float](float), defaultdict[str, float](float)
    for word in filter(usual.__contains__, own):
        weight = min(own[word][""], usual[word][""])  # so that a boilerplate word cannot decide
        for total, counts in ((found, own[word]), (expected, usual[word])):
            for mark, count in counts.items():
                total[mark] += weight * count / counts[""]
    least = max(_FEWEST, _COMMON * found[""])
    return "".join(m for m, n in sorted(expected.items()) if n >= least and found[m] < _LACKING * n)


class Restorer:
    """Adds `marks` to a line as a bigram model of the words of `lines` finds likeliest."""

    def __init__(self, lines: Iterable[str], marks: str) -> None:
        self._unigrams, self._bigrams = Counter[str](), Counter[tuple[str, str]]()
        for line in lines:
            words = ["", *_words(_decomposed(line))]
            self._unigrams.update(words)
            self._bigrams.update(itertools.pairwise(words))
        self._marks, self._total = marks, self._unigrams.total()
        self._spellings: dict[str, list[str]] = defaultdict(list)
        unmarked = dict.fromkeys(map(ord, marks))
        for word, _ in self._unigrams.most_common():
            self._spellings[word.translate(unmarked)].append(word)

    def __call__(self, line: str) -> str:
        """A word that has one of the marks stays as it is, and so does a line that has most."""
        text = _decomposed(line)
        chosen = iter(self._likeliest(_words(text)))
        marked = _WORD.sub(lambda word: _in_case_of(word[0], next(chosen)), text)
        had, has = (sum(map(each.count, self._marks)) for each in (text, marked))
        return line if had >= _LACKING * has else unicodedata.normalize("NFC", marked)

    def _likeliest(self, words: Sequence[str]) -> list[str]:
        """The Viterbi search. `paths` holds the best one that ends in each spelling."""
        paths: list[tuple[float, list[str]]] = [(0.0, [""])]
        for word in words:
            paths = [
                max(
                    (score + self._log_chance(path[-1], each), [*path, each])
                    for score, path in paths
                )
                for each in self._spellings.get(word, [word])[:_SPELLINGS]
            ]
        return max(paths)[1][1:]

    def _log_chance(self, before: str, word: str) -> float:
        alone = _SMOOTHING * (self._unigrams[word] + 0.5) / self._total
        return math.log(
            (self._bigrams[before, word] + alone) / (self._unigrams[before] + _SMOOTHING)
        )


def _in_case_of(word: str, spelling: str) -> str:
    if len(spelling) == len(word):
        return word
    letters = zip(_LETTER.findall(word), _LETTER.findall(spelling), strict=True)
    return "".join(own[0] + new[1:] for own, new in letters)


class _Restored(DataFormat):
    """Plain text that is read with its diacritics restored. Its files stay as they are."""

    def __init__(self, pairs: Sequence[Source], language: str, marks: str, cache: Cache) -> None:
        self._pairs, self._language, self._marks, self._cache = pairs, language, marks, cache

    @cached_property
    def _restore(self) -> Restorer:
        return Restorer(_sample(self._pairs, self._language), self._marks)

    def digest(self, source: Source) -> list[object]:
        return [each.digest for each in self._pairs]

    def edit(self, source: Source, block: Block, findings: Findings) -> Block:
        (lines,) = block.sides
        key = [source.cache_key, block.file, lines]  # a run reads its text several times
        restored = self._cache.json("restored", key, lambda: [*map(self._restore, lines)])
        note = (
            "lacks most of the diacritics that the pairs have, so it is trained on with theirs. "
            "--no-restore-diacritics leaves it as it is"
        )
        if restored != list(lines) and (block.file, note) not in findings.notes:
            findings.notes.append((block.file, note))
        return dataclasses.replace(block, sides=[restored])


def with_diacritics(plain: Source, sources: Sequence[Source], cache: Cache) -> Source:
    """Return `plain`, to be read with any diacritics of the pairs in `sources` that it lacks."""
    (language,) = plain.languages
    pairs = [each for each in sources if each.parallel_sides and language in each.languages]
    keys = [each.cache_key for each in (plain, *pairs)]
    marks = pairs and cache.json(
        "marks", keys, lambda: lacking_marks(_sample([plain], language), _sample(pairs, language))
    )
    if not marks:
        return plain
    return dataclasses.replace(plain, format=_Restored(pairs, language, marks, cache))
