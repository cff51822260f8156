"""XLIFF 1.2 and 2, through lxml. Empty targets are filled, and marked as a machine's."""

import copy
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from lxml import etree

from xlm.documents.inline import Document, InlineText, Kind, Piece
from xlm.errors import DataError

Element = Any

_WRAPPERS = ("g", "mrk", "pc")  # They hold text. The others hold a code, or nothing.
_STARTS = ("bpt", "bx", "sc", "sm")
_ENDS = ("ept", "ex", "ec", "em")
_FORMATTING = re.compile(r"(?i)^(lb|pb|fmt|image|x-br|x-html)")  # a placeholder that is no word
_NOT_XML = re.compile("[\0-\b\v\f\x0e-\x1f\ufffe\uffff]")
_MACHINE_MADE = {
    "trans-unit": {"state": "needs-review-translation", "state-qualifier": "mt-suggestion"},
    "segment": {"state": "initial", "subState": "xlm:mt"},
}


class _Unit(NamedTuple):
    element: Element  # <trans-unit> in XLIFF 1, and <segment> in 2
    source: Element
    target: Element | None  # is written in place, if there is one
    inline: InlineText


class Xliff(Document):
    def __init__(self, name: str, text: str) -> None:
        parser = etree.XMLParser(
            encoding="utf-8", resolve_entities=False, no_network=True, strip_cdata=False
        )
        self._newline = b"\r\n" if "\r\n" in text else b"\n"
        try:
            self._root = etree.fromstring(text.lstrip("\ufeff \t\r\n").encode(), parser)
        except etree.XMLSyntaxError as error:
            raise DataError(f"{name} is cut short or is not valid XML: {error.msg}.") from None

        self._units: list[_Unit] = []
        for element in self._root.iter("{*}trans-unit", "{*}segment"):
            is_header = element.get("restype") == "x-gettext-domain-header"
            if not is_header and _inherited(element, "translate") != "no":
                self._units += _open_units(element)
        self.sources = [unit.inline.source for unit in self._units]

        pairs = {(_language(unit, "source"), _language(unit, "target")) for unit in self._units}
        if len(pairs) > 1:
            raise DataError(f"{name} has several pairs of languages. Save each as its own file.")
        self.languages = pairs.pop() if pairs else ("", "")

    def translated(self, translations: Sequence[str], direction: tuple[str, str]) -> bytes:
        for unit, translation in zip(self._units, translations, strict=True):
            target = _new_target(unit.source) if unit.target is None else unit.target
            _fill(target, unit.inline.translated(translation))
            is_version_1 = _name(unit.element) == "trans-unit"
            marked = unit.element.find("{*}target") if is_version_1 else unit.element
            marked.attrib.update(_MACHINE_MADE[_name(unit.element)])
            if not self.languages[1]:
                owner = next(unit.element.iterancestors("{*}file")) if is_version_1 else self._root
                name = "target-language" if is_version_1 else "trgLang"
                owner.set(name, direction[1].replace("_", "-"))
        text = etree.tostring(self._root.getroottree(), encoding="UTF-8", xml_declaration=True)
        return bytes(text + b"\n").replace(b"\n", self._newline)


def _name(element: Element) -> str:
    """Return a tag without its namespace. A comment has none."""
    return element.tag.rpartition("}")[2] if isinstance(element.tag, str) else ""


def _inherited(element: Element, name: str) -> str:
    for owner in (element, *element.iterancestors()):
        if name in owner.attrib:
            return str(owner.get(name))
    return ""


def _language(unit: _Unit, side: str) -> str:
    name_in_2 = "srcLang" if side == "source" else "trgLang"
    return _inherited(unit.element, f"{side}-language") or _inherited(unit.element, name_in_2)


# Reading


def _open_units(element: Element) -> list[_Unit]:
    """Return what has no translation yet. XLIFF 1 may mark several segments in one unit."""
    source = element.find("{*}source")
    target = element.find("{*}target")
    if source is None:
        return []
    segmented = element.find("{*}seg-source")
    segments = [] if segmented is None else segmented.findall(".//{*}mrk[@mtype='seg']")
    pairs = [(source, target)]
    if segments and _is_empty(target):
        # The target must have the same marks, by which a tool pairs the segments.
        target = _new_target(segmented) if target is None else target
        _clear(target)
        target.text = segmented.text
        target.extend(copy.deepcopy(child) for child in segmented)
        for mark in target.findall(".//{*}mrk[@mtype='seg']"):
            _clear(mark)
    if segments and target is not None:
        marks = {mark.get("mid"): mark for mark in target.findall(".//{*}mrk[@mtype='seg']")}
        pairs = [(mark, marks[mark.get("mid")]) for mark in segments if mark.get("mid") in marks]

    units = []
    for segment_source, segment_target in pairs:
        inline = InlineText()
        _read(segment_source, inline)
        if _is_empty(segment_target) and inline.source.strip():
            units.append(_Unit(element, segment_source, segment_target, inline))
    return units


def _is_empty(target: Element | None) -> bool:
    if target is None:
        return True
    has_codes = any(_name(child) not in ("", *_WRAPPERS) for child in target.iterdescendants())
    return not has_codes and not "".join(target.itertext()).strip()


def _read(parent: Element, inline: InlineText) -> None:
    inline.add(Kind.TEXT, parent.text or "")
    for child in parent:
        name = _name(child)
        is_protected = name and (
            child.get("mtype") == "protected" or child.get("translate") == "no"
        )
        if name in _WRAPPERS and not is_protected:
            inline.add(Kind.OPENING, child)
            _read(child, inline)
            inline.add(Kind.CLOSING, child)
        elif not name or name in ("it", *_STARTS, *_ENDS):
            inline.add(Kind.EMPTY, child)
        else:
            is_formatting = _FORMATTING.match(child.get("ctype") or child.get("type") or "")
            inline.add(Kind.EMPTY if is_formatting else Kind.OBJECT, child)
        inline.add(Kind.TEXT, child.tail or "")


# Writing


def _new_target(source: Element) -> Element:
    """Add an empty <target> after a source, indented as that is."""
    target = source.makeelement(source.tag.removesuffix(_name(source)) + "target")
    space = "{http://www.w3.org/XML/1998/namespace}space"
    if space in source.attrib:
        target.set(space, source.get(space))
    previous = source.getprevious()
    indentation = source.getparent().text if previous is None else previous.tail
    target.tail = source.tail
    source.tail = None
    source.addnext(target)
    source.tail = indentation
    return target


def _clear(element: Element) -> None:
    element.text = None
    del element[:]


def _fill(target: Element, pieces: Sequence[Piece]) -> None:
    _clear(target)
    parent = target
    for kind, content in pieces:
        if kind is Kind.TEXT:
            text = _NOT_XML.sub("", content)
            if len(parent):
                parent[-1].tail = (parent[-1].tail or "") + text
            else:
                parent.text = (parent.text or "") + text
        elif kind is Kind.OPENING:
            parent = etree.SubElement(parent, content.tag, content.attrib)
        elif kind is Kind.CLOSING:
            parent = parent.getparent()
        else:
            code = copy.deepcopy(content)
            code.tail = None
            parent.append(code)
