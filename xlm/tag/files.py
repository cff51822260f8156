"""Reading and writing files of tagged words: CoNLL, CoNLL-U and JSON Lines.

A reader follows the `FileLayout` that sniff.py has guessed, and guesses nothing about the file.
"""

import csv
import dataclasses
import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from xlm.data.converters import CONLLU
from xlm.data.files import raw_chunks, read_lines
from xlm.data.layout import FileLayout
from xlm.data.tabular import QUOTED_CELL, parse_record
from xlm.errors import DataError
from xlm.tag.spans import OUTSIDE, in_span
from xlm.text.tokenizer import checked

# "#" may also be a word, so this takes only comments such as "# text = …" and "# newdoc".
COMMENT = re.compile(r"# *(\w[\w. -]* =|id \S+\s|new(doc|par)\b)")
_QUOTED_CELLS = re.compile(rf"{QUOTED_CELL}(\t{QUOTED_CELL})+")

_CONLLU_COLUMNS = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
_FORM = _CONLLU_COLUMNS.index("form")
_FEATS = _CONLLU_COLUMNS.index("feats")
_MISC = _CONLLU_COLUMNS.index("misc")
_CONLLU_ID = re.compile(r"\d+([-.]\d+)?")  # 3 is a word, 3-4 a multiword token, 3.1 an empty node
_FEATURE_NAME = re.compile(r"[A-Z][a-z]\S*")  # as FEATS spells its keys, such as Mood


@dataclass
class Sentence:
    words: list[str] = field(default_factory=list)
    tags: list[str] = field(default_factory=list)  # "" where the file has none
    line_numbers: list[int] = field(default_factory=list)  # each word's, from 1
    # By number, with the comments before the sentence and the blank lines after it.
    lines: dict[int, str] = field(default_factory=dict)

    def add(self, word: str, tag: str, line_number: int) -> None:
        self.words.append(word)
        self.tags.append(tag)
        self.line_numbers.append(line_number)


def raw_lines(path: Path, layout: FileLayout) -> Iterator[str]:
    """Yield the file's lines as they are. `read_lines` would turn CoNLL-U into sentences."""
    for chunk in raw_chunks(path, layout):
        for line in io.StringIO(chunk):
            yield line.removesuffix("\n")


def _is_sentence_break(line: str) -> bool:
    return not line.strip() or line.lstrip().startswith("-DOCSTART-")


class TaggedFile:
    """The base class of the readers."""

    # `Source.digest` hashes this, and checkpoints store that hash: never change one.
    stored_name: ClassVar[str]

    def __init__(self, path: Path, layout: FileLayout) -> None:
        self.path = path
        self._layout = layout

    def sentences(self) -> Iterator[Sentence]:
        raise NotImplementedError

    def with_tags(self, sentence: Sentence, tags: Sequence[str], column: str) -> str:
        """Return the output for a sentence with `tags`. `column` names their place in CoNLL-U."""
        raise NotImplementedError

    def error(self, line_number: int, fault: str) -> DataError:
        return DataError(f"{self.path}, line {line_number}: {fault}")


def reader_for(path: Path, layout: FileLayout) -> TaggedFile:
    if layout.converter == CONLLU:
        return ConllU(path, layout)
    if layout.is_json:
        return JsonLines(path, layout)
    return Conll(path, layout)


class _WordPerLine(TaggedFile):
    """A file with a line for each word, and a blank one between sentences."""

    def sentences(self) -> Iterator[Sentence]:
        sentence = Sentence()
        sentence_id = ""
        # A sentence is yielded only when the next begins, so that it keeps its blank lines.
        has_ended = False
        for line_number, line in enumerate(raw_lines(self.path, self._layout), start=1):
            if self._is_break(line):
                has_ended = True
                sentence.lines[line_number] = line
                continue
            line_id = self._sentence_id(line)
            if line_id and line_id != sentence_id:
                sentence_id = line_id
                has_ended = True
            if has_ended and sentence.words:
                yield sentence
                sentence = Sentence()
            has_ended = False

            sentence.lines[line_number] = line
            word_and_tag = self._parse(line, line_number, in_sentence=bool(sentence.words))
            if word_and_tag:
                word, tag = word_and_tag
                sentence.add(word, tag, line_number)
        if sentence.lines:
            yield sentence

    def with_tags(self, sentence: Sentence, tags: Sequence[str], column: str) -> str:
        lines = dict(sentence.lines)
        for line_number, tag in zip(sentence.line_numbers, tags, strict=True):
            lines[line_number] = self._with_tag(lines[line_number], tag, column)
        return "\n".join([*lines.values(), ""])

    def _is_break(self, line: str) -> bool:
        return _is_sentence_break(line)

    def _sentence_id(self, line: str) -> str:
        """Return the id that the line gives its sentence, if it gives one."""
        return ""

    def _parse(self, line: str, line_number: int, in_sentence: bool) -> tuple[str, str] | None:
        """Return a line's word and tag, or None if it has no word."""
        raise NotImplementedError

    def _with_tag(self, line: str, tag: str, column: str) -> str:
        raise NotImplementedError


