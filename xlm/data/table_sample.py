"""What a table's first rows show: what each column holds, and what its name means."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from pathlib import Path

import regex

from xlm.data.languages import UNSPACED, Likeness, identify, is_major, likeness
from xlm.errors import DataError, listed

# The words of column names, by what they say about the column.
SOURCE_WORDS = {"src", "source", "input", "original", "quelle"}
TARGET_WORDS = {"tgt", "trg", "target", "output", "translation", "reference", "übersetzung"}
TEXT_WORDS = {"text", "sentence", "sentences", "content", "phrase", "segment", "body"}
SPOKEN_WORDS = {"transcript", "transcription", "utterance"}
# Those that may stand beside a language, as in `raw_text_de`.
_FILLER_WORDS = SOURCE_WORDS | TARGET_WORDS | TEXT_WORDS | SPOKEN_WORDS
_FILLER_WORDS |= {"word", "words", "raw", "cleaned", "full"}
HEADER_WORDS = _FILLER_WORDS | {
    "id",
    "index",
    "lang",
    "language",
    "label",
    "score",
    "credit",
    "col",
    "column",
    "title",
    "url",
    "question",
    "answer",
    "premise",
    "hypothesis",
    "speaker",
}
# Names of a source and a target that belong together.
_PARTNERS = (
    ({"source", "src"}, {"target", "tgt", "trg"}),
    ({"input"}, {"output"}),
    ({"original"}, {"translation"}),
)

NUMBER = r"[-+#]?\d[\d.,:/ -]*"  # or a date
_ADDRESS = r"https?://\S+"
_ID_OR_FILE_NAME = r"(?=.*([\d_/@\\]|\w\.[a-z]{2}))[!-~]*[\w/>=]"
_LICENCE = r"CC(-BY| BY|0 ).*"  # as in Tatoeba's credits
_VERSE = r"(\S+ ){1,3}\d+:\d+(-\d+)?"  # as in Ruth 1:2
_IDENTIFIER = re.compile(f"{NUMBER}|{_ADDRESS}|{_ID_OR_FILE_NAME}|{_LICENCE}|{_VERSE}", re.ASCII)
_SENTENCE_END = regex.compile(r"\p{Sentence_Terminal}\W*$")
# Six characters of a script without spaces count as three words.
_THREE_WORDS = regex.compile(rf"\S\s+\S+\s+\S|{UNSPACED}{{6}}")
# Only a cell's start and end are matched, since it may be a whole book.
_START_CHARACTERS = 300
_END_CHARACTERS = 9
# A sample with more distinct values than this has no column of categories, however they repeat.
_MOST_CATEGORIES = 50


class Kind(IntEnum):
    """What a column holds, from the least like text to the most."""

    IDENTIFIERS = 0  # numbers, ids, addresses, language codes
    CATEGORIES = 1  # a few short values that repeat
    PHRASES = 2
    SENTENCES = 3


def kind_of(cells: Sequence[str]) -> Kind:
    """Judge a column by its cells, of which none is blank."""
    texts = [cell for cell in cells if not _IDENTIFIER.fullmatch(cell[:_START_CHARACTERS])]
    if len(texts) <= len(cells) / 10:
        return Kind.IDENTIFIERS

    closed_sentences = 0
    prose = 0
    for text in texts:
        if _SENTENCE_END.search(text[-_END_CHARACTERS:]):
            closed_sentences += 1
            prose += 1
        elif _THREE_WORDS.search(text):
            prose += 1
    is_mostly_prose = 2 * prose >= len(texts)

    values = set(texts)
    if len(values) > min(len(texts) / 2, _MOST_CATEGORIES):
        return Kind.SENTENCES if is_mostly_prose else Kind.PHRASES
    if not is_mostly_prose:
        return Kind.IDENTIFIERS if all(map(names_language, values)) else Kind.CATEGORIES
    # Prose that repeats may be topics or titles, unless it ends as sentences do.
    if 2 * closed_sentences >= len(texts) and len(values) > 1:
        return Kind.SENTENCES
    return Kind.PHRASES


def words_in(cell: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", cell)


def names_language(name: str) -> bool:
    """Whether this surely is a language, as `de` and `bzd_Latn` are, and `No` and `bar` are not."""
    language = identify(name)
    is_short = len(name) <= 3
    if not language or (is_short and name.istitle()):
        return False
    if is_major(language):
        return True
    # A name is also found by its start: `labels` as Label, and `polarity` as Polari.
    own_name = language.language_name().casefold()
    is_longer = len(name) > len(own_name) and name.casefold().startswith(own_name)
    if is_longer and name.isalpha() and not name.endswith("ese"):  # as in Ambonese
        return False
    return not is_short and name.casefold() not in HEADER_WORDS


def language_part(name: str) -> str:
    """Strip a column's name to what may be its language: `sentence_pt_BR` gives `pt_BR`."""
    return "_".join(word for word in words_in(name) if word.casefold() not in _FILLER_WORDS)


def language_fit(name: str, language: str) -> Likeness:
    """Return how well a column's name stands for a language."""
    return max(likeness(name, language), likeness(language_part(name), language))


