"""CoNLL's columns, as corpora and spreadsheets have them: which are the words, and the tags."""

import csv
import dataclasses
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from xlm.data.files import file_type
from xlm.data.header import holds_asked_names
from xlm.data.layout import FileLayout
from xlm.data.tabular import QUOTED_CELL
from xlm.errors import DataError
from xlm.tag.files import TAG_NAMES, WORD_NAMES, Sentence, TaggedFile, is_break, raw_lines
from xlm.tag.spans import in_span

SUFFIXES = (".conll", ".conllu", ".bio", ".iob", ".iob2", ".bmes", ".ner", ".pos")
_COMMENT = re.compile(r"# *(\w[\w. -]* =|id \S+\s|new(doc|par)\b)")
_ID = re.compile(r"(?i)(sent\w*\W*)?[\d.-]*")
_ALL_QUOTED = re.compile(rf"{QUOTED_CELL}(\t{QUOTED_CELL})+")
_HEAD_LINES = 2000


def _most(truths: Collection[object]) -> bool:
    return 2 * sum(map(bool, truths)) > len(truths)


def _is_bio(tags: Sequence[str]) -> bool:
    return _most([tag == "O" or in_span(tag) for tag in tags])


def _cells(line: str, comma: str) -> list[str]:
    """Only plain spaces separate, since a word may be a no-break space."""
    line = line.replace("\r", " ").strip(" ")
    if comma or _ALL_QUOTED.fullmatch(line):
        cells = next(csv.reader([line], delimiter=comma or "\t"))
        return [cell.strip(" ") for cell in cells]
    if "\t" not in line.rstrip("\t") and (" " in line or "\t" not in line):
        return re.split(" +", line.rstrip("\t "))
    cells = [cell.strip(" ") for cell in line.rstrip("\t ").split("\t")]
    # A spreadsheet writes a quotation mark as four. The tag may yet be missing.
    return ['"' if cell == '""""' else cell for cell in cells] + [""] * (len(cells) == 1)


def _is_break(line: str, comma: str) -> bool:
    return is_break(line) or not any(_cells(line, comma))


def sniff_conll(
    path: Path, layout: FileLayout, asked: Sequence[str], labels: Collection[str] | None
) -> FileLayout | None:
    """Return the layout, or None for plain text. `labels` are a trained tagger's."""
    head = _Head(path, layout, asked)
    return head.described(layout) if head.is_conll(labels) else None


class _Head:
    """A file's first lines, from which its layout is guessed."""

    def __init__(self, path: Path, layout: FileLayout, asked: Sequence[str]) -> None:
        self.path = path
        self._asked = asked  # the tags' column, perhaps after the words'
        self._comma = ""
        head = list(itertools.islice(raw_lines(path, layout), _HEAD_LINES))
        first = next((n for n, line in enumerate(head, 1) if self._is_row(line)), 0)
        for comma in (",", ";", ""):  # only a header shows that a comma is no word
            self._comma = comma
            names = [cell.casefold() for cell in _cells(head[first - 1], comma)] if first else []
            if is_header := self._is_header(names):
                break
        self._header, self._names = (first, names) if is_header else (0, [])
        lines = {n: line for n, line in enumerate(head, 1) if self._is_row(line)}
        rows = {n: _cells(line, self._comma) for n, line in lines.items()}
        widths = Counter(map(len, rows.values())).most_common(1)
        self._width = len(self._names) or (widths[0][0] if widths else 0)
        self._is_regular = _most([len(row) == self._width for row in rows.values()])
        self._is_uniform = len({*map(len, rows.values())}) == 1
        self._has_tabs = _most(["\t" in line for line in lines.values()])
        self._has_breaks = bool(rows) and any(map(self._is_break, head[first : max(rows)]))
        self._rows = [r for n, r in rows.items() if len(r) == self._width and n != self._header]

    def _is_header(self, names: list[str]) -> bool:
        is_known = {*names} & {*WORD_NAMES} and {*names} & {*TAG_NAMES}
        return bool(is_known) or holds_asked_names(names, self._asked)

    def _is_break(self, line: str) -> bool:
        return _is_break(line, self._comma)

    def _is_row(self, line: str) -> bool:
        return not self._is_break(line) and not _COMMENT.match(line)

    def is_conll(self, labels: Collection[str] | None) -> bool:
        """Whether it is no plain text. `labels` are those of a tagger that may get either."""
        is_named = file_type(self.path) in SUFFIXES
        if is_named or (self._header and self._is_regular):
            return bool(self._rows)
        if not self._is_regular or _most([" " in "".join(row[:2]) for row in self._rows]):
            return False
        if self._width == 1:
            return labels is not None and self._has_breaks and self._is_uniform
        if labels is None:
            return self._width == 2 or self._has_breaks or bool(self._asked) or self._ends_in(())
        return self._ends_in(labels)

    def _ends_in(self, labels: Collection[str]) -> bool:
        last = [row[-1] for row in self._rows]
        is_tag = [t in ("O", "_", *labels) or (t[1:] and (in_span(t) or t.isupper())) for t in last]
        return self._has_tabs or _most(is_tag)

    def described(self, layout: FileLayout) -> FileLayout:
        columns = list(zip(*self._rows, strict=True))
        word, tag = self._choose(columns)
        repeats = [not b or a == b for a, b in itertools.pairwise(columns[0])]
        if self._width > 2:
            note = f"column {word + 1} has the words, and {tag + 1} the tags"
            if not self._asked:
                note += "; --columns picks others"
            layout = layout.with_notes([note])
        return dataclasses.replace(
            layout,
            header_line=self._header,
            width=self._width,
            columns=(word, tag),
            labels=tuple(sorted({row[tag] for row in self._rows if row[0][:1] != "#"})),
            extras={
                "comma": self._comma,
                "has_tabs": self._has_tabs,
                "numbers_sentences": word > 0 and not self._has_breaks and _most(repeats),
            },
        )

    def _choose(self, columns: Sequence[Sequence[str]]) -> tuple[int, int]:
        names = self._names
        are_ids = (all(map(_ID.fullmatch, cells)) for cells in columns[: self._width - 2])
        word = sum(itertools.takewhile(bool, are_ids))
        word = next((names.index(name) for name in WORD_NAMES if name in names), word)
        if self._asked:
            *words, tag = map(self._find, self._asked)
            return words[0] if words else word, tag
        if named := [names.index(name) for name in TAG_NAMES if name in names]:
            return word, named[0]
        later = range(word + 1, self._width)
        bio = [n for n in later if _is_bio(columns[n])]
        if later and not bio and _is_bio(columns[word]) and {*columns[word]} - {"O", "B", "I"}:
            return word + 1, word  # the tags come first, as in MIT's corpora
        types = [{tag[2:] for tag in columns[n] if tag != "O"} for n in bio]
        # Nested names have a further column of the same types, as in GermEval.
        if len(bio) > 1 and types[-1] <= types[-2] and (types[-1] or word):
            bio.pop()
        filled = [n for n in later if not {*columns[n]} <= {"_", "-", ""}]
        return word, (bio or filled or [-1])[-1]

    def _find(self, name: str) -> int:
        if name.casefold() in self._names:
            return self._names.index(name.casefold())
        if not name.isdecimal() or not 1 <= int(name) <= self._width:
            raise DataError(
                f"{self.path} has no column {name}. Give --columns a number from 1 to "
                f"{self._width}; its first row is: {' '.join(self._rows[0])[:80]}"
            )
        return int(name) - 1


