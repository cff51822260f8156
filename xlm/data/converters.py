"""Publishers' formats as lines: Parquet, TMX and WMT's XML as JSON Lines, SGML and CoNLL-U as text.

So every reader and every command takes them, and the choice of columns stays in one place.
"""

import codecs
import io
import itertools
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from html.parser import HTMLParser
from pathlib import Path
from typing import Any, ClassVar
from xml.etree.ElementTree import Element, ParseError, XMLPullParser
from xml.sax.saxutils import unescape

import conllu
from conllu.parser import parse_sentences, parse_token_and_metadata

from xlm.data.files import raw_chunks
from xlm.data.languages import by_code, likeness
from xlm.errors import DataError, require
from xlm.text.tokenizer import normalise
from xlm.textfile import open_bytes, text_form

_HEAD_LINES = 200
_PARQUET_ROWS = 256  # decoded at once; a row may be a whole web page
_XML_LANG = "{http://www.w3.org/XML/1998/namespace}lang"
_NATIVE_CODE = ("bpt", "ept", "it", "ph", "ut")  # TMX's elements for the original's formatting


class Converter:
    is_table: ClassVar[bool] = False  # whether its lines are JSON objects

    def __init__(self, path: Path, encoding: str | None) -> None:
        self._path, self._encoding = path, encoding

    def lines(self) -> Iterator[str]:
        raise NotImplementedError

    def languages(self) -> list[str]:
        """Return the languages that the file itself names."""
        return []

    def note(self) -> str:
        return text_form(self._path, self._encoding).note

    def head(self) -> list[str]:
        return list(map(normalise, itertools.islice(self.lines(), _HEAD_LINES)))

    def chunks(self, size: int) -> Iterator[str]:
        pending = io.StringIO()
        for line in self.lines():
            pending.write(line + "\n")
            if pending.tell() >= size:
                yield normalise(pending.getvalue())
                pending = io.StringIO()
        if pending.tell():
            yield normalise(pending.getvalue())


def find_converter(path: Path, head: str, encoding: str | None) -> Converter | None:
    """Tell the format by the start of its text, since a pipe has no suffix."""
    if head == "PAR1":
        return Parquet(path, encoding)
    prolog = r"\s*(?:<(?:\?.*?\?|!--.*?--|![^>\[]*(?:\[.*?\]\s*)?)>\s*)*+"
    if tag := re.match(prolog + r"<(\w+)", head, re.DOTALL):
        if declared := re.match(r"\s*<\?xml[^>]*encoding=.((?!utf)[\w-]+)", head, re.IGNORECASE):
            with suppress(LookupError):
                encoding = encoding or codecs.lookup(declared[1]).name
        if tag[1] == "tmx":
            return Tmx(path, encoding)
        if tag[1] == "dataset" and "<src" in head:
            return WmtXml(path, encoding)
        return Sgml(path, encoding) if re.search(r"(?i)<seg\s+id\s*=", head) else None
    # The first word of a sentence: its id, four more columns, features, and the id of its head.
    word = r"(?:\A|\n\n)(#.*\n)*(1-\d+\t.*\n)?1(\t[^\t\n]+){4}\t(_|[^\t\n]*=[^\t\n]*)\t(_|\d+)\t"
    return Conllu(path, encoding) if re.search(word, head.lstrip()) else None


def _one_line(text: str) -> str:
    return re.sub(r"\s*[\n\r\t]\s*", " ", text).strip()


class Parquet(Converter):
    is_table = True

    def note(self) -> str:
        return ""

    def lines(self) -> Iterator[str]:
        parquet = require("pyarrow.parquet", f"reading {self._path}", "parquet", DataError)
        with open_bytes(self._path) as file:
            try:
                table = parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
                names = [f.name for f in table.schema_arrow if not _is_media(f.type)]
                for rows in table.iter_batches(_PARQUET_ROWS, columns=names, use_threads=False):
                    yield from (json.dumps(row, default=_as_json) for row in rows.to_pylist())
            except (ValueError, NotImplementedError) as error:
                raise DataError(f"{self._path} is damaged or cut short: {error}") from None


def _is_media(kind: Any) -> bool:
    """Whether a column holds pictures or sound, which Hugging Face stores as {bytes, path}."""
    return "bytes: " in str(kind)


def _as_json(value: object) -> str | None:
    """Some writers store text as bytes. Dates and decimals become text too."""
    with suppress(UnicodeError):
        return value.decode() if isinstance(value, bytes) else str(value)
    return None


