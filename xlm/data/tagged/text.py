"""A tagged file as plain text, for every task and command but tagging: its sentences.

Nobody has said that the file is tagged, so it must show that beyond doubt. A word list, a
dictionary and a lexicon of parts of speech are left to the other readers.
"""

import dataclasses
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from xlm.data.blocks import BadRows, Block, Findings, TextRow, blocks_of, pieces_of
from xlm.data.converters import WORKBOOK
from xlm.data.files import file_type
from xlm.data.formats import ALIGNED, TABLE, TEXT, Claim, DataFormat, ReadOptions, Source
from xlm.data.layout import FileLayout
from xlm.data.sniff import SAMPLE_ROWS, converter_of, head_lines, sniff_text
from xlm.data.table_sample import TEXT_WORDS
from xlm.data.tabular import parse_record
from xlm.data.tagged.columns import mostly, named_words
from xlm.data.tagged.rows import FULL_STOPS, Conll
from xlm.data.tagged.schemes import find_spelling
from xlm.data.tagged.sentence import Sentence
from xlm.data.tagged.sniff import (
    Head,
    first_lines,
    holds_records,
    is_json_document,
    language_in_name,
    read_head,
    reader_for,
    sniff_tagged,
    without_titles,
)
from xlm.errors import DataError
from xlm.text.tokenizer import Tokenizer

# Unlike .pos and .bio, which may be positive reviews and biographies.
_SURE_SUFFIXES = (".conll", ".iob", ".iob2", ".bmes")
_LIST_START = re.compile(r"""(^|[,;\t])"?\[['"]""")  # in a row's cell
_NOTE = "it has tagged words, and only its sentences are read"


class TaggedSentences(DataFormat):
    """A row is a sentence, without its tags."""

    layout = "tagged sentences"

    def claim(self, path: Path, language: str, options: ReadOptions) -> Claim:
        # A resumed run goes on as it began, and a document is learnt verbatim.
        if options.stored_readings(path, [self.layout]):
            return Claim.BY_CONTENT
        if options.stored_readings(path, [TEXT, TABLE, ALIGNED]) or options.lines == "document":
            return Claim.NONE
        if _sure_layout(path, options.encoding, options.column_names):
            return Claim.BY_CONTENT
        return Claim.NONE

    def source(self, path: Path, language: str, options: ReadOptions) -> Source:
        return Source((language_in_name(path, language),), self.layout, ((path,),), options, self)

    def sniff(self, source: Source, path: Path) -> FileLayout:
        layout = _sure_layout(path, source.options.encoding, source.options.column_names)
        assert layout is not None  # or the file would not have been claimed
        return layout.with_notes([_NOTE])

    def read(self, source: Source, file: int, findings: Findings) -> Iterator[Block]:
        return blocks_of(_text_rows(source, file, findings), file)

    def encode(
        self, source: Source, blocks: Iterable[tuple[str, Block]], tokenizer: Tokenizer, to: Path
    ) -> None:
        """There is nothing but the text."""

    def load(self, source: Source, sides: Sequence[Any], folder: Path, split: str) -> None:
        return None


class AlignedFiles(DataFormat):
    """Files with a side each. One of tagged words is aligned by its sentences, not by its lines."""

    def sniff(self, source: Source, path: Path) -> FileLayout:
        options = source.options
        if not source.is_resumed and options.lines != "document":
            layout = _sure_layout(path, options.encoding, asked=())
            if layout:
                return layout.with_notes([_NOTE])
        return super().sniff(source, path)


def sentences_in(path: Path, layout: FileLayout) -> Iterator[str]:
    return (sentence.text for sentence in reader_for(path, layout).sentences() if sentence.words)


def _text_rows(source: Source, file: int, findings: Findings) -> Iterator[TextRow]:
    path = source.paths[file]
    bad_rows = BadRows(path, file, findings, "Repair them, or give the sentences as plain text.")
    for sentence in reader_for(path, source.file_layout(file)).sentences():
        for number in sorted(sentence.faults.keys() - sentence.line_numbers):
            bad_rows.drop(number, sentence.faults[number], sentence.lines[number])
        bad_rows.good += len(set(sentence.line_numbers))
        if sentence.text:
            pieces = list(pieces_of(sentence.text))
            for index, piece in enumerate(pieces):
                yield sentence.line_numbers[0], [piece], index == 0, index == len(pieces) - 1
    bad_rows.check()


def sentences_of(
    path: Path, encoding: str | None, asked: Sequence[str] = ()
) -> Iterator[str] | None:
    """Return a tagged file's sentences, or None for any other file. `asked` is --columns."""
    layout = _sure_layout(path, encoding, asked)
    if layout is None:
        return None
    return (sentence.text for sentence in reader_for(path, layout).sentences())


