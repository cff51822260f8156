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
_LONGEST_GRAM = 3
_SHORTEST_STEM = 4  # characters
# Scripts without spaces between words, and Korean, whose particles stick to theirs.
_BY_CHARACTER = (
    "CJK", "HIRAGANA", "KATAKANA", "HANGUL", "THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN", "YI",
    "BOPOMOFO", "JAVANESE", "BALINESE", "TAI ", "NEW TAI",
)  # fmt: skip


@dataclass(frozen=True)
class Table:
    """Every cell is one trimmed line. There is at least one row, and all are of one width."""

    context: str
    header: list[str]
    rows: list[list[str]]

    @classmethod
    def of(cls, context: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> "Table":
        """Short rows are filled up. Blank ones go, as do those that would give a name away."""
        names, kept = list(map(_tidy, header)), []
        named = [(place, name) for place, name in enumerate(names) if not lacks_name(name)]
        blanks = [""] * len(names)
        for row in rows:
            cells = [*map(_tidy, row), *blanks][: len(names)]
            if any(cells) and not (named and all(cells[place] == name for place, name in named)):
                kept.append(cells)
        return cls(_tidy(context), names, kept or [blanks])

    @property
    def names(self) -> list[str]:
        """The header, in which a name that is asked for is no name to learn."""
        return ["" if lacks_name(name) else name for name in self.header]

    @property
    def numeric(self) -> list[bool]:
        return [holds_numbers(column) for column in zip(*self.rows, strict=True)]

    def about(self, context: str) -> "Table":
        return Table(_tidy(checked(context)), self.header, self.rows)

    def columns(self, places: Sequence[int]) -> "Table":
        header, *rows = ([row[place] for place in places] for row in (self.header, *self.rows))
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
    """In any digits, with either decimal mark, thousands marks, a sign, a currency or a percent."""
    return _NUMBER.fullmatch(cell) is not None


def holds_numbers(cells: Iterable[str]) -> bool:
    """Whether most of those with a value do."""
    values = Counter(cells).items()
    return sum(n if is_number(v) else -n for v, n in values if has_value(v)) > 0


def spills(row: Sequence[str], header: Sequence[str]) -> bool:
    """Such a row's cells may be under the wrong names."""
    return any(map(str.strip, row[len(header) :]))


def table_of(record: object) -> tuple[Table, int]:
    """From a JSON object or a caller's dict; and how many of its rows spill, and are left out."""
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
    """The places of those that --columns names, by name or by number from 1."""
    places = {str(place + 1): place for place in range(len(header))}
    places |= {name.casefold(): place for place, name in reversed(list(enumerate(header)))}
    if missing := [name for name in asked if name.casefold() not in places]:
        raise DataError(f"the table has no column {missing[0]!r}")
    return [places[name.casefold()] for name in asked]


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


def snapshot(table: Table, height: int) -> list[list[str]]:
    """The rows that share most n-grams with the context; for a height of 1, each column's cell.

    A cell counts by the share of its n-grams that match, or a long one would win by "of the".
    A word that the context has only with an ending, as Oslo in "Oslossa", counts half.
    Ties go to more n-grams, to fuller rows, and then by a hash, so the rows' order never matters.
    """
    known, wanted = set(asked := _units(table.context)), _grams(asked)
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
        return best(table.rows)
    return [[best([*zip(set(column))])[0][0] for column in zip(*table.rows, strict=True)]]
