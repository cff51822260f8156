"""Workbooks as TSV, through python-calamine, and which of their sheets hold the table.

Every cell is quoted and on one line. So the dialect is never in doubt, and a line's number is that
of its row in the first sheet.
"""

import contextlib
import csv
import datetime
import functools
import io
import re
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from xlm.data.converters.rows import one_line
from xlm.data.languages import identify, is_major
from xlm.errors import DataError, listed, require
from xlm.textfile import file_version, reading

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")

_ZIP_START = b"PK\x03\x04"
_OLD_OFFICE_START = b"\xd0\xcf\x11\xe0"  # also that of a workbook with a password
# The header stands below at most this many rows of titles.
_TOP_ROWS = 12
# A sheet of notes fits on a screen.
_MOST_ROWS_OF_NOTES = 30
_NOTES_NAME = re.compile(
    r"(?i)read.?me|notes?|info(rmation)?|about|instructions?|guidelines?|meta.?data|legend|licen[cs]e"
)
_HELD_OUT_NAME = re.compile(
    r"(?i)(?<![a-z])(dev(elopment|test)?|val(id(ation)?)?|eval(uation)?|test(ing)?|held.?out)"
    r"(set|data)?(?![a-z])"
)


def is_workbook(path: Path) -> bool:
    with reading(path), path.open("rb") as file:
        start = file.read(len(_ZIP_START))
        if start in (_ZIP_START, _OLD_OFFICE_START) and path.suffix.lower() in WORKBOOK_SUFFIXES:
            return True
        if start != _ZIP_START:
            return False
        try:
            return "xl/workbook.xml" in zipfile.ZipFile(file).namelist()
        except zipfile.BadZipFile:
            return False


def workbook_lines(path: Path) -> Iterator[str]:
    for row in _table(path, file_version(path)).rows:
        line = io.StringIO()
        if any(row):
            csv.writer(line, delimiter="\t", quoting=csv.QUOTE_ALL, lineterminator="").writerow(row)
        yield line.getvalue()


def sheet_notes(path: Path) -> list[str]:
    table = _table(path, file_version(path))
    note = f"reading the sheet(s) {listed(table.read_sheets, 6)}"
    if table.other_sheets:
        return [f"{note}, and not {listed(table.other_sheets, 6)}"]
    return [note] if len(table.read_sheets) > 1 else []


# Cells


@dataclass(frozen=True)
class _Sheet:
    name: str
    is_visible: bool
    rows: list[list[str]]  # from cell A1 on, and all of one length

    @functools.cached_property
    def filled_rows(self) -> list[list[str]]:
        return list(filter(any, self.rows))

    @functools.cached_property
    def width(self) -> int:
        """The most cells that a row has filled."""
        return max((len(row) - row.count("") for row in self.filled_rows), default=0)


def _read_sheets(path: Path) -> list[_Sheet]:
    calamine = require("python_calamine", f"reading {path}", "xlsx", DataError)
    sheets = []
    try:
        with reading(path), path.open("rb") as file:
            workbook = calamine.CalamineWorkbook.from_filelike(file)
        for described in workbook.sheets_metadata:
            if described.typ != calamine.SheetTypeEnum.WorkSheet:
                continue
            sheet = workbook.get_sheet_by_name(described.name, load_merged_cells=True)
            rows = _rows_of(sheet)
            with contextlib.suppress(calamine.MergedCellsNotSupported):  # as in .ods
                _fill_merged_cells(rows, sheet.merged_cell_ranges)
            is_visible = described.visible == calamine.SheetVisibleEnum.Visible
            sheets.append(_Sheet(described.name, is_visible, rows))
    except calamine.CalamineError as error:
        raise DataError(
            f"cannot read the workbook {path}: {error}. It may be cut short, have a password, or "
            "have a stray cell far from its table. Save the table as a new workbook."
        ) from None
    return [sheet for sheet in sheets if sheet.filled_rows]


def _rows_of(sheet: Any) -> list[list[str]]:
    rows = []
    for values in sheet.to_python(skip_empty_area=False):
        rows.append([_cell_text(value) for value in values])
    return rows


def _cell_text(value: object) -> str:
    """A formula gives the value that was stored with it, and an error such as #REF! nothing."""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, float):
        # Every number is stored as a float. A spreadsheet shows 15 digits of it, and 3.0 as 3.
        return f"{value:.15g}"
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return str(value.date())
    return one_line(str(value))


def _fill_merged_cells(rows: list[list[str]], ranges: Sequence[Any]) -> None:
    """A cell that spans rows belongs to each of them. One that spans columns is a heading."""
    for (top, column), (bottom, _) in ranges:
        if top < len(rows) and column < len(rows[top]):
            for row in rows[top + 1 : bottom + 1]:
                if any(row):
                    row[column] = rows[top][column]


