"""A CSV or TSV file as one table: finding its header, and writing new names into it."""

import codecs
import csv
import dataclasses
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from xlm.data.file_names import suffix_language
from xlm.data.files import file_type, read_lines, unpacked_name
from xlm.data.layout import Dialect, FileLayout
from xlm.data.sniff import SAMPLE_ROWS, sniff_text
from xlm.data.sniff_table import detect_dialect
from xlm.data.tabular import QUOTED_CELL, Row, all_rows, filled_rows, filled_width
from xlm.errors import DataError
from xlm.tables.table import has_value, holds_numbers, is_number
from xlm.text.tokenizer import MASK
from xlm.textfile import open_bytes

_DECLARATION = re.compile(r"sep=([,;\t|]) *")  # a first line that tells Excel the delimiter
_FENCE = re.compile(r"```\w*")  # around a table that was copied from Markdown
# Another program may split the line at another delimiter, so a cell can start after any.
_FORMULA = re.compile(r"""(^|[,;\t|])(?=[\s"]*[-=+@＝＋－＠])""")
_LONGEST_NAME = 4  # words; a longer lone cell is a title


def file_context(path: Path) -> str:
    """Derive a context from a file name: world_cities.en.csv.gz gives "world cities"."""
    name = Path(unpacked_name(path).stem)
    stem = name.stem if suffix_language(name.suffix[1:]) else name.name
    return stem.encode(errors="ignore").decode().replace("_", " ")


def _dialect_of(path: Path, layout: FileLayout) -> Dialect:
    """Detect the CSV dialect. A table may be very ragged, and may quote only its header."""
    is_csv = file_type(path) == ".csv"
    found = detect_dialect(lambda: read_lines(path, layout), is_csv)
    lines = list(itertools.islice(filter(str.strip, read_lines(path, layout)), SAMPLE_ROWS))
    delimiter, (first, *others) = found.delimiter, lines or [""]
    if is_csv and not any(delimiter in line for line in lines):
        delimiter = max(",;", key=lambda mark: sum(mark in line for line in lines))
    if declared := _DECLARATION.fullmatch(first):
        delimiter = declared[1]
    elif delimiter == "," and "," not in first and all(is_number(n.strip()) for n in others):
        delimiter = ";"  # one column, with decimal commas
    all_quoted = re.compile(f"{QUOTED_CELL}(?:{re.escape(delimiter)}{QUOTED_CELL})+")
    quoted = is_csv or found.quoted or any(map(all_quoted.fullmatch, lines))
    return Dialect(delimiter, quoted and len(delimiter) == 1)


def _lines(path: Path, layout: FileLayout) -> Iterator[str]:
    """Yield the lines, with `sep=` and Markdown fences blanked so that line numbers stay."""
    for line in read_lines(path, layout):
        yield "" if _DECLARATION.fullmatch(line) or _FENCE.fullmatch(line) else line


def _rows_below_header(path: Path, layout: FileLayout) -> Iterator[Row]:
    for number, cells in filled_rows(_lines(path, layout), layout.dialect):
        if number > layout.header_line:
            yield number, cells


def sniff_csv_table(path: Path, encoding: str | None, header_line: int | None = None) -> FileLayout:
    """Guess the dialect and, unless the user names its line, the header."""
    layout = sniff_text(path, encoding)
    layout = dataclasses.replace(layout, dialect=_dialect_of(path, layout))
    found = all_rows(_lines(path, layout), layout.dialect)
    # Delimiters alone are a row, since they may be a header without names.
    found = (row for row in found if row[1][1:] or row[1][0].strip() or row[0] == header_line)
    sample = list(itertools.islice(found, SAMPLE_ROWS + (header_line or 0)))
    lines = [number for number, _ in sample]
    rows = [[cell.strip() for cell in cells] for _, cells in sample]
    if not any(map(any, rows)):
        raise DataError(f"{path} is empty.")
    if header_line is not None and header_line not in lines:
        raise DataError(f"no row of {path} starts on line {header_line}. Check --header-line.")
    start = lines.index(header_line) if header_line else find_header(rows)
    below = list(filter(any, rows[start + 1 :]))
    if not below:
        raise DataError(f"{path} has a header but no rows.")
    layout = dataclasses.replace(layout, header_line=lines[start])
    header = rows[start]

    widths = Counter(map(filled_width, below))
    usual = max(width for width, n in widths.items() if 2 * n > max(widths.values()))
    # R leaves its row numbers unnamed.
    counts_rows = all(row[0] == str(n) for n, row in enumerate(below, start=1))
    unwritten_names = [""] if len(header) == usual - 1 and counts_rows else []
    header = [*unwritten_names, *header]
    used = max(filled_width(header), usual)
    if used < len(header):  # padding, or sparse columns
        widest = max(filled_width(row) for _, row in _rows_below_header(path, layout))
        used = max(used, min(len(header), widest))

    above = [" ".join(filter(None, cells)) for cells in rows[:start]]
    extras = {
        "titles": list(filter(None, above)),
        "unwritten_names": unwritten_names,
        "is_header_doubtful": bool(above or looks_like_data(header, below)),
    }
    return dataclasses.replace(layout, header=tuple([*header, *[""] * used][:used]), extras=extras)