class _Xml(Converter):
    is_table = True

    def languages(self) -> list[str]:
        return list({name: None for line in self.head() for name in json.loads(line)})

    def _elements(self, tag: str) -> Iterator[Element]:
        """Yield each `tag` element once it is complete, and then forget it."""
        parser: Any = XMLPullParser(("start", "end"))
        chunks, parents = raw_chunks(self._path, self._encoding), []
        try:
            for chunk in itertools.chain([next(chunks).lstrip()], chunks):
                parser.feed(chunk)
                for event, element in parser.read_events():
                    if event == "start":
                        element.tag = element.tag.rpartition("}")[2]  # without a namespace
                        parents.append(element)
                    elif parents.pop().tag == tag:
                        yield element
                        parents[-1].remove(element)
            parser.close()
        except ParseError as error:
            raise DataError(f"{self._path} is cut short or is not valid XML: {error}.") from None

    def _language(self, element: Element) -> str:
        if not (written := element.get(_XML_LANG) or element.get("lang")):
            raise DataError(f"{self._path} has a <{element.tag}> that names no language.")
        return written if written.islower() else str(by_code(written) or written)


class Tmx(_Xml):
    def lines(self) -> Iterator[str]:
        columns: dict[str, str] = {}  # merged memories spell one language as en and as en-US
        for unit in self._elements("tu"):
            row: dict[str, str] = {}
            for variant in unit.iter("tuv"):
                text = "".join(map(_without_codes, variant.iter("seg")))
                row.setdefault(self._language(variant), _one_line(text))
            for tag in [tag for tag in row if tag not in columns]:
                alike = {c for c in columns.values() if likeness(c, tag) and c not in row}
                columns[tag] = alike.pop() if len(alike) == 1 else tag
            names = [columns[tag] for tag in row]
            is_clear = len({*names}) == len(names)
            yield json.dumps(dict(zip(names, row.values(), strict=True)) if is_clear else row)


def _without_codes(element: Element) -> str:
    inner = (
        ("" if child.tag in _NATIVE_CODE else _without_codes(child)) + (child.tail or "")
        for child in element
    )
    return (element.text or "") + "".join(inner)


class WmtXml(_Xml):
    """WMT's test sets since 2021. It reads the source and each language's first reference."""

    def lines(self) -> Iterator[str]:
        for document in self._elements("doc"):
            rows: dict[str | None, dict[str, str]] = {}
            for side in (*document.iter("src"), *document.iter("ref")):
                for segment in side.iter("seg"):
                    if (text := _one_line("".join(segment.itertext()))) or side.tag == "src":
                        row = rows.setdefault(segment.get("id"), {})
                        row.setdefault(self._language(side), text)
            yield from map(json.dumps, rows.values())


class _Segments(HTMLParser):
    CDATA_CONTENT_ELEMENTS = ("seg",)  # type: ignore[misc]  # a sentence may hold a bare < or &

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path = path
        self.found: list[str] = []
        self.text: str | None = None  # of the open segment
        self._systems: dict[str | None, str | None] = {}
        self._is_wanted = True

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "doc":  # further references repeat a document under another sysid
            document, system = map(dict(attrs).get, ("docid", "sysid"))
            self._is_wanted = self._systems.setdefault(document, system) == system
        self.text = "" if tag == "seg" else None

    def handle_data(self, data: str) -> None:
        if self.text is not None:
            self.text += data

    def handle_endtag(self, tag: str) -> None:
        if self.text is None and tag == "seg":
            raise DataError(f"{self._path}, line {self.getpos()[0]}: a </seg> lacks its <seg>.")
        if self.text is not None and self._is_wanted:
            self.found.append(_one_line(unescape(self.text, {"&quot;": '"', "&apos;": "'"})))
        self.text = None


class Sgml(Converter):
    """WMT's older test sets and IWSLT's, which are not well-formed XML. A file has one language."""

    def lines(self) -> Iterator[str]:
        parser = _Segments(self._path)
        for chunk in raw_chunks(self._path, self._encoding):
            parser.feed(chunk)
            if any(re.search(r"(?i)<seg\s+id", text) for text in parser.found):
                break
            yield from parser.found
            parser.found.clear()
        if parser.found or parser.text is not None:
            raise DataError(f"{self._path} is cut short or damaged: a <seg> lacks its </seg>.")


class Conllu(Converter):
    def lines(self) -> Iterator[str]:
        chunks = raw_chunks(self._path, self._encoding)
        lines: Any = (line for chunk in chunks for line in io.StringIO(chunk))
        number = 1
        try:
            for sentence in map(parse_token_and_metadata, parse_sentences(lines)):
                yield _one_line(sentence.metadata.get("text") or _spelt(sentence))
                number += 1
        except (conllu.exceptions.ParseException, KeyError) as error:
            raise DataError(f"{self._path}, sentence {number}: {error}") from None


def _spelt(sentence: conllu.TokenList) -> str:
    """Rebuild a sentence's text. A multiword token stands for its words; empty nodes have none."""
    text, covered = "", 0
    for token in sentence:
        place = token["id"] if isinstance(token["id"], tuple) else (0, "-", token["id"])
        if place[1] == "-" and place[2] > covered:
            is_joined = (token.get("misc") or {}).get("SpaceAfter") == "No"
            text, covered = text + token["form"] + " " * (not is_joined), place[2]
    return text
