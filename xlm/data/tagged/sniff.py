"""Guessing whether a file holds tagged words, and its layout.

The dialect, the titles and the header are found as in any table. columns.py picks the columns.
"""

import dataclasses
import itertools
import re
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from xlm.data.converters import CONLLU, WORKBOOK
from xlm.data.file_names import suffix_language
from xlm.data.files import file_type, unpacked_name
from xlm.data.languages import UNDETERMINED
from xlm.data.layout import Dialect, FileLayout
from xlm.data.sniff import SAMPLE_ROWS, converter_of, head_lines, is_json, sniff_text, start_of
from xlm.data.sniff_table import sniff_lines
from xlm.data.table_sample import TEXT_WORDS, Sample
from xlm.data.tabular import filled_width, parse_json
from xlm.data.tagged import columns
from xlm.data.tagged.columns import mostly
from xlm.data.tagged.offsets import UNITS, count_fitting_edges
from xlm.data.tagged.records import (
    AnnotatedText,
    JsonLines,
    Offsets,
    Record,
    as_annotation,
    read_records,
)
from xlm.data.tagged.rows import COMMENT, NO_COLUMN, SPACES, Conll, ConllU, split_rows
from xlm.data.tagged.schemes import OUTSIDE, find_spelling, in_span
from xlm.data.tagged.sentence import TaggedFile
from xlm.data.tagged.sentence_rows import SentenceRows, is_list, items_in
from xlm.errors import DataError, listed

SUFFIXES = (".conll", ".conllu", ".bio", ".iob", ".iob2", ".bmes", ".ner", ".pos")

# About a hundred sentences: enough for a column of names to show more than O.
HEAD_LINES = 2000
_LONGEST_ROW = 2000  # characters: room for a word's sentence in a further column
_MOST_TITLES = 5  # more lines than this without a tag are words that lack one
# More rows than this without a sentence's end are running text, and not one sentence.
_MOST_WORDS_IN_A_SENTENCE = 200
# The keys of an annotation tool's spans and of its text, in order of preference.
_SPAN_KEYS = ("label", "labels", "entities", "ents", "spans", "annotations")
_TEXT_KEYS = ("text", *sorted(TEXT_WORDS), "data")


def sniff_tagged(
    path: Path,
    encoding: str | None,
    asked: Sequence[str] = (),
    labels: Collection[str] | None = None,
) -> FileLayout | None:
    """Return the file's layout, or None for other text.

    `asked` is the tags' column, perhaps after the words'. `labels` are given for a trained
    tagger's input, whose words need no tags.
    """
    converter = converter_of(path, encoding)
    if converter == CONLLU or file_type(path) == ".conllu":
        layout = sniff_text(path, encoding)
        return dataclasses.replace(layout, converter=CONLLU, fields=tuple(asked))
    if holds_records(path, encoding):
        return _sniff_records(path, encoding, asked, needs_tags=labels is None)
    if converter not in ("", WORKBOOK):
        return None
    head = read_head(path, encoding, asked)
    if head is None:
        return None
    if _has_sentence_rows(head):
        layout = head.layout(sniff_text(path, encoding), asked)
        return dataclasses.replace(layout, labels=(), extras={"has_sentence_rows": True})
    if not _is_tagged(head, asked, labels):
        return None
    return head.layout(sniff_text(path, encoding), asked)


def reader_for(path: Path, layout: FileLayout) -> TaggedFile:
    if layout.converter == CONLLU:
        return ConllU(path, layout)
    if "unit" in layout.extras:
        return Offsets(path, layout)
    if layout.is_json:
        return JsonLines(path, layout)
    if "has_sentence_rows" in layout.extras:
        return SentenceRows(path, layout)
    return Conll(path, layout)