# CoNLL


def conll_cells(line: str, comma: str) -> list[str]:
    """Split a line at `comma`, which is "," or ";" in CSV. Without one, tabs or spaces separate."""
    # Only plain spaces are stripped and split at, since a word may be a no-break space.
    line = line.replace("\r", " ").strip(" ")
    if comma or _QUOTED_CELLS.fullmatch(line):
        csv_cells = next(csv.reader([line], delimiter=comma or "\t"))
        return [cell.strip(" ") for cell in csv_cells]

    # In "word⇥" the tab is a separator before a missing tag; in "word tag⇥" it is only a stray.
    content = line.rstrip("\t ")
    has_inner_tab = "\t" in line.rstrip("\t")
    is_tab_separated = has_inner_tab or ("\t" in line and " " not in line)
    if not is_tab_separated:
        return re.split(" +", content)

    cells = []
    for raw_cell in content.split("\t"):
        cell = raw_cell.strip(" ")
        if cell == '""""':  # a quotation mark, as a spreadsheet writes it
            cell = '"'
        cells.append(cell)
    if len(cells) == 1:
        cells.append("")  # the tag is yet to be predicted
    return cells


def is_conll_break(line: str, comma: str) -> bool:
    """A spreadsheet writes a blank line as a row of blank cells."""
    return _is_sentence_break(line) or not any(conll_cells(line, comma))


class Conll(_WordPerLine):
    """Columns as corpora and spreadsheets have them. The layout's are the words' and the tags'."""

    stored_name = "Conll"

    def __init__(self, path: Path, layout: FileLayout) -> None:
        super().__init__(path, layout)
        # The tags' column is -1 if the file has none.
        self._word_column, self._tag_column = layout.columns
        self._comma: str = layout.extras["comma"]
        self._has_tabs: bool = layout.extras["has_tabs"]
        self._numbers_sentences: bool = layout.extras["numbers_sentences"]

    def _is_break(self, line: str) -> bool:
        return is_conll_break(line, self._comma)

    def _sentence_id(self, line: str) -> str:
        # A spreadsheet may have a first column of sentence numbers, in place of blank lines.
        if self._numbers_sentences:
            return conll_cells(line, self._comma)[0]
        return ""

    def _parse(self, line: str, line_number: int, in_sentence: bool) -> tuple[str, str] | None:
        if line_number == self._layout.header_line:
            return None
        cells = conll_cells(line, self._comma)
        if not in_sentence and self._is_comment(line, cells):
            return None

        width = self._layout.width
        if len(cells) != width or not cells[self._word_column]:
            filled = len(cells) - cells.count("")
            raise self.error(
                line_number,
                f"{line[:80]!r} has {filled} column(s), where the others have {width}. Give each "
                "word one line, and separate the columns by tabs if a word has a space.",
            )
        word = cells[self._word_column]
        if width == 1 or self._tag_column < 0:
            return word, ""
        return word, cells[self._tag_column]

    def _is_comment(self, line: str, cells: Sequence[str]) -> bool:
        if COMMENT.match(line):
            return True
        if cells[0] != "#":
            return False
        # "#" is a word if its line looks like the others, and has a tag.
        if len(cells) != self._layout.width or (self._has_tabs and "\t" not in line):
            return True
        return not self._could_be_tag(cells[self._tag_column])

    def _could_be_tag(self, cell: str) -> bool:
        # The Penn Treebank tags "#" as "#".
        return cell == "#" or cell in self._layout.labels or cell.isupper() or in_span(cell)

    def with_tags(self, sentence: Sentence, tags: Sequence[str], column: str) -> str:
        """The tags are a further column, which a header also gets a name for."""
        header_line = self._layout.header_line
        if header_line in sentence.lines:
            lines = dict(sentence.lines)
            lines[header_line] = self._with_tag(lines[header_line], "predicted", column)
            sentence = dataclasses.replace(sentence, lines=lines)
        return super().with_tags(sentence, tags, column)

    def _with_tag(self, line: str, tag: str, column: str) -> str:
        content = line.rstrip(" \t\r")
        if self._comma:
            if self._comma in tag:
                tag = f'"{tag}"'
            return content + self._comma + tag
        separator = "\t" if self._has_tabs or self._layout.width == 1 else " "
        if not conll_cells(line, self._comma)[-1]:
            content += separator  # keep the place of a blank last cell
        return content + separator + tag


# CoNLL-U


