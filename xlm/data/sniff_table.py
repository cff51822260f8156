"""Guessing a table's layout: its dialect, where its rows begin, and which columns to read.

header.py judges a single row, and columns.py picks the columns.
"""

import dataclasses
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from xlm.data.columns import ColumnChoice, choice_notes
from xlm.data.converters import TABLE_CONVERTERS
from xlm.data.files import LONGEST_LINE, file_type, read_lines
from xlm.data.header import MOST_TITLE_ROWS, is_header
from xlm.data.layout import Dialect, FileLayout
from xlm.data.sniff import (
    SAMPLE_ROWS,
    TABLE_SUFFIXES,
    converter_of,
    head_lines,
    is_json,
    is_json_row,
    sniff_text,
)
from xlm.data.table_sample import TEXT_WORDS, Kind, Sample, names_language, spells
from xlm.data.tabular import (
    LONGEST_RECORD,
    MISSING,
    MOST_LINES_IN_A_ROW,
    QUOTED_CELL,
    filled_rows,
    filled_width,
    flat_record,
    parse_record,
    quoted_rows,
    without_extra_labels,
)
from xlm.errors import DataError, listed

# Returns a file's lines, from the start, each time that it is called.
Lines = Callable[[], Iterable[str]]

# The share of a sample that counts as all of it, since real files have a few odd lines.
_NEARLY_ALL = 0.9
# A row of one cell may be a title or a bad row, so it counts for less in the vote on the width.
_WEIGHT_OF_ONE_CELL = 0.3
# A title can have a delimiter in it, so this many rows are tried as the header.
_HEADER_CANDIDATES = 3
# Fewer rows than this may be alike by chance.
_FEWEST_TELLING_ROWS = 3


def is_table(
    path: Path, encoding: str | None, *, has_columns: bool = False, is_document: bool = False
) -> bool:
    """Tell a table from text. The flags say whether the user gave --columns, --lines document."""
    converter = converter_of(path, encoding)
    if converter:
        return converter in TABLE_CONVERTERS
    if file_type(path) in TABLE_SUFFIXES:
        return True
    if is_document and not has_columns:
        return False
    lines = [line.strip() for line in _first_filled(head_lines(path, encoding))]
    if not lines:
        return False
    rows = [line for line in lines if "\t" in line or " ||| " in line or is_json_row(line)]
    if len(rows) >= _NEARLY_ALL * len(lines):
        return True
    delimiter = _find_delimiter(lines, named_csv=False)
    # Prose has commas too, so they count only if the user expects columns, or the rows show some.
    return delimiter is not None and (has_columns or _shows_columns(path, lines, delimiter))


def _shows_columns(path: Path, lines: list[str], delimiter: str) -> bool:
    """Whether a file that is not called .csv, such as a pipe, is surely split by `delimiter`."""
    if delimiter not in (",", ";"):
        return False
    if sum(1 for line in lines if _is_programs(delimiter, line)) < _NEARLY_ALL * len(lines):
        return False
    rows = [_cleaned(cells) for _, cells in filled_rows(lines, Dialect(delimiter, quoted=True))]
    if len(rows) < 2:
        return False
    below = Sample(path, None, rows[1:], _commonest_width(map(len, rows)))
    if len(rows[0]) == below.width and is_header(rows[0], below, (), ()):
        return True
    # Ids or labels beside a text, or whole sentences side by side.
    has_text = max(below.kinds) >= Kind.PHRASES
    has_values = any(below.cells(c) and kind < Kind.PHRASES for c, kind in enumerate(below.kinds))
    are_sentences = all(row[0].endswith((".", "!", "?")) for row in rows[:_FEWEST_TELLING_ROWS])
    return len(rows) >= _FEWEST_TELLING_ROWS and has_text and (has_values or are_sentences)


def sniff_table(path: Path, encoding: str | None, choice: ColumnChoice) -> FileLayout:
    """Return the layout of a table, with the columns that `choice` picks."""
    layout = dataclasses.replace(sniff_text(path, encoding), is_json=is_json(path, encoding))
    longest = LONGEST_RECORD if layout.is_json else LONGEST_LINE
    return sniff_lines(path, layout, partial(read_lines, path, layout, longest), choice)