def without_titles(path: Path, encoding: str | None, layout: FileLayout) -> FileLayout:
    """Pass over the first lines of a file without a header, as long as they have no tag."""
    reader = reader_for(path, layout)
    if not isinstance(reader, Conll) or layout.header or layout.columns[1] == NO_COLUMN:
        return layout
    tag_by_line: dict[int, str] = {}
    for sentence in reader.parse(first_lines(path, encoding)):
        tag_by_line.update(zip(sentence.line_numbers, sentence.tags, strict=True))
    counts = Counter(tag_by_line.values())
    spelling = find_spelling(counts)
    are_capitals = mostly(tag.isupper() for tag in counts.elements())

    last_title = 0
    for number, tag in itertools.islice(tag_by_line.items(), _MOST_TITLES + 1):
        if spelling:
            is_tag = spelling.parse(tag) is not None
        else:
            # In "My corpus", the second word stands where a tag would.
            is_stray = are_capitals and counts[tag] == 1 and tag != tag.upper()
            is_tag = bool(tag) and not is_stray
        if is_tag:
            break
        last_title = number
    else:
        return layout
    if not last_title:
        return layout
    layout = dataclasses.replace(layout, header_line=last_title)
    return layout.with_notes([f"the text up to line {last_title} has no tags: it is a title"])


def language_in_name(path: Path, language: str) -> str:
    """Correct the `language` of a suffix. That of train.yo.bio only looks like one."""
    name = unpacked_name(path)
    if name.suffix.lower() not in SUFFIXES or language not in (UNDETERMINED, name.suffix[1:]):
        return language
    treebank = re.match(r"([a-z]{2,3})_\w+-ud-", name.stem)  # as in yo_ytb-ud-test.conllu
    code = treebank[1] if treebank else Path(name.stem).suffix.removeprefix(".")
    return suffix_language(code) or UNDETERMINED


# JSON


def holds_records(path: Path, encoding: str | None) -> bool:
    return is_json(path, encoding) or bool(re.match(r'\[\s*[\[{]\s*"', start_of(path, encoding)))


def is_json_document(path: Path, encoding: str | None) -> bool:
    """Whether the file is one JSON value with all the records, and not JSON Lines."""
    if converter_of(path, encoding):
        return False
    start = start_of(path, encoding)
    first_line, _, rest = start.partition("\n")
    if re.match(r"\[\s*[\[{]", start) or first_line.strip() == "{":
        return True
    value = None if rest.strip() else parse_json(first_line)
    return start.startswith('{"classes"') or (isinstance(value, dict) and "classes" in value)


def _sniff_records(
    path: Path, encoding: str | None, asked: Sequence[str], needs_tags: bool
) -> FileLayout | None:
    layout = dataclasses.replace(sniff_text(path, encoding), is_json=True)
    if is_json_document(path, encoding):
        layout = dataclasses.replace(layout, extras={"is_document": True})
    head = itertools.islice(read_records(path, layout), HEAD_LINES)
    records = [record for _, _, record in head if record]

    with_words = _with_word_lists(layout, records[:SAMPLE_ROWS], asked)
    if with_words and (with_words.fields[1] or not needs_tags):
        return with_words
    return _with_offsets(path, layout, records, asked) or with_words


def _with_word_lists(
    layout: FileLayout, records: Sequence[Record], asked: Sequence[str]
) -> FileLayout | None:
    """Find the keys of the words and of the tags. Return None if there is no list of words."""
    list_keys = []
    for record in records:
        for key, value in record.items():
            is_list = isinstance(value, list) and value and isinstance(value[0], str | int)
            if is_list and key not in list_keys:
                list_keys.append(key)
    word_index = columns.named_words(list_keys)
    word_key = "" if word_index is None else list_keys[word_index]
    if len(asked) > 1:
        word_key = _find_key(list_keys, asked[:1])
    if not word_key:
        return None

    tag_index = columns.named_tags(list_keys)
    tag_key = "" if tag_index is None else list_keys[tag_index]
    if asked:
        tag_key = _find_key(list_keys, asked[-1:])
    layout = dataclasses.replace(layout, fields=(word_key, tag_key))
    if tag_key and len(list_keys) > 2 and not asked:
        note = f"{tag_key} has the tags; --columns picks among {listed(list_keys)}"
        return layout.with_notes([note])
    return layout