# Sheets


@dataclass(frozen=True)
class _Table:
    rows: list[list[str]]
    read_sheets: list[str]
    other_sheets: list[str]


# A workbook cannot be streamed, and guessing its layout takes several looks at its first rows.
@functools.lru_cache(maxsize=1)
def _table(path: Path, version: object) -> _Table:
    sheets = _read_sheets(path)
    visible = [sheet for sheet in sheets if sheet.is_visible] or sheets
    if not visible:
        raise DataError(f"{path} is empty.")
    candidates = [sheet for sheet in visible if not _NOTES_NAME.fullmatch(sheet.name)] or visible
    largest = max(candidates, key=_likeness_to_a_table)
    parts = [sheet for sheet in candidates if not _holds_notes(sheet, largest)]
    read_sheets = [sheet.name for sheet in parts]
    other_sheets = [sheet.name for sheet in sheets if sheet.name not in read_sheets]
    rows = parts[0].rows if len(parts) == 1 else _joined(path, parts)
    return _Table(rows, read_sheets, other_sheets)


def _likeness_to_a_table(sheet: _Sheet) -> tuple[bool, int]:
    rows = len(sheet.filled_rows)
    return sheet.width > 1 or rows > _MOST_ROWS_OF_NOTES, rows


def _holds_notes(sheet: _Sheet, largest: _Sheet) -> bool:
    """Whether it is a short sheet of remarks or totals beside the table."""
    rows = len(sheet.filled_rows)
    if sheet is largest or rows > _MOST_ROWS_OF_NOTES or _shared_header([largest, sheet]):
        return False
    if sheet.width == 1 and largest.width > 1:
        return True
    # One as wide as the table may be the rest of it.
    return sheet.width != largest.width and 2 * rows < len(largest.filled_rows)


def _names(row: list[str]) -> tuple[str, ...]:
    return tuple(sorted(cell.casefold() for cell in row if cell))


def _shared_header(sheets: Sequence[_Sheet]) -> tuple[str, ...]:
    """Return the names of the fullest row that stands near the top of every sheet, if any."""
    first, *others = sheets
    shared = [_names(row) for row in first.filled_rows[:_TOP_ROWS]]
    for sheet in others:
        top_rows = {_names(row) for row in sheet.filled_rows[:_TOP_ROWS]}
        shared = [names for names in shared if names in top_rows]
    header = max(shared, key=len, default=())
    # A row of one cell above a wider table is a title.
    return header if len(header) >= min(2, first.width) else ()


def _joined(path: Path, sheets: list[_Sheet]) -> list[list[str]]:
    """Return the rows of sheets with one header, each with its columns in the first's order."""
    header = _shared_header(sheets)
    _refuse_different_tables(path, sheets, header)
    rows = list(sheets[0].rows)
    first_header = next(row for row in rows if _names(row) == header)
    for sheet in sheets[1:]:
        start = next(index for index, row in enumerate(sheet.rows) if _names(row) == header)
        columns = _matching_columns(first_header, sheet.rows[start])
        rows.append([])  # which ends a tagged sentence
        for row in sheet.rows[start + 1 :]:
            rows.append(["" if column is None else row[column] for column in columns])
    return rows


def _matching_columns(wanted: list[str], header: list[str]) -> list[int | None]:
    """Return the index in `header` of each wanted name. Equal or blank names go by their order."""
    columns_by_name: dict[str, list[int]] = {}
    for column, name in enumerate(header):
        columns_by_name.setdefault(name.casefold(), []).append(column)
    matches: list[int | None] = []
    for name in wanted:
        columns = columns_by_name.get(name.casefold())
        matches.append(columns.pop(0) if columns else None)
    return matches


def _refuse_different_tables(path: Path, sheets: list[_Sheet], header: tuple[str, ...]) -> None:
    names = [sheet.name for sheet in sheets]
    held_out = [name for name in names if _HELD_OUT_NAME.search(name)]
    languages = {_languages_in(name) for name in names}
    if held_out:
        doubt = f"{held_out[0]} seems to be held out"
        remedy = "rename them"
    elif not header:
        doubt = "they have no header in common"
        remedy = "give them one header"
    elif len(languages) > 1 and all(languages):
        doubt = "they are named for different languages"
        remedy = "rename them"
    else:
        return
    raise DataError(
        f"{path} has the sheets {listed(names, 6)}, and {doubt}. Hide those that are not to be "
        f"read, or save each as a file of its own. If they are parts of one table, {remedy}."
    )


def _languages_in(name: str) -> frozenset[str]:
    """Return the languages in a sheet's name, such as German or en-de."""
    languages = set()
    for word in re.findall(r"[^\W\d_]+", name):
        language = identify(word)
        if language and is_major(language):
            languages.add(str(language))
    return frozenset(languages)
