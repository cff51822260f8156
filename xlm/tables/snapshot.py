"""TaBERT's content snapshot: the few rows of a table that are most relevant to its context."""

import functools
import hashlib
import heapq
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence

from xlm.tables.table import Table

_LONGEST_NGRAM = 3  # as in TaBERT
# In characters. A shorter start of a word would match a cell by chance.
_SHORTEST_STEM = 4
# Columns repeat their values. This many scores are remembered, which bounds the memory.
_CACHED_CELLS = 1 << 16
# Scripts without spaces between words, and Korean, whose particles stick to their words.
# Each entry is how Unicode's names for the script's characters begin.
_SCRIPTS_READ_BY_CHARACTER = (
    "BALINESE",
    "BOPOMOFO",
    "CJK",
    "HANGUL",
    "HIRAGANA",
    "JAVANESE",
    "KATAKANA",
    "KHMER",
    "LAO",
    "MYANMAR",
    "NEW TAI",
    "TAI ",
    "THAI",
    "TIBETAN",
    "YI",
)

# The share of a cell's n-grams that the context has, and their number.
_Overlap = tuple[float, float]


def snapshot(table: Table, height: int) -> list[list[str]]:
    """Return the `height` rows that overlap most with the context, the best first.

    For a height of 1, return TaBERT's synthetic row, which has the best cell of each column.
    """
    overlap = _overlap_with(table.context)
    if height > 1:
        return _best_rows(table.rows, height, overlap)
    synthetic_row = []
    for column in zip(*table.rows, strict=True):
        rows_of_one_cell = [[cell] for cell in set(column)]
        synthetic_row += _best_rows(rows_of_one_cell, 1, overlap)[0]
    return [synthetic_row]


def _best_rows(
    rows: Sequence[list[str]], count: int, overlap: Callable[[str], _Overlap]
) -> list[list[str]]:
    scores = [_row_score(row, overlap) for row in rows]
    lowest_winning_score = heapq.nlargest(count, scores)[-1]
    copies: Counter[tuple[str, ...]] = Counter()
    ranking = []
    for score, row in zip(scores, rows, strict=True):
        if score < lowest_winning_score:
            continue
        # A hash breaks ties, so that the order of the rows never matters. Each copy of a row
        # gets a hash of its own, or else all copies would be picked together.
        copies[tuple(row)] += 1
        text = "\n".join([str(copies[tuple(row)]), *row])
        tie_breaker = hashlib.blake2b(text.encode(), digest_size=8).digest()
        ranking.append((score, tie_breaker, row))
    return [list(row) for _, _, row in heapq.nlargest(count, ranking)]


def _row_score(row: Sequence[str], overlap: Callable[[str], _Overlap]) -> tuple[float, float, int]:
    """Rank by the cells' shares of matching n-grams, then by their number, then by filled cells.

    Shares come first, since by the number alone a long cell would win with its "of the".
    """
    distinct_cells = dict.fromkeys(row)
    shares, matches = zip(*map(overlap, distinct_cells), strict=True)
    return sum(shares), sum(matches), len(row) - row.count("")


def _overlap_with(context: str) -> Callable[[str], _Overlap]:
    """Return a function that scores a cell against `context`."""
    words_in_order = _words(context)
    context_ngrams = _ngrams(words_in_order)
    context_words = set(words_in_order)
    stems = _stems(context_words)

    @functools.lru_cache(maxsize=_CACHED_CELLS)
    def overlap(cell: str) -> _Overlap:
        words = _words(cell)
        # Most cells share nothing with the context, and need no n-grams.
        if context_words.isdisjoint(words) and stems.isdisjoint(words):
            return 0.0, 0.0
        ngrams = _ngrams(words)
        # A word that the context has only with an ending, as Oslo in "Oslossa", counts half.
        matches = len(ngrams & context_ngrams) + len(stems.intersection(words)) / 2
        return matches / len(ngrams), matches

    return overlap


def _stems(words: set[str]) -> set[str]:
    """Return the beginnings of the words, other than those that are among the words."""
    stems = set()
    for word in words:
        if word.isdecimal():
            continue  # 12345 is no inflected form of 1234
        for length in range(_SHORTEST_STEM, len(word)):
            stems.add(word[:length])
    return stems - words


def _ngrams(words: list[str]) -> set[tuple[str, ...]]:
    ngrams = set()
    for length in range(1, _LONGEST_NGRAM + 1):
        for start in range(len(words) - length + 1):
            ngrams.add(tuple(words[start : start + length]))
    return ngrams


class _WordSpacing(dict[int, str]):
    """A table for `str.translate` that leaves only words with spaces between. It fills itself."""

    def __missing__(self, code: int) -> str:
        character = chr(code)
        is_letter_mark_or_number = unicodedata.category(character)[0] in "LMN"
        if not is_letter_mark_or_number:
            self[code] = " "
        elif character.isdecimal():
            self[code] = str(int(character))  # so that २०२३ matches 2023
        elif unicodedata.name(character, "").startswith(_SCRIPTS_READ_BY_CHARACTER):
            self[code] = f" {character} "
        else:
            self[code] = character
        return self[code]


_WORD_SPACING = _WordSpacing()


def _words(text: str) -> list[str]:
    return unicodedata.normalize("NFKC", text).casefold().translate(_WORD_SPACING).split()
