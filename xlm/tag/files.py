"""Reading and writing files of tagged words: what all share, CoNLL-U and JSON Lines."""

import dataclasses
import io
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from xlm.data.files import raw_chunks, read_lines
from xlm.data.layout import FileLayout
from xlm.data.tabular import parse_record
from xlm.errors import DataError, listed
from xlm.tag.spans import in_span
from xlm.text.tokenizer import checked

CONLLU_COLUMNS = (
    "id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc",
)  # fmt: skip
_FEATURE = re.compile(r"[A-Z][a-z]\S*")  # as FEATS spells its keys
# In order of preference, as keys of JSON and as a header.
WORD_NAMES = ("words", "tokens", "word", "token", "form")
TAG_NAMES = (
    "tags", "tag", "labels", "label", "ner_tags", "ner", "upos", "pos_tags", "pos", "xpos",
)  # fmt: skip


@dataclass
class Sentence:
    words: list[str] = field(default_factory=list)
    tags: list[str] = field(default_factory=list)  # "" where the file has none
    numbers: list[int] = field(default_factory=list)  # each word's line, from 1
    lines: dict[int, str] = field(default_factory=dict)  # with comments and the blank lines after

    def add(self, number: int, word: str, tag: str) -> None:
        self.numbers.append(number)
        self.words.append(word)
        self.tags.append(tag)


def raw_lines(path: Path, layout: FileLayout) -> Iterator[str]:
    """Yield the file's own lines, which for CoNLL-U the reader would turn into sentences."""
    for chunk in raw_chunks(path, layout):
        for line in io.StringIO(chunk):
            yield line.removesuffix("\n")


def is_break(line: str) -> bool:
    return not line.strip() or line.lstrip().startswith("-DOCSTART-")


class TaggedFile:
    """A file with a line for each word, and a blank one between sentences."""

    def __init__(self, path: Path, layout: FileLayout) -> None:
        self.path = path
        self._layout = layout

    def sentences(self) -> Iterator[Sentence]:
        sentence, is_closed = Sentence(), False
        for number, line in enumerate(self._lines(), start=1):
            if self._is_break(line):
                is_closed = bool(sentence.words)
            else:
                if (self._begins_sentence(line) and sentence.words) or is_closed:
                    yield sentence
                    sentence, is_closed = Sentence(), False
                if found := self._parse(number, line, bool(sentence.words)):
                    sentence.add(number, *found)
            sentence.lines[number] = line
        if sentence.lines:
            yield sentence

    def with_tags(self, sentence: Sentence, tags: Sequence[str], column: str) -> str:
        """Return a sentence's lines with `tags` in them. `column` names their place in CoNLL-U."""
        lines = dict(sentence.lines)
        for number, tag in zip(sentence.numbers, tags, strict=True):
            lines[number] = self._with_tag(lines[number], tag, column)
        return "".join(f"{line}\n" for line in lines.values())

    def error(self, number: int, fault: str) -> DataError:
        return DataError(f"{self.path}, line {number}: {fault}")

    def _lines(self) -> Iterator[str]:
        return raw_lines(self.path, self._layout)

    def _is_break(self, line: str) -> bool:
        return is_break(line)

    def _begins_sentence(self, line: str) -> bool:
        return False

    def _parse(self, number: int, line: str, in_sentence: bool) -> tuple[str, str] | None:
        """Return a line's word and tag, or None if it has no word."""
        raise NotImplementedError

    def _with_tag(self, line: str, tag: str, column: str) -> str:
        raise NotImplementedError


