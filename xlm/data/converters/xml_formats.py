"""Translations in XML: TMX, WMT's test sets and XLIFF. Each gives a column for each language."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from xml.etree.ElementTree import Element

from xlm.data.converters.markup import attribute, elements, segment_text
from xlm.data.converters.rows import LanguageColumns, Pair, language_column
from xlm.errors import DataError

# XLIFF's states: those of 1.2, and `initial` and `reviewed` of 2.
_UNFINISHED_STATE = re.compile(r"new|initial|needs-.*|(x-)?rejected.*")
_REVIEWED_STATES = ("reviewed", "final", "signed-off")
# As in mt-suggestion, leveraged-mt and fuzzy-match.
_UNCHECKED_ORIGIN = re.compile(r"(?i)\b(n?mt|machine|fuzzy|rejected)")
# Trados and memoQ keep their own states, which decide where they are given.
_CONFIRMED_IN_TRADOS = ("Translated", "ApprovedTranslation", "ApprovedSignOff")
_CONFIRMED_IN_MEMOQ = re.compile(r"Confirmed|Proofread")


def _language_of(path: Path, element: Element) -> str:
    written = attribute(element, "lang")
    if not written:
        raise DataError(f"{path} has a <{element.tag}> that names no language.")
    return language_column(written)


def tmx_lines(path: Path, chunks: Iterator[str]) -> Iterator[str]:
    """Read a translation memory."""
    columns = LanguageColumns()
    for unit, _ in elements(path, chunks, ["tu"]):
        row: dict[str, str] = {}
        for variant in unit.iter("tuv"):
            text = " ".join(segment_text(segment) for segment in variant.iter("seg"))
            row.setdefault(_language_of(path, variant), text)
        yield columns.line(row)


def wmt_xml_lines(path: Path, chunks: Iterator[str]) -> Iterator[str]:
    """Read a WMT test set from 2021 on: the source, and each language's first reference."""
    for document, _ in elements(path, chunks, ["doc"]):
        row_of_id: dict[str, dict[str, str]] = {}
        for side in (*document.iter("src"), *document.iter("ref")):
            for number, segment in enumerate(side.iter("seg"), start=1):
                text = segment_text(segment)
                # A blank reference leaves the place to the next translator's.
                if text or side.tag == "src":
                    row = row_of_id.setdefault(segment.get("id", str(number)), {})
                    row.setdefault(_language_of(path, side), text)
        for row in row_of_id.values():
            yield json.dumps(row)


# XLIFF


def xliff_pairs(path: Path, chunks: Iterator[str]) -> Iterator[Pair]:
    """Read the segments of XLIFF 1 or 2, without the suggestions and notes beside them."""
    for unit, ancestors in elements(path, chunks, ["trans-unit", "segment"]):
        lineage = [*ancestors, unit]
        is_header = unit.get("restype") == "x-gettext-domain-header"
        if is_header or _inherited(lineage, "translate") == "no":
            continue
        source_language = _xliff_language(lineage, "source", "source-language", "srcLang")
        target_language = _xliff_language(lineage, "target", "target-language", "trgLang")
        for source, target, trados_state in _segments(unit):
            source_text = segment_text(source)
            if source_text:
                is_confirmed = _is_confirmed(unit, trados_state)
                target_text = segment_text(target)
                yield Pair(source_language, target_language, source_text, target_text, is_confirmed)


def _inherited(lineage: list[Element], name: str) -> str:
    """Return an attribute from the innermost element that has it, or ""."""
    for element in reversed(lineage):
        if name in element.attrib:
            return element.attrib[name]
    return ""


def _xliff_language(lineage: list[Element], tag: str, name_in_1: str, name_in_2: str) -> str:
    language = _inherited(lineage, name_in_1) or _inherited(lineage, name_in_2)
    side = lineage[-1].find(tag)
    if not language and side is not None:
        return attribute(side, "lang")
    return language


def _segments(unit: Element) -> Iterator[tuple[Element | None, Element | None, Element | None]]:
    """Yield each source, its target, and Trados's record of its state. XLIFF 1 marks them by id."""
    target = unit.find("target")
    sources = _marked_segments(unit.find("seg-source"))
    targets = _marked_segments(target)
    trados_states = {state.get("id"): state for state in unit.findall("seg-defs/seg")}
    is_translated_whole = not targets and segment_text(target)
    if not sources or is_translated_whole:
        yield unit.find("source"), target, None
        return
    for segment_id, source in sources.items():
        # Trados writes the id "1 a" of a split segment as 1_x0020_a here.
        trados_state = trados_states.get(segment_id.replace("_x0020_", " "))
        if trados_state is None:
            trados_state = trados_states.get(segment_id)
        yield source, targets.get(segment_id), trados_state


def _marked_segments(side: Element | None) -> dict[str, Element]:
    segments: dict[str, Element] = {}
    if side is not None:
        for number, mark in enumerate(side.findall(".//mrk[@mtype='seg']")):
            segments[mark.get("mid", str(number))] = mark
    return segments


def _is_confirmed(unit: Element, trados_state: Element | None) -> bool:
    """Whether a person stands behind the translation. One without any state is taken to be so."""
    if trados_state is not None:
        if "conf" in trados_state.attrib:
            return trados_state.get("conf") in _CONFIRMED_IN_TRADOS
        return trados_state.get("origin") not in ("mt", "nmt", "source")
    for name, value in unit.attrib.items():
        if name.lower() == "{mqxliff}status":
            return bool(_CONFIRMED_IN_MEMOQ.search(value))

    # XLIFF 1 has the state on the target, and XLIFF 2 on the segment.
    target = unit.find("target")
    lineage = [unit] if target is None else [unit, target]
    state = _inherited(lineage, "state")
    if unit.get("approved") == "yes" or state in _REVIEWED_STATES:
        return True
    origin = _inherited(lineage, "state-qualifier") or _inherited(lineage, "subState")
    return not _UNFINISHED_STATE.fullmatch(state) and not _UNCHECKED_ORIGIN.search(origin)
