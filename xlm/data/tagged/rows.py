"""Reading and writing files with a word a line: CoNLL, tables such as CSV, and CoNLL-U."""

import dataclasses
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path

from xlm.data.files import read_lines
from xlm.data.layout import Dialect, FileLayout
from xlm.data.tabular import filled_width, quoted_rows
from xlm.data.tagged.schemes import OUTSIDE, in_span
from xlm.data.tagged.sentence import Sentence, TaggedFile

SPACES = Dialect(" ")
NO_COLUMN = -1
FULL_STOPS = frozenset(".!?。！？؟।።")
# "#" may also be a word, so this takes only comments such as "# text = …" and "# newdoc".
COMMENT = re.compile(r"# *(\w[\w. -]* =|id \S+\s|new(doc|par)\b)")

CONLLU_COLUMNS = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
_FORM = CONLLU_COLUMNS.index("form")
_FEATS = CONLLU_COLUMNS.index("feats")
_MISC = CONLLU_COLUMNS.index("misc")
_CONLLU_ID = re.compile(r"\d+([-.]\d+)?")  # 3 is a word, 3-4 a multiword token, 3.1 an empty node
# The keys that Universal Dependencies puts in FEATS, perhaps with a layer, as in Number[psor].
_FEATURE = re.compile(
    r"(Abbr|Animacy|Aspect|Case|Clusivity|Definite|Degree|Deixis|Evident|ExtPos|Foreign|Gender"
    r"|Mood|NounClass|Number|Person|Polarity|Polite|Poss|Reflex|Tense|Typo|Voice"
    r"|[A-Z][a-z]+(Type|Form))(\[\w+\])?"
)

# Its first line's number, its text and its cells.
Row = tuple[int, str, list[str]]


# CoNLL and tables


def split_rows(lines: Iterable[str], dialect: Dialect) -> Iterator[Row]:
    """Yield every row. One that is blank, or that marks a document's start, has no cells."""
    delimiter = dialect.delimiter
    rows: Iterable[Row]
    if dialect.quoted:
        # A quotation mark is also a word, which some programs write without quoting it.
        rows = quoted_rows(lines, delimiter, wary=True)
    else:
        rows = ((number, line, line.split(delimiter)) for number, line in enumerate(lines, start=1))
    for number, text, cells in rows:
        if not text.strip() or text.lstrip().startswith("-DOCSTART-"):
            cells = []
        elif delimiter in ("\t", " ") and not _is_tab_separated(text):
            cells = re.split(" +", text.replace("\r", " ").strip("\t "))
        elif delimiter == " ":
            cells = text.split("\t")
        # Only plain spaces are stripped and split at, since a word may be a no-break space.
        cells = [cell.strip(" \r") for cell in cells]
        if '""""' in cells and "\t" in text:  # a quotation mark, as a spreadsheet writes it
            cells[cells.index('""""')] = '"'
        yield number, text, cells if any(cells) else []


def _is_tab_separated(line: str) -> bool:
    """In "word⇥" the tab is a separator before a missing tag; in "word tag⇥" it is only a stray."""
    line = line.strip(" \r")
    return "\t" in line.rstrip("\t") or ("\t" in line and " " not in line)


class _SentenceStarts:
    """Follows a table's rows, to tell where its ids, numbers or full stops start a sentence."""

    def __init__(self, layout: FileLayout) -> None:
        self._word_column = layout.columns[0]
        self._position_column: int = layout.extras["position_column"]
        self._ends_at_stops: bool = layout.extras["ends_at_stops"]
        self._id_by_column: dict[int, str] = dict.fromkeys(layout.extras["id_columns"], "")
        self._position = -1
        self._follows_stop = False

    def is_start(self, cells: Sequence[str]) -> bool:
        is_start = False
        for column, previous_id in self._id_by_column.items():
            # An id may stand only on its sentence's first row.
            if cells[column] not in ("", previous_id):
                self._id_by_column[column] = cells[column]
                is_start = True
        if self._position_column != NO_COLUMN and cells[self._position_column].isdecimal():
            position = int(cells[self._position_column])
            is_start = is_start or position <= self._position
            self._position = position
        if self._ends_at_stops:
            is_stop = cells[self._word_column] in FULL_STOPS
            is_start = is_start or (self._follows_stop and not is_stop)
            self._follows_stop = is_stop
        return is_start


