"""Tables of text: TSV, CSV, `|||` and JSON Lines, with or without a header."""

import itertools
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from xlm.data.columns import choose_columns, is_header
from xlm.data.delimited import detect_dialect, find_delimiter
from xlm.data.files import unpacked_name
from xlm.data.label_columns import choose_labelled_columns, is_labelled_header
from xlm.data.lines import read_chunks, read_lines
from xlm.errors import DataError
from xlm.text.tokenizer import normalise

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TABLE_SUFFIXES = (".tsv", ".tab", ".csv", *JSON_SUFFIXES)
_SAMPLE = 200
_MOST_TITLE_ROWS = 10

# A line number and the chosen cells or, for a bad row, the reason and the row's text.
TableRow = tuple[int, list[str] | tuple[str, str]]


@dataclass(frozen=True)
class Wanted:
    """The columns to read: one for each language, or else texts and their label."""

    languages: Sequence[str] = ()
    asked: Sequence[str] = ()  # by --columns
    labelled: bool = False

    def is_header(self, cells: list[str], below: Sequence[list[str]]) -> bool:
        if self.labelled:
            return is_labelled_header(cells, below, self.asked)
        return is_header(cells, below, self.languages, self.asked)

    def choose(
        self, path: Path, header: list[str] | None, rows: Sequence[list[str]], width: int
    ) -> tuple[list[int], bool]:
        if self.labelled:
            return choose_labelled_columns(path, header, rows, width, self.asked)
        return choose_columns(path, header, rows, width, self.languages, self.asked)


def open_table(path: Path, encoding: str | None, wanted: Wanted) -> "DelimitedTable | JsonTable":
    first = next(filter(str.strip, read_lines(path, encoding)), None)
    if first is None:
        raise DataError(f"{path} is empty.")
    is_json = unpacked_name(path).suffix.lower() in JSON_SUFFIXES or _json_fields(first)
    return (JsonTable if is_json else DelimitedTable)(path, encoding, wanted)


def looks_like_table(path: Path, encoding: str | None, any_delimiter: bool) -> bool:
    """For a file whose name does not say. Prose has commas, so they count only if asked to."""
    lines = next(read_chunks(path, encoding), "").split("\n")[:-1]
    sample = list(filter(None, map(str.strip, lines)))[:_SAMPLE]
    fitting = sum(
        "\t" in line or " ||| " in line or (line[0] in "{[" and _json_fields(line) is not None)
        for line in sample
    )
    return bool(sample) and (
        fitting >= 0.9 * len(sample) or (any_delimiter and bool(find_delimiter(sample, False)))
    )


def _filled_width(cells: list[str]) -> int:
    return max((i for i, cell in enumerate(cells, start=1) if cell.strip()), default=0)


def _usual(widths: Iterator[int]) -> int:
    """The commonest width; a lone cell is a title or a broken row, unless there is little else."""
    counts = Counter(widths)
    return max(counts, key=lambda width: (counts[width] * (1 if width > 1 else 0.3), -width))


class DelimitedTable:
    def __init__(self, path: Path, encoding: str | None, wanted: Wanted) -> None:
        self._path, self._encoding = path, encoding
        named_csv = unpacked_name(path).suffix.lower() == ".csv"
        self._dialect = detect_dialect(lambda: read_lines(path, encoding), named_csv)
        sample = list(itertools.islice(self._dialect.rows(read_lines(path, encoding)), _SAMPLE))
        if not sample:
            raise DataError(f"{path} holds only empty cells.")
        rows = [[cell.strip() for cell in cells] for _, cells in sample]
        self._width, self._filled = _usual(map(len, rows)), _usual(map(_filled_width, rows))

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
        self._used = max(self._filled, _filled_width(names or []), max(self.columns) + 1)
        if sum(_filled_width(cells) > self._used for cells in rows) > 1 + len(rows) // 50:
            self._used = self._width
        self.notes = [
            f"line {number} is taken as a {'header' if cells is header else 'title'}: "
            + repr(" | ".join(filter(None, cells))[:80])
            for (number, _), cells in zip(sample[:start], rows, strict=False)
        ]
        if guessed:
            chosen = " and ".join(str(column + 1) for column in self.columns)
            self.notes.append(f"reading columns {chosen} of {self._width}; --columns picks others")

    def _find_start(self, rows: list[list[str]], wanted: Wanted) -> tuple[int, list[str] | None]:
        """The index of the first row of data, and the header above it."""
        titles = 0
        if self._filled > 1:
            lone = itertools.takewhile(lambda cells: sum(map(bool, cells)) < 2, rows)
            titles = min(len(list(lone)), _MOST_TITLE_ROWS, len(rows) - 1)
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
                continue  # files that were joined end to end repeat their header
            fits = len(cells) == self._width or _filled_width(cells) == self._filled
            if fits and len(cells) >= needed and _filled_width(cells) <= self._used:
                yield number, [cells[column] for column in self.columns]
            else:
                reason = f"not {self._used} columns like the other rows"
                yield number, (reason, self._dialect.delimiter.join(cells))


def _json_fields(line: str) -> dict[str, Any] | None:
    """A line's fields. Those of nested objects, as in {"translation": {…}}, count as its own.

    Where that would give two fields one name, a nested one is called OUTER.INNER.
    """
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return None
    if isinstance(record, list):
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
    def __init__(self, path: Path, encoding: str | None, wanted: Wanted) -> None:
        self._path, self._encoding, self._labelled = path, encoding, wanted.labelled
        lines = list(itertools.islice(filter(str.strip, read_lines(path, encoding)), _SAMPLE))
        records = [
            fields
            for fields in map(self._fields, lines)
            if fields and any(isinstance(value, str) for value in fields.values())
        ]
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
        if fields and self._labelled:  # a label may be a number, true or false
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
    """JSON can also spell half of a surrogate pair, which is no character."""
    return isinstance(value, str) and value.encode("utf-8", "ignore").decode() == value
