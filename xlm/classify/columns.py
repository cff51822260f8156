"""Which columns of a table are a classifier's texts and its label, by their names and content."""

import dataclasses
import re
from collections.abc import Sequence

from xlm.classify.labels import may_mean_no_label, plain_label
from xlm.data.columns import ColumnChoice
from xlm.data.input_columns import InputColumns
from xlm.data.table_sample import TEXT_WORDS, Kind, Sample, words_in
from xlm.errors import DataError

# In order of preference: a table of pairs may have a topic column beside its label.
_LABEL_NAMES = (
    "gold label",
    "label",
    "labels",
    "class",
    "sentiment",
    "polarity",
    "intent",
    "emotion",
    "stance",
    "category",
    "topic",
    "target",
)
_HALF_OF_PAIR_NAMES = {"premise", "hypothesis"}  # these never stand alone
_TEXT_NAMES = TEXT_WORDS | _HALF_OF_PAIR_NAMES | {"review", "question", "answer", "passage"}
# These are texts only beside one that has a name from above.
_PARTNER_NAMES = {"query", "reply", "response", "text pair"}
# These are texts only if none has a name from above, since they may also hold remarks on it.
_FALLBACK_TEXT_NAMES = {"tweet", "comment", "message", "headline", "post"}

_SHORT_NAME = re.compile(r"[\w.-]*( [\w-]+)?")  # one or two words, or a blank
_PLACE_IN_PAIR = re.compile(r"\d$|(?<=[_ ])[ab]$")
_LONGEST_MEAN_LABEL = 30  # characters; longer values that repeat are texts, such as questions
_ADVICE = "Name them, the label last: --columns TEXT LABEL, or --columns FIRST SECOND LABEL."


class LabelColumns(ColumnChoice):
    labelled = True

    def is_header(self, cells: list[str], below: Sample) -> bool:
        """Also accept a row with a cell that stands over labels, and is not like them."""
        return _names_labels(cells, below) or super().is_header(cells, below)

    def choose(self, table: Sample) -> list[int]:
        """Return the indices of the text columns, then the label's."""
        if self.asked:
            columns = [table.asked(name) for name in self.asked]
            if len(columns) not in (2, 3) or len(set(columns)) < len(columns):
                raise DataError(f"classifying needs one or two texts and a label. {_ADVICE}")
            return columns

        label_columns = _label_columns(table)
        text_columns = _in_reading_order(table, _text_columns(table, label_columns))
        if len(label_columns) != 1 or len(text_columns) not in (1, 2):
            raise table.question("does not show which columns are the text and the label", _ADVICE)
        return text_columns + label_columns


@dataclasses.dataclass(frozen=True, kw_only=True)
class ClassifierColumns(InputColumns):
    """Picks the texts of a table that is to be labelled, and may or may not have labels."""

    labelled = True
    labels: Sequence[str]  # the model's

    @property
    def known_names(self) -> list[str]:
        return [*_TEXT_NAMES, *_FALLBACK_TEXT_NAMES, *super().known_names]

    def is_header(self, cells: list[str], below: Sample) -> bool:
        # A label such as `question` names no column. Numbers do, in a file from pandas.
        if any(cell in self.labels and not cell.isdecimal() for cell in cells):
            return False
        # In a single column, texts that are short and repeat are still no labels.
        return super().is_header(cells, below) or (below.width > 1 and _names_labels(cells, below))

    def among_asked(self, table: Sample, columns: list[int]) -> list[int]:
        """--columns may name the label last, as in training."""
        if len(columns) > max(self.counts) or columns[-1] in self._surely_labels(table):
            return columns[:-1] or columns
        return columns

    def is_all_text(self, table: Sample) -> bool:
        has_labels = table.width > 1 and self._surely_labels(table)
        return not has_labels and super().is_all_text(table)

    def find(self, table: Sample) -> list[int]:
        columns = self.own_columns(table)
        if len(columns) in self.counts:
            return columns
        # Where no column surely has the labels, one that looks like them may be a text after all.
        sure_labels = self._surely_labels(table)
        for label_columns in (sure_labels or _label_columns(table), sure_labels):
            columns = _text_columns(table, label_columns)
            if len(columns) > max(self.counts):
                columns = table.best(columns, max(self.counts))
            if len(columns) in self.counts:
                return _in_reading_order(table, columns)
        raise self.question(table)

    def _surely_labels(self, table: Sample) -> list[int]:
        """Return the columns that have a label's name, or nothing but the model's labels."""
        labels = {plain_label(label) for label in self.labels}
        columns = []
        for column, name in enumerate(table.names):
            values = {plain_label(cell) for cell in table.cells(column)}
            are_labels = values and all(map(may_mean_no_label, values - labels))
            is_called_so = (
                _plain_name(name) in _LABEL_NAMES and table.kinds[column] < Kind.SENTENCES
            )
            if are_labels or is_called_so:
                columns.append(column)
        return columns