class Conll(TaggedFile):
    """Columns as corpora and spreadsheets have them. The layout's are the words' and the tags'."""

    stored_name = "Conll"

    def __init__(self, path: Path, layout: FileLayout) -> None:
        super().__init__(path, layout)
        self._word_column, self._tag_column = layout.columns
        self._delimiter = layout.dialect.delimiter
        self._known_tags = set(layout.labels)

    def sentences(self) -> Iterator[Sentence]:
        return self.parse(read_lines(self.path, self.layout))

    def parse(self, lines: Iterable[str]) -> Iterator[Sentence]:
        starts = _SentenceStarts(self.layout)
        sentence = Sentence()
        # A sentence is yielded only when the next begins, so that it keeps its blank lines.
        has_ended = False
        for number, text, cells in split_rows(lines, self.layout.dialect):
            if number <= self.layout.header_line or self._is_header(cells):
                has_ended = True  # files that were concatenated repeat their header
                sentence.lines[number] = text
                continue
            if not cells:
                has_ended = has_ended or self.layout.extras["ends_at_blanks"]
                sentence.lines[number] = text
                continue

            may_be_comment = has_ended or not sentence.words
            is_comment = COMMENT.match(text) or (may_be_comment and self._is_comment(text, cells))
            regular_cells = None if is_comment else self._as_regular(cells)
            if regular_cells and starts.is_start(regular_cells):
                has_ended = True
            if has_ended and sentence.words:
                yield sentence
                sentence = Sentence()
            has_ended = False

            sentence.lines[number] = text
            if regular_cells:
                self._add_word(sentence, number, regular_cells)
            elif not is_comment:
                self._add_irregular(sentence, number, cells)
        if sentence.lines:
            yield sentence

    def _is_header(self, cells: Sequence[str]) -> bool:
        header = self.layout.header
        return bool(header) and tuple(cells[: len(header)]) == header

    def _is_comment(self, text: str, cells: Sequence[str]) -> bool:
        if cells[0] != "#":
            return False
        # "#" is a word if its line looks like the others, and has a tag.
        if len(cells) < self.layout.width or self._delimiter not in text + " ":
            return True
        if filled_width(list(cells)) > self.layout.width:
            return True
        tag = cells[self._tag_column]
        # The Penn Treebank tags "#" as "#".
        return not (tag == "#" or tag in self._known_tags or tag.isupper() or in_span(tag))

    def _as_regular(self, cells: list[str]) -> list[str] | None:
        """Return as many cells as other rows have, unless it is unclear which is which."""
        width = self.layout.width
        if len(cells) == width:
            return cells
        cells = cells[: filled_width(cells)]
        is_spaced = self.layout.dialect == SPACES
        if len(cells) < width and is_spaced:
            return None
        if len(cells) <= width:
            return cells + [""] * (width - len(cells))
        if not is_spaced and cells[self._tag_column] in self._known_tags:
            return cells[:width]  # the rest is a remark
        if self._delimiter == "\t" or (is_spaced and width > 2):
            return None
        return self._with_word_rejoined(cells)

    def _with_word_rejoined(self, cells: list[str]) -> list[str] | None:
        """A word may have the delimiter in it, as New York and 1,000 do."""
        start = self._word_column
        end = start + 1 + len(cells) - self.layout.width
        if not self._known_tags.isdisjoint(cells[start + 1 : end]):
            return None
        cells = [*cells[:start], self._delimiter.join(cells[start:end]), *cells[end:]]
        if self._tag_column == NO_COLUMN:
            return cells
        tag = cells[self._tag_column]
        return cells if tag in self._known_tags or in_span(tag) else None

    def _add_word(self, sentence: Sentence, number: int, cells: Sequence[str]) -> None:
        word = cells[self._word_column]
        tag = "" if self._tag_column == NO_COLUMN else cells[self._tag_column]
        if word:
            sentence.add(word, tag, number)
        else:
            sentence.faults[number] = "no word"

    def _add_irregular(self, sentence: Sentence, number: int, cells: Sequence[str]) -> None:
        if len(cells) == 1 and cells[0] in self._known_tags:
            sentence.faults[number] = "no word"
            return
        sentence.faults[number] = f"not {self.layout.width} columns like the other rows"
        if self._word_column < len(cells) and cells[self._word_column]:
            sentence.add(cells[self._word_column], "", number)

    def with_tags(self, sentence: Sentence, tags: Sequence[str]) -> str:
        """The tags are a further column, which a header also gets a name for."""
        lines = dict(sentence.lines)
        header_line = self.layout.header_line
        if header_line in lines:
            lines[header_line] = self._with_tag(lines[header_line], "predicted", is_header=True)
        for number, tag in zip(sentence.line_numbers, tags, strict=True):
            lines[number] = self._with_tag(lines[number], tag)
        return "\n".join([*lines.values(), ""])

    def _with_tag(self, text: str, tag: str, is_header: bool = False) -> str:
        text = text.rstrip(" \r")
        if self.layout.dialect == SPACES:
            separator = "\t" if self.layout.width == 1 else " "
            return text.rstrip(" \t") + separator + (tag or OUTSIDE)
        text = text.rstrip(self._delimiter)
        _, _, cells = next(split_rows([text], self.layout.dialect))
        blank_cells = 0 if is_header else max(0, self.layout.width - len(cells))
        if self.layout.dialect.quoted and (self._delimiter in tag or '"' in tag):
            tag = '"' + tag.replace('"', '""') + '"'
        return text + self._delimiter * (blank_cells + 1) + tag