def count_columns(path: Path, encoding: str | None, choice: ColumnChoice) -> int:
    """Return how many columns `choice` picks. It is quick, as it reads only the file's head."""
    lines = head_lines(path, encoding)
    if len(lines) > 1:
        layout = FileLayout(converter=converter_of(path, encoding), is_json=is_json(path, encoding))
        layout = sniff_lines(path, layout, lines.copy, choice)
    else:  # a lone line may have been cut short
        layout = sniff_table(path, encoding, choice)
    return len(layout.fields or layout.columns)


def names_at_top(path: Path, encoding: str | None) -> set[str]:
    """Return all that may name a column, in lower case: the first rows' cells or keys, and numbers.

    It serves to look for known names, before anything has judged which row is the header.
    """
    lines = head_lines(path, encoding)
    if is_json(path, encoding):
        records = [flat_record(line, numbers_as_text=False) for line in _first_filled(lines)]
        rows = [list(record) for record in records if record]
    else:
        dialect = detect_dialect(lines.copy, file_type(path) == ".csv")
        top = itertools.islice(filled_rows(lines, dialect), MOST_TITLE_ROWS + 1)
        rows = [cells for _, cells in top]
    names: set[str] = set()
    for cells in rows:
        for number, cell in enumerate(cells, start=1):
            names.update((cell.strip().casefold(), str(number)))
    return names


def tables_without(asked: Sequence[str], paths: Iterable[Path], encoding: str | None) -> set[Path]:
    """Return the tables that --columns is not meant for: they lack columns that another has."""
    if not asked:
        return set()
    lacking = set()
    is_found = False
    for path in paths:
        if not is_table(path, encoding, has_columns=True):
            continue
        names = names_at_top(path, encoding)
        absent = []
        for name in asked:
            if name.casefold() not in names and not any(spells(other, name) for other in names):
                absent.append(name)
        # A table of other languages would be read as if it had those that are asked for.
        has_other_languages = any(map(names_language, absent)) and len(absent) < len(asked)
        if not absent:
            is_found = True
        elif not has_other_languages:
            lacking.add(path)
    return lacking if is_found else set()


def sniff_lines(path: Path, layout: FileLayout, read: Lines, choice: ColumnChoice) -> FileLayout:
    """Complete a `layout` that gives lines, as that of a table with the lines of `read`."""
    if not any(map(str.strip, read())):
        raise DataError(f"{path} is empty.")
    if layout.is_json:
        return _json_layout(path, layout, _first_filled(read()), choice)
    return _delimited_layout(path, layout, read, choice)


def _first_filled(lines: Iterable[str]) -> list[str]:
    return list(itertools.islice(filter(str.strip, lines), SAMPLE_ROWS))


def _cleaned(cells: Iterable[Any]) -> list[str]:
    """Return the cells as a `Sample` has them: trimmed, and blank where they hold no text."""
    cleaned = []
    for cell in cells:
        text = cell.strip() if isinstance(cell, str) else ""
        cleaned.append("" if text in MISSING else text)
    return cleaned


# The dialect


def detect_dialect(read: Lines, named_csv: bool, delimiter: str | None = None) -> Dialect:
    """Detect the delimiter and the quoting. A file without a delimiter is one column of TSV."""
    sample = _sample_of_whole_rows(read())
    delimiter = delimiter or _find_delimiter(sample, named_csv) or "\t"
    if delimiter == ",":
        return Dialect(delimiter, quoted=True)
    if delimiter == "|||":
        return Dialect(delimiter, quoted=False)
    return Dialect(delimiter, quoted=_uses_quoting(read(), delimiter, sample, named_csv))


def _sample_of_whole_rows(lines: Iterable[str]) -> list[str]:
    """Return the first lines, and as many more as it takes to close an open quote."""
    filled_lines = filter(str.strip, lines)
    sample = list(itertools.islice(filled_lines, SAMPLE_ROWS))
    quotes = "".join(sample).count('"')
    for line in itertools.islice(filled_lines, MOST_LINES_IN_A_ROW):
        if quotes % 2 == 0:
            break
        sample.append(line)
        quotes += line.count('"')
    return sample


