"""Files of records: JSON Lines, or a table whose header has the names of a template's fields."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from xlm.data.files import file_type, read_lines
from xlm.data.header import MOST_TITLE_ROWS
from xlm.data.layout import Dialect, FileLayout
from xlm.data.sniff import head_lines, is_json, sniff_text
from xlm.data.sniff_table import Lines, detect_dialect
from xlm.data.table_sample import Kind, Sample
from xlm.data.tabular import filled_rows, filled_width, parse_record
from xlm.errors import DataError
from xlm.prompted.records import RecordError
from xlm.prompted.templates import Template

# Enough records to tell a field of sentences from one of names or ids.
_SAMPLED_RECORDS = 200


class RecordRow(NamedTuple):
    line: int
    text: str  # as the file has it, for messages
    record: dict[str, Any] | RecordError  # an error is passed on, so that reading can go on


# Reading


def read_records(
    path: Path, layout: FileLayout, template: Template, columns: Sequence[str]
) -> Iterator[RecordRow]:
    """Yield a file's records. `columns` are its own names for `template.required_names`."""
    names = template.required_names
    if columns and len(columns) != len(names):
        raise DataError(f"--columns must name one column for each of {', '.join(names)}.")
    for line, text, record in _read_rows(path, layout):
        if columns and isinstance(record, dict):
            record = _renamed(record, columns, names)
        yield RecordRow(line, text, record)


def _renamed(
    record: dict[str, Any], columns: Sequence[str], names: Sequence[str]
) -> dict[str, Any] | RecordError:
    renamed = dict(record)
    for column, name in zip(columns, names, strict=True):
        if column not in record:
            return RecordError(f"lacks the field {column!r}")
        renamed[name] = record[column]
    return renamed


def _read_rows(path: Path, layout: FileLayout) -> Iterator[RecordRow]:
    if layout.is_json:
        return _read_json_rows(path, layout)
    return _read_table_rows(path, layout)


def _read_json_rows(path: Path, layout: FileLayout) -> Iterator[RecordRow]:
    for number, line in enumerate(read_lines(path, layout), start=1):
        if not line.strip():
            continue
        record = parse_record(line)
        if record is None:
            yield RecordRow(number, line, RecordError("is not a JSON object on one line"))
        else:
            yield RecordRow(number, line, record)


def _read_table_rows(path: Path, layout: FileLayout) -> Iterator[RecordRow]:
    header = list(layout.header)
    for number, cells in filled_rows(read_lines(path, layout), layout.dialect):
        # Files that were concatenated repeat their header.
        if number <= layout.header_line or cells == header:
            continue
        text = layout.dialect.delimiter.join(cells)
        if filled_width(cells) > len(layout.fields):
            yield RecordRow(number, text, RecordError("has more cells than the header"))
        else:
            yield RecordRow(number, text, dict(zip(layout.fields, cells, strict=False)))


# Guessing


class _Header(NamedTuple):
    dialect: Dialect
    line: int
    cells: list[str]  # as the file has them
    names: list[str]  # as the template or --columns spells them


def holds_records(
    path: Path, encoding: str | None, template: Template, columns: Sequence[str]
) -> bool:
    if is_json(path, encoding):
        return True
    return _find_header(path, partial(head_lines, path, encoding), template, columns) is not None


def sniff_records(
    path: Path, encoding: str | None, template: Template, columns: Sequence[str]
) -> FileLayout:
    layout = sniff_text(path, encoding)
    header = None
    if not is_json(path, encoding):
        header = _find_header(path, partial(read_lines, path, layout), template, columns)
    if header is None:
        layout = dataclasses.replace(layout, is_json=True)
    else:
        layout = dataclasses.replace(
            layout,
            dialect=header.dialect,
            header_line=header.line,
            header=tuple(header.cells),
            fields=tuple(header.names),
        )
    if not columns:
        _check_aliases(path, layout, template)
    return layout


def _find_header(
    path: Path, read: Lines, template: Template, columns: Sequence[str]
) -> _Header | None:
    """Return the first row that has two of the names that are wanted, in any case."""
    dialect = detect_dialect(read, file_type(path) == ".csv")
    wanted_names = columns or template.all_names
    spellings = {name.casefold(): name for name in wanted_names}
    for number, cells in itertools.islice(filled_rows(read(), dialect), MOST_TITLE_ROWS):
        names = []
        for cell in cells[: filled_width(cells)]:
            name = cell.strip()
            names.append(spellings.get(name.casefold(), name))

        matches = set(names).intersection(wanted_names)
        if len(matches) > 1:
            for name in wanted_names:
                if names.count(name) > 1:
                    raise DataError(f"{path} has two columns called {name}. Rename one.")
            return _Header(dialect, number, cells, names)
        # The file could still be read as pairs, but perhaps the wrong way round.
        if matches and len(names) > 1:
            raise DataError(
                f"{path} has the columns {', '.join(names)}. Name those for "
                f"{', '.join(template.required_names)}, in that order, with --columns."
            )
    return None


def _check_aliases(path: Path, layout: FileLayout, template: Template) -> None:
    """Ask if an input would be read from an alias without sentences, while other text is unread.

    For example, `source` is an alias of a summary's `document`, but it may name the publisher.
    """
    records = []
    keys: set[str] = set()
    for row in itertools.islice(_read_rows(path, layout), _SAMPLED_RECORDS):
        if isinstance(row.record, dict):
            records.append(row.record)
            keys.update(row.record)
    text_keys, rows = _as_table(records)
    sample = Sample(path, text_keys, rows, len(text_keys))
    sentence_keys = {text_keys[column] for column in sample.at_least(Kind.SENTENCES)}
    if sentence_keys.issubset(template.all_names):
        return

    for field in template.required_inputs:
        present_names = [name for name in field.names if name in keys]
        if not present_names or present_names[0] == field.name:
            continue
        alias = present_names[0]
        if alias in text_keys and alias not in sentence_keys:
            raise sample.question(
                f"has no sentences in {alias!r}, which would be the {field.name}",
                f"Name the columns for {', '.join(template.required_names)} with --columns.",
            )


def _as_table(records: Sequence[dict[str, Any]]) -> tuple[list[str], list[list[str]]]:
    """Return the keys that hold a text in any record, and each record's texts under them."""
    keys = []
    for record in records:
        for key, value in record.items():
            if isinstance(value, str) and key not in keys:
                keys.append(key)
    rows = []
    for record in records:
        cells = []
        for key in keys:
            value = record.get(key)
            cells.append(value if isinstance(value, str) else "")
        rows.append(cells)
    return keys, rows