# The label


def _names_labels(first_row: list[str], below: Sample) -> bool:
    """Whether a cell of the row is the name of a column of labels, and not a rare label."""
    for cell in first_row:
        if cell.endswith((".", "!")) and " " in cell:
            return False  # a sentence, so the row is data
    are_short_names = all(map(_SHORT_NAME.fullmatch, first_row))
    # A header may be repeated further down, where files were joined.
    data = dataclasses.replace(below, rows=[row for row in below.rows if row != first_row])

    for column, cell in enumerate(first_row):
        values = data.cells(column)
        if not cell or cell in values:
            continue
        if _plain_name(cell) in _LABEL_NAMES:
            return True
        # A survey's header has whole phrases and questions, such as "Is it positive?".
        is_phrase = all(len(cell.split()) > len(value.split()) + 1 for value in values)
        if (are_short_names or is_phrase or cell.endswith("?")) and _look_like_labels(values):
            return True
    return False


def _label_columns(table: Sample) -> list[int]:
    """Return the column with the best name for a label, or else all that might hold one."""
    names = [_plain_name(name) for name in table.names]
    for name in _LABEL_NAMES:
        if names.count(name) == 1:
            return [names.index(name)]
    columns = [column for column in range(table.width) if _look_like_labels(table.cells(column))]
    without_sentences = [column for column in columns if table.kinds[column] < Kind.SENTENCES]
    return without_sentences or columns


def _look_like_labels(cells: Sequence[str]) -> bool:
    """Labels are short, and each comes twice or more on average."""
    if not cells:
        return False
    mean_length = sum(map(len, cells)) / len(cells)
    return mean_length <= _LONGEST_MEAN_LABEL and 2 * len(set(cells)) <= len(cells)


# The texts


def _text_columns(table: Sample, label_columns: Sequence[int]) -> list[int]:
    candidates = []
    prose = []
    for column in table.at_least(Kind.CATEGORIES):
        if column not in label_columns:
            candidates.append(column)
            if table.kinds[column] >= Kind.PHRASES:
                prose.append(column)

    named = _named_as_text(table, candidates, prose)
    if not named:
        return table.best(candidates, 1, phrases_too=True)
    first_name = table.names[named[0]]
    if len(named) == 1 and _is_half_of_pair(first_name):
        # The content shows the other half. sentence1_parse is only another form of sentence1.
        others = [column for column in prose if not table.names[column].startswith(first_name)]
        return sorted(named + table.best(others, 1))
    return named


def _named_as_text(table: Sample, candidates: Sequence[int], prose: Sequence[int]) -> list[int]:
    names = [_plain_name(name) for name in table.names]
    # A name counts only over prose, if there is any: COPA's `question` is "cause" or "effect".
    columns = [column for column in prose or candidates if _is_text_name(names[column])]
    if len(columns) >= 2:
        return columns
    further_names = _PARTNER_NAMES if columns else _FALLBACK_TEXT_NAMES
    columns += [column for column in prose if names[column] in further_names]
    return sorted(columns)


def _in_reading_order(table: Sample, columns: list[int]) -> list[int]:
    """Put sentence1 before sentence2, and a premise before its hypothesis."""
    places = {column: _place_in_pair(table.names[column]) for column in columns}
    if all(places.values()):
        columns = sorted(columns, key=lambda column: places[column])
    ranks = {"premise": -1, "hypothesis": 1}
    return sorted(columns, key=lambda column: ranks.get(_plain_name(table.names[column]), 0))


# Names


def _plain_name(name: str) -> str:
    """Keep only the words, in lower case: `Gold_Label` gives `gold label`."""
    return " ".join(words_in(name.casefold()))


def _is_text_name(plain_name: str) -> bool:
    """Match names such as `text`, `sentence1` and `text_b`, but not `sentence1_parse`."""
    words = plain_name.split()
    if not words or words[0] not in _TEXT_NAMES:
        return False
    return all(len(word) == 1 for word in words[1:])


def _is_half_of_pair(name: str) -> bool:
    return _plain_name(name) in _HALF_OF_PAIR_NAMES or bool(_place_in_pair(name))


def _place_in_pair(name: str) -> str:
    """Return the 1 of `sentence1`, or the a of `text_a`."""
    match = _PLACE_IN_PAIR.search(name.casefold())
    return match[0] if match else ""