def _find_delimiter(sample: list[str], named_csv: bool) -> str | None:
    """Prefer a tab or `|||`, which prose does not have, to the most regular punctuation mark."""
    regularity_of = {mark: _regularity(sample, mark) for mark in ";|,"}
    punctuation = max(regularity_of, key=regularity_of.__getitem__)
    regularity = regularity_of[punctuation]
    for delimiter in ("\t", "|||"):
        lines_with_it = [line for line in sample if delimiter in line.lstrip()]
        if 2 * len(lines_with_it) < len(sample):
            continue
        # The cells of a real CSV file may have tabs in them.
        if named_csv and regularity > max(_NEARLY_ALL, _regularity(sample, delimiter)):
            continue
        return delimiter
    # Most prose has commas, so only a file that is called .csv may be irregular about them.
    least_regularity = 0.5 if named_csv else _NEARLY_ALL
    return punctuation if regularity >= least_regularity else None


def _regularity(sample: list[str], delimiter: str) -> float:
    """Return the share of the rows that have the commonest number of cells above one."""
    dialect = Dialect(delimiter, quoted=len(delimiter) == 1)
    rows_of_width = Counter(len(cells) for _, cells in filled_rows(sample, dialect))
    rows = rows_of_width.total()
    del rows_of_width[1]
    if not rows_of_width:
        return 0.0
    return max(rows_of_width.values()) / rows


def _uses_quoting(lines: Iterable[str], delimiter: str, sample: list[str], named_csv: bool) -> bool:
    """Whether most quotes are as a spreadsheet writes them, and not as prose has them.

    A spreadsheet puts them around whole cells: all cells, or only those that need them.
    """
    cell = f' *+{QUOTED_CELL} *+|[^"{delimiter}]*+'
    well_formed = re.compile(f"(?:{cell})(?:[{delimiter}](?:{cell}))*+")
    needs_quotes = re.compile(f'["\n,;{delimiter}]|^ | $|^$')
    quoting_lines = [line for line in sample if '"' in line]
    quotes_everything = len(quoting_lines) >= _NEARLY_ALL * len(sample)

    # The first quote may come late, so this can read far beyond the sample.
    rows = quoted_rows(lines, delimiter, wary=not (named_csv or quotes_everything))
    texts_with_quotes = (text for _, text, _ in rows if '"' in text)
    votes = 0
    for text in itertools.islice(texts_with_quotes, SAMPLE_ROWS):
        quoted_cells = re.findall(QUOTED_CELL, text)
        are_needed = all(needs_quotes.search(quoted[1:-1]) for quoted in quoted_cells)
        if well_formed.fullmatch(text) and (are_needed or quotes_everything):
            votes += 1
        else:
            votes -= 1
    return votes > 0


def _splits_prose(path: Path, read: Lines, dialect: Dialect, choice: ColumnChoice) -> bool:
    """Whether the commas or semicolons are only the punctuation of a single column."""
    mark = dialect.delimiter
    if mark not in (",", ";"):
        return False
    first_line, *lines = _first_filled(read())
    names = [name.strip(' "') for name in first_line.split(mark)]
    rows = [cells for _, cells in filled_rows(lines, dialect)]
    if choice.is_header(names, Sample(path, None, rows, len(names))):
        if len(names) > 1:
            return False
        if names[0].casefold() in TEXT_WORDS:  # any other lone name may be a table's title
            return True
    marked_rows = [text for _, text, _ in quoted_rows(lines or [first_line], mark) if mark in text]
    programs_rows = [text for text in marked_rows if _is_programs(mark, text)]
    return 2 * len(programs_rows) < len(marked_rows) or not programs_rows


def _is_programs(mark: str, line: str) -> bool:
    """People write a space after a comma, except within a number. Programs do not."""
    pattern = rf"{mark}[^\s\d]|(?<!\d){mark}\d|^{QUOTED_CELL}{mark} +{QUOTED_CELL}$"
    return re.search(pattern, line) is not None


# Delimited tables


