"""Which columns of a tagged file hold its words, its tags and its sentences' ids."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Sequence

from xlm.data.columns import ColumnChoice
from xlm.data.table_sample import Sample, words_in
from xlm.data.tagged.rows import NO_COLUMN
from xlm.data.tagged.schemes import OUTSIDE, find_spelling, is_span_tag

# The words of names, in a header or as keys of JSON.
_WORD_NAMES = {"words", "tokens", "word", "token", "form", "wordform", "surface"}
_TAG_NAMES = {"tags", "tag", "labels", "label", "gold"}
_ENTITY_NAMES = {"ner", "ne", "entity", "entities", "bio", "iob", "slot", "slots"}
_GRAMMAR_NAMES = ("upos", "pos", "xpos", "postag", "chunk", "chunks")  # in order of preference
_NUMBER_NAMES = {"id", "ids", "idx", "index", "no", "nr", "num", "number", "position", "count"}
_OUTPUT_NAMES = {"predicted", "prediction", "pred"}
_GROUP_NAME = re.compile(r"sent|sid|doc|para|utt|text|tweet|post|article|file|id\b")

_ID = re.compile(r"(?i)(sent\w*\W*)?[\d.-]*")  # such as 12, 7-1 and "Sentence: 3", or a blank
_PLACEHOLDERS = {"_", "-", ""}


def mostly(truths: Iterable[bool]) -> bool:
    counts = Counter(truths)
    return counts[True] > counts[False]


# Names


def _name_words(name: str) -> set[str]:
    """Return the words of `ner_tags`, `NER Tag` or `nerTag`."""
    name = name.replace("#", " number")
    return set(words_in(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold()))


def named_words(names: Sequence[str]) -> int | None:
    """Return the index of the name that says "words", the plainest if there are several."""
    candidates = []
    for index, name in enumerate(names):
        words = _name_words(name)
        if words & _WORD_NAMES and not words & _NUMBER_NAMES and _tag_rank(name) is None:
            candidates.append((len(words), index))
    return min(candidates)[1] if candidates else None


def named_tags(names: Sequence[str]) -> int | None:
    """Return the index of the best name for tags: `tag`, then `ner_tag`, then `pos`."""
    candidates = []
    for index, name in enumerate(names):
        rank = _tag_rank(name)
        if rank is not None:
            candidates.append((rank, len(_name_words(name)), index))
    return min(candidates)[2] if candidates else None


def names_entities(name: str) -> bool:
    return not _name_words(name).isdisjoint(_ENTITY_NAMES)


def names_numbers(name: str) -> bool:
    return not _name_words(name).isdisjoint(_NUMBER_NAMES)


def _tag_rank(name: str) -> int | None:
    words = _name_words(name)
    if not words or words & _NUMBER_NAMES or words & _OUTPUT_NAMES:
        return None
    if words <= _TAG_NAMES:
        return 0
    if names_entities(name):
        return 1
    for rank, grammar_name in enumerate(_GRAMMAR_NAMES, start=3):
        if grammar_name in words:
            return rank
    return 2 if words & _TAG_NAMES else None


class TaggedHeader(ColumnChoice):
    """Tells the table reader which row is a tagged file's header. `choose_columns` goes on."""

    @property
    def needs_several(self) -> bool:
        return True

    def is_header(self, cells: list[str], below: Sample) -> bool:
        if any(map(is_span_tag, cells)):
            return False
        if named_words(cells) is not None and named_tags(cells) is not None:
            return True
        columns = [(cell, below.cells(column)) for column, cell in enumerate(cells)]
        if any(values.count(cell) > 1 for cell, values in columns):
            return False
        if len(cells) == below.width and any(itertools.starmap(_stands_over_tags, columns)):
            return True
        return super().is_header(cells, below)

    def choose(self, table: Sample) -> list[int]:
        return list(range(table.width))


def _stands_over_tags(cell: str, values: Sequence[str]) -> bool:
    """A name in any language stands out over spans' tags, or over a few labels in capitals."""
    if len(cell) < 2 or not words_in(cell) or not values:
        return False
    if _is_of_spans(values):
        return not _is_of_spans([cell, OUTSIDE])
    are_few = 4 * len(set(values)) <= len(values)
    return are_few and cell != cell.upper() and all(value == value.upper() for value in values)


# Words and tags


def choose_columns(table: Sample) -> tuple[int, int]:
    """Return the index of the words' column and of the tags', which may be NO_COLUMN."""
    if table.width == 1:
        return 0, NO_COLUMN
    word_column = named_words(table.names)
    tag_column = named_tags(table.names)
    is_named = word_column is not None
    if word_column is None:
        word_column = _first_column_after_ids(table, tag_column)

    others = []
    for column in range(table.width):
        if column != word_column and _name_words(table.names[column]).isdisjoint(_OUTPUT_NAMES):
            others.append(column)
    unnamed = [column for column in others if _tag_rank(table.names[column]) is None]
    if tag_column is not None:
        # Spans under a name that is unknown here still beat parts of speech.
        if not _name_words(table.names[tag_column]).isdisjoint(_GRAMMAR_NAMES):
            for column in unnamed:
                if find_spelling(Counter(table.cells(column))):
                    return word_column, column
        return word_column, tag_column
    if not is_named:
        others = [column for column in others if column > word_column]
        # The tags come first in MIT's corpora. A bare O, B or I proves nothing: it may be a word.
        first_cells = table.cells(word_column)
        has_typed_tags = any(len(cell) > 1 for cell in first_cells)
        if others and has_typed_tags and _is_of_spans(first_cells):
            return word_column + 1, word_column
    return word_column, _tags_by_content(table, word_column, others)


