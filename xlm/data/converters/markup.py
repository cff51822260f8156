"""Streaming XML, and the text of a segment without its inline codes."""

import itertools
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, ParseError, XMLPullParser

from xlm.data.converters.rows import one_line
from xlm.errors import DataError

# Elements of TMX and XLIFF that hold a code of the original document, and no text.
_PAIRED_CODES = ("bpt", "ept", "it", "bx", "ex", "sc", "ec")
_PLACEHOLDERS = ("ph", "x", "ut")
# A break or a gap: by the standards' names for its type, or as HTML, Word and RTF write it.
_BREAK_TYPE = re.compile(r"(?i)(^|[-:])(lb|pb|cb|br|p|li|td|div|tab|line.?break|newline)$")
_BREAK_CODE = re.compile(
    r"(?i)</?(\w+:)?(br|p|li|t[dhr]|div|h[1-6r]|tab)\b|&nbsp;|\\(n|par|line|tab)\b|\A\s+\Z"
)
# Some tools write formatting as placeholders too, and that may begin within a word.
_FORMATTING = re.compile(
    r"(?i)</?(a|b|i|u|em|strong|span|font|su[bp]|cf|wbr)\b|shy|soft.?hyphen|\xad|\\-"
    r"|\b(bold|italic|underlined?|index|bookmark)\b"
)
# XML cannot hold these characters, so in a segment's text they can mark where a code stood.
_NO_GAP = "\x01"
_GAP = "\x02"
_POSSIBLE_GAP = "\x03"


def elements(
    path: Path, chunks: Iterator[str], tags: Collection[str]
) -> Iterator[tuple[Element, list[Element]]]:
    """Yield each element of these `tags` with its ancestors, and then forget it.

    Tags lose their namespaces. An entity never opens another file.
    """
    parser: Any = XMLPullParser(("start", "end"))
    ancestors: list[Element] = []
    # XML allows no blank line before its declaration, but people's files have them.
    first_chunk = next(chunks).lstrip()
    try:
        for chunk in itertools.chain([first_chunk], chunks):
            parser.feed(chunk)
            for event, element in parser.read_events():
                if event == "start":
                    element.tag = element.tag.rpartition("}")[2]
                    ancestors.append(element)
                    continue
                ancestors.pop()
                if element.tag in tags:
                    yield element, ancestors
                    ancestors[-1].remove(element)
        parser.close()
    except ParseError as error:
        raise DataError(f"{path} is cut short or is not valid XML: {error}.") from None


def attribute(element: Element, name: str) -> str:
    """Return an attribute in any namespace, such as xml:lang or a tool's own, or ""."""
    for key, value in element.attrib.items():
        if key.rpartition("}")[2] == name:
            return value
    return ""


def segment_text(segment: Element | None) -> str:
    """Return the text without its codes. One that parted two words leaves a space."""
    if segment is None:
        return ""
    if len(segment) == 0:
        return one_line(segment.text or "")
    first_piece, *rest = re.split(f"([{_NO_GAP}{_GAP}{_POSSIBLE_GAP}]+)", _marked_text(segment))
    text = first_piece
    for marks, piece in zip(rest[::2], rest[1::2], strict=True):
        if text.endswith(" "):
            piece = piece.lstrip(" ")
        elif _GAP in marks or (_POSSIBLE_GAP in marks and _would_run_together(text, piece)):
            piece = " " + piece.lstrip(" ")
        text += piece
    return one_line(text)


def _would_run_together(before: str, after: str) -> bool:
    ends_a_word = bool(before) and not before[-1].isspace() and before[-1] not in "([{“„«‘'’\"-/"
    return ends_a_word and after[:1].isalnum()


def _marked_text(segment: Element) -> str:
    pieces = []
    # A stack, as recursion would fail on deep nesting. A string on it is text that comes next.
    pending: list[Element | str] = [segment]
    while pending:
        element = pending.pop()
        if isinstance(element, str):
            pieces.append(element)
        elif element.tag in _PAIRED_CODES or element.tag in _PLACEHOLDERS:
            pieces.append(_mark_of_code(element))
        elif element.tag == "cp":
            pieces.append(_GAP)  # XLIFF 2's control character, such as Word's line break
        elif not _is_deleted(element):
            mark = _GAP if element.tag == "br" or _has_break_type(element) else _NO_GAP
            pieces += [mark, element.text or ""]
            pending.append(mark)
            for child in reversed(element):
                pending += [child.tail or "", child]
    return "".join(pieces)


def _mark_of_code(element: Element) -> str:
    code = element.text or element.get("equiv-text") or element.get("equiv") or ""
    if _has_break_type(element) or _BREAK_CODE.search(code):
        return _GAP
    if element.tag in _PAIRED_CODES or _FORMATTING.search(" ".join([code, *_types(element)])):
        return _NO_GAP
    return _POSSIBLE_GAP


def _types(element: Element) -> list[str]:
    return [element.get(name, "") for name in ("type", "ctype", "subType")]


def _has_break_type(element: Element) -> bool:
    return any(map(_BREAK_TYPE.search, _types(element)))


def _is_deleted(element: Element) -> bool:
    """Whether it is a tracked deletion, as Trados and memoQ mark them."""
    return element.get("mtype") == "x-sdl-deleted" or attribute(element, "tctype") == "del"
