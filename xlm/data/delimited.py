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
_MOST_LINES_IN_A_ROW = 50
_QUOTED_CELL = r'"(?:[^"]|"")*+"'


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    quoted: bool

    def rows(self, lines: Iterable[str]) -> Iterator[Row]:
        """The rows that are not blank."""
        for number, text, cells in self._records(lines):
            cells = text.split(self.delimiter) if cells is None else cells
            if any(map(str.strip, cells)):
                yield number, cells

    def _records(self, lines: Iterable[str]) -> Iterator[tuple[int, str, list[str] | None]]:
        """Each record's first line number, its text and, if its quotes parse, its cells."""
        remaining, ahead, number = iter(lines), deque[str](), 1
        while (text := ahead.popleft() if ahead else next(remaining, None)) is not None:
            cells, used = None, 0
            if self.quoted and '"' in text and (cells := self._parse(text)) is None:
                ahead.extend(itertools.islice(remaining, _MOST_LINES_IN_A_ROW - len(ahead)))
                cells, used = self._parse_across(text, list(ahead))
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

    def _parse_across(self, first: str, ahead: list[str]) -> tuple[list[str] | None, int]:
        """A record whose quoted cell holds line breaks, and how many further lines it takes."""
        for used, last in enumerate(ahead, start=1):
            lines = [first, *ahead[:used]]
            if '"' in last and (cells := self._parse("\n".join(lines))):
                # Two lines that are whole rows themselves merely hold a quote each.
                ends_are_rows = all(
                    s.count(self.delimiter) >= len(cells) - 1 for s in (first, last)
                )
                if self.delimiter == "," or not ends_are_rows:
                    return cells, used
                break
        return None, 0


def detect_dialect(read: Callable[[], Iterable[str]], named_csv: bool) -> Dialect:
    """`read` gives the file's lines anew. A file with no delimiter is one column, split by tab."""
    sample = list(itertools.islice(filter(str.strip, read()), _SAMPLE))
    delimiter = _delimiter(sample, named_csv)
    if delimiter in (",", "|||"):
        return Dialect(delimiter, quoted=delimiter == ",")
    return Dialect(delimiter, _uses_quoting(read(), delimiter, sample))


def _delimiter(sample: list[str], named_csv: bool) -> str:
    def regularity(delimiter: str) -> float:
        rows = Dialect(delimiter, quoted=len(delimiter) == 1).rows(sample)
        widths = Counter(len(cells) for _, cells in rows)
        return max((n for w, n in widths.items() if w > 1), default=0) / max(1, widths.total())

    for delimiter in ("\t", "|||"):
        if 2 * sum(delimiter in line for line in sample) >= len(sample):
            return delimiter
    best = max(";|,", key=regularity)
    # Most prose has commas, so only a .csv may be irregular about them.
    return best if regularity(best) >= (0.5 if named_csv else 0.9) else "\t"


def _uses_quoting(lines: Iterable[str], delimiter: str, sample: list[str]) -> bool:
    """Do the quotes look like a spreadsheet's: around whole cells, all of them or with a need?"""
    cell = f' *+{_QUOTED_CELL} *+|[^"{delimiter}]*+'
    well_formed = re.compile(f"(?:{cell})(?:[{delimiter}](?:{cell}))*+")
    quotes_everything = sum('"' in line for line in sample) >= 0.9 * len(sample)
    records = Dialect(delimiter, quoted=True)._records(lines)
    votes = 0
    for text in itertools.islice((text for _, text, _ in records if '"' in text), _SAMPLE):
        inners = (quoted[1:-1] for quoted in re.findall(_QUOTED_CELL, text))
        needed = all(re.search(f'["\n,;{delimiter}]|^ | $|^$', inner) for inner in inners)
        votes += 1 if well_formed.fullmatch(text) and (needed or quotes_everything) else -1
    return votes > 0
