"""Guessing what a file holds: its encoding, a publisher's format, JSON, a table or plain text.

These functions take what the user typed for --encoding. The reader takes the layout that they
return, and never guesses. sniff_table.py goes on from here for tables.
"""

import functools
import io
import itertools
import re
from dataclasses import dataclass
from pathlib import Path

from xlm.data.converters import (
    binary_converter,
    conversion_notes,
    declared_encoding,
    named_languages,
    text_converter,
)
from xlm.data.converters.workbook import WORKBOOK_SUFFIXES
from xlm.data.files import END_OF_FILE_MARK, LONGEST_LINE, converted_lines, file_type, raw_chunks
from xlm.data.layout import FileLayout
from xlm.data.tabular import parse_json
from xlm.text.tokenizer import normalise
from xlm.textfile import choose_newline, file_version, guess_encoding, open_bytes, text_form

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TABLE_SUFFIXES = (".tsv", ".tab", ".csv", *JSON_SUFFIXES, *WORKBOOK_SUFFIXES)
# Guesses rest on this many rows: enough that a few odd ones do not decide, and quick to judge.
SAMPLE_ROWS = 200
# Room for that many rows of paragraphs.
HEAD_BYTES = 1 << 18


def sniff_text(path: Path, encoding: str | None) -> FileLayout:
    """Return the layout that gives a file's lines. This checks that all of the file decodes."""
    head = _head(path, encoding, file_version(path))
    return head.converted_layout or _text_layout(path, encoding)


def head_lines(path: Path, encoding: str | None) -> list[str]:
    """Return the first lines, to tell what a file holds, without reading the rest."""
    return list(_head(path, encoding, file_version(path)).lines)


def converter_of(path: Path, encoding: str | None) -> str:
    """Return the name of the publisher's format that a file is in, or ""."""
    layout = _head(path, encoding, file_version(path)).converted_layout
    return layout.converter if layout else ""


def declared_languages(path: Path, encoding: str | None) -> list[str]:
    """Return the languages that the file itself names, as TMX and XLIFF do."""
    return named_languages(converter_of(path, encoding), head_lines(path, encoding))


def start_of(path: Path, encoding: str | None) -> str:
    """Return the start of a file, without its leading whitespace."""
    return "\n".join(head_lines(path, encoding)).lstrip()


def is_json(path: Path, encoding: str | None) -> bool:
    """Detect JSON by the file's suffix or its first line."""
    if file_type(path) in JSON_SUFFIXES:
        return True
    start = start_of(path, encoding)
    first_line = start.partition("\n")[0]
    if is_json_row(first_line):
        return True
    # The first line may be broken, or cut short by the end of the head.
    return bool(re.match(r'\{\s*"', start)) and "\t" not in first_line


def is_json_row(line: str) -> bool:
    return line.startswith(("{", "[")) and bool(parse_json(line))


def _text_layout(path: Path, encoding: str | None, converter: str = "") -> FileLayout:
    form = text_form(path, encoding)
    notes = (form.note,) if form.note else ()
    return FileLayout(form.encoding, form.newline, converter, notes=notes)


@dataclass(frozen=True)
class _Head:
    lines: tuple[str, ...]
    converted_layout: FileLayout | None = None  # if the file is in a publisher's format


# Several questions are asked about one file in a row.
@functools.lru_cache(maxsize=8)
def _head(path: Path, named_encoding: str | None, version: object) -> _Head:
    converter = binary_converter(path)
    if converter:
        return _converted_head(path, FileLayout(converter=converter))
    with open_bytes(path) as file:
        start = file.read(HEAD_BYTES) + file.readline(LONGEST_LINE)
        is_whole_file = not file.read(1)

    named_encoding = named_encoding or declared_encoding(start)
    encoding, _ = guess_encoding(path, io.BytesIO(start), named_encoding)
    text = normalise(start.decode(encoding, "ignore"))
    text = text.replace("\r\n", "\n").removesuffix(END_OF_FILE_MARK)
    text = text.replace(choose_newline(text.count("\r"), text.count("\n")), "\n")

    converter = text_converter(text)
    if converter:
        layout = _text_layout(path, named_encoding, converter)
        return _converted_head(path, layout)
    lines = text.split("\n")
    # The last piece is half a line, or nothing if the file ends in a newline.
    if len(lines) > 1 and not (is_whole_file and lines[-1]):
        lines.pop()
    return _Head(tuple(lines))


def _converted_head(path: Path, layout: FileLayout) -> _Head:
    lines = itertools.islice(converted_lines(path, layout), SAMPLE_ROWS)
    notes = conversion_notes(path, layout.converter, raw_chunks(path, layout))
    return _Head(tuple(map(normalise, lines)), layout.with_notes(notes))
