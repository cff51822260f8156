"""WMT's older test sets and IWSLT's, which are not well-formed XML, and how their sides pair up."""

import html
import html.entities
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from html.parser import HTMLParser
from pathlib import Path

from xlm.data.converters.rows import one_line
from xlm.errors import DataError

# The digits are limited, as `int` refuses very many.
_ENTITY = re.compile(r"&(#\d{1,9};|#[xX][\da-fA-F]{1,8};|\w+;)")


@dataclass(frozen=True)
class Segment:
    document: str  # its id, or ""
    id: str
    text: str


def _decoded(entity: re.Match[str]) -> str:
    """`html.unescape` alone would also find an entity in the address `?a=1&copy=2`."""
    if entity[1].startswith("#"):
        return html.unescape(entity[0])
    return html.entities.html5.get(entity[1], entity[0])


class _SegmentParser(HTMLParser):
    # A sentence may hold a bare < or &.
    CDATA_CONTENT_ELEMENTS = ("seg",)  # type: ignore[misc]

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path = path
        self.segments: list[Segment] = []
        self.open_segment: str | None = None
        self._document = ""
        self._segment_id = ""
        self._first_system_of: dict[str, str | None] = {}
        self._is_first_reference = True

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        attributes = dict(attrs)
        if tag == "doc":
            self._document = attributes.get("docid") or attributes.get("id") or ""
            # Further references repeat a document under another sysid.
            system = attributes.get("sysid")
            first_system = self._first_system_of.setdefault(self._document, system)
            self._is_first_reference = system == first_system
        self._segment_id = (attributes.get("id") or "").strip()
        self.open_segment = "" if tag == "seg" else None

    def handle_data(self, data: str) -> None:
        if self.open_segment is not None:
            self.open_segment += data

    def handle_endtag(self, tag: str) -> None:
        if self.open_segment is None:
            if tag == "seg":
                raise DataError(f"{self._path}, line {self.getpos()[0]}: a </seg> lacks its <seg>.")
        elif self._is_first_reference:
            text = one_line(_ENTITY.sub(_decoded, self.open_segment))
            self.segments.append(Segment(self._document, self._segment_id, text))
        self.open_segment = None


def segments(path: Path, chunks: Iterator[str]) -> Iterator[Segment]:
    """Yield the segments of the first reference, in the file's order."""
    unclosed = DataError(f"{path} is cut short or damaged: a <seg> lacks its </seg>.")
    parser = _SegmentParser(path)
    for chunk in chunks:
        parser.feed(chunk)
        # A segment that is not closed swallows the next one.
        if any(re.search(r"(?i)<seg\s+id", segment.text) for segment in parser.segments):
            raise unclosed
        yield from parser.segments
        parser.segments.clear()
    if parser.open_segment is not None:
        raise unclosed


# Pairing


def paired_texts(
    paths: Sequence[Path], chunks: Sequence[Iterator[str]], may_ask: bool = True
) -> list[list[str]]:
    """Return the texts of each of several aligned files, in the order of the first one's ids.

    Files whose ids disagree are refused if it `may_ask`, and otherwise keep their order.
    """
    first = list(segments(paths[0], chunks[0]))
    sides = [first]
    for path, its_chunks in zip(paths[1:], chunks[1:], strict=True):
        other = list(segments(path, its_chunks))
        try:
            sides.append(_in_order_of(first, other, f"{paths[0]} and {path}"))
        except DataError:
            if may_ask:
                raise
            sides.append(other)
    texts = []
    for side in sides:
        texts.append([segment.text for segment in side])
    return texts


def _in_order_of(first: list[Segment], other: list[Segment], files: str) -> list[Segment]:
    first_documents = _by_document(first)
    other_documents = _by_document(other)
    if first_documents.keys().isdisjoint(other_documents):
        # The order is all that there is to go by, as for news.en and news.de.
        is_one_document = len(first_documents) <= 1 and len(other_documents) <= 1
        are_named = "" not in first_documents and "" not in other_documents
        if is_one_document:
            return _document_in_order_of(first, other, files)
        if are_named and _ids(first) == _ids(other):
            return other
        raise _unpaired(files, "they have no docid in common")

    unshared = first_documents.keys() ^ other_documents.keys()
    if unshared:
        raise _unpaired(files, f"only one has the document {min(unshared)!r}")
    partners = {}
    for name, document in first_documents.items():
        partners[name] = iter(_document_in_order_of(document, other_documents[name], files))
    return [next(partners[segment.document]) for segment in first]


def _document_in_order_of(first: list[Segment], other: list[Segment], files: str) -> list[Segment]:
    first_ids = _ids(first)
    other_ids = _ids(other)
    segment_of_id = dict(zip(other_ids, other, strict=True))
    if len(first) == len(other) == len(segment_of_id) and set(first_ids) == set(other_ids):
        return [segment_of_id[segment_id] for segment_id in first_ids]
    if len(first) == len(other) and (first_ids == other_ids or _only_count(first_ids, other_ids)):
        return other
    unshared = set(first_ids) ^ set(other_ids)
    fault = f"only one has the segment {min(unshared)!r}" if unshared else "the segments differ"
    if first and first[0].document:
        fault += f" in the document {first[0].document!r}"
    raise _unpaired(files, fault)


def _only_count(*sides: list[str]) -> bool:
    """Whether the ids say no more than the order does: one file may count on across documents."""
    for ids in sides:
        start = int(ids[0]) if re.fullmatch(r"\d{1,9}", ids[0]) else 0
        if any(ids) and ids != [str(start + offset) for offset in range(len(ids))]:
            return False
    return True


def _by_document(side: list[Segment]) -> dict[str, list[Segment]]:
    documents: dict[str, list[Segment]] = {}
    for segment in side:
        documents.setdefault(segment.document, []).append(segment)
    return documents


def _ids(side: list[Segment]) -> list[str]:
    return [segment.id for segment in side]


def _unpaired(files: str, fault: str) -> DataError:
    return DataError(
        f"{files} cannot be paired by their ids: {fault}. Give both the same documents and "
        "segments, with the same ids. Plain text, a segment a line, is paired by its order."
    )
