"""Guessing the layout of a file of tagged words: its format, and where its words and tags are."""

import dataclasses
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from xlm.data.converters import CONLLU
from xlm.data.files import file_type, read_lines
from xlm.data.formats import ReadOptions
from xlm.data.header import holds_asked_names
from xlm.data.layout import FileLayout
from xlm.data.sniff import is_json, sniff_text
from xlm.data.tabular import parse_record
from xlm.errors import DataError, listed
from xlm.tag.files import COMMENT, conll_cells, is_conll_break, raw_lines
from xlm.tag.spans import OUTSIDE, in_span, is_span_tag

SUFFIXES = (".conll", ".conllu", ".bio", ".iob", ".iob2", ".bmes", ".ner", ".pos")
# In order of preference, as keys of JSON and as names in a header.
_WORD_NAMES = ("words", "tokens", "word", "token", "form")
_TAG_NAMES = (
    "tags",
    "tag",
    "labels",
    "label",
    "ner_tags",
    "ner",
    "upos",
    "pos_tags",
    "pos",
    "xpos",
)

# About a hundred sentences: enough for a column of names to show more than O.
_HEAD_LINES = 2000
# A damaged first line is then reported by the reader, and does not hide that the file is tagged.
_JSON_HEAD_LINES = 10
_ID = re.compile(r"(?i)(sent\w*\W*)?[\d.-]*")  # such as 12, 7-1 and "Sentence: 3", or a blank
_PLACEHOLDERS = {"_", "-", ""}
_NO_COLUMN = -1


def sniff_tagged(
    path: Path, options: ReadOptions, labels: Collection[str] | None = None
) -> FileLayout | None:
    """Return the file's layout, or None for other text.

    `labels` are given for a trained tagger's input, whose words need no tags.
    """
    layout = sniff_text(path, options.encoding)
    asked = options.column_names  # the tags' column, perhaps after the words'
    if layout.converter == CONLLU or file_type(path) == ".conllu":
        return dataclasses.replace(layout, converter=CONLLU, fields=tuple(asked))
    if is_json(path, options.encoding):
        return _sniff_json_lines(path, layout, asked, needs_tags=labels is None)
    if layout.converter:
        return None
    return _sniff_conll(path, layout, asked, labels)


# JSON Lines


def _sniff_json_lines(
    path: Path, layout: FileLayout, asked: Sequence[str], needs_tags: bool
) -> FileLayout | None:
    """Find the keys of the words and of the tags. Return None if there is no list of words."""
    record = _first_record(path, layout)
    list_keys = [key for key, value in record.items() if isinstance(value, list)]
    word_key = _find_key(list_keys, asked[:-1] or _WORD_NAMES)
    if not word_key:
        return None

    asked_tag_key = asked[-1] if asked else ""
    if not needs_tags:
        tag_key = ""
    elif asked_tag_key:
        tag_key = _find_key(list_keys, [asked_tag_key]) or asked_tag_key
    else:
        tag_key = _find_key(list_keys, _TAG_NAMES)

    layout = dataclasses.replace(layout, is_json=True, fields=(word_key, tag_key))
    if len(list_keys) > 2 and not asked:
        note = f"{tag_key} has the tags; --columns picks among {listed(list_keys)}"
        return layout.with_notes([note])
    return layout


def _first_record(path: Path, layout: FileLayout) -> dict[str, Any]:
    lines = (line for line in read_lines(path, layout) if line.strip())
    for line in itertools.islice(lines, _JSON_HEAD_LINES):
        record = parse_record(line)
        if record:
            return record
    return {}


def _find_key(keys: Sequence[str], names: Sequence[str]) -> str:
    """Return the key that is the first of `names` in any case, or "" if there is none."""
    spellings = {key.casefold(): key for key in keys}
    for name in names:
        if name.casefold() in spellings:
            return spellings[name.casefold()]
    return ""


# CoNLL: the file's first lines


@dataclass(frozen=True)
class _Header:
    line_number: int = 0  # 0 if the file has no header
    names: Sequence[str] = ()  # casefolded
    comma: str = ""  # CSV's separator. Only a header shows that a comma is no word


