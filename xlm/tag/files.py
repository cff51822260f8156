"""Files of tagged words: CoNLL, CoNLL-U and JSON Lines."""

import io
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from xlm.data.converters import Conllu
from xlm.data.files import converter_of, raw_chunks, read_lines, unpacked_name
from xlm.data.formats import ReadOptions, is_json, parse_record
from xlm.errors import DataError, listed
from xlm.tag.spans import in_span
from xlm.text.tokenizer import checked

CONLL_SUFFIXES = (".conll", ".conllu", ".bio", ".iob", ".iob2", ".bmes", ".ner", ".pos")
CONLLU_COLUMNS = (
    "id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc",
)  # fmt: skip
# In order of preference, as keys of JSON and as a header.
_WORD_NAMES = ("words", "tokens", "word", "token", "form")
_TAG_NAMES = (
    "tags", "tag", "labels", "label", "ner_tags", "ner", "upos", "pos_tags", "pos",
)  # fmt: skip
_COMMENT = re.compile(r"# *(\w[\w. -]* =|id \S+\s|new(doc|par)\b)")
_HEAD_LINES = 2000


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


class TaggedFile:
    """A file with a line for each word, and a blank one between sentences."""

    note = ""  # which columns are read, if there was a choice

    def __init__(self, path: Path, options: ReadOptions) -> None:
        self.path, self._encoding = path, options.encoding
        self._asked = options.column_names  # the tag's, perhaps after the word's

    def sentences(self) -> Iterator[Sentence]:
        sentence, is_closed = Sentence(), False
        for number, line in enumerate(self._lines(), start=1):
            if _is_break(line):
                is_closed = bool(sentence.words)
            else:
                if is_closed:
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
        chunks = raw_chunks(self.path, self._encoding)
        return (line.removesuffix("\n") for chunk in chunks for line in io.StringIO(chunk))

    def _parse(self, number: int, line: str, in_sentence: bool) -> tuple[str, str] | None:
        """Return a line's word and tag, or None if it has no word."""
        raise NotImplementedError

    def _with_tag(self, line: str, tag: str, column: str) -> str:
        raise NotImplementedError


def _is_break(line: str) -> bool:
    return not line.strip() or line.lstrip().startswith("-DOCSTART-")


def _cells(line: str) -> list[str]:
    """Only tabs and plain spaces separate: a word may be a no-break space."""
    line = line.strip(" \t\r")
    return [cell.strip(" ") for cell in line.split("\t")] if "\t" in line else re.split(" +", line)


class Conll(TaggedFile):
    def __init__(self, path: Path, options: ReadOptions) -> None:
        super().__init__(path, options)
        head = list(itertools.islice(self._lines(), _HEAD_LINES))
        filled = {n: line for n, line in enumerate(head, 1) if not _is_break(line)}
        rows = {n: _cells(line) for n, line in filled.items() if not _COMMENT.match(line)}
        widths = Counter(map(len, rows.values())).most_common(1)
        self._width, regular = widths[0] if widths else (0, 0)
        self.is_regular = 2 * regular > len(rows)
        self.has_tabs = 2 * sum("\t" in filled[n].strip() for n in rows) > len(rows)
        self.has_breaks = bool(rows) and any(map(_is_break, head[min(rows) : max(rows)]))
        first = min(rows, default=0)
        names = [cell.casefold() for cell in rows.get(first, ())]
        asked = {name.casefold() for name in self._asked}
        is_header = {*names} & {*_WORD_NAMES} and {*names} & {*_TAG_NAMES, *asked}
        self._header = first if is_header or (asked and asked <= {*names} - {*"123456789"}) else 0
        self._names = names if self._header else []
        self._rows = [r for n, r in rows.items() if len(r) == self._width and n != self._header]

    def is_conll(self, labels: Collection[str] | None) -> bool:
        """Whether it is no plain text. `labels` are those of a tagger that may get either."""
        if unpacked_name(self.path).suffix.lower() in CONLL_SUFFIXES:
            return bool(self._rows)
        if not self.is_regular or not self._rows:
            return False
        if self._width == 1:
            return labels is not None and self.has_breaks
        last = [row[-1] for row in self._rows]
        is_known = 2 * sum(
            tag in ("O", "_", *(labels or ())) or in_span(tag) for tag in last
        ) > len(last)
        is_likely = self._width == 2 or self.has_breaks or bool(self._asked)
        return is_known or self.has_tabs or (labels is None and is_likely)

    def sentences(self) -> Iterator[Sentence]:
        self._word, self._tag = self._choose()
        if self._width > 2:
            self.note = f"column {self._word + 1} has the words, and {self._tag + 1} the tags"
            self.note += "" if self._asked else "; --columns picks others"
        return super().sentences()

    def _choose(self) -> tuple[int, int]:
        columns = list(zip(*self._rows, strict=True))
        steps = itertools.pairwise(cell if cell.isdecimal() else "-9" for cell in columns[0])
        counting = sum(int(b[:9]) in (0, 1, int(a[:9]) + 1) for a, b in steps)
        word = int(self._width > 2 and 2 * counting >= len(self._rows) - 1 > 0)  # after an index
        word = next((self._names.index(n) for n in _WORD_NAMES if n in self._names), word)
        if self._asked:
            *words, tag = map(self._find, self._asked)
            return words[0] if words else word, tag

        def rank(column: int) -> tuple[bool, bool, bool, int]:
            cells = columns[column]
            is_bio = 2 * sum(tag == "O" or in_span(tag) for tag in cells) > len(cells)
            is_named = self._names[column : column + 1] in (["tag"], ["label"])
            return is_named, is_bio, not {*cells} <= {"_", "-"}, column

        others = [column for column in range(word, self._width) if column != word]
        return word, max(others, key=rank, default=word - 1)

    def _find(self, name: str) -> int:
        if name.casefold() in self._names:
            return self._names.index(name.casefold())
        if not name.isdecimal() or not 1 <= int(name) <= self._width:
            raise DataError(
                f"{self.path} has no column {name}. Give --columns a number from 1 to "
                f"{self._width}; its first row is: {' '.join(self._rows[0])[:80]}"
            )
        return int(name) - 1

    def _parse(self, number: int, line: str, in_sentence: bool) -> tuple[str, str] | None:
        cells = _cells(line)
        is_odd = len(cells) != self._width or (self.has_tabs and "\t" not in line)
        is_comment = line[0] == "#" and (_COMMENT.match(line) or (is_odd and cells[2:]))
        if number == self._header or (is_comment and not in_sentence):
            return None
        if len(cells) != self._width or not cells[self._word]:
            raise self.error(
                number,
                f"{line[:80]!r} has {len(list(filter(None, cells)))} column(s), where the others "
                f"have {self._width}. Give each word one line, and separate the columns by tabs if "
                "a word has a space.",
            )
        return cells[self._word], cells[self._tag] if self._width > 1 else ""

    def _with_tag(self, line: str, tag: str, column: str) -> str:
        return (
            line.rstrip(" \t\r") + ("\t" if "\t" in line.strip() or self._width == 1 else " ") + tag
        )