class Conll(TaggedFile):
    def __init__(self, path: Path, layout: FileLayout) -> None:
        super().__init__(path, layout)
        self._header = layout.header_line
        self._width = layout.width
        self._word, self._tag = layout.columns
        self._comma: str = layout.extras["comma"]
        self._has_tabs: bool = layout.extras["has_tabs"]
        self._numbers_sentences: bool = layout.extras["numbers_sentences"]
        self._last_id = ""

    def sentences(self) -> Iterator[Sentence]:
        self._last_id = ""
        return super().sentences()

    def _is_break(self, line: str) -> bool:
        return _is_break(line, self._comma)

    def _begins_sentence(self, line: str) -> bool:
        """A spreadsheet has a column of sentence numbers, in place of blank lines."""
        own = _cells(line, self._comma)[0] if self._numbers_sentences else ""
        is_new, self._last_id = own not in ("", self._last_id), own or self._last_id
        return is_new

    def _parse(self, number: int, line: str, in_sentence: bool) -> tuple[str, str] | None:
        cells = _cells(line, self._comma)
        is_odd = len(cells) != self._width or (self._has_tabs and "\t" not in line)
        is_remark = cells[0] == "#" and (is_odd or not self._could_be_tag(cells[self._tag]))
        is_comment = _COMMENT.match(line) or is_remark
        if number == self._header or (is_comment and not in_sentence):
            return None
        if len(cells) != self._width or not cells[self._word]:
            raise self.error(
                number,
                f"{line[:80]!r} has {len(list(filter(None, cells)))} column(s), where the others "
                f"have {self._width}. Give each word one line, and separate the columns by tabs if "
                "a word has a space.",
            )
        return cells[self._word], cells[self._tag] if self._width > 1 and self._tag >= 0 else ""

    def _could_be_tag(self, cell: str) -> bool:
        return cell == "#" or cell in self._layout.labels or cell.isupper() or in_span(cell)

    def with_tags(self, sentence: Sentence, tags: Sequence[str], column: str) -> str:
        if self._header in sentence.lines:
            header = self._with_tag(sentence.lines[self._header], "predicted", column)
            sentence = dataclasses.replace(sentence, lines=sentence.lines | {self._header: header})
        return super().with_tags(sentence, tags, column)

    def _with_tag(self, line: str, tag: str, column: str) -> str:
        cells = _cells(line, self._comma)
        separator = self._comma or ("\t" if self._has_tabs or self._width == 1 else " ")
        tag = f'"{tag}"' if self._comma and self._comma in tag else tag
        return line.rstrip(" \t\r") + separator * (1 + (not cells[-1] and not self._comma)) + tag
