"""The content snapshot: the few rows of a sheet that have most to do with a text."""

import functools
import hashlib
import heapq
import itertools
import unicodedata
from collections import Counter
from collections.abc import Sequence

from xlm.data.sheets import Sheet

_LONGEST_GRAM = 3
_SHORTEST_STEM = 4  # characters
# Scripts without spaces between words, and Korean, whose particles stick to theirs.
_BY_CHARACTER = (
    "CJK", "HIRAGANA", "KATAKANA", "HANGUL", "THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN", "YI",
    "BOPOMOFO", "JAVANESE", "BALINESE", "TAI ", "NEW TAI",
)  # fmt: skip


class _Spacing(dict[int, str]):
    """For str.translate: afterwards, spaces part the units that n-grams are made of."""

    def __missing__(self, code: int) -> str:
        character = chr(code)
        if unicodedata.category(character)[0] not in "LMN":
            self[code] = " "
        elif character.isdecimal():
            self[code] = str(int(character))
        elif unicodedata.name(character, "").startswith(_BY_CHARACTER):
            self[code] = f" {character} "
        else:
            self[code] = character
        return self[code]


_SPACING = _Spacing()


def _units(text: str) -> list[str]:
    return unicodedata.normalize("NFKC", text).casefold().translate(_SPACING).split()


def _grams(units: list[str]) -> set[tuple[str, ...]]:
    spans = itertools.product(range(len(units)), range(1, _LONGEST_GRAM + 1))
    return {tuple(units[start : start + length]) for start, length in spans}


def snapshot(sheet: Sheet, height: int) -> list[list[str]]:
    """The rows that share most n-grams with the context; for a height of 1, each column's cell.

    A cell counts by the share of its n-grams that match, or a long one would win by "of the".
    A word that the context has only with an ending, as Oslo in "Oslossa", counts half.
    Ties go to more n-grams, to fuller rows, and then by a hash, so the rows' order never matters.
    """
    known, wanted = set(asked := _units(sheet.context)), _grams(asked)
    words = (word for word in known if not word.isdecimal())
    stems = {word[:n] for word in words for n in range(_SHORTEST_STEM, len(word))} - known

    @functools.lru_cache(maxsize=1 << 16)
    def overlap(cell: str) -> tuple[float, float]:
        if known.isdisjoint(units := _units(cell)) and stems.isdisjoint(units):
            return 0.0, 0.0
        shared = len(wanted & (grams := _grams(units))) + len(stems.intersection(units)) / 2
        return shared / len(grams), shared

    def merit_of(row: Sequence[str]) -> tuple[float, float, int]:
        shares, counts = zip(*map(overlap, dict.fromkeys(row)), strict=True)
        return sum(shares), sum(counts), sum(map(bool, row))

    def best(rows: Sequence[Sequence[str]]) -> list[list[str]]:
        merits = list(map(merit_of, rows))
        bar, seen = heapq.nlargest(height, merits)[-1], Counter[tuple[str, ...]]()
        ranked = []
        for merit, row in zip(merits, map(tuple, rows), strict=True):
            if merit >= bar:
                seen[row] += 1  # so that equal rows are not all picked together
                lot = hashlib.blake2b("\n".join([str(seen[row]), *row]).encode(), digest_size=8)
                ranked.append((merit, lot.digest(), row))
        return [list(row) for _, _, row in heapq.nlargest(height, ranked)]

    if height > 1:
        return best(sheet.rows)
    return [[best([*zip(set(column))])[0][0] for column in zip(*sheet.rows, strict=True)]]