# CoNLL-U


def conllu_column(name: str) -> int | None:
    """Return a column's index, by its name or number. Any other name is a key in FEATS or MISC."""
    if name.isdecimal() and 1 <= int(name) <= len(CONLLU_COLUMNS):
        return int(name) - 1
    if name.casefold() in CONLLU_COLUMNS:
        return CONLLU_COLUMNS.index(name.casefold())
    return None


class ConllU(TaggedFile):
    """The layout's `fields` name the tags' column or key, perhaps after the words' column."""

    stored_name = "ConllU"

    def __init__(self, path: Path, layout: FileLayout) -> None:
        super().__init__(path, layout)
        self._tag_name = layout.fields[-1] if layout.fields else "upos"
        self._tag_column = conllu_column(self._tag_name)
        self._word_column = _FORM
        if len(layout.fields) > 1:
            self._word_column = conllu_column(layout.fields[0]) or _FORM

    def _lines(self) -> Iterator[str]:
        # The converter would turn them into sentences.
        return read_lines(self.path, dataclasses.replace(self.layout, converter=""))

    def sentences(self) -> Iterator[Sentence]:
        sentence = Sentence()
        has_ended = False
        for number, line in enumerate(self._lines(), start=1):
            is_blank = not line.strip()
            if has_ended and sentence.words and not is_blank:
                yield sentence
                sentence = Sentence()
            has_ended = is_blank
            sentence.lines[number] = line
            if is_blank or line.startswith(("#", "-DOCSTART-")):
                continue
            cells = line.rstrip().split("\t")
            if len(cells) != len(CONLLU_COLUMNS) or not _CONLLU_ID.fullmatch(cells[0]):
                sentence.faults[number] = "not a word's number and nine more columns between tabs"
            elif cells[0].isdecimal():  # neither a multiword token nor an empty node
                sentence.add(cells[self._word_column], self._tag(cells), number)
        if sentence.lines:
            yield sentence

    def _tag(self, cells: Sequence[str]) -> str:
        if self._tag_column is None:
            values = _attributes(cells[_FEATS]) | _attributes(cells[_MISC])
            return _value(values.get(self._tag_name, f"={OUTSIDE}"))
        tag = cells[self._tag_column]
        # "_" is a missing value, but for FEATS: many words have no features.
        if tag == "_" and self._tag_column != _FEATS:
            return ""
        return tag

    def with_tags(self, sentence: Sentence, tags: Sequence[str]) -> str:
        """The tags replace the column or the key that is read."""
        lines = dict(sentence.lines)
        for number, tag in zip(sentence.line_numbers, tags, strict=True):
            cells = lines[number].rstrip().split("\t")
            if self._tag_column is None:
                self._set_key(cells, tag)
            else:
                cells[self._tag_column] = tag or "_"
            lines[number] = "\t".join(cells)
        return "\n".join([*lines.values(), ""])

    def _set_key(self, cells: list[str], tag: str) -> None:
        key = self._tag_name
        column, writes_outside = self._key_place
        attributes = _attributes(cells[column])
        if tag != OUTSIDE or writes_outside:
            attributes[key] = f"{key}={tag}"
        else:
            attributes.pop(key, None)
        written = list(attributes.values())
        if column == _FEATS:  # the format wants features in alphabetical order
            written.sort(key=lambda attribute: attribute.partition("=")[0].casefold())
        cells[column] = "|".join(written) or "_"

    @cached_property
    def _key_place(self) -> tuple[int, bool]:
        """The key's column, and whether O is written there: as the file has it, or else UD."""
        key = self._tag_name
        key_column = None
        for line in self._lines():
            cells = line.rstrip().split("\t")
            if f"{key}=" not in line or len(cells) != len(CONLLU_COLUMNS):
                continue
            for column in (_FEATS, _MISC):
                attribute = _attributes(cells[column]).get(key)
                if attribute == f"{key}={OUTSIDE}":
                    return column, True
                if attribute:
                    key_column = column
        if key_column is not None:
            return key_column, False
        if _FEATURE.fullmatch(key):
            return _FEATS, False
        return _MISC, self.layout.extras.get("has_spans", False)


def _attributes(cell: str) -> dict[str, str]:
    """Return each Key=Value of FEATS or MISC, by its key."""
    attributes = {}
    for attribute in cell.split("|"):
        if attribute != "_":
            attributes[attribute.partition("=")[0]] = attribute
    return attributes


def _value(attribute: str) -> str:
    return attribute.partition("=")[2]
