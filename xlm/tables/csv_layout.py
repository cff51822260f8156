"""Guessing the layout of a CSV or TSV file that holds one table: its dialect and its header.

Unlike a file of sentences, such a file always has a header, but its names may be missing.
"""

import dataclasses
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from xlm.data.files import file_type, read_lines
from xlm.data.layout import Dialect, FileLayout
from xlm.data.sniff import SAMPLE_ROWS, sniff_text
from xlm.data.sniff_table import detect_dialect
from xlm.data.tabular import QUOTED_CELL, Row, all_rows, filled_rows, filled_width
from xlm.errors import DataError
from xlm.tables.table import has_value, holds_numbers, is_number
from xlm.text.tokenizer import MASK

# A first line that tells Excel the delimiter.
_DECLARATION = re.compile(r"sep=([,;\t|]) *")
# The lines around a table that was copied from Markdown.
_FENCE = re.compile(r"```\w*")
# In a mostly blank row, a first cell with more words is a title and not a column's name.
_MOST_WORDS_IN_A_NAME = 4
# Years are numbers that often name a column.
_YEARS = range(1501, 2200)

_Rows = Sequence[list[str]]


def sniff_csv_table(path: Path, encoding: str | None, header_line: int | None = None) -> FileLayout:
    """Guess the dialect and, unless the user names its line, the header."""
    layout = sniff_text(path, encoding)
    layout = dataclasses.replace(layout, dialect=_guess_dialect(path, layout))
    line_numbers, rows = _first_rows(path, layout, header_line)
    if not any(map(any, rows)):
        raise DataError(f"{path} is empty.")

    if header_line is None:
        header_index = _find_header(rows)
    elif header_line in line_numbers:
        header_index = line_numbers.index(header_line)
    else:
        raise DataError(f"no row of {path} starts on line {header_line}. Check --header-line.")
    layout = dataclasses.replace(layout, header_line=line_numbers[header_index])
    above = rows[:header_index]
    below = list(filter(any, rows[header_index + 1 :]))
    if not below:
        raise DataError(f"{path} has a header but no rows.")

    header = rows[header_index]
    data_width = _common_width(below)
    unwritten_names = []
    # R writes a column of row numbers, with no cell for it in the header.
    if len(header) == data_width - 1 and _has_row_numbers(below):
        unwritten_names.append("")
    header = unwritten_names + header
    extras = {
        "titles": _titles(above),
        "unwritten_names": unwritten_names,
        "is_header_doubtful": bool(above or _looks_like_data(header, below)),
    }
    header = _fit_header(path, layout, header, data_width)
    return dataclasses.replace(layout, header=tuple(header), extras=extras)


def rows_below_header(path: Path, layout: FileLayout) -> Iterator[Row]:
    for number, cells in filled_rows(_table_lines(path, layout), layout.dialect):
        if number > layout.header_line:
            yield number, cells


def _table_lines(path: Path, layout: FileLayout) -> Iterator[str]:
    """Yield the lines. `sep=` and Markdown's fences are blanked, so that line numbers stay."""
    for line in read_lines(path, layout):
        if _DECLARATION.fullmatch(line) or _FENCE.fullmatch(line):
            yield ""
        else:
            yield line


def _first_rows(
    path: Path, layout: FileLayout, header_line: int | None
) -> tuple[list[int], list[list[str]]]:
    """Return the line numbers and the stripped cells of the first rows, without blank lines."""
    line_numbers = []
    rows = []
    for number, cells in all_rows(_table_lines(path, layout), layout.dialect):
        # Delimiters alone are a row, since they may be a header without names.
        is_blank_line = len(cells) == 1 and not cells[0].strip()
        if is_blank_line and number != header_line:
            continue
        line_numbers.append(number)
        rows.append(list(map(str.strip, cells)))
        if len(rows) == SAMPLE_ROWS + (header_line or 0):
            break
    return line_numbers, rows


# The dialect


def _guess_dialect(path: Path, layout: FileLayout) -> Dialect:
    """Adjust the common guess, since a table may be very ragged and may quote only its header."""
    is_csv = file_type(path) == ".csv"
    dialect = detect_dialect(lambda: read_lines(path, layout), is_csv)
    filled_lines = filter(str.strip, read_lines(path, layout))
    lines = list(itertools.islice(filled_lines, SAMPLE_ROWS)) or [""]
    delimiter = _guess_delimiter(lines, dialect.delimiter, is_csv)

    # The csv module can only parse quotes around a delimiter of one character.
    if len(delimiter) > 1:
        return Dialect(delimiter, quoted=False)
    fully_quoted_row = re.compile(f"{QUOTED_CELL}(?:{re.escape(delimiter)}{QUOTED_CELL})+")
    is_quoted = is_csv or dialect.quoted or any(map(fully_quoted_row.fullmatch, lines))
    return Dialect(delimiter, quoted=is_quoted)


