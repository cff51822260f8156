"""A whole table with its context, and its content snapshot."""

import functools
import hashlib
import heapq
import itertools
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any

from xlm.errors import DataError
from xlm.text.tokenizer import MASK, checked

_LONGEST_CELL = 4000  # characters
_NO_VALUE = {"", "-", "–", "—", "?", "n/a", "na", "nan", "null", "none"}
_CURRENCY = "[$¢£¥\u20a0-\u20c0฿]"
_NUMBER = re.compile(
    rf"""\(? [-+−–±]? (?:{_CURRENCY}\ ?)? [-−]?
    (?: \d{{1,3}} (?P<mark>[,.\ '’٬]) (?:\d{{2,3}}(?P=mark))* \d{{3}} (?:(?!(?P=mark))[.,٫]\d+)?
      | \d* [.,٫]? \d+ (?:[eE][-+]?\d+)? )
    (?:\ ?(?:[%‰٪％]|{_CURRENCY}))? \)?""",
    re.VERBOSE,
)
SPILLING = "rows with more cells than the header"
_MAX_NGRAM = 3
_SHORTEST_STEM = 4  # characters
# Scripts without spaces between words, and Korean, whose particles stick to theirs.
_BY_CHARACTER = (
    "CJK", "HIRAGANA", "KATAKANA", "HANGUL", "THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN", "YI",
    "BOPOMOFO", "JAVANESE", "BALINESE", "TAI ", "NEW TAI",
)  # fmt: skip


