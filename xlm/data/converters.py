"""Publishers' formats as lines: Parquet, TMX and WMT's XML as JSON Lines, SGML and CoNLL-U as text.

So every reader and every command takes them, and the choice of columns stays in one place.
A converter gets the file's path and the chunks of its text, which are read only on demand.
"""

import io
import itertools
import json
import re
from collections.abc import Callable, Iterator
from html.parser import HTMLParser
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, ParseError, XMLPullParser
from xml.sax.saxutils import unescape

import conllu
from conllu.parser import parse_sentences, parse_token_and_metadata

from xlm.data.languages import by_code, likeness
from xlm.errors import DataError, require
from xlm.textfile import open_bytes

PARQUET = "parquet"
TMX = "tmx"
WMT_XML = "wmt_xml"
SGML = "sgml"
CONLLU = "conllu"
# Those whose lines are JSON objects.
TABLE_CONVERTERS = (PARQUET, TMX, WMT_XML)

# Rows that are decoded at once. They are few, since one may be a whole web page.
_PARQUET_ROWS = 256
_XML_LANG = "{http://www.w3.org/XML/1998/namespace}lang"
# TMX's elements for the formatting codes of the original document.
_NATIVE_CODE = ("bpt", "ept", "it", "ph", "ut")


def _one_line(text: str) -> str:
    return re.sub(r"\s*[\n\r\t]\s*", " ", text).strip()


# Parquet


def parquet_lines(path: Path, chunks: Iterator[str]) -> Iterator[str]:
    parquet = require("pyarrow.parquet", f"reading {path}", "parquet", DataError)
    with open_bytes(path) as file:
        try:
            table = parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            names = [column.name for column in table.schema_arrow if not _is_media(column.type)]
            for batch in table.iter_batches(_PARQUET_ROWS, columns=names, use_threads=False):
                for row in batch.to_pylist():
                    yield json.dumps(row, default=_as_text)
        except (ValueError, NotImplementedError) as error:
            raise DataError(f"{path} is damaged or cut short: {error}") from None


def _is_media(column_type: Any) -> bool:
    """Whether a column holds pictures or sound, which Hugging Face stores as {bytes, path}."""
    return "bytes: " in str(column_type)


def _as_text(value: object) -> str | None:
    """Some writers store text as bytes. Dates and decimals become text too."""
    if not isinstance(value, bytes):
        return str(value)
    try:
        return value.decode()
    except UnicodeError:
        return None


# XML


def _elements(path: Path, chunks: Iterator[str], tag: str) -> Iterator[Element]:
    """Yield each `tag` element once it is complete, and then forget it."""
    parser: Any = XMLPullParser(("start", "end"))
    open_elements: list[Element] = []
    # XML allows no blank line before its declaration, but people's files have them.
    first_chunk = next(chunks).lstrip()
    try:
        for chunk in itertools.chain([first_chunk], chunks):
            parser.feed(chunk)
            for event, element in parser.read_events():
                if event == "start":
                    element.tag = element.tag.rpartition("}")[2]  # without its namespace
                    open_elements.append(element)
                    continue
                open_elements.pop()
                if element.tag == tag:
                    yield element
                    open_elements[-1].remove(element)
        parser.close()
    except ParseError as error:
        raise DataError(f"{path} is cut short or is not valid XML: {error}.") from None


def _language_of(path: Path, element: Element) -> str:
    written = element.get(_XML_LANG) or element.get("lang")
    if not written:
        raise DataError(f"{path} has a <{element.tag}> that names no language.")
    if written.islower():
        return written
    # Tools differ in their capitals, so DE-de becomes de-DE.
    return str(by_code(written) or written)


def tmx_lines(path: Path, chunks: Iterator[str]) -> Iterator[str]:
    """Read a translation memory, with a field for each language."""
    column_of: dict[str, str] = {}
    for unit in _elements(path, chunks, "tu"):
        row: dict[str, str] = {}
        for variant in unit.iter("tuv"):
            text = "".join(_without_codes(segment) for segment in variant.iter("seg"))
            row.setdefault(_language_of(path, variant), _one_line(text))
        for language in row:
            if language not in column_of:
                column_of[language] = _column_for(language, row, set(column_of.values()))
        renamed = {column_of[language]: text for language, text in row.items()}
        # A row that has both en and en-US keeps its own names.
        yield json.dumps(renamed if len(renamed) == len(row) else row)


