"""Files of records: JSON Lines, or a table whose header names the fields."""

import itertools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from xlm.config.templates import Template
from xlm.data.delimited import Dialect, detect_dialect
from xlm.data.files import unpacked_name
from xlm.data.lines import read_lines
from xlm.data.tables import JSON_SUFFIXES
from xlm.errors import DataError

_MOST_TITLE_ROWS = 10

# A line number, its text, and its record or why it is none.
RecordRow = tuple[int, str, dict[str, Any] | str]


def parse_record(line: str) -> dict[str, Any] | None:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return record if isinstance(record, dict) else None


def holds_records(
    path: Path, encoding: str | None, template: Template, columns: Sequence[str]
) -> bool:
    return _is_json(path, encoding) or bool(_header(path, encoding, template, columns))


def read_records(
    path: Path, encoding: str | None, template: Template, columns: Sequence[str]
) -> Iterator[RecordRow]:
    """`columns` are a file's own names for the fields that the template needs, in its order."""
    fields = [field.name[0] for field in (*template.required, *template.targets)]
    if columns and len(columns) != len(fields):
        raise DataError(f"--columns must name one column for each of {', '.join(fields)}.")
    for number, line, record in _rows(path, encoding, template, columns):
        if isinstance(record, dict) and columns:
            lacking = [f"lacks the field {name!r}" for name in columns if name not in record]
            renamed = {field: record.get(name) for field, name in zip(fields, columns, strict=True)}
            record = lacking[0] if lacking else record | renamed
        yield number, line, record


def _rows(
    path: Path, encoding: str | None, template: Template, columns: Sequence[str]
) -> Iterator[RecordRow]:
    lines = read_lines(path, encoding)
    if _is_json(path, encoding) or not (found := _header(path, encoding, template, columns)):
        for number, line in enumerate(lines, start=1):
            if line.strip():
                record = parse_record(line)
                yield number, line, "is not a JSON object on one line" if record is None else record
        return
    dialect, first, written, names = found
    for number, cells in dialect.rows(lines):
        if number > first and cells != written:  # files that were joined repeat their header
            line, named = dialect.delimiter.join(cells), len(names)
            spills = any(map(str.strip, cells[named:]))
            record = dict(zip(names, cells, strict=False))
            yield number, line, "has more cells than the header" if spills else record


def _is_json(path: Path, encoding: str | None) -> bool:
    first = next(filter(str.strip, read_lines(path, encoding)), "")
    return unpacked_name(path).suffix.lower() in JSON_SUFFIXES or parse_record(first) is not None


def _header(
    path: Path, encoding: str | None, template: Template, columns: Sequence[str]
) -> tuple[Dialect, int, list[str], list[str]] | None:
    """The dialect, and the header's line number, cells and names."""
    dialect = detect_dialect(
        lambda: read_lines(path, encoding), unpacked_name(path).suffix.lower() == ".csv"
    )
    fields = (*template.inputs, *template.targets)
    known = columns or [name for field in fields for name in field.name]
    spellings = {name.casefold(): name for name in known}
    for number, cells in itertools.islice(
        dialect.rows(read_lines(path, encoding)), _MOST_TITLE_ROWS
    ):
        names = [spellings.get(cell.strip().casefold(), cell.strip()) for cell in cells]
        while not names[-1]:
            names.pop()
        if len({*names} & {*known}) > 1:
            if twice := [name for name in known if names.count(name) > 1]:
                raise DataError(f"{path} has two columns called {twice[0]}. Rename one.")
            return dialect, number, cells, names
        if len(names) > 1 and {*names} & {*known}:  # as pairs, it might be read the wrong way round
            needed = ", ".join(field.name[0] for field in (*template.required, *template.targets))
            raise DataError(
                f"{path} has the columns {', '.join(names)}. Name those for {needed}, in that "
                "order, with --columns."
            )
    return None
