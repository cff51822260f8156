"""A whole table with its context. It is called a sheet, since a table elsewhere holds sentences."""

import json
import re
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


@dataclass(frozen=True)
class Sheet:
    """Every cell is one trimmed line. There is at least one row, and all are of one width."""

    context: str
    header: list[str]
    rows: list[list[str]]

    @classmethod
    def of(cls, context: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> "Sheet":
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

    def about(self, context: str) -> "Sheet":
        return Sheet(_tidy(checked(context)), self.header, self.rows)

    def columns(self, places: Sequence[int]) -> "Sheet":
        header, *rows = ([row[place] for place in places] for row in (self.header, *self.rows))
        return Sheet(self.context, header, rows)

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


def sheet_of(record: object) -> tuple[Sheet, int]:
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
    return Sheet.of(_as_text(record.get("context")), header, fitting), len(rows) - len(fitting)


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