def _with_offsets(
    path: Path, layout: FileLayout, records: Sequence[Record], asked: Sequence[str]
) -> FileLayout | None:
    """Find the keys of the text and of its spans. Return None if there are no spans."""
    span_keys = []
    characters: Counter[str] = Counter()  # by key
    for record in records:
        for key, value in record.items():
            if isinstance(value, str):
                characters[key] += len(value)
            elif isinstance(value, list) and any(map(as_annotation, value[:1])):
                span_keys.append(key)
    if not span_keys or not characters:
        return None
    span_key = _find_key(span_keys, asked[-1:] or [*_SPAN_KEYS, *span_keys])
    longest_key, _ = characters.most_common(1)[0]
    text_key = _find_key(list(characters), asked[:-1] or [*_TEXT_KEYS, longest_key])
    if not span_key or not text_key:
        raise DataError(
            f"{path} has no text with spans for --columns {' '.join(asked)}. Its texts are "
            f"{listed(characters)}, and its spans {listed(dict.fromkeys(span_keys))}."
        )
    layout = dataclasses.replace(layout, fields=(text_key, span_key))
    return dataclasses.replace(layout, extras={**layout.extras, "unit": _find_unit(path, layout)})


def _find_key(keys: Sequence[str], names: Sequence[str]) -> str:
    """Return the key that is the first of `names` in any case, or "" if there is none."""
    spellings = {key.casefold(): key for key in keys}
    for name in names:
        if name.casefold() in spellings:
            return spellings[name.casefold()]
    return ""


def _find_unit(path: Path, layout: FileLayout) -> str:
    """Return what the offsets count. The first emoji may come late, so this reads all records."""
    fitting_edges: Counter[str] = Counter()
    for _, _, record in read_records(path, layout):
        with suppress(DataError):  # the reader reports it
            annotated = AnnotatedText.of(record or {}, *layout.fields)
            text = annotated.text
            if annotated.annotations and (not text.isascii() or "\r" in text):
                for unit in UNITS:
                    fitting_edges[unit] += count_fitting_edges(text, annotated.annotations, unit)
    return max(UNITS, key=lambda unit: fitting_edges[unit])


# A word a line


