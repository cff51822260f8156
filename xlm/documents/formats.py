"""Telling a document's format by its name or its start, and opening it."""

import codecs
import io
import re
from collections.abc import Sequence
from pathlib import Path

from xlm.data.converters import PO, XLIFF, declared_encoding, text_converter
from xlm.data.files import file_type
from xlm.documents.catalogue import Catalogue
from xlm.documents.html_page import HtmlPage
from xlm.documents.inline import Document
from xlm.documents.subtitles import Subtitles
from xlm.documents.xliff import Xliff
from xlm.errors import DataError
from xlm.textfile import guess_encoding, refuse_other_than_text

TEXT = "text"
HTML = "html"
SRT = "srt"
VTT = "vtt"

START_BYTES = 1 << 16  # that tell a format
_BY_SUFFIX = {
    ".htm": HTML, ".html": HTML, ".xhtml": HTML, ".po": PO, ".pot": PO, ".srt": SRT, ".vtt": VTT,
    ".xlf": XLIFF, ".xliff": XLIFF,
}  # fmt: skip
_BY_START = {
    VTT: re.compile(r"\s*WEBVTT\b"),
    SRT: re.compile(r"\s*\d+\s+\d+:\d+:\d+[,.]\d+ *--> *\d"),
    HTML: re.compile(r"(?is)\s*(<\?xml[^>]*>\s*)?(<!--.*?-->\s*)*+<(!doctype\s+html|html\b)"),
}
_META_CHARSET = re.compile(rb"(?i)<meta[^>]+charset\s*=\s*[\"']?([\w-]+)")


class PlainText(Document):
    def __init__(self, text: str) -> None:
        self._mark = "\ufeff" if text.startswith("\ufeff") else ""
        self.sources = text.removeprefix("\ufeff").splitlines(keepends=True)

    def translated(self, translations: Sequence[str], direction: tuple[str, str]) -> bytes:
        return "".join([self._mark, *translations]).encode()


def format_of(name: str, start: bytes) -> str:
    """The content decides, since a pipe has no suffix, and players rename subtitles."""
    text = start.decode("utf-16" if start[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8", "ignore")
    text = text.removeprefix("\ufeff").replace("\r\n", "\n")
    converter = text_converter(text)
    if converter in (PO, XLIFF):
        return converter
    for kind, pattern in _BY_START.items():
        if pattern.match(text):
            return kind
    return _BY_SUFFIX.get(file_type(Path(name)), TEXT)


def open_document(name: str, data: bytes, encoding: str | None = None) -> Document:
    """`name` is for its suffix, and for messages."""
    refuse_other_than_text(Path(name), data)
    kind = format_of(name, data[:START_BYTES])
    declared = _html_encoding(data) if kind == HTML else declared_encoding(data[:START_BYTES])
    encoding, _ = guess_encoding(Path(name), io.BytesIO(data), encoding or declared)
    try:
        text = data.decode(encoding)
    except UnicodeError as error:
        raise DataError(
            f"{name} is not {encoding.upper()}: {error}. Save it as UTF-8, or name its --encoding."
        ) from None

    if kind == HTML:
        # A page of ASCII alone shows no encoding, and a browser goes by the declared one.
        return HtmlPage(text, declared if declared and data.isascii() else encoding)
    if kind == XLIFF:
        return Xliff(name, text)
    if kind == PO:
        return Catalogue(name, text)
    if kind == TEXT:
        return PlainText(text)
    return Subtitles(name, text, is_vtt=kind == VTT)


def _html_encoding(data: bytes) -> str | None:
    declaration = _META_CHARSET.search(data[:START_BYTES])
    try:
        return codecs.lookup(declaration[1].decode()).name if declaration else None
    except LookupError:
        return None
