"""From a table's lines to its cells, as its layout says: TSV, CSV, `|||` and JSON Lines.

A row whose quotes fail to parse is taken literally, so an unclosed quote never swallows the rows
below it.
"""

import csv
import itertools
import json
import operator
import re
from collections import Counter, deque
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from xlm.data.files import LONGEST_LINE, read_lines
from xlm.data.layout import Dialect, FileLayout
from xlm.text.tokenizer import is_unicode, normalise

# How programs write a missing value. `None`, `nan` and `Null` are words in some language.
MISSING = frozenset(("__NULL__", "NULL", "NaN", "\\N", "#N/A", "<NA>"))
# A regular expression for a cell in CSV's quotes.
QUOTED_CELL = r'"(?:[^"]|"")*+"'
# The lines around a table that was copied from Markdown.
FENCE = re.compile(r"```\w*")
# JSON has no comments, but people write them.
_COMMENT_STARTS = ("#", "//")
# How far to look for the end of a quoted cell. These lines are held in memory.
MOST_LINES_IN_A_ROW = 1000
# In characters. A line of JSON may be a whole book.
LONGEST_RECORD = 20_000_000

csv.field_size_limit(max(csv.field_size_limit(), LONGEST_LINE * MOST_LINES_IN_A_ROW))

# A line number and the cells.
Row = tuple[int, list[str]]


class BadRow(NamedTuple):
    reason: str
    text: str


def read_cells(
    path: Path, layout: FileLayout, blanks_too: bool = False
) -> Iterator[tuple[int, list[str] | BadRow]]:
    """Yield each row's line number, with the cells that the layout picks or what is wrong.

    With `blanks_too`, a blank row and a repeated header come as rows without cells.
    """
    if layout.is_json:
        rows = _json_cells(read_lines(path, layout, LONGEST_RECORD), layout)
    else:
        rows = _delimited_cells(read_lines(path, layout), layout)
    if blanks_too:
        return rows
    return filter(operator.itemgetter(1), rows)


# Delimited tables


def _delimited_cells(
    lines: Iterable[str], layout: FileLayout
) -> Iterator[tuple[int, list[str] | BadRow]]:
    header = list(layout.header)
    labels = set(layout.labels)
    last_column = max(layout.columns)
    for number, cells in all_rows(lines, layout.dialect):
        if number <= layout.header_line or (header and _is_fence(cells)):
            continue
        # Files that were concatenated repeat their header.
        if cells == header or not any(map(str.strip, cells)):
            yield number, []
            continue
        if labels:
            cells = without_extra_labels(cells, layout.width, labels)
        filled = filled_width(cells)
        is_regular = len(cells) == layout.width or filled == layout.filled_width
        if is_regular and last_column < len(cells) and filled <= layout.used_width:
            yield number, [cells[column] for column in layout.columns]
        else:
            reason = f"not {layout.used_width} columns like the other rows"
            yield number, BadRow(reason, layout.dialect.delimiter.join(cells))


def _is_fence(cells: list[str]) -> bool:
    return len(cells) == 1 and FENCE.fullmatch(cells[0]) is not None


def filled_width(cells: list[str]) -> int:
    """Count the cells up to the last that is not blank."""
    width = len(cells)
    while width and not cells[width - 1].strip():
        width -= 1
    return width


def without_extra_labels(cells: list[str], width: int, labels: Collection[str]) -> list[str]:
    """Shorten a row in which more annotators' labels than usual stand before the final one."""
    if not 2 < width < len(cells):
        return cells
    if all(cell in labels or not cell for cell in cells[width - 2 :]):
        return [*cells[: width - 1], cells[-1]]
    return cells


def filled_rows(lines: Iterable[str], dialect: Dialect) -> Iterator[Row]:
    """Yield the rows that are not blank."""
    for number, cells in all_rows(lines, dialect):
        if any(map(str.strip, cells)):
            yield number, cells


def all_rows(lines: Iterable[str], dialect: Dialect) -> Iterator[Row]:
    if dialect.quoted:
        for number, _, cells in quoted_rows(lines, dialect.delimiter):
            yield number, cells
    else:
        for number, line in enumerate(lines, start=1):
            yield number, line.split(dialect.delimiter)