@dataclass(frozen=True)
class Head:
    """What a file's first lines show, if they are split by one dialect."""

    dialect: Dialect
    header: tuple[str, ...]
    header_line: int
    notes: tuple[str, ...]
    table: Sample  # the regular rows
    irregular_rows: int
    rows_after_blanks: list[int]  # their indices in the table

    @property
    def is_mostly_regular(self) -> bool:
        return len(self.table.rows) > self.irregular_rows

    @property
    def names_words(self) -> bool:
        return columns.named_words(self.table.names) is not None

    @cached_property
    def chosen(self) -> tuple[int, int]:
        """The columns of the words and of the tags, unless the user asks for others."""
        return columns.choose_columns(self.table)

    @property
    def has_prose(self) -> bool:
        """A table of sentences, perhaps with their ids or labels, is regular too."""
        for column in self.chosen:
            if column != NO_COLUMN and mostly(" " in cell for cell in self.table.cells(column)):
                return True
        return False

    def layout(self, text_layout: FileLayout, asked: Sequence[str]) -> FileLayout:
        table = self.table
        word_column, tag_column = self.chosen
        if asked:
            tag_column = table.asked(asked[-1])
        if len(asked) > 1:
            word_column = table.asked(asked[0])

        notes = list(self.notes)
        if table.width > 2 and tag_column != NO_COLUMN and not asked:
            notes.append(
                f"column {table.label(word_column)} has the words, and {table.label(tag_column)} "
                "the tags; --columns picks others"
            )
        tags = set()
        if tag_column != NO_COLUMN:
            # The reader tells the word "#" from a comment by these.
            tags = {row[tag_column] for row in table.rows if not row[0].startswith("#")} - {""}
        others = [
            column for column in range(table.width) if column not in (word_column, tag_column)
        ]
        return dataclasses.replace(
            text_layout.with_notes(notes),
            dialect=self.dialect,
            header=self.header,
            header_line=self.header_line,
            width=table.width,
            columns=(word_column, tag_column),
            labels=tuple(sorted(tags)),
            extras=self._sentence_ends(others),
        )

    def _sentence_ends(self, other_columns: Sequence[int]) -> dict[str, object]:
        """Find what ends a sentence: ids, blank rows, the words' numbers, or else full stops."""
        table = self.table
        ids = columns.id_columns(table, other_columns)
        ids_by_row = columns.filled_down(table, ids)
        inner_blanks = 0
        for row in self.rows_after_blanks:
            if ids_by_row[row] == ids_by_row[row - 1]:
                inner_blanks += 1
        # Among sentences' ids a blank row is a slip, but among documents' it ends a sentence.
        ends_at_blanks = inner_blanks >= len(columns.runs(table, ids)) - 1
        if ends_at_blanks and self.rows_after_blanks and not self.header:
            ids = []  # some feature, which changes seldom

        position_column = NO_COLUMN
        ends = len(self.rows_after_blanks) + len(columns.runs(table, ids))
        has_ends = len(table.rows) <= _MOST_WORDS_IN_A_SENTENCE * ends
        if not self.rows_after_blanks or not has_ends:
            position_column = columns.position_column(table, other_columns)
        return {
            "id_columns": ids,
            "ends_at_blanks": ends_at_blanks,
            "position_column": position_column,
            "ends_at_stops": ends == 1 and not has_ends and position_column == NO_COLUMN,
        }


def first_lines(path: Path, encoding: str | None) -> list[str]:
    """Return the lines that guesses rest on. One that is no word's row is cut, to be quick."""
    return [line[:_LONGEST_ROW] for line in head_lines(path, encoding)[:HEAD_LINES]]


def read_head(path: Path, encoding: str | None, asked: Sequence[str]) -> Head | None:
    """Split the first lines as a table's, or else at spaces. Return None if they have no rows."""
    lines = first_lines(path, encoding)
    head = _head_of(path, lines, asked, is_spaced=False)
    if head and head.table.width > 1 and head.is_mostly_regular:
        # The words or features of a spaced file may have a comma or a bar on every line.
        is_sure = head.dialect.delimiter == "\t" or head.names_words
        if is_sure or not head.has_prose:
            return head
    return _head_of(path, lines, asked, is_spaced=True)


def _head_of(path: Path, lines: list[str], asked: Sequence[str], is_spaced: bool) -> Head | None:
    table_lines = []
    for _, line, cells in split_rows(lines, SPACES):
        if not cells or COMMENT.match(line):
            table_lines.append("")
        else:
            table_lines.append("\t".join(cells) if is_spaced else line)
    try:
        layout = sniff_lines(
            path, FileLayout(), table_lines.copy, columns.TaggedHeader(asked=asked)
        )
    except DataError:
        return None
    if not is_spaced and layout.width == 1:
        return None
    dialect = SPACES if is_spaced else layout.dialect
    # Without a header, a row of one cell is no title, but a word whose tag is blank.
    header_line = layout.header_line if layout.header else 0
    header = layout.header[: filled_width(list(layout.header))]

    rows = []
    for number, line, cells in split_rows(lines, dialect):
        repeats_header = bool(header) and tuple(cells) == layout.header
        if number > header_line and not repeats_header and not COMMENT.match(line):
            rows.append(cells)
    return _with_rows(path, rows, dialect, header, header_line, layout.notes if header else ())


