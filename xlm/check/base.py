"""What all checks share. A `Check` is fed `Rows`, and reports figures and `Problem`s."""

import sys
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

Place = tuple[int, int]  # a file's index and a line number

SHOWN_PLACES = 5  # of each problem: enough to look at, and it fits on a line
MAX_REMEMBERED = 250_000  # distinct lines, for each check; this bounds the memory for any corpus
IF_DATA_IS_RIGHT = "If the data is right as it is, add --trust-data."  # ends every question


@dataclass(frozen=True)
class Rows:
    """Consecutive rows of one language, or of a pair. A very long line takes several rows."""

    file: int  # an index among the files of the whole corpus
    lines: Sequence[int]  # each row's line number
    sides: Sequence[Sequence[str]]  # [1 or 2 sides][row]; "" is a blank side
    ends: Sequence[bool]  # whether each row ends its line

    @property
    def texts(self) -> Sequence[str]:
        """The only side, for the checks of one language."""
        (texts,) = self.sides
        return texts

    def place(self, row: int) -> Place:
        return self.file, self.lines[row]


@dataclass
class Problem:
    key: str  # its name in `xlm check --json`
    description: str  # follows the count, as in "12 repeated lines"
    count: int = 0
    places: list[Place] = field(default_factory=list)  # the first few
    count_by_file: Counter[int] = field(default_factory=Counter)
    first_line_by_file: dict[int, int] = field(default_factory=dict)
    lines_searched: int = sys.maxsize  # in each file, from its start

    def add(self, rows: Rows, indices: Iterable[int]) -> None:
        """Record that the rows at these `indices` have the problem."""
        for index in indices:
            self.add_run(rows.place(index), 1)

    def add_run(self, start: Place, length: int) -> None:
        """Record that `length` rows in a row have the problem."""
        file, line = start
        self.count += length
        self.count_by_file[file] += length
        self.first_line_by_file.setdefault(file, line)
        if len(self.places) < SHOWN_PLACES:
            self.places.append(start)

    def describe(self, files: Sequence[str]) -> str:
        """Return a line such as "12 repeated lines: a.txt, lines 3, 8; b.txt, line 1 …"."""
        lines_by_file: dict[int, list[str]] = {}
        for file, line in self.places:
            lines_by_file.setdefault(file, []).append(str(line))
        places = []
        for file, lines in lines_by_file.items():
            noun = "line" if len(lines) == 1 else "lines"
            places.append(f"{files[file]}, {noun} {', '.join(lines)}")
        more = " …" if self.count > len(self.places) else ""
        return f"{self.count:,} {self.description}: {'; '.join(places)}{more}"


class Check(ABC):
    """Sees a corpus once, block by block, and keeps only a bounded summary of it."""

    @abstractmethod
    def add(self, rows: Rows) -> None: ...

    def figures(self) -> dict[str, Any]:
        """Return measurements that are no problem, such as the number of lines."""
        return {}

    @abstractmethod
    def problems(self) -> list[Problem]:
        """Return the problems so far. Those with a count of 0 are shown only in JSON."""


def code_points(texts: Sequence[str]) -> np.ndarray:
    """Return the characters of all `texts` as one array, which NumPy can search at once."""
    return np.frombuffer("".join(texts).encode("utf-32-le"), "<u4")
