"""Tables of text: TSV, CSV, `|||` and JSON Lines. Finds the dialect and the header.

Prose contains quotes too, so they are parsed only in a file that uses CSV quoting. A row that
fails to parse is taken literally: an unclosed quote never swallows the rows below.
"""

import csv
import itertools
import json
import re
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from xlm.data.columns import TEXT_WORDS, ColumnChoice, Kind, Sample, choice_notes
from xlm.data.files import LONGEST_LINE, converter_of, head_lines, read_lines, unpacked_name
from xlm.data.formats import MISSING, is_json, parse_json, parse_record
from xlm.errors import DataError, listed
from xlm.text.tokenizer import is_unicode, normalise

Row = tuple[int, list[str]]  # line number, cells

_SAMPLE = 200
_MOST_LINES_IN_A_ROW = 1000
QUOTED_CELL = r'"(?:[^"]|"")*+"'
_LONGEST_RECORD = 20_000_000  # characters in a line of JSON, which may be a whole book
MOST_TITLE_ROWS = 10

# A line number and the chosen cells or, for a bad row, the reason and the row's text.
TableRow = tuple[int, list[str] | tuple[str, str]]
Lines = Callable[[], Iterable[str]]  # reopens a file

csv.field_size_limit(max(csv.field_size_limit(), LONGEST_LINE * _MOST_LINES_IN_A_ROW))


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


def detect_dialect(read: Lines, named_csv: bool, delimiter: str | None = None) -> Dialect:
    """Detect the delimiter and quoting. No delimiter means one column."""
    lines = filter(str.strip, read())
    sample = list(itertools.islice(lines, _SAMPLE))
    quotes = sum(line.count('"') for line in sample)
    for line in itertools.islice(lines, _MOST_LINES_IN_A_ROW):  # to the end of an open cell
        if quotes % 2 == 0:
            break
        sample.append(line)
        quotes += line.count('"')
    delimiter = delimiter or find_delimiter(sample, named_csv) or "\t"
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


def open_table(
    path: Path, encoding: str | None, wanted: ColumnChoice, *, head_only: bool = False
) -> "DelimitedTable | JsonTable":
    """Open a table and choose its columns. `head_only` is enough to count them, and quick."""
    as_json = is_json(path, encoding)
    read: Lines = partial(read_lines, path, encoding, _LONGEST_RECORD if as_json else LONGEST_LINE)
    if head_only and len(head := head_lines(path, encoding)) > 1:
        read = head.copy
    if not any(map(str.strip, read())):
        raise DataError(f"{path} is empty.")
    if as_json:
        return JsonTable(path, read, wanted, is_sparse=bool(converter_of(path, encoding)))
    return DelimitedTable(path, read, wanted)


def filled_width(cells: list[str]) -> int:
    return max((i for i, cell in enumerate(cells, start=1) if cell.strip()), default=0)


def _usual_width(widths: Iterator[int]) -> int:
    """Return the commonest row width. Single cells count less: they may be titles or bad rows."""
    counts = Counter(widths)
    return max(counts, key=lambda width: (counts[width] * (1 if width > 1 else 0.3), -width))


def _cleaned(cells: Iterable[Any]) -> list[str]:
    stripped = (cell.strip() if isinstance(cell, str) else "" for cell in cells)
    return ["" if cell in MISSING else cell for cell in stripped]


