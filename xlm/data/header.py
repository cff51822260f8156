"""Whether a row is a table's header. Each sign of one is a function, which any format may use."""

import re
from collections.abc import Sequence

from xlm.data.languages import identify
from xlm.data.table_sample import (
    HEADER_WORDS,
    NUMBER,
    TEXT_WORDS,
    Kind,
    Sample,
    language_fit,
    names_language,
    words_in,
)

# Above a header, people write a title, a date, a source and the like, but not pages of them.
MOST_TITLE_ROWS = 10
# As in "German words/sentences". A cell with more is text.
_MOST_WORDS_IN_A_NAME = 3


def is_header(
    cells: list[str], below: Sample, languages: Sequence[str], asked: Sequence[str]
) -> bool:
    """Judge a row, given the rows below it, the user's languages and the names in --columns."""
    if holds_asked_names(cells, asked) or _is_numbered_by_pandas(cells):
        return True
    if _holds_several_sentences(cells):
        return False
    names = _possible_names(cells, below)
    filled_cells = len(cells) - cells.count("")
    return (
        _count_known_names(names, languages) >= min(2, filled_cells)
        or _names_a_language_over_sentences(names, filled_cells, below, languages)
        or (len(set(names)) == filled_cells and _calls_sentences_text(cells, below))
        or _stands_over_numbers(cells, below)
    )


def holds_asked_names(cells: Sequence[str], asked: Sequence[str]) -> bool:
    """Whether --columns gives names, and not only numbers, and the row has them all."""
    asked_names = {name.casefold() for name in asked if not name.isdecimal()}
    return bool(asked_names) and asked_names <= {cell.casefold() for cell in cells}


def holds_known_name(cells: list[str], below: Sample, known_names: Sequence[str]) -> bool:
    """Whether a cell is one of these names, and not a value that recurs below it."""
    names = {name.casefold() for name in known_names}
    for column, cell in enumerate(cells):
        if cell.casefold() in names and not _recurs(cell, column, below):
            return True
    return False


def _recurs(cell: str, column: int, below: Sample) -> bool:
    """What recurs in most rows below is a value, such as a language's code."""
    return 2 * below.cells(column).count(cell) > len(below.rows)


def _is_numbered_by_pandas(cells: list[str]) -> bool:
    """pandas calls unnamed columns 0, 1, 2 and so on, after a blank cell for its index."""
    numbers = cells if cells[0] else cells[1:]
    expected = [str(number) for number in range(max(2, len(numbers)))]
    return list(filter(None, cells)) == expected


def _holds_several_sentences(cells: list[str]) -> bool:
    sentences = [cell for cell in cells if cell.endswith(".") and len(words_in(cell)) > 1]
    return len(sentences) > 1


def _possible_names(cells: list[str], below: Sample) -> list[str]:
    """Return the cells that could be a column's name."""
    names = []
    for column, cell in enumerate(cells):
        if not 0 < len(words_in(cell)) <= _MOST_WORDS_IN_A_NAME or cell[-1] in ".!?":
            continue
        if not _recurs(cell, column, below):
            names.append(cell)
    return names


def _is_users_language(name: str, languages: Sequence[str]) -> bool:
    return any(language_fit(name, language) for language in languages)


def _count_known_names(names: list[str], languages: Sequence[str]) -> int:
    """Count by meaning, since `Text<TAB>Text` and `English<TAB>Englisch` are pairs."""
    meanings = set()
    for name in names:
        if _is_users_language(name, languages) or _is_common_name(name):
            meanings.add(str(identify(name) or name))
    return len(meanings)


def _is_common_name(name: str) -> bool:
    """Whether it is made of languages and words such as `source`."""
    are_known = [word.casefold() in HEADER_WORDS or names_language(word) for word in words_in(name)]
    # People do not write sentences in snake_case, so one known word is enough there.
    if "_" in name and name.isidentifier():
        return any(are_known)
    return all(are_known)


def _names_a_language_over_sentences(
    names: list[str], filled_cells: int, below: Sample, languages: Sequence[str]
) -> bool:
    """Above whole sentences, one known language will do, as in `Spanish<TAB>Rarámuri`."""
    users_names = [name for name in names if _is_users_language(name, languages)]
    are_all_the_users = bool(names) and users_names == names

    has_a_language = False
    for name in names:
        # Two letters may be a word, so they count only if the user names no other languages.
        is_telling = len(name) > 2 or name in users_names or not languages
        if is_telling and names_language(name):
            has_a_language = True
    are_all_names = len(names) == filled_cells

    if are_all_the_users or (has_a_language and are_all_names):
        return len(below.at_least(Kind.SENTENCES)) > 1
    return False


def _calls_sentences_text(cells: list[str], below: Sample) -> bool:
    """One name such as `text` will do above whole sentences, as in `text,stars`."""
    columns = [column for column, cell in enumerate(cells) if cell.casefold() in TEXT_WORDS]
    return bool(columns) and not set(columns).isdisjoint(below.at_least(Kind.SENTENCES))


def _stands_over_numbers(cells: list[str], below: Sample) -> bool:
    """Whether a cell that is no number has nothing but numbers below it, three at least."""
    if len(below.rows) < 3:
        return False
    for column, cell in enumerate(cells):
        if re.fullmatch(NUMBER, cell):
            continue
        if all(column < len(row) and re.fullmatch(NUMBER, row[column]) for row in below.rows):
            return True
    return False