def _guess_delimiter(lines: Sequence[str], detected: str, is_csv: bool) -> str:
    declaration = _DECLARATION.fullmatch(lines[0])
    if declaration:
        return declaration[1]

    def lines_with(mark: str) -> int:
        return sum(1 for line in lines if mark in line)

    delimiter = detected
    if is_csv and not lines_with(detected):
        delimiter = max(",", ";", key=lines_with)
    # One name above "1,5" and "2,25" is one column with decimal commas.
    if delimiter == "," and "," not in lines[0] and all(map(is_number, map(str.strip, lines[1:]))):
        return ";"
    return delimiter


# Which row is the header


def _find_header(rows: _Rows) -> int:
    """Return the index of the first row that is no title."""
    table_width, _ = Counter(map(len, rows)).most_common(1)[0]
    if table_width == 1:
        return 0
    widest_filled = max(map(filled_width, rows))
    for index in range(len(rows) - 1):
        if _is_header(rows[index], rows[index + 1 :], table_width, widest_filled):
            return index
    has_text = list(map(any, rows))
    return has_text.index(True)


def _is_header(cells: list[str], below: _Rows, table_width: int, widest_filled: int) -> bool:
    """Tell a header from a title. Spreadsheets pad titles to full width, so the next row helps."""
    if MASK in cells:
        return True
    next_row = below[0]
    next_is_data = _looks_like_data(next_row, below[1:])

    filled_cells = len(cells) - cells.count("")
    if filled_cells > widest_filled / 2:
        # A title with a comma in it also fills several cells, but it is short and names follow.
        is_title = len(cells) < table_width and next_is_data is False
        return not is_title

    # A mostly blank row is either a title, or a header in which most names are missing.
    is_too_short = len(cells) < max(2, table_width - 1)
    if is_too_short or len(cells[0].split()) > _MOST_WORDS_IN_A_NAME:
        return False
    if next_is_data is not None:
        return next_is_data
    # No column has numbers to go by. A title has only a first cell.
    if any(cells[1:]):
        return True
    return any(cells) and any(next_row[1:]) and _has_data_gaps(next_row[:widest_filled], below[1:])


def _has_data_gaps(cells: list[str], below: _Rows) -> bool:
    """Whether a row has blanks as data does. A blank above a full column is a missing name."""
    for index, cell in enumerate(cells):
        if cell:
            continue
        # A single row does not show that a column is always filled.
        if len(below) < 2:
            return True
        column = _column(below, index)
        if len(column) < len(below) or "" in column:
            return True
    return False


def _looks_like_data(cells: list[str], below: _Rows) -> bool | None:
    """Whether a row matches those below it in the numeric columns; None if there is no evidence."""
    if MASK in cells or _numbers_the_columns(cells):
        return False
    matches = 0
    mismatches = 0
    for index, cell in enumerate(cells):
        column = _column(below or [cells], index)
        if not has_value(cell) or not holds_numbers(column):
            continue
        # "2020" above other kinds of numbers is the column's name.
        is_year_as_name = _is_year(cell) and not any(map(_is_year, column))
        if is_number(cell) and not is_year_as_name:
            matches += 1
        else:
            mismatches += 1
    if matches + mismatches == 0:
        return None
    return matches > mismatches


def _numbers_the_columns(cells: list[str]) -> bool:
    """Whether the row's small numbers are 1, 2, 3 and so on, as in a header of rounds or days."""
    numbers = [int(cell) for cell in cells if cell.isdecimal() and len(cell) <= 2]
    return len(numbers) >= 3 and numbers == list(range(1, len(numbers) + 1))


def _is_year(cell: str) -> bool:
    return cell.isdecimal() and len(cell) == 4 and int(cell) in _YEARS


def _column(rows: _Rows, index: int) -> list[str]:
    return [row[index] for row in rows if index < len(row)]


# What stands above the header, and how wide it is


def _titles(rows: _Rows) -> list[str]:
    titles = []
    for cells in rows:
        if any(cells):
            titles.append(" ".join(filter(None, cells)))
    return titles


def _common_width(rows: _Rows) -> int:
    """Return the greatest width that many rows have. A rare long row must not add a column."""
    row_counts = Counter(map(filled_width, rows))
    many = max(row_counts.values()) / 2
    return max(width for width, count in row_counts.items() if count > many)


def _has_row_numbers(rows: _Rows) -> bool:
    return all(row[0] == str(number) for number, row in enumerate(rows, start=1))


def _fit_header(path: Path, layout: FileLayout, header: list[str], data_width: int) -> list[str]:
    """Add blank names for data that has none, or drop blank names that have no data."""
    width = max(filled_width(header), data_width)
    if width >= len(header):
        return header + [""] * (width - len(header))
    # The last blanks are padding or sparse columns, and only the whole file tells which.
    for _, cells in rows_below_header(path, layout):
        width = max(width, filled_width(cells))
    return header[:width]