def _sure_layout(path: Path, encoding: str | None, asked: Sequence[str]) -> FileLayout | None:
    """With --columns, the file is a table like any other, unless that names just the words."""
    if holds_records(path, encoding):
        layout = _records_layout(path, encoding)
        word_names = layout.fields[:1] if layout else ()
    elif _may_have_lists_of_words(path, encoding):
        layout = sniff_tagged(path, encoding)
        word_names = tuple(layout.column_names[:1]) if layout else ()
    else:
        head = _sure_head(path, encoding)
        if head is None:
            return None
        layout = without_titles(path, encoding, head.layout(sniff_text(path, encoding), asked=()))
        word_column, _ = head.chosen
        word_names = (head.table.names[word_column], str(word_column + 1))
    if asked and " ".join(asked).casefold() not in map(str.casefold, word_names):
        return None
    return layout and dataclasses.replace(layout, notes=sniff_text(path, encoding).notes)


def _records_layout(path: Path, encoding: str | None) -> FileLayout | None:
    """JSON Lines with a field of text are a table, whatever else they have."""
    if not is_json_document(path, encoding):
        first_line = next(filter(str.strip, head_lines(path, encoding)), "")
        record = parse_record(first_line) or {}
        has_prose = any(isinstance(value, str) and " " in value for value in record.values())
        word_index = named_words(list(record))
        words = None if word_index is None else list(record.values())[word_index]
        if has_prose or not isinstance(words, list) or not all(type(w) is str for w in words):
            return None
    with suppress(DataError):  # the reader of tables says what is wrong
        return sniff_tagged(path, encoding)
    return None


def _may_have_lists_of_words(path: Path, encoding: str | None) -> bool:
    """Whether a table has a column such as `tokens`, with a list in it, and none of plain text."""
    if converter_of(path, encoding) not in ("", WORKBOOK):
        return False
    top = head_lines(path, encoding)[:2]
    if len(top) < 2 or not _LIST_START.search(top[1]):
        return False
    names = [name.strip('" ').casefold() for name in re.split(r"[,;\t]", top[0])]
    return named_words(names) is not None and TEXT_WORDS.isdisjoint(names)


def _sure_head(path: Path, encoding: str | None) -> Head | None:
    if converter_of(path, encoding) not in ("", WORKBOOK):
        return None
    lines = first_lines(path, encoding)
    if not _may_have_a_word_a_line(lines):
        return None
    head = read_head(path, encoding, asked=())
    if head is None or not head.is_mostly_regular:
        return None
    if file_type(path) in _SURE_SUFFIXES:
        return head
    layout = head.layout(FileLayout(), asked=())
    for column in range(head.table.width):
        is_prose = mostly(" " in cell for cell in head.table.cells(column))
        if is_prose and column not in layout.extras["id_columns"]:
            return None
    sentences = [sentence for sentence in Conll(path, layout).parse(lines) if sentence.words]
    return head if _are_tagged_sentences(sentences) else None


def _may_have_a_word_a_line(lines: Sequence[str]) -> bool:
    """A quick test, since a corpus may have thousands of files: prose has lines of many lengths."""
    rows_of_width: Counter[int] = Counter()
    for line in itertools.islice(filter(str.strip, lines), SAMPLE_ROWS):
        rows_of_width[len(re.findall(r"[^\s,;|]+", line))] += 1
    # A comma that is a word, or an id on a sentence's first row, gives some rows a second width.
    regular_rows = sum(count for _, count in rows_of_width.most_common(2))
    return 2 * regular_rows > rows_of_width.total()


def _are_tagged_sentences(sentences: Sequence[Sentence]) -> bool:
    tagged_words: list[tuple[str, str]] = []
    for sentence in sentences:
        tagged_words += zip(sentence.words, sentence.tags, strict=True)
    words = {word for word, _ in tagged_words}
    tags = Counter(tag for _, tag in tagged_words)
    if not mostly(any(map(str.isalpha, word)) for word in words):
        return False
    spelling = find_spelling(tags)
    if spelling and spelling.types and spelling.outside in tags:
        return True

    # Other tags must be few, and their words must be running text, in sentences.
    are_sentences = 1 < len(sentences) <= len(tagged_words) / 2
    are_capitals = mostly(tag.isupper() for tag in tags.elements())
    are_few = 1 < len(tags) <= (len(words) if are_capitals else len(words) / 3)
    # A lexicon has each word once with a tag, while text repeats at least one in ten.
    is_repeating = len(set(tagged_words)) <= 0.9 * len(tagged_words)
    have_stops = mostly(sentence.words[-1] in FULL_STOPS for sentence in sentences)
    return are_sentences and are_few and (is_repeating or have_stops)
