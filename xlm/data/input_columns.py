"""Which columns of an --input table a model reads.

It is the rule of columns.py, with the columns that the model was trained on tried first.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from xlm.data.columns import ColumnChoice, columns_by_language, refuse_other_languages
from xlm.data.header import holds_known_name
from xlm.data.languages import UNDETERMINED
from xlm.data.layout import FileLayout, StoredFile
from xlm.data.table_sample import SOURCE_WORDS, TEXT_WORDS, Kind, Sample
from xlm.errors import DataError

# Of a column's text. Its language shows well before this many characters.
_GUESSED_CHARACTERS = 2000


@dataclass(frozen=True)
class InputColumns(ColumnChoice):
    """Picks the texts of a model's prompt. Of `languages`, each may name the column of a text."""

    counts: tuple[int, ...] = (1,)  # how many texts a prompt may have
    trained: Sequence[StoredFile] = ()  # how the run has read its own tables
    is_document: bool = False  # whether the run has --lines document, where tabs are text

    @property
    def needs_several(self) -> bool:
        return min(self.counts) > 1 or len(self.asked) > 1

    @property
    def known_names(self) -> list[str]:
        """Names that show a row to be the header."""
        names = []
        for stored in self.trained:
            names += [name for name in stored.text_names if name and not name.isdecimal()]
        return names

    def is_header(self, cells: list[str], below: Sample) -> bool:
        return holds_known_name(cells, below, self.known_names) or super().is_header(cells, below)

    def choose(self, table: Sample) -> list[int]:
        if self.asked:
            return self.among_asked(table, [table.asked(name) for name in self.asked])
        if self.is_all_text(table):
            return list(range(table.width))
        return self.find(table)

    def among_asked(self, table: Sample, columns: list[int]) -> list[int]:
        """Return those of the columns in --columns that the model reads."""
        return columns

    def is_all_text(self, table: Sample) -> bool:
        """Whether each row is a prompt as one would type it, such as `first<TAB>second`."""
        if table.width not in self.counts:
            return False
        if table.width == 1:
            return True
        are_all_texts = len(table.at_least(Kind.PHRASES)) == table.width
        return not table.header and (are_all_texts or len(self.counts) == 1)

    def find(self, table: Sample) -> list[int]:
        named = list(columns_by_language(table, self.languages).values())
        for columns in (named, self.own_columns(table)):
            if len(columns) in self.counts:
                return columns
        # Given no language, the rule itself tells one text from a pair.
        sides = [UNDETERMINED] * self.counts[0] if len(self.counts) == 1 else []
        with suppress(DataError):
            return ColumnChoice(sides).choose(table)
        raise self.question(table)

    def own_columns(self, table: Sample) -> list[int]:
        """Return the columns that the run has read, or the first ones, if the table has them."""
        names = [name.casefold() for name in table.names]
        for stored in self.trained:
            if not table.header:
                columns = _same_places(table, stored)
            else:
                columns = []
                for name in stored.text_names:
                    if not name or names.count(name.casefold()) != 1:
                        break
                    columns.append(names.index(name.casefold()))
            if columns:
                return columns
        return []

    def question(self, table: Sample) -> DataError:
        if min(self.counts) == 1:
            doubt = "does not show which column is the text"
            return table.question(doubt, "Name it: --columns TEXT.")
        doubt = f"does not show which {min(self.counts)} columns are the texts"
        return table.question(doubt, "Name them, in order, with --columns.")


def _same_places(table: Sample, stored: StoredFile) -> list[int]:
    """Return the run's columns by their numbers, if the table has the shape of the run's."""
    layout = stored.layout
    if layout.header or layout.width != table.width:
        return []
    columns = list(layout.columns[: len(stored.languages)])
    likeliest = table.best(table.at_least(Kind.CATEGORIES), len(columns))
    return columns if set(columns) <= set(likeliest) else []


@dataclass(frozen=True, kw_only=True)
class TranslatorColumns(InputColumns):
    """Picks a source, or a source and its target."""

    directions: Sequence[tuple[str, str]]  # those that --lang and --to leave, the main one first
    language_of: Callable[[str], str]  # the model's guess

    def among_asked(self, table: Sample, columns: list[int]) -> list[int]:
        """--columns may name a pair, as in training, of which one side is to be translated."""
        if len(columns) == 2:
            return self._source_first(table, columns)[: max(self.counts)]
        return columns

    def find(self, table: Sample) -> list[int]:
        columns = self._named_by_language(table)
        if not columns:
            columns = self.own_columns(table)
            if len(columns) < min(self.counts):
                columns = self._texts(table)
            columns = self._source_first(table, columns)
        if len(columns) < min(self.counts):
            raise self.question(table)
        return columns[: max(self.counts)]

    def _named_by_language(self, table: Sample) -> list[int]:
        """Return the source and any target, if a column's name is the language of either."""
        for direction in self.directions:
            named = columns_by_language(table, direction)
            if len(named) == 2 or (0 in named and max(self.counts) == 1):
                return [named[side] for side in sorted(named)]
            if not named:
                continue
            # Beside a column called `de`, the other side need not be called `en`.
            with suppress(DataError):
                source, target = ColumnChoice(direction).choose(table)
                is_called_so = table.called(SOURCE_WORDS | TEXT_WORDS, [source])
                if 0 in named or is_called_so or self._language(table, source) == direction[0]:
                    return [source, target]
        return []

    def _texts(self, table: Sample) -> list[int]:
        """Return the one text or the pair, as training finds them without names of languages."""
        try:
            columns = ColumnChoice(needs_pairs=min(self.counts) > 1).choose(table)
        except DataError:
            raise self.question(table) from None
        refuse_other_languages(table, columns, self.directions[0][: len(columns)])
        if len(columns) == 1 or table.partners or min(self.counts) > 1:
            return columns
        # In a few rows, labels or names do not yet repeat, and so pass for a side of a pair.
        if not all(any(" " in cell for cell in table.cells(column)) for column in columns):
            columns = table.best(columns, 1)
        # Two texts in one language, such as a title and a summary, are no pair.
        if len({self._language(table, column) for column in columns}) < len(columns):
            raise self.question(table)
        return columns

    def _source_first(self, table: Sample, columns: list[int]) -> list[int]:
        """Put first a column whose text is in a language to translate from, if only one is."""
        origins = {origin for origin, _ in self.directions}
        return sorted(columns, key=lambda column: self._language(table, column) not in origins)

    def _language(self, table: Sample, column: int) -> str:
        return self.language_of(" ".join(table.cells(column))[:_GUESSED_CHARACTERS])


@dataclass(frozen=True, kw_only=True)
class RecordColumns(InputColumns):
    """Picks the columns that a template has `names` for. Any other table gives it plain texts."""

    names: Sequence[str]

    @property
    def known_names(self) -> list[str]:
        return [*self.names, *super().known_names]

    def is_all_text(self, table: Sample) -> bool:
        return not self._fields(table.names) and super().is_all_text(table)

    def find(self, table: Sample) -> list[int]:
        return list(self._fields(table.names)) or super().find(table)

    def field_names(self, layout: FileLayout) -> list[str]:
        """Return the template's names for the columns of a layout, if its rows are records."""
        if self.asked:
            return []
        return list(self._fields(layout.column_names).values())

    def _fields(self, header: Sequence[str]) -> dict[int, str]:
        spellings = {name.casefold(): name for name in self.names}
        fields = {}
        for column, name in enumerate(header):
            if name.casefold() in spellings:
                fields[column] = spellings[name.casefold()]
        return fields