class ConllU(TaggedFile):
    def _parse(self, number: int, line: str, in_sentence: bool) -> tuple[str, str] | None:
        if line.startswith("#"):
            return None
        cells = line.rstrip().split("\t")
        if len(cells) != len(CONLLU_COLUMNS) or not re.fullmatch(r"\d+([-.]\d+)?", cells[0]):
            fault = "is not CoNLL-U, which has a word's number and nine more columns between tabs"
            raise self.error(number, f"{line[:80]!r} {fault}.")
        if not cells[0].isdecimal():  # a multiword token, or an empty node
            return None
        *word, name = self._asked or ["upos"]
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
            others = [f for f in cells[9].split("|") if f != "_" and f.partition("=")[0] != column]
            place, tag = 9, "|".join([*others, f"{column}={tag}"])
        cells[place] = tag
        return "\t".join(cells)


def conllu_column(name: str) -> int | None:
    """Return a column's index, by its name or number. Any other name is a key in FEATS or MISC."""
    if name.isdecimal() and 1 <= int(name) <= len(CONLLU_COLUMNS):
        return int(name) - 1
    return CONLLU_COLUMNS.index(name.casefold()) if name.casefold() in CONLLU_COLUMNS else None


class JsonLines(TaggedFile):
    def __init__(self, path: Path, options: ReadOptions) -> None:
        super().__init__(path, options)
        head = itertools.islice(filter(str.strip, self._lines()), 10)
        first = next(filter(None, map(parse_record, head)), {})
        self._lists = [key for key, value in first.items() if isinstance(value, list)]
        *word, tag = self._asked or [""]
        self.word_key = self._find(word or _WORD_NAMES)
        self._tag_key = self._find([tag] if tag else _TAG_NAMES) or tag
        if len(self._lists) > 2 and not self._asked:
            self.note = f"{self._tag_key} has the tags; --columns picks among {listed(self._lists)}"

    def _find(self, names: Sequence[str]) -> str:
        keys = {key.casefold(): key for key in self._lists}
        return next((keys[name.casefold()] for name in names if name.casefold() in keys), "")

    def _lines(self) -> Iterator[str]:
        return read_lines(self.path, self._encoding)  # Parquet comes as JSON Lines too

    def sentences(self) -> Iterator[Sentence]:
        for number, line in enumerate(self._lines(), start=1):
            if line.strip():
                try:
                    words, tags = self._fields(parse_record(line))
                except DataError as error:
                    raise self.error(number, str(error)) from None
                yield Sentence(words, tags, [number] * len(words), {number: line})

    def _fields(self, record: dict[str, Any] | None) -> tuple[list[str], list[str]]:
        if record is None or not isinstance(words := record.get(self.word_key), list):
            raise DataError(f'expected one JSON object, with a list as "{self.word_key}".')
        tags = record.get(self._tag_key, [""] * len(words))
        if not isinstance(tags, list) or len(tags) != len(words):
            count = len(tags) if isinstance(tags, list) else "no list of"
            raise DataError(f"it has {len(words)} words, but {count} tags.")
        texts = [checked(str(each) if type(each) is int else each) for each in (*words, *tags)]
        return texts[: len(words)], [tag.strip() for tag in texts[len(words) :]]

    def with_tags(self, sentence: Sentence, tags: Sequence[str], column: str) -> str:
        return " ".join(tags) + "\n"


def open_tagged(
    path: Path, options: ReadOptions, labels: Collection[str] | None = None
) -> TaggedFile | None:
    """Return the file's reader, or None for other text. `labels` are a trained tagger's."""
    converter = converter_of(path, options.encoding)
    if isinstance(converter, Conllu) or unpacked_name(path).suffix.lower() == ".conllu":
        return ConllU(path, options)
    if is_json(path, options.encoding):
        records = JsonLines(path, options)
        return records if records.word_key else None
    columns = None if converter else Conll(path, options)
    return columns if columns and columns.is_conll(labels) else None