@dataclass(frozen=True)
class Table:
    """A rectangular table of at least one row. Every cell is a single line, stripped."""

    context: str
    header: list[str]
    rows: list[list[str]]

    @classmethod
    def of(cls, context: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> "Table":
        """Build a table: pad short rows, and drop blank ones and repeats of the header."""
        names, kept = list(map(_tidy, header)), []
        named = [(index, name) for index, name in enumerate(names) if not lacks_name(name)]
        blanks = [""] * len(names)
        for row in rows:
            cells = [*map(_tidy, row), *blanks][: len(names)]
            if any(cells) and not (named and all(cells[index] == name for index, name in named)):
                kept.append(cells)
        return cls(_tidy(context), names, kept or [blanks])

    @property
    def names(self) -> list[str]:
        """The header, with "" for each blank or masked name."""
        return ["" if lacks_name(name) else name for name in self.header]

    @property
    def numeric(self) -> list[bool]:
        return [holds_numbers(column) for column in zip(*self.rows, strict=True)]

    def about(self, context: str) -> "Table":
        return Table(_tidy(checked(context)), self.header, self.rows)

    def columns(self, indices: Sequence[int]) -> "Table":
        header, *rows = ([row[index] for index in indices] for row in (self.header, *self.rows))
        return Table(self.context, header, rows)

    def to_json(self) -> str:
        return json.dumps(vars(self), ensure_ascii=False)


def _tidy(text: str) -> str:
    return " ".join(text[:_LONGEST_CELL].split())


def lacks_name(name: str) -> bool:
    return name.strip() in ("", MASK)


def has_value(cell: str) -> bool:
    return cell.casefold() not in _NO_VALUE


def is_number(cell: str) -> bool:
    """Match any digits, with decimal and thousands marks, a sign, a currency or a percent."""
    return _NUMBER.fullmatch(cell) is not None


def holds_numbers(cells: Iterable[str]) -> bool:
    """Whether most of the cells that have a value are numbers."""
    values = Counter(cells).items()
    return sum(n if is_number(v) else -n for v, n in values if has_value(v)) > 0


def spills(row: Sequence[str], header: Sequence[str]) -> bool:
    """Whether a row has more cells than the header, so that its cells may be misaligned."""
    return any(map(str.strip, row[len(header) :]))


def table_of(record: object) -> tuple[Table, int]:
    """Parse a dict into a table, and count the rows dropped for being wider than the header."""
    if not isinstance(record, Mapping):
        raise DataError('a table is one object, with a "header" and "rows"')
    for field in ("header", "rows"):
        if not _is_list(record.get(field)):
            raise DataError(f'the table has no list called "{field}"')
    if not (header := list(map(_as_text, record["header"]))):
        raise DataError("the table has no columns")
    if not all(map(_is_list, given := list(record["rows"]))):
        raise DataError("a row of the table is not a list of cells")
    rows = [list(map(_as_text, row)) for row in given]
    fitting = [row for row in rows if not spills(row, header)]
    if 2 * len(fitting) < len(rows):
        raise DataError(f"the table has mostly {SPILLING}")
    return Table.of(_as_text(record.get("context")), header, fitting), len(rows) - len(fitting)


def _is_list(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping | Set)


def _as_text(cell: Any) -> str:
    if isinstance(cell, str):
        try:
            return checked(cell)
        except DataError:
            raise DataError("the table has text that is not valid Unicode") from None
    if isinstance(cell, list | tuple | Mapping):
        raise DataError("the table has a list or an object where a text or a number should be")
    return "" if cell is None or (text := str(cell)) in ("nan", "<NA>", "NaT") else text


def chosen_columns(header: Sequence[str], asked: Sequence[str]) -> list[int]:
    """Return the indices of the columns that --columns gives, by name or by number from 1."""
    indices = {str(index + 1): index for index in range(len(header))}
    indices |= {name.casefold(): index for index, name in reversed(list(enumerate(header)))}
    if missing := [name for name in asked if name.casefold() not in indices]:
        raise DataError(f"the table has no column {missing[0]!r}")
    return [indices[name.casefold()] for name in asked]


class _Spacing(dict[int, str]):
    """A table for str.translate that puts spaces between the units of n-grams."""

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


def _ngrams(units: list[str]) -> set[tuple[str, ...]]:
    spans = itertools.product(range(len(units)), range(1, _MAX_NGRAM + 1))
    return {tuple(units[start : start + length]) for start, length in spans}


def snapshot(table: Table, height: int) -> list[list[str]]:
    """Return the rows sharing most n-grams with the context; for height 1, each column's best cell.

    A cell counts by the share of its n-grams that match, or a long one would win by "of the".
    A word that the context has only with an ending, as Oslo in "Oslossa", counts half.
    Ties go to more n-grams, to fuller rows, and then by a hash, so the rows' order never matters.
    """
    known, wanted = set(asked := _units(table.context)), _ngrams(asked)
    words = (word for word in known if not word.isdecimal())
    stems = {word[:n] for word in words for n in range(_SHORTEST_STEM, len(word))} - known

    @functools.lru_cache(maxsize=1 << 16)
    def overlap(cell: str) -> tuple[float, float]:
        if known.isdisjoint(units := _units(cell)) and stems.isdisjoint(units):
            return 0.0, 0.0
        shared = len(wanted & (ngrams := _ngrams(units))) + len(stems.intersection(units)) / 2
        return shared / len(ngrams), shared

    def score_of(row: Sequence[str]) -> tuple[float, float, int]:
        shares, counts = zip(*map(overlap, dict.fromkeys(row)), strict=True)
        return sum(shares), sum(counts), sum(map(bool, row))

    def best(rows: Sequence[Sequence[str]]) -> list[list[str]]:
        scores = list(map(score_of, rows))
        threshold, seen = heapq.nlargest(height, scores)[-1], Counter[tuple[str, ...]]()
        ranked = []
        for score, row in zip(scores, map(tuple, rows), strict=True):
            if score >= threshold:
                seen[row] += 1  # so that equal rows are not all picked together
                tie = hashlib.blake2b("\n".join([str(seen[row]), *row]).encode(), digest_size=8)
                ranked.append((score, tie.digest(), row))
        return [list(row) for _, _, row in heapq.nlargest(height, ranked)]

    if height > 1:
        return best(table.rows)
    return [[best([*zip(set(column))])[0][0] for column in zip(*table.rows, strict=True)]]