class DelimitedTable:
    def __init__(self, path: Path, read: Lines, wanted: ColumnChoice) -> None:
        self._path, self._read = path, read
        named_csv = unpacked_name(path).suffix.lower() == ".csv"
        self._dialect = detect_dialect(read, named_csv)
        if not wanted.needs_several and self._splits_prose(wanted):
            self._dialect = detect_dialect(read, named_csv, "\t")
        sample = list(itertools.islice(self._dialect.rows(read()), _SAMPLE))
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
        body = rows[start:]
        self._labels = {row[-1] for row in body if wanted.labelled and row[-1]}
        if self._labels and any(len(self._fitted(row, len(rows[0]))) < len(row) for row in body):
            self._width = self._filled = len(rows[0])
            body = [self._fitted(row, self._width) for row in body]
        if header and len(header) == self._width - 1 and all(row[0].isdecimal() for row in body):
            names = ["", *header]  # R leaves its row numbers unnamed
        table = Sample(path, names, list(map(_cleaned, body)), self._width)
        self.columns = wanted.choose(table)
        # Text in a column that is only padding has spilt over from a cell with a delimiter in it.
        self._used = max(self._filled, filled_width(names or []), max(self.columns) + 1)
        if sum(filled_width(cells) > self._used for cells in rows) > 1 + len(rows) // 50:
            self._used = self._width
        self.notes = [
            f"line {number} is taken as a {'header' if cells is header else 'title'}: "
            + repr(" | ".join(filter(None, cells))[:80])
            for (number, _), cells in zip(sample[:start], rows, strict=False)
        ] + choice_notes(table, self.columns, wanted)

    def _splits_prose(self, wanted: ColumnChoice) -> bool:
        """Whether the delimiter is just punctuation: a program writes no space after it."""
        mark = self._dialect.delimiter
        first, *lines = itertools.islice(filter(str.strip, self._read()), _SAMPLE)
        rows = [cells for _, cells in self._dialect.rows(lines)]
        names = [name.strip(' "') for name in first.split(mark)]
        if mark not in ",;" or (wanted.settled and len(names) > 1):
            return False
        if wanted.is_header(names, Sample(self._path, None, rows, len(names))):
            return len(names) == 1 and names[0].casefold() in TEXT_WORDS
        written_by_program = rf"{mark}[^\s\d]|(?<!\d){mark}\d|^{QUOTED_CELL}{mark} +{QUOTED_CELL}$"
        return not any(re.search(written_by_program, line) for line in lines or [first])

    def _fitted(self, cells: list[str], width: int) -> list[str]:
        """Shorten a row that has the labels of more annotators than others, before its own."""
        extra = cells[width - 2 :] if 2 < width < len(cells) else []
        is_labels = extra and all(cell in self._labels or not cell for cell in extra)
        return [*cells[: width - 1], cells[-1]] if is_labels else cells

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
            below = Sample(self._path, None, rows[index + 1 :], self._width)
            if whole and wanted.is_header(cells, below):
                return index + 1, cells
            is_data = self._dialect.delimiter == "\t" and filled_width(cells) == self._filled
            if self._filled == 1 or is_data or any(cell[-1:] in tuple(".!?") for cell in cells):
                break
        return titles, None

    def rows(self) -> Iterator[TableRow]:
        needed = max(self.columns) + 1
        for number, cells in self._dialect.rows(self._read()):
            if number < self._first_line or (self._header and cells == self._header):
                continue  # concatenated files repeat their header
            cells = self._fitted(cells, self._width) if self._labels else cells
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
    def __init__(self, path: Path, read: Lines, wanted: ColumnChoice, is_sparse: bool) -> None:
        """In a sparse table, such as TMX, a row may lack a field."""
        self._read, self._takes_numbers, self._absent = (
            read,
            wanted.labelled,
            None if is_sparse else 0,
        )
        lines = list(itertools.islice(filter(str.strip, read()), _SAMPLE))
        parsed = filter(None, map(self._fields, lines))
        records = [each for each in parsed if any(isinstance(v, str) for v in each.values())]
        # A first record that lacks its source must not turn the pair around.
        fullest = records if wanted.settled else sorted(records, key=len, reverse=True)
        names = list(dict.fromkeys(name for fields in fullest for name in fields))
        is_one_document = len(lines) == 1 and sum(name[-1:].isdecimal() for name in names) > 3
        if not records and len(lines) > 1 and (first := parse_record(lines[0])):
            raise DataError(
                f"{path} has no field that is one text, among {listed(first)}. For records "
                "with lists, such as dialogues, use --template."
            )
        if not records or (not is_sparse and (2 * len(records) < len(lines) or is_one_document)):
            raise DataError(
                f"{path} is not JSON Lines with text in it. Write one object a line, as in "
                '{"en": "Hello.", "de": "Hallo."}, without an enclosing list.'
            )
        table = Sample(
            path, names, [_cleaned(map(each.get, names)) for each in records], len(names)
        )
        self.columns = wanted.choose(table)
        self._names = [names[column] for column in self.columns]
        self.notes = choice_notes(table, self.columns, wanted)
        sizes = {name: sum(_prose_in(each.get(name)) for each in records) for name in names}
        most = max(names, key=sizes.__getitem__)
        is_list = not table.cells(names.index(most)) and not (wanted.asked or wanted.settled)
        if is_list and sizes[most] > 3 * sum(sizes[name] for name in self._names):
            note = f"most of the text is in the list {most}, which only --template reads"
            if all(table.kinds[column] < Kind.SENTENCES for column in self.columns):
                raise table.question(f"has no field of sentences: {note}", "Or use --columns.")
            self.notes.append(note)

    def _fields(self, line: str) -> dict[str, Any] | None:
        fields = _json_fields(line)
        if fields and self._takes_numbers:
            fields |= {n: json.dumps(v) for n, v in fields.items() if isinstance(v, int | float)}
        return fields

    def rows(self) -> Iterator[TableRow]:
        for number, line in enumerate(self._read(), start=1):
            if not line.strip():
                continue
            if (fields := self._fields(line)) is None:
                yield number, ("not a JSON object", line)
                continue
            cells = [_as_cell(fields.get(name, self._absent)) for name in self._names]
            if None in cells:
                yield number, (f"no text in the field {self._names[cells.index(None)]!r}", line)
            else:
                yield number, [normalise(cell or "") for cell in cells]


def _prose_in(value: Any) -> int:
    """Count the characters of the texts of several words in a JSON value."""
    if isinstance(value, list | dict):
        return sum(map(_prose_in, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str) and " " in value else 0


def _as_cell(value: Any) -> str | None:
    """Return the text of a JSON value, if it is valid: JSON can also encode a lone surrogate."""
    if value is None or value != value:
        return "NULL"
    return value if isinstance(value, str) and is_unicode(value) else None