class ConllU(TaggedFile):
    """The layout's `fields` name the tags' column, perhaps after the words'."""

    def _parse(self, number: int, line: str, in_sentence: bool) -> tuple[str, str] | None:
        if line.startswith("#"):
            return None
        cells = line.rstrip().split("\t")
        if len(cells) != len(CONLLU_COLUMNS) or not re.fullmatch(r"\d+([-.]\d+)?", cells[0]):
            fault = "is not CoNLL-U, which has a word's number and nine more columns between tabs"
            raise self.error(number, f"{line[:80]!r} {fault}.")
        if not cells[0].isdecimal():  # a multiword token, or an empty node
            return None
        *word, name = self._layout.fields or ["upos"]
        if (column := conllu_column(name)) is None:
            features = dict(
                each.partition("=")[::2] for each in f"{cells[5]}|{cells[9]}".split("|")
            )
            tag = features.get(name, "O")
        else:
            tag = "" if cells[column] == "_" and column != 5 else cells[column]
        return cells[conllu_column(word[0]) or 1 if word else 1], tag

    def _with_tag(self, line: str, tag: str, column: str) -> str:
        cells = line.rstrip().split("\t")
        if (place := conllu_column(column)) is None:
            place = 5 if _FEATURE.fullmatch(column) and not in_span(tag) else 9
            kept = [f for f in cells[place].split("|") if f.partition("=")[0] not in ("_", column)]
            kept += [f"{column}={tag}"] * (tag != "O" or place == 9)
            tag = "|".join(sorted(kept, key=str.casefold) if place == 5 else kept) or "_"
        cells[place] = tag
        return "\t".join(cells)


def conllu_column(name: str) -> int | None:
    """Return a column's index, by its name or number. Any other name is a key in FEATS or MISC."""
    if name.isdecimal() and 1 <= int(name) <= len(CONLLU_COLUMNS):
        return int(name) - 1
    return CONLLU_COLUMNS.index(name.casefold()) if name.casefold() in CONLLU_COLUMNS else None


def sniff_json_lines(
    path: Path, layout: FileLayout, asked: Sequence[str], needs_tags: bool
) -> FileLayout | None:
    """Find the keys of the words and of the tags. Return None if there is no list of words."""
    head = itertools.islice(filter(str.strip, read_lines(path, layout)), 10)
    first = next(filter(None, map(parse_record, head)), {})
    lists = [key for key, value in first.items() if isinstance(value, list)]
    *word, tag = asked or [""]
    word_key = _find_key(lists, word or WORD_NAMES)
    if not word_key:
        return None
    tag_key = ""
    if needs_tags:
        tag_key = _find_key(lists, [tag] if tag else TAG_NAMES) or tag
    layout = dataclasses.replace(layout, is_json=True, fields=(word_key, tag_key))
    if len(lists) > 2 and not asked:
        return layout.with_notes([f"{tag_key} has the tags; --columns picks among {listed(lists)}"])
    return layout


def _find_key(keys: Sequence[str], names: Sequence[str]) -> str:
    spellings = {key.casefold(): key for key in keys}
    for name in names:
        if name.casefold() in spellings:
            return spellings[name.casefold()]
    return ""


class JsonLines(TaggedFile):
    def __init__(self, path: Path, layout: FileLayout) -> None:
        super().__init__(path, layout)
        self._word_key, self._tag_key = layout.fields

    def _lines(self) -> Iterator[str]:
        return read_lines(self.path, self._layout)  # Parquet comes as JSON Lines too

    def sentences(self) -> Iterator[Sentence]:
        for number, line in enumerate(self._lines(), start=1):
            if line.strip():
                try:
                    words, tags = self._fields(parse_record(line))
                except DataError as error:
                    raise self.error(number, str(error)) from None
                yield Sentence(words, tags, [number] * len(words), {number: line})

    def _fields(self, record: dict[str, Any] | None) -> tuple[list[str], list[str]]:
        if record is None or not isinstance(words := record.get(self._word_key), list):
            raise DataError(f'expected one JSON object, with a list as "{self._word_key}".')
        tags = record.get(self._tag_key, [""] * len(words))
        if not isinstance(tags, list) or len(tags) != len(words):
            count = len(tags) if isinstance(tags, list) else "no list of"
            raise DataError(f"it has {len(words)} words, but {count} tags.")
        texts = [checked(str(each) if type(each) is int else each) for each in (*words, *tags)]
        return texts[: len(words)], [tag.strip() for tag in texts[len(words) :]]

    def with_tags(self, sentence: Sentence, tags: Sequence[str], column: str) -> str:
        return " ".join(tags) + "\n"
