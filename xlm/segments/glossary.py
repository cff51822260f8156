"""A user's glossary: terms that must be translated in one way, or not at all."""

import functools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import regex

from xlm.data.converters import WORKBOOK
from xlm.data.files import file_type, read_lines
from xlm.data.languages import identify, likeness
from xlm.data.layout import Dialect
from xlm.data.sniff import is_json, sniff_text
from xlm.data.sniff_table import detect_dialect
from xlm.data.table_sample import names_language
from xlm.data.tabular import all_rows
from xlm.errors import DataError, listed
from xlm.lexicon.words import folded, is_unspaced
from xlm.paths import user_path
from xlm.segments.verbatim import LETTER, TERM, Span
from xlm.textfile import file_version

Row = tuple[int, list[str]]  # with its line number

_SOURCE_NAMES = ("source", "term", "src", "source term", "original")
_TARGET_NAMES = ("target", "translation", "tgt", "target term")
_MOST_TITLE_ROWS = 5
_OTHER_SEPARATOR = re.compile(r"[,;=|→]|->")
_ADVICE = "Put a tab between a term and its translation, or save the glossary as CSV or .xlsx."


class Glossary:
    """A term in lower case is found in any case. One with capitals needs those, or all capitals."""

    def __init__(self, translations: Mapping[str, str]) -> None:
        """A blank translation leaves its term as it is."""
        self._entries: dict[str, dict[str, str]] = {}
        for term, translation in translations.items():
            self._entries.setdefault(folded(term), {})[term] = translation
        spaced = [key for key in self._entries if not is_unspaced(key)]
        unspaced = [key for key in self._entries if is_unspaced(key)]
        # An empty list would match everywhere, while a line has no newline.
        self._pattern = regex.compile(
            rf"(?<![{LETTER}\d])\L<spaced>(?![{LETTER}\d])|\L<unspaced>",
            regex.V1,
            spaced=["\n", *spaced],
            unspaced=["\n", *unspaced],
        )

    def find(self, line: str) -> list[Span]:
        spans = []
        for match in self._pattern.finditer(folded(line).replace("\xa0", " ")):
            text = line[match.start() : match.end()]
            entries = sorted(self._entries[match[0]].items(), key=lambda entry: entry[0] != text)
            for term, translation in entries:
                if term.islower() or text.isupper() or _capitals(term) == _capitals(text):
                    spans.append(Span(match.start(), match.end(), TERM, translation or text))
                    break
        return spans


def _capitals(text: str) -> list[bool]:
    return [character.isupper() for character in text]


def read_glossary(name: str, direction: tuple[str, str]) -> Glossary:
    path = user_path(name)
    if not path.is_file():
        raise DataError(f"--glossary {name}: no such file.")
    return _read(path, direction, file_version(path))


# A file is translated in chunks, and a server asks again for every request.
@functools.lru_cache(maxsize=8)
def _read(path: Path, direction: tuple[str, str], version: object) -> Glossary:
    rows = _rows(path)
    rows, (source, target) = _below_header(path, rows, direction)
    translations: dict[str, str] = {}
    line_of: dict[str, int] = {}
    for line, cells in rows:
        cells = cells + [""] * (max(source, target) + 1)
        term = cells[source]
        translation = "" if cells[target] == term else cells[target]
        if not term:
            continue
        if translations.setdefault(term, translation) != translation:
            raise DataError(
                f"{path}, lines {line_of[term]} and {line}: {term!r} has two translations."
            )
        line_of.setdefault(term, line)
    if not translations:
        raise DataError(f"{path} has no terms.")
    return Glossary(translations)


def _rows(path: Path) -> list[Row]:
    layout = sniff_text(path, None)
    if is_json(path, None) or layout.converter not in ("", WORKBOOK):
        raise DataError(f"{path} is not a table of terms. {_ADVICE}")
    lines = list(read_lines(path, layout))
    tabbed = sum("\t" in line for line in lines)
    is_csv = file_type(path) == ".csv"
    with_commas = sum(bool(re.search("[,;]", line)) and "\t" not in line for line in lines)
    if tabbed > (with_commas if is_csv else 0):
        dialect = detect_dialect(lambda: iter(lines), is_csv, "\t")
    elif is_csv:
        # Terms that stand alone make the rows uneven, so only the others tell the delimiter.
        text = re.sub(r'"[^"]*"', "", "\n".join(lines))
        dialect = Dialect(max(",;|", key=text.count), quoted=True)
    else:
        dialect = Dialect()
        filled = [line for line in lines if line.strip()]
        separated = [line for line in filled if _OTHER_SEPARATOR.search(line)]
        if 2 * len(separated) > len(filled):
            raise DataError(f"{path}: is {separated[0]!r} one term? {_ADVICE}")

    rows = []
    for line, cells in all_rows(lines, dialect):
        cells = [" ".join(cell.split()) for cell in cells]
        if any(cells) and not cells[0].lower().startswith("sep="):
            rows.append((line, cells))
    return rows


def _below_header(
    path: Path, rows: list[Row], direction: tuple[str, str]
) -> tuple[list[Row], tuple[int, int]]:
    """Return the rows of terms, and the columns of the two languages."""
    for index, (_, cells) in enumerate(rows[: _MOST_TITLE_ROWS + 1]):
        source = _column(cells, direction[0], _SOURCE_NAMES)
        target = _column(cells, direction[1], _TARGET_NAMES)
        if source is not None and target is not None and source != target:
            return rows[index + 1 :], (source, target)
        names = [cell for cell in cells if cell]
        if len(names) < 2:
            continue  # a title, or a term alone
        # "German" beside "Deutsch" is a term, and no header.
        languages = {identify(name) for name in names if names_language(name)}
        if len(languages) == len(names) and (source, target) != (None, None):
            raise DataError(f"{path} has the columns {listed(names)}, and not {listed(direction)}.")
        if sum(len(list(filter(None, other))) > 1 for _, other in rows[:index]) > 1:
            break
    first = min((_first_filled(cells) for _, cells in rows), default=0)
    return rows, (first, first + 1)


def _column(cells: Sequence[str], language: str, names: Sequence[str]) -> int | None:
    """Return the column that a header names for a language."""
    likenesses = [likeness(cell, language) if cell else 0 for cell in cells]
    if max(likenesses):
        return likenesses.index(max(likenesses))
    return next((column for column, cell in enumerate(cells) if cell.lower() in names), None)


def _first_filled(cells: Sequence[str]) -> int:
    return next(column for column, cell in enumerate(cells) if cell)
