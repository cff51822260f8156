"""A whole table with its context: parsing it, tidying its cells, and typing its columns."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any

from xlm.data.tabular import parse_record
from xlm.errors import DataError, warn
from xlm.text.tokenizer import MASK, checked

# Why a row is left out: its cells may be under the wrong names.
OVERFULL_ROWS = "rows with more cells than the header"

# In characters. The model reads only a cell's first tokens, so more would be tokenized in vain.
_LONGEST_CELL = 4000
# How people mark a cell without a value. These say nothing about their column's type.
_NO_VALUE = {"", "-", "–", "—", "?", "n/a", "na", "nan", "null", "none"}
# How NumPy's and pandas' missing values print.
_PRINTED_NULLS = ("nan", "<NA>", "NaT")

_CURRENCY = "[$¢£¥\u20a0-\u20c0฿]"
_NUMBER = re.compile(
    rf"""
    \(? [-+−–±]? (?:{_CURRENCY}\ ?)? [-−]?      # accountants write -300 as (300)
    (?: \d{{1,3}} (?P<mark>[,.\ '’٬])           # with thousands marks:
        (?:\d{{2,3}}(?P=mark))* \d{{3}}         #   India groups by two, as in 12,34,567
        (?:(?!(?P=mark))[.,٫]\d+)?              #   the decimal mark is another one
      | \d* [.,٫]? \d+ (?:[eE][-+]?\d+)?        # or without
    )
    (?:\ ?(?:[%‰٪％]|{_CURRENCY}))? \)?
    """,
    re.VERBOSE,
)


@dataclass(frozen=True)
class Table:
    """A rectangular table of at least one row. Every cell is a single line, stripped."""

    context: str
    header: list[str]
    rows: list[list[str]]

    @classmethod
    def of(cls, context: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> "Table":
        """Build a table: pad short rows, and drop blank ones and repeats of the header."""
        names = _tidy_row(header, len(header))
        kept_rows = []
        for row in rows:
            cells = _tidy_row(row, len(names))
            # A repeated header would reveal the names that training masks.
            if any(cells) and not _repeats_header(cells, names):
                kept_rows.append(cells)
        if not kept_rows:
            kept_rows.append([""] * len(names))
        return cls(_tidy(context), names, kept_rows)

    @property
    def names(self) -> list[str]:
        """The header, with "" for each blank or masked name."""
        return ["" if lacks_name(name) else name for name in self.header]

    @property
    def numeric(self) -> list[bool]:
        """Whether each column holds numbers."""
        return [holds_numbers(column) for column in zip(*self.rows, strict=True)]

    def with_context(self, context: str) -> "Table":
        return Table(_tidy(checked(context)), self.header, self.rows)

    def select_columns(self, indices: Sequence[int]) -> "Table":
        def selected(row: list[str]) -> list[str]:
            return [row[index] for index in indices]

        return Table(self.context, selected(self.header), list(map(selected, self.rows)))

    def to_json(self) -> str:
        return json.dumps(vars(self), ensure_ascii=False)


def _tidy(text: str) -> str:
    return " ".join(text[:_LONGEST_CELL].split())


def _tidy_row(row: Sequence[str], width: int) -> list[str]:
    cells = [_tidy(cell) for cell in row[:width]]
    return cells + [""] * (width - len(cells))


def _repeats_header(cells: Sequence[str], header: Sequence[str]) -> bool:
    """Whether the row has every name of the header. Any cell may stand under a missing name."""
    has_names = False
    for cell, name in zip(cells, header, strict=True):
        if lacks_name(name):
            continue
        if cell != name:
            return False
        has_names = True
    return has_names


def lacks_name(name: str) -> bool:
    return name.strip() in ("", MASK)


def is_overfull(row: Sequence[str], header: Sequence[str]) -> bool:
    """Whether a row has more cells than the header, not counting blank ones."""
    return any(map(str.strip, row[len(header) :]))


def column_indices(header: Sequence[str], columns: Sequence[str]) -> list[int]:
    """Return the indices of the columns that --columns gives, by name or by number from 1."""
    names = [name.casefold() for name in header]
    numbers = [str(index + 1) for index in range(len(header))]
    indices = []
    for column in columns:
        # Names come first, since a column may be called "2".
        if column.casefold() in names:
            indices.append(names.index(column.casefold()))
        elif column in numbers:
            indices.append(numbers.index(column))
        else:
            raise DataError(f"the table has no column {column!r}")
    return indices


# The type of a column


def has_value(cell: str) -> bool:
    return cell.casefold() not in _NO_VALUE


def is_number(cell: str) -> bool:
    """Match any digits, with decimal and thousands marks, a sign, a currency or a percent."""
    return _NUMBER.fullmatch(cell) is not None


def holds_numbers(cells: Iterable[str]) -> bool:
    """Whether most of the cells that have a value are numbers."""
    numbers = 0
    texts = 0
    # Columns repeat their values, and each is matched only once.
    for cell, count in Counter(cells).items():
        if is_number(cell):
            numbers += count
        elif has_value(cell):
            texts += count
    return numbers > texts


# Tables as dicts and as JSON


def as_table(dict_or_json: object) -> Table:
    """Convert a table that a user passes, and warn of the rows that are left out."""
    try:
        if isinstance(dict_or_json, str):
            table, overfull_rows = parse_json_table(dict_or_json)
        else:
            table, overfull_rows = _parse_dict(dict_or_json)
    except DataError as error:
        example = '{"header": ["City", "People"], "rows": [["Oslo", "717,710"]]}'
        raise DataError(f"{error}. Write it as {example}") from None
    if overfull_rows:
        warn(f"{OVERFULL_ROWS} are not read: {overfull_rows:,}")
    return table


def parse_json_table(line: str) -> tuple[Table, int]:
    """Return the table, and the number of overfull rows that were left out of it."""
    record = parse_record(line)
    if record is None:
        raise DataError("the table is not a JSON object on one line")
    return _parse_dict(record)


def _parse_dict(record: object) -> tuple[Table, int]:
    if not isinstance(record, Mapping):
        raise DataError('a table is one object, with a "header" and "rows"')
    for key in ("header", "rows"):
        if not _is_list(record.get(key)):
            raise DataError(f'the table has no list called "{key}"')
    header = list(map(_as_text, record["header"]))
    if not header:
        raise DataError("the table has no columns")

    rows = []
    overfull_rows = 0
    for row in record["rows"]:
        if not _is_list(row):
            raise DataError("a row of the table is not a list of cells")
        cells = list(map(_as_text, row))
        if is_overfull(cells, header):
            overfull_rows += 1
        else:
            rows.append(cells)
    if overfull_rows > len(rows):
        raise DataError(f"the table has mostly {OVERFULL_ROWS}")
    return Table.of(_as_text(record.get("context")), header, rows), overfull_rows


def _is_list(value: Any) -> bool:
    """Whether the value holds items in order, as a list, a NumPy array or a generator does."""
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping | Set)


def _as_text(cell: Any) -> str:
    if isinstance(cell, str):
        try:
            return checked(cell)
        except DataError:
            raise DataError("the table has text that is not valid Unicode") from None
    if isinstance(cell, list | tuple | Mapping):
        raise DataError("the table has a list or an object where a text or a number should be")
    if cell is None or str(cell) in _PRINTED_NULLS:
        return ""
    return str(cell)
