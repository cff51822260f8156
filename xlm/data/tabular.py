"""Tables of text: TSV, CSV, `|||` and JSON Lines. Finds the dialect, the header and the columns.

Prose contains quotes too, so they are parsed only in a file that uses CSV quoting. A row that
fails to parse is taken literally: an unclosed quote never swallows the rows below.
"""

import csv
import itertools
import json
import re
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from xlm.data.files import read_chunks, read_lines, unpacked_name
from xlm.data.formats import ReadOptions
from xlm.data.languages import language_code
from xlm.errors import DataError
from xlm.text.tokenizer import normalise

Row = tuple[int, list[str]]  # line number, cells

_SAMPLE = 200
_MOST_LINES_IN_A_ROW = 1000
QUOTED_CELL = r'"(?:[^"]|"")*+"'
_SOURCE_WORDS = {"src", "source", "input", "original", "quelle"}
_TARGET_WORDS = {"tgt", "trg", "target", "output", "translation", "reference", "übersetzung"}
TEXT_WORDS = {"text", "sentence", "sentences", "content", "phrase", "segment", "body"}
_OTHER_WORDS = {
    "id", "index", "lang", "language", "label", "score", "credit", "col", "column", "title", "url",
    "word", "words",
}  # fmt: skip
_IDENTIFIER = re.compile(r"https?://\S+|(?=\D*\d)[\w:/#.-]*\w", re.ASCII)
_HEADER_WORDS = _SOURCE_WORDS | _TARGET_WORDS | TEXT_WORDS | _OTHER_WORDS
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TABLE_SUFFIXES = (".tsv", ".tab", ".csv", *JSON_SUFFIXES)
MOST_TITLE_ROWS = 10

# A line number and the chosen cells or, for a bad row, the reason and the row's text.
TableRow = tuple[int, list[str] | tuple[str, str]]


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    quoted: bool
    wary: bool = False  # two lines that could be rows of their own are never joined

    def rows(self, lines: Iterable[str]) -> Iterator[Row]:
        """Yield the rows that are not blank."""
        return (row for row in self.all_rows(lines) if any(map(str.strip, row[1])))

    def all_rows(self, lines: Iterable[str]) -> Iterator[Row]:
        for number, text, cells in self._records(lines):
            yield number, text.split(self.delimiter) if cells is None else cells

    def _records(self, lines: Iterable[str]) -> Iterator[tuple[int, str, list[str] | None]]:
        """Yield each record's first line number, its text and, if its quotes parse, its cells."""
        remaining, ahead, number = iter(lines), deque[str](), 1
        while (text := ahead.popleft() if ahead else next(remaining, None)) is not None:
            cells, used = None, 0
            if self.quoted and '"' in text and (cells := self._parse(text)) is None:
                ahead.extend(itertools.islice(remaining, _MOST_LINES_IN_A_ROW - len(ahead)))
                cells, used = self._parse_across(text, ahead)
            yield number, "\n".join([text, *(ahead.popleft() for _ in range(used))]), cells
            number += 1 + used

    def _parse(self, text: str) -> list[str] | None:
        try:
            rows = csv.reader(
                [text.rstrip(" ")], delimiter=self.delimiter, skipinitialspace=True, strict=True
            )
            return next(rows)
        except csv.Error:
            return None

    def _parse_across(self, first: str, ahead: deque[str]) -> tuple[list[str] | None, int]:
        """Parse a record with line breaks in a quoted cell; also count the extra lines used."""
        closing = (used for used, line in enumerate(ahead, start=1) if line.count('"') % 2)
        used = next(closing, 0) if first.count('"') % 2 else 0
        lines = [first, *itertools.islice(ahead, used)]
        if not used or not (cells := self._parse("\n".join(lines))):
            return None, 0
        # If every line is a full row by itself, the quotes are text, not a multi-line cell.
        spare = [line.count(self.delimiter) - (len(cells) - 1) for line in lines]
        ends_are_rows = min(spare[0], spare[-1]) >= 0
        all_are_rows = ends_are_rows and len(cells) > 1 and used > 1 and not any(spare[1:-1])
        return (None, 0) if all_are_rows or (self.wary and ends_are_rows) else (cells, used)


