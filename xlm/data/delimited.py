"""Splitting TSV, CSV and `|||` lines into cells, when nobody says which they are.

Prose has quotes of its own, so a quote is syntax only in a file that uses it that way, and a
row that fails to parse is taken as it stands: it never swallows the rows below.
"""

import csv
import itertools
import re
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

Row = tuple[int, list[str]]  # line number, cells

_SAMPLE = 200
_MOST_LINES_IN_A_ROW = 1000
QUOTED_CELL = r'"(?:[^"]|"")*+"'


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    quoted: bool
    wary: bool = False  # two lines that could be rows of their own are never joined

    def rows(self, lines: Iterable[str]) -> Iterator[Row]:
        """The rows that are not blank."""
        return (row for row in self.all_rows(lines) if any(map(str.strip, row[1])))

    def all_rows(self, lines: Iterable[str]) -> Iterator[Row]:
        for number, text, cells in self._records(lines):
            yield number, text.split(self.delimiter) if cells is None else cells

    def _records(self, lines: Iterable[str]) -> Iterator[tuple[int, str, list[str] | None]]:
        """Each record's first line number, its text and, if its quotes parse, its cells."""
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
        """A record whose quoted cell holds line breaks, and how many further lines it takes."""
        closing = (used for used, line in enumerate(ahead, start=1) if line.count('"') % 2)
        used = next(closing, 0) if first.count('"') % 2 else 0
        lines = [first, *itertools.islice(ahead, used)]
        if not used or not (cells := self._parse("\n".join(lines))):
            return None, 0
        # Lines that are all whole rows themselves merely hold a quote at either end.
        spare = [line.count(self.delimiter) - (len(cells) - 1) for line in lines]
        ends_are_rows = min(spare[0], spare[-1]) >= 0
        all_are_rows = ends_are_rows and len(cells) > 1 and used > 1 and not any(spare[1:-1])
        return (None, 0) if all_are_rows or (self.wary and ends_are_rows) else (cells, used)


def detect_dialect(read: Callable[[], Iterable[str]], named_csv: bool) -> Dialect:
    """`read` gives the file's lines anew. A file with no delimiter is one column, split by tab."""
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
    """Do the quotes look like a spreadsheet's: around whole cells, all of them or with a need?"""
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
