"""A command's --input as prompts: one for each line of text, or for each row of a table.

Unlike the reader of training data, this drops nothing. A row without a text gives a blank prompt,
so that the outputs line up with the rows.
"""

import dataclasses
import json
from collections.abc import Iterator
from pathlib import Path

from xlm.data.blocks import BadRows, Findings
from xlm.data.files import LONGEST_LINE, file_type, read_lines
from xlm.data.input_columns import InputColumns
from xlm.data.layout import Dialect, FileLayout
from xlm.data.sniff import TABLE_SUFFIXES, converter_of, head_lines, sniff_text
from xlm.data.sniff_table import is_table, names_at_top, sniff_table
from xlm.data.tabular import MISSING, BadRow, read_cells
from xlm.errors import DataError, listed

_NO_TEXT = "no text"


# Guessing


def sniff_input(path: Path, encoding: str | None, choice: InputColumns) -> FileLayout:
    """Return the layout of a table, or one without columns if each whole line is a prompt."""
    text_layout = sniff_text(path, encoding)
    if not _is_table(path, encoding, choice):
        return text_layout
    layout = sniff_table(path, encoding, choice)
    if layout.is_json or layout.header:
        return layout
    if layout.dialect == Dialect() and layout.columns == tuple(range(layout.width)):
        return text_layout
    # Without a header, what looks like a title may be a row with blank cells.
    return dataclasses.replace(layout, header_line=0)


def _is_table(path: Path, encoding: str | None, choice: InputColumns) -> bool:
    lines = [line for line in head_lines(path, encoding) if line.strip()]
    if not lines:
        return False
    if choice.asked:
        return True
    says_what_it_is = file_type(path) in TABLE_SUFFIXES or converter_of(path, encoding)
    if len(lines) == 1 and lines[0].count("\t") == 1 and not says_what_it_is:
        return False  # one tab in one line shows no columns
    names = names_at_top(path, encoding)
    has_columns = any(name.casefold() in names for name in choice.known_names)
    return is_table(path, encoding, has_columns=has_columns, is_document=choice.is_document)


# Reading


def read_prompts(
    path: Path, layout: FileLayout, findings: Findings, longest: int = LONGEST_LINE
) -> Iterator[tuple[int, str]]:
    """Yield each prompt with its line number. A tab stands between the texts of one row."""
    if not layout.columns and not layout.fields:
        yield from enumerate(read_lines(path, layout, longest), start=1)
        return
    for number, texts in _rows(path, layout, findings):
        if not texts or not all(texts):
            yield number, ""
        elif len(texts) == 1:
            yield number, texts[0]
        else:
            yield number, "\t".join(text.replace("\t", " ") for text in texts)


def read_as_records(
    path: Path, layout: FileLayout, names: list[str], findings: Findings
) -> Iterator[tuple[int, str]]:
    """Yield each row as a JSON object, in which the columns have these `names`."""
    for number, texts in _rows(path, layout, findings):
        record = {name: text for name, text in zip(names, texts, strict=False) if text}
        yield number, json.dumps(record, ensure_ascii=False) if record else ""


def _rows(path: Path, layout: FileLayout, findings: Findings) -> Iterator[tuple[int, list[str]]]:
    """Yield the texts of every row below the header. A blank row and a bad one have none."""
    advice = "Repair them, or save the table again as TSV or JSON Lines."
    bad_rows = BadRows(path, 0, findings, advice)
    has_text = False
    blank_lines: list[int] = []  # they are rows only if another follows
    for number, cells in read_cells(path, layout, blanks_too=True):
        if not cells:
            blank_lines.append(number)
            continue
        for blank_line in blank_lines:
            findings.drop_row(_NO_TEXT, 0, blank_line, "")
            yield blank_line, []
        blank_lines.clear()

        if isinstance(cells, BadRow) and layout.width == 1:
            cells = [cells.text]  # With one column, a delimiter can only be part of the text.
        if isinstance(cells, BadRow):
            bad_rows.drop(number, cells.reason, cells.text)
            yield number, []
        else:
            bad_rows.good += 1
            texts = [_as_text(cell) for cell in cells]
            if not any(texts):
                findings.drop_row(_NO_TEXT, 0, number, " | ".join(cells))
            has_text = has_text or any(texts)
            yield number, texts
    bad_rows.check()
    if not has_text:
        names = listed(filter(None, layout.column_names)) or "that is read"
        raise DataError(f"{path} has no text in the column {names}. Name another with --columns.")


def _as_text(cell: str) -> str:
    lines = [line.strip() for line in cell.split("\n")]
    text = " ".join(filter(None, lines))
    return "" if text in MISSING else text