def _delimited_layout(
    path: Path, layout: FileLayout, read: Lines, choice: ColumnChoice
) -> FileLayout:
    named_csv = file_type(path) == ".csv"
    dialect = detect_dialect(read, named_csv)
    if not choice.needs_several and _splits_prose(path, read, dialect, choice):
        dialect = detect_dialect(read, named_csv, "\t")

    line_numbers = []
    rows = []
    for number, cells in itertools.islice(filled_rows(read(), dialect), SAMPLE_ROWS):
        line_numbers.append(number)
        rows.append([cell.strip() for cell in cells])
    if not rows:
        raise DataError(f"{path} holds only empty cells.")
    voting_rows = rows
    # One stray delimiter does not make a second column, however few the rows are.
    narrow_rows = [row for row in rows if len(row) == 1]
    if not choice.needs_several and len(narrow_rows) == len(rows) - 1 > 0:
        voting_rows = narrow_rows
    layout = dataclasses.replace(
        layout,
        dialect=dialect,
        width=_commonest_width(map(len, voting_rows)),
        filled_width=_commonest_width(map(filled_width, voting_rows)),
    )

    start, header = _find_start(path, rows, layout, choice)
    if start == len(rows):
        raise DataError(f"{path} has a header but no rows.")
    if start:
        layout = dataclasses.replace(layout, header=header, header_line=line_numbers[start - 1])
        layout = layout.with_notes(_start_notes(line_numbers, rows[:start], bool(header)))
    body = rows[start:]
    if choice.labelled:
        layout, body = _allow_extra_labels(layout, body, first_width=len(rows[0]))

    names = list(header)
    if header and len(header) == layout.width - 1 and all(row[0].isdecimal() for row in body):
        names.insert(0, "")  # R leaves its row numbers unnamed
    table = Sample(path, names, [_cleaned(row) for row in body], layout.width)
    columns = choice.choose(table)
    if layout.labels and (layout.width <= 2 or table.kinds[-1] == Kind.SENTENCES):
        # No row can have extra labels then, and a checkpoint should not quote the data.
        layout = dataclasses.replace(layout, labels=())
    used_width = _used_width(layout, rows, names, columns)
    layout = dataclasses.replace(layout, columns=tuple(columns), used_width=used_width)
    return layout.with_notes(choice_notes(table, columns, choice))


def _commonest_width(widths: Iterable[int]) -> int:
    """Return the commonest row width, or the narrowest of equally common ones."""
    votes: dict[int, float] = dict(sorted(Counter(widths).items()))
    if 1 in votes:
        votes[1] *= _WEIGHT_OF_ONE_CELL
    return max(votes, key=votes.__getitem__)


def _count_filled(cells: list[str]) -> int:
    return len(cells) - cells.count("")


def _count_titles(rows: list[list[str]]) -> int:
    """Count the rows of one cell at the top of a table that is wider."""
    most = min(MOST_TITLE_ROWS, len(rows) - 1)
    titles = 0
    while titles < most and _count_filled(rows[titles]) < 2:
        titles += 1
    return titles


def _find_start(
    path: Path, rows: list[list[str]], layout: FileLayout, choice: ColumnChoice
) -> tuple[int, tuple[str, ...]]:
    """Return the index of the first row of data, and the header above it, if there is one."""
    if layout.filled_width == 1:
        return _find_start_of_one_column(path, rows, layout, choice)
    titles = _count_titles(rows)
    for index in range(titles, min(titles + _HEADER_CANDIDATES, len(rows))):
        cells = rows[index]
        below = Sample(path, None, rows[index + 1 :], layout.width)
        if _count_filled(cells) >= 2 and choice.is_header(cells, below):
            return index + 1, tuple(cells)
        if not _may_be_a_split_title(cells, layout):
            break
    return titles, ()


def _find_start_of_one_column(
    path: Path, rows: list[list[str]], layout: FileLayout, choice: ColumnChoice
) -> tuple[int, tuple[str, ...]]:
    """Here a title has the shape of a row, so it takes a header above sentences to show one."""
    for index, cells in enumerate(rows[: MOST_TITLE_ROWS + 1]):
        below = Sample(path, None, rows[index + 1 :], layout.width)
        if (index == 0 or below.kinds[0] == Kind.SENTENCES) and choice.is_header(cells, below):
            return index + 1, tuple(cells)
        if cells[0].endswith((".", "!", "?")):
            break
    return 0, ()


def _may_be_a_split_title(cells: list[str], layout: FileLayout) -> bool:
    """Whether this may be a title with a delimiter in it, such as `Proverbs, volume 2`."""
    # People write no tabs in a title, and end it with no full stop.
    if layout.dialect.delimiter == "\t" and filled_width(cells) == layout.filled_width:
        return False
    return not any(cell.endswith((".", "!", "?")) for cell in cells)


def _start_notes(line_numbers: list[int], rows: list[list[str]], has_header: bool) -> list[str]:
    """Say how each of the `rows` above the data is taken."""
    notes = []
    for index, cells in enumerate(rows):
        role = "header" if has_header and index == len(rows) - 1 else "title"
        text = " | ".join(filter(None, cells))[:80]
        notes.append(f"line {line_numbers[index]} is taken as a {role}: {text!r}")
    return notes


