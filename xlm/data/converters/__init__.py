"""Publishers' and translators' formats as lines, and how each format is recognised.

A workbook becomes TSV, SGML and CoNLL-U become text, and the others JSON Lines. So every reader
and every command takes them, and the choice of columns stays in one place.
"""

import codecs
import dataclasses
import json
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from xlm.data.converters.gettext_po import po_pairs
from xlm.data.converters.parquet import class_names, parquet_lines
from xlm.data.converters.rows import SOURCE, TARGET, pair_lines, unconfirmed_notes
from xlm.data.converters.sgml import segments
from xlm.data.converters.treebank import conllu_lines
from xlm.data.converters.workbook import is_workbook, sheet_notes, workbook_lines
from xlm.data.converters.xml_formats import tmx_lines, wmt_xml_lines, xliff_pairs
from xlm.data.languages import likeness
from xlm.data.layout import FileLayout
from xlm.textfile import open_bytes

# Checkpoints store these names.
PARQUET = "parquet"
NUMBERED_PARQUET = "numbered_parquet"  # whose class labels keep their numbers
WORKBOOK = "workbook"
TMX = "tmx"
WMT_XML = "wmt_xml"
XLIFF = "xliff"
PO = "po"
SGML = "sgml"
CONLLU = "conllu"

TABLE_CONVERTERS = (PARQUET, NUMBERED_PARQUET, WORKBOOK, TMX, WMT_XML, XLIFF, PO)

# The control byte tells the format from a text that begins with these letters.
_PARQUET_START = re.compile(rb"PAR1[\0-\x1f]")
# XML's declaration, comments and DOCTYPE, and then the name of the root element.
_ROOT_ELEMENT = re.compile(
    r"\s*(?:<(?:\?.*?\?|!--.*?--|![^>\[]*(?:\[.*?\]\s*)?)>\s*)*+<(?:\w+:)?(\w+)", re.DOTALL
)
# Comments, and then a catalogue's first entry.
_PO_START = re.compile(r'(?:\s*+#.*)*+\s*+(?:msgctxt|msgid)[ \t]+"')
_TEN_COLUMNS = re.compile(r"^1(\t[^\t\n]*){9}", re.MULTILINE)
# The first word of a sentence: its id, four more columns, features, and the id of its head.
_CONLLU_SENTENCE = re.compile(
    r"(?:\A|\n\n)(#.*\n)*(1-\d+\t.*\n)?1(\t[^\t\n]+){4}\t(_|[^\t\n]*=[^\t\n]*)\t(_|\d+)\t"
)
# XML's declaration, or a catalogue's header.
_DECLARED_ENCODING = re.compile(
    rb'\A\s*<\?xml[^>]*encoding=.([\w-]+)|^"Content-Type: *text/plain; *charset=([\w-]+)',
    re.IGNORECASE | re.MULTILINE,
)


def convert(path: Path, layout: FileLayout, chunks: Iterator[str]) -> Iterator[str]:
    """Yield the lines that a file stands for. The `chunks` of its text are read only on demand."""
    converter = layout.converter
    if converter in (PARQUET, NUMBERED_PARQUET):
        return parquet_lines(path, layout.fields, names_labels=converter == PARQUET)
    if converter == WORKBOOK:
        return workbook_lines(path)
    if converter == TMX:
        return tmx_lines(path, chunks)
    if converter == WMT_XML:
        return wmt_xml_lines(path, chunks)
    if converter == XLIFF:
        return pair_lines(xliff_pairs(path, chunks))
    if converter == PO:
        return pair_lines(po_pairs(path, chunks))
    if converter == SGML:
        return (segment.text for segment in segments(path, chunks))
    return conllu_lines(path, chunks)


def conversion_notes(path: Path, converter: str, chunks: Iterator[str]) -> list[str]:
    """Say which parts of a file are not read."""
    if converter == WORKBOOK:
        return sheet_notes(path)
    if converter == XLIFF:
        return unconfirmed_notes(xliff_pairs(path, chunks))
    if converter == PO:
        return unconfirmed_notes(po_pairs(path, chunks))
    return []


def named_languages(converter: str, lines: Iterable[str]) -> list[str]:
    """Return the languages that a file names for its converted `lines`, if it names them all."""
    if converter not in (TMX, WMT_XML, XLIFF, PO):
        return []
    columns: list[str] = []
    for line in lines:
        columns += json.loads(line)
    languages = list(dict.fromkeys(columns))
    # By gettext's convention, the messages of a catalogue are written in English.
    if converter == PO and languages[:1] == [SOURCE] and not likeness(languages[-1], "en"):
        languages[0] = "en"
    if SOURCE in languages or TARGET in languages:
        return []
    return languages


def for_known_labels(path: Path, layout: FileLayout, labels: Collection[str]) -> FileLayout:
    """Keep the numbers of Parquet's class labels, if the model's `labels` are such numbers."""
    are_numbers = bool(labels) and all(label.removeprefix("-").isdecimal() for label in labels)
    if layout.converter == PARQUET and are_numbers:
        names = class_names(path)
        if names and not names.issuperset(labels):
            return dataclasses.replace(layout, converter=NUMBERED_PARQUET)
    return layout


# Recognising a format. It goes by content, since a pipe has no suffix.


def binary_converter(path: Path) -> str:
    """Return the name of the format of a file that is not text, or ""."""
    if is_workbook(path):
        return WORKBOOK
    with open_bytes(path) as file:
        start = file.read(len("PAR1") + 1)
    return PARQUET if _PARQUET_START.match(start) else ""


def text_converter(start: str) -> str:
    """Return the name of the format whose text has this `start`, or ""."""
    if _PO_START.match(start):
        return PO
    root = _ROOT_ELEMENT.match(start)
    if not root:
        # The first search is much the quicker, and rules out nearly every other file.
        is_conllu = _TEN_COLUMNS.search(start) and _CONLLU_SENTENCE.search(start.lstrip())
        return CONLLU if is_conllu else ""
    if root[1] == "tmx":
        return TMX
    if root[1] == "xliff":
        return XLIFF
    if root[1] == "dataset" and "<src" in start:
        return WMT_XML
    if re.search(r"(?i)<seg\s+id\s*=", start):
        return SGML
    return ""


def declared_encoding(start: bytes) -> str | None:
    """Return the encoding that XML or a catalogue declares in its first bytes."""
    declaration = _DECLARED_ENCODING.search(start)
    if not declaration:
        return None
    try:
        encoding = codecs.lookup((declaration[1] or declaration[2]).decode()).name
    except LookupError:
        return None
    # The bytes show these, and editors leave their declaration stale.
    if encoding.startswith("utf") or encoding == "ascii":
        return None
    return encoding