def spells(name: str, asked: str) -> bool:
    """Whether a column's name is the language that --columns names otherwise: `de` for `German`."""
    return names_language(asked) and likeness(name, asked) >= Likeness.SAME_LANGUAGE


@dataclass(frozen=True)
class Sample:
    """A table's first rows. A column is its index, from 0."""

    path: Path
    header: Sequence[str] | None
    rows: Sequence[Sequence[str]]
    width: int

    @cached_property
    def names(self) -> list[str]:
        """Each column's name, or "" if it has none."""
        names = list(self.header or ())[: self.width]
        return names + [""] * (self.width - len(names))

    def cells(self, column: int) -> list[str]:
        """Return a column's cells that are not blank."""
        return [row[column] for row in self.rows if column < len(row) and row[column]]

    # What the columns hold

    @cached_property
    def kinds(self) -> list[Kind]:
        kinds = [self._kind_by_cells(column) for column in range(self.width)]
        # Words such as /kat/ and ma1 look like ids. They are text where the table says so.
        is_word_list = self.width == 2 and Kind.SENTENCES not in kinds
        named_as_text = self.partners + self.called(TEXT_WORDS, range(self.width))
        for column, name in enumerate(self.names):
            is_meant_as_text = column in named_as_text or (is_word_list and name.casefold() != "id")
            if kinds[column] == Kind.IDENTIFIERS and is_meant_as_text and self.varies(column):
                kinds[column] = Kind.PHRASES
        return kinds

    def _kind_by_cells(self, column: int) -> Kind:
        cells = self.cells(column)
        # A column that is nearly empty holds remarks or spilt text, and is read only by name.
        if 10 * len(cells) <= len(self.rows):
            return min(kind_of(cells), Kind.CATEGORIES)
        return kind_of(cells)

    def at_least(self, kind: Kind) -> list[int]:
        """Return the columns that are at least as much like text as `kind`."""
        return [column for column in range(self.width) if self.kinds[column] >= kind]

    def best(self, among: Sequence[int], count: int, phrases_too: bool = False) -> list[int]:
        """Return the `count` columns most like sentences, and any that tie with them."""
        best_kinds = sorted((self.kinds[column] for column in among), reverse=True)[:count]
        always_kept = Kind.PHRASES if phrases_too else Kind.SENTENCES
        least = min([always_kept, *best_kinds])
        return [column for column in among if self.kinds[column] >= least]

    def repeats(self, column: int) -> bool:
        """Whether each value comes twice or more, on average."""
        cells = self.cells(column)
        return 2 * len(set(cells)) <= len(cells)

    def varies(self, column: int) -> bool:
        """Whether its cells differ in more than numbers, as /kat/ and ma1 do, unlike clip_17."""
        cells = self.cells(column)
        forms = {re.sub(r"https?://.*|\d", "", cell) for cell in cells}
        return len(forms) > max(1, len(cells) / 5) and any(map(words_in, forms))

    @cached_property
    def code_columns(self) -> list[int]:
        """The columns that may hold language codes."""
        columns = []
        for column, kind in enumerate(self.kinds):
            values = set(self.cells(column))
            if kind < Kind.SENTENCES and values and all(map(identify, values)):
                columns.append(column)
        return columns

    # What the columns are called

    def called(self, words: Collection[str], among: Sequence[int]) -> list[int]:
        """Return the columns whose name is one of `words`, perhaps with `text` or a language."""
        columns = []
        for column in among:
            name = self.names[column]
            has_word = not set(words_in(name.casefold())).isdisjoint(words)
            rest = language_part(name)
            if has_word and (not rest or names_language(rest)):
                columns.append(column)
        return columns

    @cached_property
    def partners(self) -> list[int]:
        """The two columns with names that go together, such as `source` and `target`, if any."""
        for source_words, target_words in _PARTNERS:
            sources = self.called(source_words, range(self.width))
            targets = self.called(target_words, range(self.width))
            if len(sources) == 1 and len(targets) == 1 and sources != targets:
                return sources + targets
        return []

    def asked(self, name: str) -> int:
        """Return the column that --columns means by a name or by a number from 1."""
        if name.isdecimal() and 1 <= int(name) <= self.width:
            return int(name) - 1
        names = [column_name.casefold() for column_name in self.names]
        columns = [column for column in range(self.width) if names[column] == name.casefold()]
        if not columns:
            columns = [c for c in self.at_least(Kind.CATEGORIES) if spells(self.names[c], name)]
        if len(columns) != 1:
            raise self.question(f"has no single column for --columns {name}", "Name one of these.")
        return columns[0]

    # Messages

    def label(self, column: int) -> str:
        return self.names[column] or str(column + 1)

    def question(self, doubt: str, advice: str) -> DataError:
        """Return an error that shows the columns, each with its first cell."""
        lines = []
        for column, name in enumerate(self.names):
            cells = self.cells(column)
            example = cells[0][:60] if cells else ""
            title = f"{column + 1} {name[:40]}".rstrip()
            lines.append(f"\n  {title}: {example!r}")
        columns = listed(lines).replace(", \n", "\n")
        return DataError(f"{self.path} {doubt}. {advice} Its columns are:{columns}")