def _column_for(language: str, row: dict[str, str], columns: set[str]) -> str:
    """Merged memories spell one language as en and as en-US, and both belong in one column."""
    alike = [column for column in columns if likeness(column, language) and column not in row]
    return alike[0] if len(alike) == 1 else language


def _without_codes(element: Element) -> str:
    text = element.text or ""
    for child in element:
        if child.tag not in _NATIVE_CODE:
            text += _without_codes(child)
        text += child.tail or ""
    return text


def wmt_xml_lines(path: Path, chunks: Iterator[str]) -> Iterator[str]:
    """Read a WMT test set from 2021 on: the source, and each language's first reference."""
    for document in _elements(path, chunks, "doc"):
        row_of_id: dict[str | None, dict[str, str]] = {}
        for side in (*document.iter("src"), *document.iter("ref")):
            for segment in side.iter("seg"):
                text = _one_line("".join(segment.itertext()))
                # A blank reference leaves the place to the next translator's.
                if text or side.tag == "src":
                    row = row_of_id.setdefault(segment.get("id"), {})
                    row.setdefault(_language_of(path, side), text)
        for row in row_of_id.values():
            yield json.dumps(row)


# SGML


class _SegmentParser(HTMLParser):
    # A sentence may hold a bare < or &.
    CDATA_CONTENT_ELEMENTS = ("seg",)  # type: ignore[misc]

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path = path
        self.segments: list[str] = []
        self.open_segment: str | None = None
        self._first_system_of: dict[str | None, str | None] = {}
        self._is_first_reference = True

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "doc":
            # Further references repeat a document under another sysid.
            attributes = dict(attrs)
            system = attributes.get("sysid")
            first_system = self._first_system_of.setdefault(attributes.get("docid"), system)
            self._is_first_reference = system == first_system
        self.open_segment = "" if tag == "seg" else None

    def handle_data(self, data: str) -> None:
        if self.open_segment is not None:
            self.open_segment += data

    def handle_endtag(self, tag: str) -> None:
        if self.open_segment is None:
            if tag == "seg":
                raise DataError(f"{self._path}, line {self.getpos()[0]}: a </seg> lacks its <seg>.")
        elif self._is_first_reference:
            text = unescape(self.open_segment, {"&quot;": '"', "&apos;": "'"})
            self.segments.append(_one_line(text))
        self.open_segment = None


def sgml_lines(path: Path, chunks: Iterator[str]) -> Iterator[str]:
    """Read WMT's older test sets and IWSLT's, which are not well-formed XML."""
    unclosed = DataError(f"{path} is cut short or damaged: a <seg> lacks its </seg>.")
    parser = _SegmentParser(path)
    for chunk in chunks:
        parser.feed(chunk)
        # A segment that is not closed swallows the next one.
        if any(re.search(r"(?i)<seg\s+id", text) for text in parser.segments):
            raise unclosed
        yield from parser.segments
        parser.segments.clear()
    if parser.open_segment is not None:
        raise unclosed


# CoNLL-U


def conllu_lines(path: Path, chunks: Iterator[str]) -> Iterator[str]:
    """Read a treebank's sentences as text."""
    lines: Any = itertools.chain.from_iterable(io.StringIO(chunk) for chunk in chunks)
    number = 1
    try:
        for written in parse_sentences(lines):
            sentence = parse_token_and_metadata(written)
            yield _one_line(sentence.metadata.get("text") or _text_from_tokens(sentence))
            number += 1
    except (conllu.exceptions.ParseException, KeyError) as error:
        raise DataError(f"{path}, sentence {number}: {error}") from None


def _text_from_tokens(sentence: conllu.TokenList) -> str:
    text = ""
    words_covered = 0
    for token in sentence:
        last_word = token["id"]
        # The id 3-4 is a multiword token, which stands for its words. 3.1 is an empty node.
        if isinstance(token["id"], tuple):
            _, separator, last_word = token["id"]
            if separator != "-":
                continue
        if last_word <= words_covered:
            continue
        words_covered = last_word
        text += token["form"]
        misc = token.get("misc") or {}
        if misc.get("SpaceAfter") != "No":
            text += " "
    return text


CONVERTERS: dict[str, Callable[[Path, Iterator[str]], Iterator[str]]] = {
    PARQUET: parquet_lines,
    TMX: tmx_lines,
    WMT_XML: wmt_xml_lines,
    SGML: sgml_lines,
    CONLLU: conllu_lines,
}