@dataclass(frozen=True)
class _Head:
    """What a file's first lines show."""

    path: Path
    header: _Header
    width: int  # the cells of a regular row
    rows: list[list[str]]  # the regular ones, without the header
    is_mostly_regular: bool
    is_all_regular: bool
    has_tabs: bool
    has_breaks: bool  # between its rows

    @cached_property
    def columns(self) -> list[Sequence[str]]:
        return list(zip(*self.rows, strict=True))


def _sniff_conll(
    path: Path, layout: FileLayout, asked: Sequence[str], labels: Collection[str] | None
) -> FileLayout | None:
    head = _read_head(path, layout, asked)
    if not _is_conll(head, asked, labels):
        return None

    word_column, tag_column = _choose_columns(head, asked)
    if head.width > 2:
        note = f"column {word_column + 1} has the words, and {tag_column + 1} the tags"
        if not asked:
            note += "; --columns picks others"
        layout = layout.with_notes([note])
    # The reader tells the word "#" from a comment by these.
    tags = {row[tag_column] for row in head.rows if not row[0].startswith("#")}
    return dataclasses.replace(
        layout,
        header_line=head.header.line_number,
        width=head.width,
        columns=(word_column, tag_column),
        labels=tuple(sorted(tags)),
        extras={
            "comma": head.header.comma,
            "has_tabs": head.has_tabs,
            "numbers_sentences": word_column > 0 and _first_column_numbers_sentences(head),
        },
    )


def _read_head(path: Path, layout: FileLayout, asked: Sequence[str]) -> _Head:
    lines = list(itertools.islice(raw_lines(path, layout), _HEAD_LINES))
    first_row = _first_row_number(lines)
    header = _Header()
    if first_row:
        header = _parse_header(lines[first_row - 1], first_row, asked)

    rows = {}  # by line number, with the header
    for line_number, line in enumerate(lines, start=1):
        if _is_row(line, header.comma):
            rows[line_number] = conll_cells(line, header.comma)
    widths = Counter(map(len, rows.values()))
    width = len(header.names)
    if rows and not header.names:
        width, _ = widths.most_common(1)[0]

    regular_rows = []
    for line_number, cells in rows.items():
        if len(cells) == width and line_number != header.line_number:
            regular_rows.append(cells)
    lines_between_rows = lines[first_row : max(rows, default=0)]
    return _Head(
        path=path,
        header=header,
        width=width,
        rows=regular_rows,
        is_mostly_regular=2 * widths[width] > len(rows),
        is_all_regular=len(widths) == 1,
        has_tabs=_mostly("\t" in lines[line_number - 1] for line_number in rows),
        has_breaks=any(is_conll_break(line, header.comma) for line in lines_between_rows),
    )


def _is_row(line: str, comma: str) -> bool:
    return not is_conll_break(line, comma) and not COMMENT.match(line)


def _first_row_number(lines: Sequence[str]) -> int:
    """Count from 1, and return 0 if there are only breaks and comments."""
    for line_number, line in enumerate(lines, start=1):
        if _is_row(line, comma=""):
            return line_number
    return 0


def _parse_header(line: str, line_number: int, asked: Sequence[str]) -> _Header:
    """A header names both words and tags, or else the columns that --columns asks for."""
    for comma in (",", ";", ""):
        names = [cell.casefold() for cell in conll_cells(line, comma)]
        names_words = not set(names).isdisjoint(_WORD_NAMES)
        names_tags = not set(names).isdisjoint(_TAG_NAMES)
        if (names_words and names_tags) or holds_asked_names(names, asked):
            return _Header(line_number, names, comma)
    return _Header()


def _mostly(truths: Iterable[bool]) -> bool:
    counts = Counter(truths)
    return counts[True] > counts[False]


# CoNLL: telling it from plain text


def _is_conll(head: _Head, asked: Sequence[str], labels: Collection[str] | None) -> bool:
    has_header = bool(head.header.line_number)
    if file_type(head.path) in SUFFIXES or (has_header and head.is_mostly_regular):
        return bool(head.rows)
    if not head.is_mostly_regular:
        return False
    # A table of sentences, perhaps after their ids, is regular too.
    if _mostly(" " in "".join(row[:2]) for row in head.rows):
        return False

    if labels is not None:
        # A tagger is also given plain sentences, and short ones look like rows: ask for more.
        if head.width == 1:
            return head.has_breaks and head.is_all_regular
        return head.has_tabs or _ends_in_tags(head, labels)
    if head.width == 1:
        return False
    if head.width == 2 or head.has_breaks or head.has_tabs or asked:
        return True
    return _ends_in_tags(head, labels=())


