"""Files of sheets: JSON Lines with one a line, or a CSV or TSV file that is one."""

import itertools
import re
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

from xlm.data.files import unpacked_name
from xlm.data.findings import Findings
from xlm.data.lines import read_chunks, read_lines
from xlm.data.record_files import parse_record
from xlm.data.sheets import SPILLING, Sheet, chosen_columns, sheet_of, spills
from xlm.data.spreadsheet import Spreadsheet
from xlm.data.tables import JSON_SUFFIXES, TABLE_SUFFIXES
from xlm.errors import DataError, XLMWarning

LONGEST_TABLE = 50_000_000  # characters in a line of JSON
PART_ROWS = 100

# A line number, and a part with its place among its sheet's; or else why there is none.
PartRow = tuple[int, tuple[Sheet, int] | str]


def _start_of(path: Path, encoding: str | None) -> str:
    return next(read_chunks(path, encoding), "").lstrip()


def has_json_sheets(path: Path, encoding: str | None) -> bool:
    first, is_whole, _ = _start_of(path, encoding).partition("\n")
    if is_whole:
        return {"header", "rows"} <= {*(parse_record(first) or ())}
    return bool(re.search(r'"rows"\s*:\s*\[\s*\[', first))


def is_json(path: Path, encoding: str | None) -> bool:
    is_named = unpacked_name(path).suffix.lower() in JSON_SUFFIXES
    return is_named or bool(re.match(r'\{\s*"', _start_of(path, encoding)))


def holds_sheets(path: Path, encoding: str | None) -> bool:
    """For a model that reads them, beside which other tasks may read plain text."""
    if is_json(path, encoding):
        return bool(re.search(r'"(header|rows)"\s*:', _start_of(path, encoding)))
    return unpacked_name(path).suffix.lower() in TABLE_SUFFIXES


def read_parts(
    path: Path, encoding: str | None, columns: Sequence[str], file: int, findings: Findings
) -> Iterator[PartRow]:
    """A long sheet comes in parts, so that it is never held whole and is trained on more often."""
    if not is_json(path, encoding):
        yield from _spreadsheet_parts(Spreadsheet(path, encoding), columns, file, findings)
        return
    for number, line in enumerate(read_lines(path, encoding, LONGEST_TABLE), start=1):
        if not line.strip():
            continue
        try:
            sheet, spilling = _parse(line)
            sheet = sheet.columns(chosen_columns(sheet.header, columns)) if columns else sheet
        except DataError as fault:
            findings.drop_row(str(fault), file, number, line)
            yield number, str(fault)
            continue
        if spilling:
            findings.drop_row(SPILLING, file, number, line)
            findings.drop(SPILLING, spilling - 1)
        for start in range(0, len(sheet.rows), PART_ROWS):
            part = Sheet(sheet.context, sheet.header, sheet.rows[start : start + PART_ROWS])
            yield number, (part, start // PART_ROWS)


def _parse(line: str) -> tuple[Sheet, int]:
    if (record := parse_record(line)) is None:
        raise DataError("the table is not a JSON object on one line")
    return sheet_of(record)


def _spreadsheet_parts(
    spreadsheet: Spreadsheet, columns: Sequence[str], file: int, findings: Findings
) -> Iterator[PartRow]:
    header = spreadsheet.header
    findings.notes += [(file, note) for note in spreadsheet.notes]
    try:
        places = chosen_columns(header, columns)
    except DataError as fault:
        raise DataError(f"{spreadsheet.path}: {fault}. It has {', '.join(header)[:200]}.") from None
    rows, counter = spreadsheet.rows(), itertools.count()
    while some := list(itertools.islice(rows, PART_ROWS)):
        for number, cells in (row for row in some if spills(row[1], header)):
            findings.drop_row(SPILLING, file, number, " | ".join(cells))
        part = Sheet.of(spreadsheet.context, header, (c for _, c in some if not spills(c, header)))
        yield some[0][0], (part.columns(places) if places else part, next(counter))


def given_sheet(table: object) -> Sheet:
    """A caller's: a dict, a line of JSON, or a `Spreadsheet`."""
    where = ""
    if isinstance(table, Spreadsheet):
        rows = list(table.rows())
        lines = [number for number, cells in rows if spills(cells, table.header)]
        fitting = (cells for _, cells in rows if not spills(cells, table.header))
        sheet, spilling = Sheet.of(table.context, table.header, fitting), len(lines)
        where = f", the first on line {lines[0]} of {table.path.name}" if lines else ""
    else:
        try:
            sheet, spilling = _parse(table) if isinstance(table, str) else sheet_of(table)
        except DataError as fault:
            example = '{"header": ["City", "People"], "rows": [["Oslo", "717,710"]]}'
            raise DataError(f"{fault}. Write it as {example}") from None
    if spilling:
        warnings.warn(f"{SPILLING} are not read: {spilling:,}{where}", XLMWarning, stacklevel=1)
    return sheet


def sheet_in_file(path: Path, encoding: str | None, header_line: int | None) -> Sheet:
    """For a caller in Python, who sees warnings but no log."""
    if is_json(path, encoding):
        raise DataError(f"{path} is JSON, not CSV or TSV. Pass its tables as dicts.")
    spreadsheet = Spreadsheet(path, encoding, header_line)
    for note in spreadsheet.notes if header_line is None else ():
        warnings.warn(f"{path}: {note}; header_line picks another", XLMWarning, stacklevel=1)
    return given_sheet(spreadsheet)
