"""What a check takes and gives."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from xlm.data.blocks import Block

Place = tuple[int, int]  # a file's index and a line number
Rows = Block  # of one language or of two, whose `file` counts over all sources

_PLACES = 5


@dataclass
class Problem:
    key: str
    description: str  # follows the count, as in "12 repeated lines"
    count: int = 0
    places: list[Place] = field(default_factory=list)  # the first few

    def add(self, rows: Rows, indices: Iterable[int]) -> None:
        for index in indices:
            self.count += 1
            if len(self.places) < _PLACES:
                self.places.append((rows.file, rows.lines[index]))

    def describe(self, files: Sequence[str]) -> str:
        by_file: dict[int, list[str]] = {}
        for file, line in self.places:
            by_file.setdefault(file, []).append(str(line))
        places = [
            f"{files[file]}, line{'s' * (len(lines) > 1)} {', '.join(lines)}"
            for file, lines in by_file.items()
        ]
        more = " …" if self.count > len(self.places) else ""
        return f"{self.count:,} {self.description}: {'; '.join(places)}{more}"


class Check:
    def add(self, rows: Rows) -> None:
        raise NotImplementedError

    def figures(self) -> dict[str, Any]:
        return {}

    def problems(self) -> list[Problem]:
        return []