def open_csv_table(path: Path, encoding: str | None, header_line: int | None = None) -> "CsvTable":
    return CsvTable(path, sniff_csv_table(path, encoding, header_line))


class CsvTable:
    """A CSV or TSV file with its header and context, as its layout says. Rows are streamed."""

    def __init__(self, path: Path, layout: FileLayout) -> None:
        self.path = path
        self._layout = layout
        self._dialect = layout.dialect
        self.header = list(layout.header)
        self.titles: list[str] = layout.extras["titles"]
        self.context = " - ".join([file_context(path), *self.titles])
        self.notes = []
        if layout.extras["is_header_doubtful"]:
            shown = " | ".join(self.header)[:80]
            self.notes.append(f"line {layout.header_line} is taken as the header: {shown!r}")

    def rows(self) -> Iterator[Row]:
        return _rows_below_header(self.path, self._layout)

    @property
    def is_marked(self) -> bool:
        """Whether the file has a byte-order mark, or is not UTF-8."""
        with open_bytes(self.path) as file:
            has_mark = file.read(3) == codecs.BOM_UTF8
        return has_mark or self._layout.encoding != "utf-8"

    def renamed(self, names: Mapping[int, str]) -> str:
        """Return the file's text with new `names` by column index, and nothing else changed."""
        layout = self._layout
        delimiter = self._dialect.delimiter
        with open_bytes(self.path) as file:
            lines = file.read().decode(layout.encoding).removeprefix("\ufeff").split(layout.newline)
        first = layout.header_line - 1
        rows = all_rows((line.removesuffix("\r") for line in lines[first:]), self._dialect)
        end = first + next(itertools.islice(rows, 1, None))[0] - 1
        written = layout.newline.join(lines[first:end])
        cells = [*layout.extras["unwritten_names"], *self._as_written(written.removesuffix("\r"))]
        cells += [""] * (len(self.header) - len(cells))
        for index, name in names.items():
            cells[index] = self._cell(name)
        lines[first:end] = [delimiter.join(cells) + "\r" * written.endswith("\r")]
        return layout.newline.join(lines)

    def _as_written(self, row: str) -> list[str]:
        delimiter = re.escape(self._dialect.delimiter)
        quoted = f" *{QUOTED_CELL} *|" * self._dialect.quoted
        return re.findall(f"({quoted}.*?){delimiter}", row + self._dialect.delimiter, re.DOTALL)

    def _cell(self, name: str) -> str:
        delimiter = self._dialect.delimiter
        if not self._dialect.quoted:
            name = name.replace(delimiter, " ").replace('"', "'").strip()
        name = _FORMULA.sub(r"\1'", name)
        if not self._dialect.quoted or not name:
            return name
        cell = io.StringIO()
        csv.writer(cell, delimiter=delimiter).writerow([name])
        return cell.getvalue().removesuffix("\r\n")


def find_header(rows: Sequence[list[str]]) -> int:
    """Return the header's index. Spreadsheets pad titles to full width, so the next row decides."""
    width, filled = Counter(map(len, rows)).most_common(1)[0][0], max(map(filled_width, rows))
    for index, (cells, following) in enumerate(itertools.pairwise(rows)):
        if MASK in cells or width == 1:
            return index
        is_data, is_short = looks_like_data(following, rows[index + 2 :]), len(cells) < width
        if 2 * sum(map(bool, cells)) > filled:
            is_header = not (is_short and is_data is False)
        elif len(cells) < max(2, width - 1) or len(cells[0].split()) > _LONGEST_NAME:
            is_header = False
        elif is_data is None:
            is_gappy = any(following[1:]) and _has_usual_gaps(following[:filled], rows[index + 2 :])
            is_header = any(cells[1:]) or (any(cells) and is_gappy)
        else:
            is_header = is_data
        if is_header:
            return index
    return next(index for index, cells in enumerate(rows) if any(cells))


def _has_usual_gaps(cells: list[str], below: Sequence[list[str]]) -> bool:
    """Whether a row's blanks look like data's. A blank above a full column is a missing name."""
    gaps = [index for index, cell in enumerate(cells) if not cell]
    is_full = (all(any(row[index : index + 1]) for row in below) for index in gaps)
    return bool(gaps) and (len(below) < 2 or not all(is_full))


def looks_like_data(cells: list[str], below: Sequence[list[str]]) -> bool | None:
    """Whether a row matches those below it in the numeric columns; None if there is no evidence."""
    counts = [int(cell) for cell in cells if cell.isdecimal() and len(cell) < 3]
    if MASK in cells or (len(counts) > 2 and counts == list(range(1, len(counts) + 1))):
        return False
    signs = []
    for index, cell in enumerate(cells):
        column = [row[index] for row in below or [cells] if index < len(row)]
        if has_value(cell) and holds_numbers(column):
            signs.append(is_number(cell) and (not _is_year(cell) or any(map(_is_year, column))))
    return 2 * sum(signs) > len(signs) if signs else None


def _is_year(cell: str) -> bool:
    return cell.isdecimal() and len(cell) == 4 and 1500 < int(cell) < 2200