def _with_rows(
    path: Path,
    rows: Sequence[list[str]],
    dialect: Dialect,
    header: tuple[str, ...],
    header_line: int,
    notes: tuple[str, ...],
) -> Head | None:
    filled_rows = list(filter(None, rows))
    if not filled_rows:
        return None
    width, _ = Counter(map(len, filled_rows)).most_common(1)[0]
    names = list(header)
    # Blank columns at the end are a spreadsheet's padding.
    used_width = max(filled_width(row[:width]) for row in filled_rows)
    if header and len(header) == used_width - 1 and all(row[0].isdecimal() for row in filled_rows):
        names.insert(0, "")  # R leaves its row numbers unnamed
    width = max(len(names), used_width, min(2, width))

    regular_rows: list[list[str]] = []
    rows_after_blanks = []
    follows_blank = False
    for row in rows:
        # Blank cells may be left off a row's end, but a title or a comment has too few anyway.
        is_short = len(row) < width and (dialect == SPACES or len(row) == 1 or row[:1] == ["#"])
        if not row:
            follows_blank = bool(regular_rows)
        elif not is_short and filled_width(row) <= width:
            if follows_blank:
                rows_after_blanks.append(len(regular_rows))
            follows_blank = False
            regular_rows.append((row + [""] * width)[:width])
    if not regular_rows:
        return None
    return Head(
        dialect=dialect,
        header=header,
        header_line=header_line,
        notes=notes,
        table=Sample(path, names, regular_rows, width),
        irregular_rows=len(filled_rows) - len(regular_rows),
        rows_after_blanks=rows_after_blanks,
    )


def _has_sentence_rows(head: Head) -> bool:
    """Whether a cell has a sentence's words, and another as many tags."""
    word_column, tag_column = head.chosen
    word_cells = head.table.cells(word_column)
    if head.dialect == SPACES or not mostly(len(items_in(cell)) > 1 for cell in word_cells):
        return False
    if head.names_words and mostly(map(is_list, word_cells)):
        return True
    if tag_column == NO_COLUMN:
        return False
    tags: Counter[str] = Counter()
    are_as_many = []
    for row in head.table.rows:
        row_tags = items_in(row[tag_column])
        tags.update(row_tags)
        are_as_many.append(len(row_tags) == len(items_in(row[word_column])))
    # A gloss or a short translation also has as many words.
    are_tags = find_spelling(tags) or columns.named_tags([head.table.names[tag_column]]) is not None
    return mostly(are_as_many) and bool(are_tags)


def _is_tagged(head: Head, asked: Sequence[str], labels: Collection[str] | None) -> bool:
    """Tell tagged words from plain text, for a tagger. text.py is stricter, for other tasks."""
    if file_type(head.table.path) in SUFFIXES:
        return True
    if not head.is_mostly_regular:
        return False
    if head.names_words or (head.header and len(asked) > 1):
        return True
    word_column, _ = head.chosen
    name = head.table.names[word_column]
    lacks_words = columns.named_tags([name]) is not None or columns.names_numbers(name)
    if head.has_prose or lacks_words:
        return False

    width = head.table.width
    has_breaks = bool(head.rows_after_blanks)
    is_delimited = head.dialect != SPACES
    if labels is not None:
        # A tagger is also given plain sentences, and short ones look like rows: ask for more.
        if width == 1:
            return has_breaks and not head.irregular_rows
        return head.dialect.delimiter == "\t" or _has_tags(head, labels)
    if width == 1:
        return False
    return width == 2 or has_breaks or is_delimited or bool(asked) or _has_tags(head, labels=())


def _has_tags(head: Head, labels: Collection[str]) -> bool:
    _, tag_column = head.chosen
    return mostly(_looks_like_tag(row[tag_column], labels) for row in head.table.rows)


def _looks_like_tag(cell: str, labels: Collection[str]) -> bool:
    if cell in (OUTSIDE, "o", "_") or cell in labels:
        return True
    # A single capital may be a word, as in "Elizabeth I".
    return len(cell) > 1 and (in_span(cell) or cell.isupper())