def detect_dialect(read: Callable[[], Iterable[str]], named_csv: bool) -> Dialect:
    """Detect the delimiter and quoting. `read` reopens the file. No delimiter means one column."""
    lines = filter(str.strip, read())
    sample = list(itertools.islice(lines, _SAMPLE))
    quotes = sum(line.count('"') for line in sample)
    for line in itertools.islice(lines, _MOST_LINES_IN_A_ROW):  # to the end of an open cell
        if quotes % 2 == 0:
            break
        sample.append(line)
        quotes += line.count('"')
    delimiter = find_delimiter(sample, named_csv) or "\t"
    if delimiter in (",", "|||"):
        return Dialect(delimiter, quoted=delimiter == ",")
    return Dialect(delimiter, _uses_quoting(read(), delimiter, sample, named_csv))


def find_delimiter(sample: list[str], named_csv: bool) -> str | None:
    def regularity(delimiter: str) -> float:
        rows = Dialect(delimiter, quoted=len(delimiter) == 1).rows(sample)
        widths = Counter(len(cells) for _, cells in rows)
        return max((n for w, n in widths.items() if w > 1), default=0) / max(1, widths.total())

    best = max(";|,", key=regularity)
    for delimiter in ("\t", "|||"):
        is_common = 2 * sum(delimiter in line.lstrip() for line in sample) >= len(sample)
        if is_common and not (named_csv and regularity(best) > max(0.9, regularity(delimiter))):
            return delimiter
    # Most prose has commas, so only a .csv may be irregular about them.
    return best if regularity(best) >= (0.5 if named_csv else 0.9) else None


def _uses_quoting(lines: Iterable[str], delimiter: str, sample: list[str], named_csv: bool) -> bool:
    """Return whether quotes are CSV quoting: around whole cells, always or only where needed."""
    cell = f' *+{QUOTED_CELL} *+|[^"{delimiter}]*+'
    well_formed = re.compile(f"(?:{cell})(?:[{delimiter}](?:{cell}))*+")
    quotes_everything = sum('"' in line for line in sample) >= 0.9 * len(sample)
    records = Dialect(delimiter, True, wary=not (named_csv or quotes_everything))._records(lines)
    votes = 0
    for text in itertools.islice((text for _, text, _ in records if '"' in text), _SAMPLE):
        inners = (quoted[1:-1] for quoted in re.findall(QUOTED_CELL, text))
        needed = all(re.search(f'["\n,;{delimiter}]|^ | $|^$', inner) for inner in inners)
        votes += 1 if well_formed.fullmatch(text) and (needed or quotes_everything) else -1
    return votes > 0