def _allow_extra_labels(
    layout: FileLayout, body: list[list[str]], first_width: int
) -> tuple[FileLayout, list[list[str]]]:
    """Provide for rows with more annotators' labels than others have."""
    labels = {row[-1] for row in body if row[-1]}
    if not labels:
        return layout, body
    layout = dataclasses.replace(layout, labels=tuple(sorted(labels)))
    shortened = [without_extra_labels(row, first_width, labels) for row in body]
    if shortened != body:
        # Such rows may be the majority, so the first row gives the width.
        layout = dataclasses.replace(layout, width=first_width, filled_width=first_width)
    return layout, shortened


def _used_width(
    layout: FileLayout, rows: list[list[str]], names: list[str], columns: list[int]
) -> int:
    """Return how many columns may hold text. Any further ones are a spreadsheet's padding."""
    used_width = max(layout.filled_width, filled_width(names), max(columns) + 1)
    wider_rows = [row for row in rows if filled_width(row) > used_width]
    # Text there on over one row in 50 is no accident, but a column that is mostly blank.
    if len(wider_rows) > 1 + len(rows) // 50:
        return layout.width
    return used_width


# JSON Lines


def _json_layout(
    path: Path, layout: FileLayout, lines: list[str], choice: ColumnChoice
) -> FileLayout:
    records = []
    for line in lines:
        record = flat_record(line, numbers_as_text=choice.labelled)
        if record and any(isinstance(value, str) for value in record.values()):
            records.append(record)
    # The fullest record gives the order: one that lacks its source must not turn the pair around.
    fullest_first = sorted(records, key=len, reverse=True)
    names = list(dict.fromkeys(itertools.chain.from_iterable(fullest_first)))
    _refuse_other_json(path, layout, lines, records, names)

    rows = [_cleaned(map(record.get, names)) for record in records]
    table = Sample(path, names, rows, len(names))
    columns = choice.choose(table)
    fields = tuple(names[column] for column in columns)
    layout = dataclasses.replace(layout, fields=fields, numbers_as_text=choice.labelled)
    layout = layout.with_notes(choice_notes(table, columns, choice))
    if choice.asked:
        return layout
    return layout.with_notes(_unread_list_notes(table, records, columns))


def _refuse_other_json(
    path: Path,
    layout: FileLayout,
    lines: list[str],
    records: list[dict[str, Any]],
    names: list[str],
) -> None:
    """Raise unless the file is JSON Lines. `records` are those of `lines` that have a text."""
    first_record = parse_record(lines[0])
    if not records and len(lines) > 1 and first_record:
        raise DataError(
            f"{path} has no field that is one text, among {listed(first_record)}. For records "
            "with lists, such as dialogues, use --template."
        )
    # A whole list, or pandas' columns, on a single line has a numbered field for each row.
    numbered_fields = [name for name in names if name[-1:].isdecimal()]
    is_one_document = len(lines) == 1 and len(numbered_fields) > 3
    is_mostly_records = 2 * len(records) >= len(lines)
    is_sound = layout.converter or (is_mostly_records and not is_one_document)
    if not records or not is_sound:
        raise DataError(
            f"{path} is not JSON Lines with text in it. Write one object a line, as in "
            '{"en": "Hello.", "de": "Hallo."}, without an enclosing list.'
        )


def _unread_list_notes(
    table: Sample, records: list[dict[str, Any]], columns: list[int]
) -> list[str]:
    """Say if a list has most of the text, as in dialogues. Raise if the columns have none."""
    sizes = []
    for name in table.names:
        sizes.append(sum(_prose_characters(record.get(name)) for record in records))
    largest = sizes.index(max(sizes))
    is_list = not table.cells(largest)
    read_size = sum(sizes[column] for column in columns)
    if not is_list or sizes[largest] <= 3 * read_size:
        return []
    note = f"most of the text is in the list {table.names[largest]}, which only --template reads"
    if all(table.kinds[column] < Kind.SENTENCES for column in columns):
        raise table.question(f"has no field of sentences: {note}", "Or use --columns.")
    return [note]


def _prose_characters(value: Any) -> int:
    """Count the characters of the texts of several words in a JSON value."""
    if isinstance(value, dict):
        return sum(map(_prose_characters, value.values()))
    if isinstance(value, list):
        return sum(map(_prose_characters, value))
    if isinstance(value, str) and " " in value:
        return len(value)
    return 0