def _ends_in_tags(head: _Head, labels: Collection[str]) -> bool:
    return _mostly(_looks_like_tag(row[-1], labels) for row in head.rows)


def _looks_like_tag(cell: str, labels: Collection[str]) -> bool:
    if cell in (OUTSIDE, "_") or cell in labels:
        return True
    # A single capital may be a word, as in "Elizabeth I".
    return len(cell) > 1 and (in_span(cell) or cell.isupper())


# CoNLL: choosing its columns


def _choose_columns(head: _Head, asked: Sequence[str]) -> tuple[int, int]:
    """Return the index of the words' column and of the tags'."""
    word_column = _named_column(head, _WORD_NAMES)
    if word_column is None:
        word_column = _first_column_after_ids(head)
    if asked:
        asked_columns = [_asked_column(head, name) for name in asked]
        if len(asked_columns) > 1:
            word_column = asked_columns[0]
        return word_column, asked_columns[-1]

    tag_column = _named_column(head, _TAG_NAMES)
    if tag_column is not None:
        return word_column, tag_column
    return _columns_by_content(head, word_column)


def _named_column(head: _Head, names: Sequence[str]) -> int | None:
    for name in names:
        if name in head.header.names:
            return head.header.names.index(name)
    return None


def _asked_column(head: _Head, name: str) -> int:
    """Return the column that --columns means by a name or by a number from 1."""
    column = _named_column(head, [name.casefold()])
    if column is not None:
        return column
    if not name.isdecimal() or not 1 <= int(name) <= head.width:
        raise DataError(
            f"{head.path} has no column {name}. Give --columns a number from 1 to "
            f"{head.width}; its first row is: {' '.join(head.rows[0])[:80]}"
        )
    return int(name) - 1


def _first_column_after_ids(head: _Head) -> int:
    column = 0
    # The last two are never ids, since the words and the tags need a column each.
    while column < head.width - 2 and all(map(_ID.fullmatch, head.columns[column])):
        column += 1
    return column


def _columns_by_content(head: _Head, word_column: int) -> tuple[int, int]:
    """The tags are the last column of BIO after the words, or else the last that is filled."""
    later_columns = range(word_column + 1, head.width)
    bio_columns = [column for column in later_columns if _is_bio(head.columns[column])]
    if len(bio_columns) > 1:
        outer = head.columns[bio_columns[-2]]
        inner = head.columns[bio_columns[-1]]
        if _are_nested_names(outer, inner, has_ids=word_column > 0):
            bio_columns.pop()
    if bio_columns:
        return word_column, bio_columns[-1]

    # The tags come first in MIT's corpora. A bare O, B or I proves nothing: it may be a word.
    first_cells = head.columns[word_column]
    if later_columns and _is_bio(first_cells) and set(first_cells) - {OUTSIDE, "B", "I"}:
        return word_column + 1, word_column

    for column in reversed(later_columns):
        if set(head.columns[column]) - _PLACEHOLDERS:
            return word_column, column
    return word_column, _NO_COLUMN


def _is_bio(cells: Sequence[str]) -> bool:
    return _mostly(map(is_span_tag, cells))


def _are_nested_names(outer: Sequence[str], inner: Sequence[str], has_ids: bool) -> bool:
    """Whether `inner` marks names within those of `outer`, with the same types, as in GermEval."""
    inner_types = _span_types(inner)
    if not inner_types:
        # GermEval numbers its words. CoNLL-2003 does not, and has its names after BIO chunks.
        return has_ids
    return inner_types <= _span_types(outer)


def _span_types(tags: Sequence[str]) -> set[str]:
    return {tag[2:] for tag in tags if tag != OUTSIDE}


def _first_column_numbers_sentences(head: _Head) -> bool:
    """A sentence's number is repeated, or left blank, on the rows after its first."""
    if head.has_breaks:
        return False
    neighbours = itertools.pairwise(head.columns[0])
    return _mostly(cell in ("", previous) for previous, cell in neighbours)