def words_in(cell: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", cell)


def _is_number(cell: str) -> bool:
    return bool(re.fullmatch(r"[-+#]?\d[\d.,:/ -]*", cell))


def holds_text(rows: Sequence[list[str]], column: int) -> bool:
    """Return whether a column holds text, not ids, links, dates, scores or language codes."""
    cells = [row[column] for row in rows if column < len(row) and row[column]]
    if 2 * len(set(cells)) <= len(cells) and all(
        language_code(re.split("[-_]", c)[0]) for c in cells
    ):
        return False
    return sum(not _is_number(c) and not _IDENTIFIER.fullmatch(c) for c in cells) > len(cells) / 10


def asked_column(path: Path, name: str, header: list[str], width: int, listing: str) -> int:
    folded = [cell.casefold() for cell in header]
    if name.isdecimal() and 1 <= int(name) <= width:
        return int(name) - 1
    if folded.count(name.casefold()) == 1:
        return folded.index(name.casefold())
    raise DataError(
        f"--columns {name}: {path} has no single column of that name or number. "
        f"Its columns are {listing}."
    )


def _language_column(named: dict[int, str], language: str) -> int | None:
    code = language_code(language.split("_")[0])
    exact = [c for c, name in named.items() if name.lower().replace("-", "_") == language.lower()]
    alike = [c for c, name in named.items() if code and code in map(language_code, words_in(name))]
    # Only a code without a region may match by language: pt_BR and pt_PT are both Portuguese.
    found = exact or ([] if "_" in language else alike)
    return found[0] if len(found) == 1 else None


def _named_columns(named: dict[int, str], languages: Sequence[str]) -> list[int] | None:
    plain_texts = [c for c, name in named.items() if TEXT_WORDS & set(words_in(name.casefold()))]

    def first(words: set[str]) -> int | None:
        found = [c for c, name in named.items() if words & set(words_in(name.casefold()))]
        return min(found, key=lambda column: column not in plain_texts, default=None)

    attempts = [[_language_column(named, language) for language in languages]]
    if len(languages) in (0, 2):
        attempts.append([first(_SOURCE_WORDS), first(_TARGET_WORDS)])
    if len(plain_texts) == 1 and len(languages) < 2 and (languages or not first(_TARGET_WORDS)):
        attempts.append([plain_texts[0]])
    elif len(plain_texts) == 2 and not languages:
        attempts.append([*plain_texts])
    for attempt in attempts:
        columns = [column for column in attempt if column is not None]
        if columns and len(set(columns)) == len(attempt):
            return columns
    return None


@dataclass(frozen=True)
class ColumnChoice:
    """Picks the columns to read: one for each language. A data format may pick others."""

    languages: Sequence[str] = ()
    asked: Sequence[str] = ()  # by --columns
    takes_numbers: ClassVar[bool] = False  # whether JSON's numbers and booleans are cells too

    def is_header(self, cells: list[str], below: Sequence[list[str]]) -> bool:
        wanted = {name.casefold() for name in self.asked if not name.isdecimal()}
        if wanted and wanted <= {cell.casefold() for cell in cells}:
            return True
        names = {language.casefold() for language in self.languages}

        def is_column_name(cell: str) -> bool:
            words = words_in(cell)
            known = all(word.casefold() in _HEADER_WORDS or language_code(word) for word in words)
            plain = 0 < len(words) <= 3 and not cell.endswith((".", "!", "?"))
            return cell.casefold().replace("-", "_") in names or (plain and known)

        filled = [cell for cell in cells if cell]
        over_numbers = len(below) > 2 and any(
            not _is_number(cell) and all(i < len(row) and _is_number(row[i]) for row in below)
            for i, cell in enumerate(cells)
        )
        return over_numbers or sum(map(is_column_name, filled)) >= min(2, len(filled))

    def choose(
        self, path: Path, header: list[str] | None, rows: Sequence[list[str]], width: int
    ) -> tuple[list[int], bool]:
        """Return a column for each language (one or two if unnamed), and whether it guessed."""
        languages, asked = self.languages, self.asked
        listing = ", ".join(filter(None, header)) if header else f"1 to {width}"
        if asked:
            if languages and len(asked) != len(languages):
                raise DataError(
                    f"--columns names {len(asked)} of {path}, but it is given {len(languages)} "
                    f"language(s): {','.join(languages)}. Name one column for each."
                )
            return [asked_column(path, name, header or [], width, listing) for name in asked], False
        texts = [column for column in range(width) if holds_text(rows, column)]
        named = {column: header[column] for column in texts if header and column < len(header)}
        if by_name := _named_columns(named, languages):
            return by_name, False
        wanted = len(languages) or max(1, min(2, len(texts)))
        if len(texts) < wanted:
            raise DataError(
                f"{path} has {len(texts)} column(s) of text, but {wanted} are needed. Separate the "
                "sides of a pair with a tab, or name two aligned files: en,de=train.en,train.de."
            )
        if wanted == 1 and len(texts) > 1:
            raise DataError(
                f"{path} has several columns ({listing}) but one language. Pick one with "
                f"--columns, or name a language for each, as in en,de={path}."
            )
        # A column that is named after a language goes to that language; the rest go in order.
        matched = [_language_column(named, language) for language in languages] or [None] * wanted
        others = (column for column in texts if column not in matched)
        chosen = [next(others) if column is None else column for column in matched]
        for language, column in zip(languages, chosen, strict=False):
            codes = language_code(language.split("_")[0]), language_code(named.get(column, ""))
            if all(codes) and codes[0] != codes[1]:
                raise DataError(
                    f"{path} has the columns {listing}, but none for {language}. "
                    "Name the languages as it does, or pick with --columns."
                )
        return chosen, len(texts) > wanted


def open_table(
    path: Path, encoding: str | None, wanted: ColumnChoice
) -> "DelimitedTable | JsonTable":
    if not any(map(str.strip, read_lines(path, encoding))):
        raise DataError(f"{path} is empty.")
    return (JsonTable if is_json(path, encoding) else DelimitedTable)(path, encoding, wanted)


def start_of(path: Path, encoding: str | None) -> str:
    """Return the first chunk of a file that is not blank, without its leading whitespace."""
    return next(filter(None, map(str.lstrip, read_chunks(path, encoding))), "")


def is_json(path: Path, encoding: str | None) -> bool:
    """Detect JSON by the file's suffix or its first line, which may be broken or cut short."""
    if unpacked_name(path).suffix.lower() in JSON_SUFFIXES:
        return True
    first = (start := start_of(path, encoding)).partition("\n")[0]
    return bool(_json_fields(first) or (re.match(r'\{\s*"', start) and "\t" not in first))


def parse_json(line: str) -> Any:
    """Return the parsed value, or None if the line is not JSON."""
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        return None


def parse_record(line: str) -> dict[str, Any] | None:
    return record if isinstance(record := parse_json(line), dict) else None


def is_table(path: Path, options: ReadOptions) -> bool:
    if unpacked_name(path).suffix.lower() in TABLE_SUFFIXES:
        return True
    may_be_one = options.columns or options.lines != "document"
    return bool(may_be_one) and _looks_like_table(path, options.encoding, bool(options.columns))


def _looks_like_table(path: Path, encoding: str | None, any_delimiter: bool) -> bool:
    """Detect a table by its content. Prose has commas, so they count only with `any_delimiter`."""
    lines = next(read_chunks(path, encoding), "").split("\n")[:-1]
    sample = list(filter(None, map(str.strip, lines)))[:_SAMPLE]
    fitting = sum(
        "\t" in line or " ||| " in line or (line[0] in "{[" and _json_fields(line) is not None)
        for line in sample
    )
    return bool(sample) and (
        fitting >= 0.9 * len(sample) or (any_delimiter and bool(find_delimiter(sample, False)))
    )


def filled_width(cells: list[str]) -> int:
    return max((i for i, cell in enumerate(cells, start=1) if cell.strip()), default=0)


def _usual_width(widths: Iterator[int]) -> int:
    """Return the commonest row width. Single cells count less: they may be titles or bad rows."""
    counts = Counter(widths)
    return max(counts, key=lambda width: (counts[width] * (1 if width > 1 else 0.3), -width))


class DelimitedTable:
    def __init__(self, path: Path, encoding: str | None, wanted: ColumnChoice) -> None:
        self._path, self._encoding = path, encoding
        named_csv = unpacked_name(path).suffix.lower() == ".csv"
        self._dialect = detect_dialect(lambda: read_lines(path, encoding), named_csv)
        sample = list(itertools.islice(self._dialect.rows(read_lines(path, encoding)), _SAMPLE))
        if not sample:
            raise DataError(f"{path} holds only empty cells.")
        rows = [[cell.strip() for cell in cells] for _, cells in sample]
        self._width = _usual_width(map(len, rows))
        self._filled = _usual_width(map(filled_width, rows))
        start, header = self._find_start(rows, wanted)
        if start == len(rows):
            raise DataError(f"{path} has a header but no rows.")
        self._first_line = sample[start][0]
        self._header = names = header
        if (
            header
            and len(header) == self._width - 1
            and all(r[0].isdecimal() for r in rows[start:])
        ):
            names = ["", *header]  # R leaves its row numbers unnamed
        self.columns, guessed = wanted.choose(path, names, rows[start:], self._width)
        # Text in a column that is only padding has spilt over from a cell with a delimiter in it.
        self._used = max(self._filled, filled_width(names or []), max(self.columns) + 1)
        if sum(filled_width(cells) > self._used for cells in rows) > 1 + len(rows) // 50:
            self._used = self._width
        self.notes = [
            f"line {number} is taken as a {'header' if cells is header else 'title'}: "
            + repr(" | ".join(filter(None, cells))[:80])
            for (number, _), cells in zip(sample[:start], rows, strict=False)
        ]
        if guessed:
            chosen = " and ".join(str(column + 1) for column in self.columns)
            self.notes.append(f"reading columns {chosen} of {self._width}; --columns picks others")

    def _find_start(
        self, rows: list[list[str]], wanted: ColumnChoice
    ) -> tuple[int, list[str] | None]:
        """Return the index of the first data row, and the header above it."""
        titles = 0
        if self._filled > 1:
            lone = itertools.takewhile(lambda cells: sum(map(bool, cells)) < 2, rows)
            titles = min(len(list(lone)), MOST_TITLE_ROWS, len(rows) - 1)
        # A title can have a delimiter in it, so a header may stand a little lower still.
        for index in range(titles, min(titles + 3, len(rows))):
            cells, whole = rows[index], sum(map(bool, rows[index])) >= min(2, self._filled)
            if whole and wanted.is_header(cells, rows[index + 1 :]):
                return index + 1, cells
            if self._filled == 1 or any(cell[-1:] in tuple(".!?") for cell in cells):
                break
        return titles, None

    def rows(self) -> Iterator[TableRow]:
        needed = max(self.columns) + 1
        for number, cells in self._dialect.rows(read_lines(self._path, self._encoding)):
            if number < self._first_line or (self._header and cells == self._header):
                continue  # concatenated files repeat their header
            fits = len(cells) == self._width or filled_width(cells) == self._filled
            if fits and len(cells) >= needed and filled_width(cells) <= self._used:
                yield number, [cells[column] for column in self.columns]
            else:
                reason = f"not {self._used} columns like the other rows"
                yield number, (reason, self._dialect.delimiter.join(cells))


def _json_fields(line: str) -> dict[str, Any] | None:
    """Return the fields of a JSON line, flattening nested objects such as {"translation": {…}}.

    Where that would give two fields one name, a nested one is called OUTER.INNER.
    """
    if isinstance(record := parse_json(line), list):
        return {str(number): value for number, value in enumerate(record, start=1)}
    if not isinstance(record, dict):
        return None
    fields = {name: value for name, value in record.items() if not isinstance(value, dict)}
    nested = [
        (outer, *item) for outer in record if outer not in fields for item in record[outer].items()
    ]
    uses = Counter([*fields, *(name for _, name, _ in nested)])
    return fields | {
        name if uses[name] == 1 else f"{outer}.{name}": value for outer, name, value in nested
    }


class JsonTable:
    def __init__(self, path: Path, encoding: str | None, wanted: ColumnChoice) -> None:
        self._path, self._encoding, self._takes_numbers = path, encoding, wanted.takes_numbers
        lines = list(itertools.islice(filter(str.strip, read_lines(path, encoding)), _SAMPLE))
        parsed = filter(None, map(self._fields, lines))
        records = [each for each in parsed if any(isinstance(v, str) for v in each.values())]
        names = list(dict.fromkeys(name for fields in records for name in fields))
        is_one_document = len(lines) == 1 and sum(name[-1:].isdecimal() for name in names) > 3
        if 2 * len(records) < len(lines) or is_one_document:
            raise DataError(
                f"{path} is not JSON Lines with text in it. Write one object a line, as in "
                '{"en": "Hello.", "de": "Hallo."}, without an enclosing list.'
            )
        rows = [
            [value if isinstance(value := fields.get(name), str) else "" for name in names]
            for fields in records
        ]
        self.columns, guessed = wanted.choose(path, names, rows, len(names))
        self._names = [names[column] for column in self.columns]
        chosen = " and ".join(self._names)
        self.notes = [f"reading the fields {chosen}; --columns picks others"] if guessed else []

    def _fields(self, line: str) -> dict[str, Any] | None:
        fields = _json_fields(line)
        if fields and self._takes_numbers:
            fields |= {n: json.dumps(v) for n, v in fields.items() if isinstance(v, int | float)}
        return fields

    def rows(self) -> Iterator[TableRow]:
        for number, line in enumerate(read_lines(self._path, self._encoding), start=1):
            if not line.strip():
                continue
            fields = self._fields(line)
            if fields is None:
                yield number, ("not a JSON object", line)
            elif bad := [name for name in self._names if not _is_text(fields.get(name))]:
                yield number, (f"no text in the field {bad[0]!r}", line)
            else:
                yield number, [normalise(fields[name]) for name in self._names]


def _is_text(value: Any) -> bool:
    """Return whether this is a valid string: JSON can also encode a lone surrogate."""
    return isinstance(value, str) and value.encode("utf-8", "ignore").decode() == value
