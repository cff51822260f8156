"""Which columns of a table hold the text: one rule for every reader.

It takes what --columns names, then exact names, then the columns whose content is sentences.
Where a real choice remains, it asks.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from xlm.data.header import is_header
from xlm.data.languages import UNDETERMINED, UNNAMED_PAIR, Likeness, identify, likeness
from xlm.data.table_sample import (
    SOURCE_WORDS,
    SPOKEN_WORDS,
    TARGET_WORDS,
    TEXT_WORDS,
    Kind,
    Sample,
    language_fit,
    language_part,
    names_language,
    words_in,
)
from xlm.errors import DataError, listed

# Columns of language codes often come from a detector, which errs on some rows.
_TOLERATED_WRONG_CODES = 0.1
# A direction, as in de-en or deu2eng.
_DIRECTION = re.compile(r"([a-z]{2,3})[-_2]([a-z]{2,3})")


@dataclass(frozen=True)
class ColumnChoice:
    """Picks the columns to read: one for each language. A data format may pick others."""

    languages: Sequence[str] = ()
    asked: Sequence[str] = ()  # by --columns
    needs_pairs: bool = False  # whether the task does
    labelled: ClassVar[bool] = False  # whether a label is wanted, which may be a number in JSON

    @property
    def needs_several(self) -> bool:
        return self.labelled or len(self.languages) > 1 or len(self.asked) > 1

    def is_header(self, cells: list[str], below: Sample) -> bool:
        return is_header(cells, below, self.languages, self.asked)

    def choose(self, table: Sample) -> list[int]:
        """Return a column for each language; without languages, one column or a pair."""
        if self.asked:
            return self._asked_columns(table)
        if tuple(self.languages) in ((), (UNDETERMINED,), UNNAMED_PAIR):
            return self._columns_without_languages(table)
        columns = _Assignment(table, self.languages).complete()
        refuse_other_languages(table, columns, self.languages)
        if _is_backwards(table, columns, self.languages):
            columns.reverse()
        return columns

    def _asked_columns(self, table: Sample) -> list[int]:
        languages = self.languages
        if languages and len(self.asked) != len(languages):
            raise DataError(
                f"--columns names {len(self.asked)} of {table.path}, but it is given "
                f"{len(languages)} language(s): {','.join(languages)}. Name a column for each."
            )
        columns = [table.asked(name) for name in self.asked]
        # Numbers say nothing of languages, so they are the way to overrule a header.
        are_names = not any(name.isdecimal() for name in self.asked)
        named = columns_by_language(table, languages) if are_names else {}
        for side, column in named.items():
            if column in columns and columns[side] != column:
                raise table.question(
                    f"calls a column {table.names[column]}, but --columns would read it as "
                    f"{languages[columns.index(column)]}",
                    f"Name the columns in the order {','.join(languages)} or, if the header is "
                    "wrong, by their numbers.",
                )
        return columns

    def _columns_without_languages(self, table: Sample) -> list[int]:
        language_columns = _language_columns(table)
        if self.languages:
            sides = len(self.languages)
        elif len(language_columns) > 1 or self._holds_pairs(table):
            sides = 2
        else:
            sides = 1
        if len(language_columns) == sides:
            return language_columns
        return _Assignment(table, [UNDETERMINED] * sides).complete()

    def _holds_pairs(self, table: Sample) -> bool:
        """Whether a table that names no languages has two texts a row, and not one."""
        texts = table.at_least(Kind.PHRASES)
        worded = table.at_least(Kind.CATEGORIES)
        # Answers such as yes and no can be the targets of a task that needs pairs.
        possible_targets = worded if self.needs_pairs else texts
        if table.called(TARGET_WORDS, possible_targets):
            return len(worded) > 1
        if len(table.called(TEXT_WORDS, texts)) == 1:
            return False
        has_answers = any(table.names[column].casefold() in ("", "answer") for column in worded[1:])
        if self.needs_pairs and has_answers:
            return True
        # One language a row, as in Tatoeba's sentences with their authors.
        if len(table.code_columns) == 1 and len(table.at_least(Kind.SENTENCES)) == 1:
            return False
        return len(texts) > 1


class _Assignment:
    """Gives each side its column, by rules that run from the surest to the weakest."""

    def __init__(self, table: Sample, languages: Sequence[str]) -> None:
        self._table = table
        self._languages = languages
        self._column_of_side: dict[int, int] = {}
        self._worded = table.at_least(Kind.CATEGORIES)
        self._texts = table.at_least(Kind.PHRASES)
        self._targets = table.called(TARGET_WORDS, self._worded)
        # The columns called `text` or the like, but not `target_text`.
        called_text = table.called(TEXT_WORDS, self._texts)
        self._called_text = [column for column in called_text if column not in self._targets]

    def complete(self) -> list[int]:
        self.by_language_names()
        self._by_role_names()
        candidates = self._likeliest_of_the_rest()
        self._by_language_in_names(candidates)
        self._in_order(candidates)
        return [self._column_of_side[side] for side in range(len(self._languages))]

    def _open_sides(self) -> list[int]:
        return [side for side in range(len(self._languages)) if side not in self._column_of_side]

    def _free(self, columns: Sequence[int]) -> list[int]:
        return [column for column in columns if column not in self._column_of_side.values()]

    def _assign(self, side: int, columns: Sequence[int]) -> None:
        """Give a side the one of `columns` that is most like sentences, unless there is a tie."""
        best = self._table.best(self._free(columns), 1)
        if len(best) == 1:
            self._column_of_side[side] = best[0]

    def by_language_names(self) -> dict[int, int]:
        """Take the columns that are called `de`, `German` or `text_de`, closest names first."""
        names = self._table.names
        columns = list(filter(self._may_be_a_language, range(self._table.width)))
        for least in (Likeness.SAME_NAME, Likeness.SAME_LANGUAGE, Likeness.RELATED):
            for side in self._open_sides():
                language = self._languages[side]
                fitting = [c for c in columns if language_fit(names[c], language) >= least]
                self._assign(side, fitting)
        return self._column_of_side

    def _may_be_a_language(self, column: int) -> bool:
        table = self._table
        # `id` is also the code of Indonesian. It means that only if no column is more like text.
        if table.names[column].casefold() == "id":
            return column in table.best(self._worded, 1)
        # A language's column may be blank in all the sampled rows.
        return column in self._worded or not table.cells(column) or table.varies(column)

    def _by_role_names(self) -> None:
        """Take the column called `text` for one side, or `source` and `target` for two."""
        if len(self._languages) == 1:
            columns_by_side = [self._called_text or self._beside_another_language()]
        elif len(self._languages) == 2:
            columns_by_side = list(self._sources_and_targets())
        else:
            return
        for side in self._open_sides():
            self._assign(side, [c for c in columns_by_side[side] if c in self._worded])

    def _beside_another_language(self) -> list[int]:
        """Of `source` and `de`, as in a catalogue of messages, `source` is the English."""
        table = self._table
        others = list(filter(self._may_be_a_language, _language_columns(table)))
        if len(others) != 1 or not identify(self._languages[0]):
            return []
        as_much_text = table.at_least(table.kinds[others[0]])
        rest = [column for column in as_much_text if column not in others]
        return table.called(SOURCE_WORDS | TARGET_WORDS, rest)

    def _sources_and_targets(self) -> tuple[list[int], list[int]]:
        table = self._table
        sources = table.called(SOURCE_WORDS, self._texts)
        # `source` may also say where a row is from, so beside a target it has rivals.
        if self._targets:
            sources += self._called_text
            sources += table.called(SPOKEN_WORDS, self._texts)
            sources += [column for column in self._texts if names_language(table.names[column])]
            # If a language's name has settled the target, a `translation` is the other side.
            if 1 in self._column_of_side:
                sources += self._targets
        sources = sorted(set(sources))

        # Names that go together, such as `input` and `output`, win a tie with those rivals.
        if table.partners and not self._column_of_side:
            source, target = table.partners
            if not table.repeats(source):
                if source in table.best(sources, 1):
                    sources = [source]
                return sources, [target]
        return sources, self._targets

    def _likeliest_of_the_rest(self) -> list[int]:
        """Return the columns called `text` if they are just enough, else those most like it."""
        lacking = len(self._open_sides())
        called_text = self._free(self._called_text)
        if len(called_text) == lacking:
            return called_text
        return self._table.best(self._free(self._worded), lacking)

    def _by_language_in_names(self, candidates: list[int]) -> None:
        """A name such as `de_caption` still tells which sentences are whose."""
        for side in self._open_sides():
            fitting = []
            for column in candidates:
                words = words_in(self._table.names[column])
                if any(likeness(word, self._languages[side]) for word in words):
                    fitting.append(column)
            self._assign(side, fitting)

    def _in_order(self, candidates: list[int]) -> None:
        """Give the open sides the columns that are left, if those are just enough."""
        sides = self._open_sides()
        if not sides:
            return
        columns = self._free(candidates)
        if len(columns) != len(sides):
            text_columns = len(self._column_of_side) + len(columns)
            raise _wrong_count(self._table, text_columns, len(self._languages))
        self._column_of_side.update(zip(sides, _source_first(self._table, columns), strict=True))


def columns_by_language(table: Sample, languages: Sequence[str]) -> dict[int, int]:
    """Return the filled columns that are named for `languages`, by the index of the language."""
    named = _Assignment(table, languages).by_language_names()
    return {side: column for side, column in named.items() if table.cells(column)}


def _wrong_count(table: Sample, text_columns: int, wanted: int) -> DataError:
    if text_columns < wanted:
        advice = "separate the sides by a tab, or name two aligned files: en,de=train.en,train.de"
    else:
        advice = f"name a language for each, as in en,de={table.path}"
    verb = "is" if wanted == 1 else "are"
    doubt = f"has {text_columns} column(s) of text, but {wanted} {verb} wanted"
    return table.question(doubt, f"Pick with --columns, or {advice}.")


def _source_first(table: Sample, columns: list[int]) -> list[int]:
    """Sort a source before a target, and `sentence1` before `sentence2`."""

    def place(column: int) -> tuple[int, list[str]]:
        name = table.names[column]
        words = set(words_in(name.casefold()))
        role = 0
        if words & SOURCE_WORDS:
            role -= 1
        if words & TARGET_WORDS:
            role += 1
        return role, re.findall(r"\d$", name)

    return sorted(columns, key=place)


def _language_columns(table: Sample) -> list[int]:
    """Return the columns of text whose names surely are languages."""
    texts = table.at_least(Kind.PHRASES)
    return [column for column in texts if names_language(language_part(table.names[column]))]


def refuse_other_languages(table: Sample, columns: list[int], languages: Sequence[str]) -> None:
    """Raise if a column that is called French would be read as German."""
    if not _language_columns(table):
        return
    for column, language in zip(columns, languages, strict=True):
        name = table.names[column]
        are_both_known = identify(language_part(name)) and identify(language)
        if are_both_known and not language_fit(name, language):
            advice = "Name the languages as it does, or pick with --columns."
            raise table.question(f"has no column for {language}", advice)


def _is_chosen_by_name(table: Sample, columns: list[int], languages: Sequence[str]) -> bool:
    sides = zip(columns, languages, strict=False)
    return any(language_fit(table.names[column], language) for column, language in sides)


def _is_backwards(table: Sample, columns: list[int], languages: Sequence[str]) -> bool:
    """Whether the table's own codes give a pair the opposite direction."""
    if len(columns) != 2 or _is_chosen_by_name(table, columns, languages):
        return False
    first, second = languages
    directions = _marked_directions(table, columns)
    backward_rows = 0
    for source, target in directions:
        forwards = likeness(source, first) + likeness(target, second)
        backwards = likeness(target, first) + likeness(source, second)
        if backwards > forwards:
            backward_rows += 1
    share = backward_rows / max(1, len(directions))
    if _TOLERATED_WRONG_CODES < share < 1 - _TOLERATED_WRONG_CODES:
        advice = "Give each direction a file of its own, or keep the order with --columns."
        raise table.question("has pairs in several directions", advice)
    return share > 0.5


def _marked_directions(table: Sample, text_columns: list[int]) -> list[tuple[str, str]]:
    """Return the rows' directions, from two columns such as `src_lang`, or one of `de-en`."""
    codes = [column for column in table.code_columns if column not in text_columns]
    if len(codes) == 2:
        source_codes, target_codes = _source_first(table, codes)
        return list(zip(table.cells(source_codes), table.cells(target_codes), strict=False))
    for column in range(table.width):
        marks = [_DIRECTION.fullmatch(cell) for cell in table.cells(column)]
        if marks and all(marks) and column not in text_columns:
            return [(mark[1], mark[2]) for mark in marks if mark]
    return []


def choice_notes(table: Sample, columns: list[int], choice: ColumnChoice) -> list[str]:
    """Say which columns are read, if others hold words too."""
    unread = [column for column in table.at_least(Kind.CATEGORIES) if column not in columns]
    if choice.asked or not unread:
        return []
    read = listed(map(table.label, columns), 6)
    others = listed(map(table.label, unread), 6)
    return [f"reading the column(s) {read}, and not {others}; --columns picks others"]
