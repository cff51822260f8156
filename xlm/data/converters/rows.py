"""What converters share: a text on one line, and the row of a translator's unit."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from xlm.data.languages import by_code, likeness

# The columns of a pair whose file does not name their languages.
SOURCE = "source"
TARGET = "target"


def one_line(text: str) -> str:
    # A search for whitespace around a break would take quadratic time on a long run of spaces.
    pieces = [piece.strip() for piece in re.split(r"[\n\r\t]", text)]
    return " ".join(filter(None, pieces))


def language_column(written: str) -> str:
    """Tools differ in their capitals, so DE-de becomes de-DE."""
    if written.islower():
        return written
    return str(by_code(written) or written)


class LanguageColumns:
    """Merged files spell one language as en and as en-US, and both belong in one column."""

    def __init__(self) -> None:
        self._column_of: dict[str, str] = {}

    def line(self, row: dict[str, str]) -> str:
        """Return a row of texts by language as JSON."""
        for language in row:
            if language not in self._column_of:
                self._column_of[language] = self._column_for(language, row)
        renamed = {self._column_of[language]: text for language, text in row.items()}
        # A row that has both en and en-US keeps its own names.
        return json.dumps(renamed if len(renamed) == len(row) else row)

    def _column_for(self, language: str, row: dict[str, str]) -> str:
        columns = set(self._column_of.values())
        alike = [column for column in columns if likeness(column, language) and column not in row]
        return alike[0] if len(alike) == 1 else language


@dataclass(frozen=True)
class Pair:
    """A segment of a translator's file. What the file does not give is ""."""

    source_language: str
    target_language: str
    source: str
    target: str
    is_confirmed: bool  # not a draft, a fuzzy match, or a machine's unchecked output


def pair_lines(pairs: Iterable[Pair]) -> Iterator[str]:
    """An unconfirmed translation is left blank. Its source still serves as text and as input."""
    columns = LanguageColumns()
    for pair in pairs:
        source_column = language_column(pair.source_language) or SOURCE
        target_column = language_column(pair.target_language) or TARGET
        if source_column == target_column:
            target_column = TARGET
        row = {source_column: pair.source}
        if pair.target or target_column != TARGET:
            row[target_column] = pair.target if pair.is_confirmed else ""
        yield columns.line(row)


def unconfirmed_notes(pairs: Iterable[Pair]) -> list[str]:
    unconfirmed = sum(1 for pair in pairs if pair.target and not pair.is_confirmed)
    if not unconfirmed:
        return []
    return [
        f"{unconfirmed:,} translation(s) are marked as fuzzy, a draft or a machine's, and are not "
        "read. Confirm them in your translation tool to use them"
    ]
