"""A CSV or TSV file as one table: reading it, and writing new names into its header."""

import codecs
import csv
import io
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from xlm.data.file_names import suffix_language
from xlm.data.files import read_chunks, unpacked_name
from xlm.data.layout import Dialect, FileLayout
from xlm.data.tabular import QUOTED_CELL, Row, all_rows
from xlm.errors import warn
from xlm.tables.csv_layout import rows_below_header, sniff_csv_table
from xlm.tables.table import OVERFULL_ROWS, Table, is_overfull
from xlm.textfile import open_bytes

BYTE_ORDER_MARK = "\ufeff"

# The start of a cell that a spreadsheet would run as a formula. A program in another country may
# split the line at another delimiter, so a cell can start after any of them.
_FORMULA_START = re.compile(r"""(^|[,;\t|])(?=[\s"]*[-=+@＝＋－＠])""")
# So that a note fits on about one line.
_SHOWN_CHARACTERS = 80


class CsvTable:
    """A CSV or TSV file with its header and context, as its layout says. Rows are streamed."""

    def __init__(self, path: Path, layout: FileLayout) -> None:
        self.path = path
        self._layout = layout
        self.header = list(layout.header)
        self.titles: list[str] = layout.extras["titles"]
        self.context = " - ".join([file_context(path), *self.titles])
        self.notes = []
        if layout.extras["is_header_doubtful"]:
            shown = " | ".join(self.header)[:_SHOWN_CHARACTERS]
            self.notes.append(f"line {layout.header_line} is taken as the header: {shown!r}")

    def rows(self) -> Iterator[Row]:
        return rows_below_header(self.path, self._layout)

    def read(self) -> Table:
        """Return the whole table, and warn of the rows that are left out."""
        rows = []
        overfull_lines = []
        for number, cells in self.rows():
            if is_overfull(cells, self.header):
                overfull_lines.append(number)
            else:
                rows.append(cells)
        if overfull_lines:
            warn(
                f"{OVERFULL_ROWS} are not read: {len(overfull_lines):,}, the first on line "
                f"{overfull_lines[0]} of {self.path.name}"
            )
        return Table.of(self.context, self.header, rows)

    @property
    def is_plain_utf8(self) -> bool:
        """Whether the file is UTF-8 without a byte-order mark."""
        if self._layout.converter:
            return False
        with open_bytes(self.path) as file:
            has_mark = file.read(len(codecs.BOM_UTF8)) == codecs.BOM_UTF8
        return self._layout.encoding == "utf-8" and not has_mark

    def renamed(self, names: Mapping[int, str]) -> str:
        """Return the file's text with new `names` by column index, and nothing else changed."""
        layout = self._layout
        lines = self._text().removeprefix(BYTE_ORDER_MARK).split(layout.newline)
        start = layout.header_line - 1
        stop = start + _lines_in_first_row(lines[start:], layout.dialect)
        old_header = layout.newline.join(lines[start:stop])

        # The other cells are not parsed and written anew, which would change their quotes.
        cells = list(layout.extras["unwritten_names"])
        cells += _cells_as_written(old_header.removesuffix("\r"), layout.dialect)
        cells += [""] * (len(self.header) - len(cells))
        for index, name in names.items():
            cells[index] = _format_cell(name, layout.dialect)

        new_header = layout.dialect.delimiter.join(cells)
        if old_header.endswith("\r"):
            new_header += "\r"
        lines[start:stop] = [new_header]
        return layout.newline.join(lines)

    def _text(self) -> str:
        """Return the text as it is written. That of a workbook is TSV."""
        if self._layout.converter:
            return "".join(read_chunks(self.path, self._layout))
        with open_bytes(self.path) as file:
            return file.read().decode(self._layout.encoding)


def open_csv_table(path: Path, encoding: str | None, header_line: int | None = None) -> CsvTable:
    return CsvTable(path, sniff_csv_table(path, encoding, header_line))


def file_context(path: Path) -> str:
    """Derive a context from a file name: world_cities.en.csv.gz gives "world cities"."""
    name = unpacked_name(path).stem
    if suffix_language(Path(name).suffix.removeprefix(".")):
        name = Path(name).stem
    # A file's name may hold bytes that are no text.
    return name.encode(errors="ignore").decode().replace("_", " ")


def _lines_in_first_row(lines: list[str], dialect: Dialect) -> int:
    """Count the lines that the first row takes, since a quoted cell may have line breaks."""
    rows = all_rows((line.removesuffix("\r") for line in lines), dialect)
    next(rows)
    second_row_line, _ = next(rows)
    return second_row_line - 1


def _cells_as_written(row: str, dialect: Dialect) -> list[str]:
    """Split a row into its cells, each with its own quotes and spaces."""
    if not dialect.quoted:
        return row.split(dialect.delimiter)
    cell_and_delimiter = f"( *{QUOTED_CELL} *|.*?){re.escape(dialect.delimiter)}"
    return re.findall(cell_and_delimiter, row + dialect.delimiter, re.DOTALL)


def _format_cell(text: str, dialect: Dialect) -> str:
    """Return what to write so that `text` is one cell, and is text to a spreadsheet."""
    if not dialect.quoted:
        # Such a file has no way to escape a delimiter or a quote.
        return _without_formula(text.replace(dialect.delimiter, " ").replace('"', "'").strip())
    row = io.StringIO()
    csv.writer(row, delimiter=dialect.delimiter).writerow([_without_formula(text)])
    return row.getvalue().removesuffix(csv.excel.lineterminator)


def _without_formula(text: str) -> str:
    """Put an apostrophe before whatever a spreadsheet would run. Quoting does not prevent that."""
    return _FORMULA_START.sub(r"\1'", text)
