"""Guessing what a file holds: its encoding, a publisher's format, JSON, a table or plain text.

These functions take what the user typed for --encoding. The reader takes the layout that they
return, and never guesses. sniff_table.py goes on from here for tables.
"""

import codecs
import functools
import io
import itertools
import json
import re
from dataclasses import dataclass
from pathlib import Path

from xlm.data.converters import CONLLU, PARQUET, SGML, TMX, WMT_XML
from xlm.data.files import END_OF_FILE_MARK, LONGEST_LINE, converted_lines, file_type
from xlm.data.layout import FileLayout
from xlm.data.tabular import parse_json
from xlm.text.tokenizer import normalise
from xlm.textfile import choose_newline, file_version, guess_encoding, open_bytes, text_form

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TABLE_SUFFIXES = (".tsv", ".tab", ".csv", *JSON_SUFFIXES)
# Guesses rest on this many rows: enough that a few odd ones do not decide, and quick to judge.
SAMPLE_ROWS = 200
# Room for that many rows of paragraphs.
HEAD_BYTES = 1 << 18

# The control byte tells the format from a text that begins with these letters.
_PARQUET_START = re.compile(rb"PAR1[\0-\x1f]")
# XML's declaration, comments and DOCTYPE, and then the name of the root element.
_ROOT_ELEMENT = re.compile(
    r"\s*(?:<(?:\?.*?\?|!--.*?--|![^>\[]*(?:\[.*?\]\s*)?)>\s*)*+<(\w+)", re.DOTALL
)
# A declaration of UTF-8 or UTF-16 is left out: the bytes show those, and editors leave it stale.
_DECLARED_ENCODING = re.compile(r"\s*<\?xml[^>]*encoding=.((?!utf)[\w-]+)", re.IGNORECASE)
_TEN_COLUMNS = re.compile(r"^1(\t[^\t\n]*){9}", re.MULTILINE)
# The first word of a sentence: its id, four more columns, features, and the id of its head.
_CONLLU_SENTENCE = re.compile(
    r"(?:\A|\n\n)(#.*\n)*(1-\d+\t.*\n)?1(\t[^\t\n]+){4}\t(_|[^\t\n]*=[^\t\n]*)\t(_|\d+)\t"
)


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
    """Return the languages that the file itself names, as TMX and WMT's XML do."""
    if converter_of(path, encoding) not in (TMX, WMT_XML):
        return []
    languages: list[str] = []
    for line in head_lines(path, encoding):
        languages += json.loads(line)
    return list(dict.fromkeys(languages))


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
    with open_bytes(path) as file:
        start = file.read(HEAD_BYTES) + file.readline(LONGEST_LINE)
        is_whole_file = not file.read(1)
    if _PARQUET_START.match(start):
        return _converted_head(path, FileLayout(converter=PARQUET))

    encoding, _ = guess_encoding(path, io.BytesIO(start), named_encoding)
    text = normalise(start.decode(encoding, "ignore"))
    text = text.replace("\r\n", "\n").removesuffix(END_OF_FILE_MARK)
    text = text.replace(choose_newline(text.count("\r"), text.count("\n")), "\n")

    converter = _find_converter(text)
    if converter:
        layout = _text_layout(path, named_encoding or _declared_encoding(text), converter)
        return _converted_head(path, layout)
    lines = text.split("\n")
    # The last piece is half a line, or nothing if the file ends in a newline.
    if len(lines) > 1 and not (is_whole_file and lines[-1]):
        lines.pop()
    return _Head(tuple(lines))


def _converted_head(path: Path, layout: FileLayout) -> _Head:
    lines = itertools.islice(converted_lines(path, layout), SAMPLE_ROWS)
    return _Head(tuple(map(normalise, lines)), layout)


def _find_converter(start: str) -> str:
    """Tell a publisher's format by the start of its text, since a pipe has no suffix."""
    root = _ROOT_ELEMENT.match(start)
    if not root:
        # The first search is much the quicker, and rules out nearly every other file.
        is_conllu = _TEN_COLUMNS.search(start) and _CONLLU_SENTENCE.search(start.lstrip())
        return CONLLU if is_conllu else ""
    if root[1] == "tmx":
        return TMX
    if root[1] == "dataset" and "<src" in start:
        return WMT_XML
    if re.search(r"(?i)<seg\s+id\s*=", start):
        return SGML
    return ""


def _declared_encoding(start: str) -> str | None:
    declaration = _DECLARED_ENCODING.match(start)
    if not declaration:
        return None
    try:
        return codecs.lookup(declaration[1]).name
    except LookupError:
        return None
