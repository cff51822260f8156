"""Reading a table with a sentence a row: its words are in one cell, and their tags in another."""

import ast
import re
from collections.abc import Iterator

from xlm.data.files import read_lines
from xlm.data.tagged.rows import NO_COLUMN, split_rows
from xlm.data.tagged.sentence import Sentence, TaggedFile

_ITEM = re.compile(r"""'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+"|-?\d++""")
# As Python and JSON write a list, or as NumPy does: without commas, and over several lines.
_LIST = re.compile(rf"\[\s*+(?:(?:{_ITEM.pattern})[,\s]*+)*+\]")


def is_list(cell: str) -> bool:
    return bool(_LIST.fullmatch(cell))


def items_in(cell: str) -> list[str]:
    """Return the items of a written list, or else the cell's words."""
    if not is_list(cell):
        return cell.split()
    return [_unquoted(item) for item in _ITEM.findall(cell)]


def _unquoted(item: str) -> str:
    if "\\" not in item:
        return item[1:-1] if item[0] in "'\"" else item
    try:
        text: str = ast.literal_eval(item)
        # JSON writes an emoji as two surrogates.
        return text.encode("utf-16", "surrogatepass").decode("utf-16")
    except (SyntaxError, ValueError):  # the backslash is part of the word
        return item[1:-1]


class SentenceRows(TaggedFile):
    """The layout's `columns` are those of the words and of the tags."""

    stored_name = "SentenceRows"

    def sentences(self) -> Iterator[Sentence]:
        lines = read_lines(self.path, self.layout)
        for number, text, cells in split_rows(lines, self.layout.dialect):
            is_header = number <= self.layout.header_line or tuple(cells) == self.layout.header
            if cells and not is_header:
                yield self._sentence(number, text, cells)

    def _sentence(self, number: int, text: str, cells: list[str]) -> Sentence:
        word_column, tag_column = self.layout.columns
        if len(cells) <= max(word_column, tag_column):
            fault = f"not {self.layout.width} columns like the other rows"
            return Sentence(lines={number: text}, faults={number: fault})
        words = items_in(cells[word_column])
        sentence = Sentence(words, [""] * len(words), [number] * len(words), {number: text})
        if tag_column == NO_COLUMN:
            return sentence
        tags = items_in(cells[tag_column])
        if len(tags) == len(words):
            sentence.tags = tags
        else:
            sentence.faults[number] = "not one tag for each word"
        return sentence