def _first_column_after_ids(table: Sample, tag_column: int | None) -> int:
    columns = [column for column in range(table.width) if column != tag_column]
    # The words and the tags need a column each.
    possible_ids = columns[:-2] if tag_column is None else columns[:-1]
    for column in possible_ids:
        is_id = all(map(_ID.fullmatch, table.cells(column))) or _may_number_groups(table, column)
        if not is_id:
            return column
    return columns[len(possible_ids)]


def _tags_by_content(table: Sample, word_column: int, columns: Sequence[int]) -> int:
    """The tags are the last column of spans, or else the last that tells words apart."""
    span_columns = [column for column in columns if _is_of_spans(table.cells(column))]
    if len(span_columns) > 1:
        outer = table.cells(span_columns[-2])
        inner = table.cells(span_columns[-1])
        if _are_nested_names(outer, inner, has_ids=word_column > 0):
            span_columns.pop()
    if span_columns:
        return span_columns[-1]

    filled = [column for column in columns if set(table.cells(column)) - _PLACEHOLDERS]
    ids = id_columns(table, filled)
    candidates = [column for column in filled if column not in ids]
    varying = [column for column in candidates if len(set(table.cells(column))) > 1]
    return (varying or candidates or filled or [NO_COLUMN])[-1]


def _is_of_spans(cells: Sequence[str]) -> bool:
    if mostly(map(is_span_tag, cells)):
        return True
    spelling = find_spelling(Counter(cells))
    return spelling is not None and spelling.has_letters


def _are_nested_names(outer: Sequence[str], inner: Sequence[str], has_ids: bool) -> bool:
    """Whether `inner` marks names within those of `outer`, with the same types, as in GermEval."""
    inner_types = _span_types(inner)
    if not inner_types:
        # GermEval numbers its words. CoNLL-2003 does not, and has its names after BIO chunks.
        return has_ids
    return inner_types <= _span_types(outer)


def _span_types(tags: Sequence[str]) -> set[str]:
    spelling = find_spelling(Counter(tags))
    return set(spelling.types) if spelling else set()


# Sentences


def id_columns(table: Sample, among: Sequence[int]) -> list[int]:
    """Return the columns that number sentences or documents, by their name or their values."""
    candidates = [column for column in among if _may_number_groups(table, column)]
    columns = []
    for column in candidates:
        groups = runs(table, [column])
        if _is_named_as_group(table.names[column]) or 1 < len(groups) == len(set(groups)):
            columns.append(column)
    # Sentences may be numbered anew in each document.
    for column in candidates:
        groups = runs(table, [*columns, column])
        if column not in columns and len(runs(table, columns)) < len(groups) == len(set(groups)):
            columns.append(column)
    return sorted(columns)


def runs(table: Sample, columns: Sequence[int]) -> list[tuple[str, ...]]:
    """Return the values of these columns, once for each run of rows that has them."""
    return [values for values, _ in itertools.groupby(filled_down(table, columns))]


def filled_down(table: Sample, columns: Sequence[int]) -> list[tuple[str, ...]]:
    """Return each row's values. An id may stand only on its first row, so a blank repeats it."""
    values = dict.fromkeys(columns, "")
    rows = []
    for row in table.rows:
        for column in columns:
            values[column] = row[column] or values[column]
        rows.append(tuple(values.values()))
    return rows


def _is_named_as_group(name: str) -> bool:
    return any(map(_GROUP_NAME.match, _name_words(name))) and _tag_rank(name) is None


def _may_number_groups(table: Sample, column: int) -> bool:
    cells = table.cells(column)
    has_digits = all(re.search(r"\d", cell) for cell in cells)
    if not cells or not (has_digits or _is_named_as_group(table.names[column])):
        return False
    # Few sentences have only one word.
    return 3 * len(runs(table, [column])) <= 2 * len(table.rows)


def position_column(table: Sample, among: Sequence[int]) -> int:
    """Return the column that counts each sentence's words from 0 or 1, or NO_COLUMN."""
    for column in among:
        cells = [row[column] for row in table.rows]
        if not all(map(str.isdecimal, cells)) or cells[0] not in ("0", "1"):
            continue
        steps = list(itertools.pairwise(map(int, cells)))
        restarts = [after for before, after in steps if after != before + 1]
        if set(restarts) == {int(cells[0])} and 2 * len(restarts) < len(steps):
            return column
    return NO_COLUMN