def quoted_rows(
    lines: Iterable[str], delimiter: str, wary: bool = False
) -> Iterator[tuple[int, str, list[str]]]:
    """Yield each row's first line number, its text and its cells, by CSV's rules for quotes.

    If `wary`, two lines that could each be a row are never joined into one.
    """
    unread = iter(lines)
    ahead: deque[str] = deque()  # lines that were read in search of a closing quote
    number = 1
    while True:
        line = ahead.popleft() if ahead else next(unread, None)
        if line is None:
            return
        row_lines = [line]
        cells = None
        if '"' in line:
            cells = _parse_csv(line, delimiter)
            if cells is None:
                ahead.extend(itertools.islice(unread, MOST_LINES_IN_A_ROW - len(ahead)))
                cells, further_lines = _parse_across_lines(line, ahead, delimiter, wary)
                for _ in range(further_lines):
                    row_lines.append(ahead.popleft())
        if cells is None:
            cells = line.split(delimiter)
        yield number, "\n".join(row_lines), cells
        number += len(row_lines)


def _parse_csv(text: str, delimiter: str) -> list[str] | None:
    rows = csv.reader([text.rstrip(" ")], delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        return next(rows)
    except csv.Error:
        return None


def _parse_across_lines(
    first_line: str, ahead: Iterable[str], delimiter: str, wary: bool
) -> tuple[list[str] | None, int]:
    """Parse a row with line breaks in a quoted cell. Also return how many of `ahead` it takes."""
    if not _has_odd_quotes(first_line):
        return None, 0
    lines = [first_line]
    for line in ahead:
        lines.append(line)
        if _has_odd_quotes(line):
            break
    else:
        return None, 0
    cells = _parse_csv("\n".join(lines), delimiter)
    if not cells:
        return None, 0

    # If the lines are full rows by themselves, the quotes belong to the text.
    widths = [line.count(delimiter) + 1 for line in lines]
    ends_are_rows = widths[0] >= len(cells) and widths[-1] >= len(cells)
    middle_is_rows = len(cells) > 1 and set(widths[1:-1]) == {len(cells)}
    if ends_are_rows and (middle_is_rows or wary):
        return None, 0
    return cells, len(lines) - 1


def _has_odd_quotes(line: str) -> bool:
    return line.count('"') % 2 == 1


# JSON Lines


def _json_cells(
    lines: Iterable[str], layout: FileLayout
) -> Iterator[tuple[int, list[str] | BadRow]]:
    # In a converted table, such as TMX, a row may well lack a language.
    may_lack_fields = bool(layout.converter)
    for number, line in enumerate(lines, start=1):
        if not line.strip():
            yield number, []
            continue
        if FENCE.fullmatch(line) or line.startswith(_COMMENT_STARTS):
            continue
        record = flat_record(line, layout.numbers_as_text)
        if record is None:
            yield number, BadRow("not a JSON object", line)
            continue
        cells = []
        for name in layout.fields:
            cell = _as_cell(record.get(name))
            if cell is None or (name not in record and not may_lack_fields):
                yield number, BadRow(f"no text in the field {name!r}", line)
                break
            cells.append(normalise(cell))
        else:
            yield number, cells


def _as_cell(value: Any) -> str | None:
    """Return the text of a JSON value, if it has one."""
    is_nan = value != value
    if value is None or is_nan:
        return "NULL"
    # JSON can also encode a lone surrogate, which is not text.
    if isinstance(value, str) and is_unicode(value):
        return value
    return None


def parse_json(line: str) -> Any:
    """Return the parsed value, or None if the line is not JSON."""
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        return None


def parse_record(line: str) -> dict[str, Any] | None:
    """Return the line's JSON object, if it is one."""
    record = parse_json(line)
    return record if isinstance(record, dict) else None


def flat_record(line: str, numbers_as_text: bool) -> dict[str, Any] | None:
    """Return the fields of a JSON line. The items of a list are called 1, 2 and so on."""
    value = parse_json(line)
    if isinstance(value, list):
        record = {str(number): item for number, item in enumerate(value, start=1)}
    elif isinstance(value, dict):
        record = _flattened(value)
    else:
        return None
    if numbers_as_text:
        for name, item in record.items():
            if isinstance(item, int | float):
                record[name] = json.dumps(item)
    return record


def _flattened(record: dict[str, Any]) -> dict[str, Any]:
    """Lift the fields of nested objects, such as {"translation": {"en": …}}, to the top.

    Where that would give two fields one name, a nested one is called OUTER.INNER.
    """
    flat = {}
    objects = {}
    for name, value in record.items():
        if isinstance(value, dict):
            objects[name] = value
        else:
            flat[name] = value
    if not objects:
        return flat
    uses = Counter(flat.keys())
    for nested in objects.values():
        uses.update(nested.keys())
    for outer, nested in objects.items():
        for inner, value in nested.items():
            name = inner if uses[inner] == 1 else f"{outer}.{inner}"
            flat[name] = value
    return flat