def conllu_column(name: str) -> int | None:
    """Return a column's index, by its name or number. Any other name is a key in FEATS or MISC."""
    if name.isdecimal() and 1 <= int(name) <= len(_CONLLU_COLUMNS):
        return int(name) - 1
    if name.casefold() in _CONLLU_COLUMNS:
        return _CONLLU_COLUMNS.index(name.casefold())
    return None


class ConllU(_WordPerLine):
    """The layout's `fields` name the tags' column or key, perhaps after the words' column."""

    stored_name = "ConllU"

    def __init__(self, path: Path, layout: FileLayout) -> None:
        super().__init__(path, layout)
        self._tag_name = layout.fields[-1] if layout.fields else "upos"
        self._tag_column = conllu_column(self._tag_name)
        self._word_column = _FORM
        if len(layout.fields) > 1:
            self._word_column = conllu_column(layout.fields[0]) or _FORM

    def _parse(self, line: str, line_number: int, in_sentence: bool) -> tuple[str, str] | None:
        if line.startswith("#"):
            return None
        cells = line.rstrip().split("\t")
        if len(cells) != len(_CONLLU_COLUMNS) or not _CONLLU_ID.fullmatch(cells[0]):
            raise self.error(
                line_number,
                f"{line[:80]!r} is not CoNLL-U, which has a word's number and nine more columns "
                "between tabs.",
            )
        if not cells[0].isdecimal():  # a multiword token, or an empty node
            return None
        return cells[self._word_column], self._tag(cells)

    def _tag(self, cells: Sequence[str]) -> str:
        if self._tag_column is None:
            return _attributes(cells).get(self._tag_name, OUTSIDE)
        tag = cells[self._tag_column]
        # "_" is a missing value, but for FEATS: many words have no features.
        if tag == "_" and self._tag_column != _FEATS:
            return ""
        return tag

    def _with_tag(self, line: str, tag: str, column: str) -> str:
        cells = line.rstrip().split("\t")
        index = conllu_column(column)
        if index is not None:
            cells[index] = tag
        elif _FEATURE_NAME.fullmatch(column) and not in_span(tag):
            features = _attributes_without(cells[_FEATS], column)
            if tag != OUTSIDE:
                features.append(f"{column}={tag}")
            # The format wants features in alphabetical order.
            cells[_FEATS] = "|".join(sorted(features, key=str.casefold)) or "_"
        else:
            attributes = _attributes_without(cells[_MISC], column)
            cells[_MISC] = "|".join([*attributes, f"{column}={tag}"])
        return "\t".join(cells)


def _attributes(cells: Sequence[str]) -> dict[str, str]:
    """Return the values in a word's FEATS and MISC, which are written as Key=Value|Key=Value."""
    values = {}
    for attribute in cells[_FEATS].split("|") + cells[_MISC].split("|"):
        key, _, value = attribute.partition("=")
        values[key] = value
    return values


def _attributes_without(cell: str, key: str) -> list[str]:
    kept = []
    for attribute in cell.split("|"):
        if attribute.partition("=")[0] not in ("_", key):
            kept.append(attribute)
    return kept


# JSON Lines


class JsonLines(TaggedFile):
    """A sentence a line. The layout's `fields` are the keys of its words and of its tags."""

    stored_name = "JsonLines"

    def sentences(self) -> Iterator[Sentence]:
        # `read_lines` gives Parquet as JSON Lines too.
        for line_number, line in enumerate(read_lines(self.path, self._layout), start=1):
            if not line.strip():
                continue
            try:
                words, tags = self._words_and_tags(parse_record(line) or {})
            except DataError as error:
                raise self.error(line_number, str(error)) from None
            line_numbers = [line_number] * len(words)
            yield Sentence(words, tags, line_numbers, lines={line_number: line})

    def _words_and_tags(self, record: dict[str, Any]) -> tuple[list[str], list[str]]:
        word_key, tag_key = self._layout.fields
        words = record.get(word_key)
        if not isinstance(words, list):
            raise DataError(f'expected one JSON object, with a list as "{word_key}".')
        tags = record.get(tag_key, [""] * len(words))
        if not isinstance(tags, list):
            raise DataError(f"it has {len(words)} words, but no list of tags.")
        if len(tags) != len(words):
            raise DataError(f"it has {len(words)} words, but {len(tags)} tags.")
        return [_as_text(word) for word in words], [_as_text(tag).strip() for tag in tags]

    def with_tags(self, sentence: Sentence, tags: Sequence[str], column: str) -> str:
        return " ".join(tags) + "\n"


def _as_text(value: Any) -> str:
    # Hugging Face's data sets store tags as integers. `isinstance` would also let a bool pass.
    if type(value) is int:
        return str(value)
    return checked(value)
