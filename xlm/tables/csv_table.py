"""A CSV or TSV file as one table: finding its header, and writing new names into it."""

import codecs
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from xlm.data.file_names import suffix_language
from xlm.data.files import read_lines, unpacked_name
from xlm.data.tabular import QUOTED_CELL, Dialect, Row, detect_dialect, filled_width
from xlm.errors import DataError
from xlm.tables.table import has_value, holds_numbers, is_number
from xlm.text.tokenizer import MASK
from xlm.textfile import open_bytes, text_form

_SAMPLE = 200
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


def _dialect_of(path: Path, encoding: str | None) -> Dialect:
    """Detect the CSV dialect. A table may be very ragged, and may quote only its header."""
    is_csv = unpacked_name(path).suffix.lower() == ".csv"
    found = detect_dialect(lambda: read_lines(path, encoding), is_csv)
    lines = list(itertools.islice(filter(str.strip, read_lines(path, encoding)), _SAMPLE))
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


class CsvTable:
    """A CSV or TSV file with its detected dialect, header and context. Rows are streamed."""

    def __init__(self, path: Path, encoding: str | None, header_line: int | None = None) -> None:
        self.path, self._encoding, self._dialect = path, encoding, _dialect_of(path, encoding)
        found = self._dialect.all_rows(self._lines())
        # Delimiters alone are a row, since they may be a header without names.
        found = (row for row in found if row[1][1:] or row[1][0].strip() or row[0] == header_line)
        sample = list(itertools.islice(found, _SAMPLE + (header_line or 0)))
        lines, rows = [n for n, _ in sample], [[c.strip() for c in cells] for _, cells in sample]
        if not any(map(any, rows)):
            raise DataError(f"{path} is empty.")
        if header_line is not None and header_line not in lines:
            raise DataError(f"no row of {path} starts on line {header_line}. Check --header-line.")
        start = lines.index(header_line) if header_line else find_header(rows)
        if not (below := list(filter(any, rows[start + 1 :]))):
            raise DataError(f"{path} has a header but no rows.")
        self._line, header = lines[start], rows[start]

        widths = Counter(map(filled_width, below))
        usual = max(width for width, n in widths.items() if 2 * n > max(widths.values()))
        # R leaves its row numbers unnamed.
        counts_rows = all(row[0] == str(n) for n, row in enumerate(below, start=1))
        self._unwritten = [""] * (len(header) == usual - 1 and counts_rows)
        header = [*self._unwritten, *header]
        if (used := max(filled_width(header), usual)) < len(header):  # padding, or sparse columns
            used = max(used, min(len(header), max(filled_width(row) for _, row in self.rows())))
        self.header = [*header, *[""] * used][:used]

        above = [" ".join(filter(None, cells)) for cells in rows[:start]]
        self.titles = list(filter(None, above))
        self.context = " - ".join([file_context(path), *self.titles])
        is_doubtful = above or looks_like_data(header, below)
        shown = " | ".join(self.header)[:80]
        self.notes = [f"line {self._line} is taken as the header: {shown!r}"] * bool(is_doubtful)

    def _lines(self) -> Iterator[str]:
        """Yield the lines, with `sep=` and Markdown fences blanked so that line numbers stay."""
        for line in read_lines(self.path, self._encoding):
            yield "" if _DECLARATION.fullmatch(line) or _FENCE.fullmatch(line) else line

    def rows(self) -> Iterator[Row]:
        return (row for row in self._dialect.rows(self._lines()) if row[0] > self._line)

    @property
    def is_marked(self) -> bool:
        """Whether the file has a byte-order mark, or is not UTF-8."""
        with open_bytes(self.path) as file:
            has_mark = file.read(3) == codecs.BOM_UTF8
        return has_mark or text_form(self.path, self._encoding).encoding != "utf-8"

    def renamed(self, names: Mapping[int, str]) -> str:
        """Return the file's text with new `names` by column index, and nothing else changed."""
        form, delimiter = text_form(self.path, self._encoding), self._dialect.delimiter
        with open_bytes(self.path) as file:
            lines = file.read().decode(form.encoding).removeprefix("\ufeff").split(form.newline)
        first = self._line - 1
        rows = self._dialect.all_rows(line.removesuffix("\r") for line in lines[first:])
        end = first + next(itertools.islice(rows, 1, None))[0] - 1
        written = form.newline.join(lines[first:end])
        cells = [*self._unwritten, *self._as_written(written.removesuffix("\r"))]
        cells += [""] * (len(self.header) - len(cells))
        for index, name in names.items():
            cells[index] = self._cell(name)
        lines[first:end] = [delimiter.join(cells) + "\r" * written.endswith("\r")]
        return form.newline.join(lines)

    def _as_written(self, row: str) -> list[str]:
        delimiter = re.escape(self._dialect.delimiter)
        quoted = f" *{QUOTED_CELL} *|" * self._dialect.quoted
        return re.findall(f"({quoted}.*?){delimiter}", row + self._dialect.delimiter, re.DOTALL)

    def _cell(self, name: str) -> str:
        delimiter = self._dialect.delimiter
        if not self._dialect.quoted:
            name = name.replace(delimiter, " ").replace('"', "'").strip()
        name = _FORMULA.sub(r"\1'", name)
        return '"' + name.replace('"', '""') + '"' if delimiter in name or '"' in name else name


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
