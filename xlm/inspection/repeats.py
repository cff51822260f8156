"""Text that occurs twice: within a corpus, or in both training and validation."""

import dataclasses
import hashlib

from xlm.inspection.check import Check, Place, Problem, Rows

MOST_REMEMBERED = 250_000  # distinct lines, for each check


def _digest(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())


class Duplicates(Check):
    """Exact for a small corpus. In a large one, only lines with low hashes are followed."""

    def __init__(self) -> None:
        self._counts: dict[int, int] = {}
        self._halvings = 0
        self._problem = Problem("duplicates", "line(s) that repeat an earlier one")

    def add(self, rows: Rows) -> None:
        bar, counts = 1 << (64 - self._halvings), self._counts
        for index, sides in enumerate(zip(*rows.sides, strict=True)):
            if all(sides) and (digest := _digest("\t".join(sides))) < bar:
                counts[digest] = counts.get(digest, 0) + 1
                if counts[digest] > 1:
                    self._problem.add(rows, [index])
        while len(self._counts) > MOST_REMEMBERED:
            self._halvings, bar = self._halvings + 1, bar // 2
            self._counts = {digest: n for digest, n in self._counts.items() if digest < bar}

    def problems(self) -> list[Problem]:
        if not self._halvings:
            return [self._problem]
        estimate = (sum(self._counts.values()) - len(self._counts)) << self._halvings
        description = f"{self._problem.description} (estimated from a sample)"
        count = max(estimate, self._problem.count)
        return [dataclasses.replace(self._problem, count=count, description=description)]


class Overlap(Check):
    """Takes the validation text through `add`, then the training text through `add_training`."""

    def __init__(self) -> None:
        self._unmatched: dict[str, Place] = {}
        self._matched: list[Place] = []

    def add(self, rows: Rows) -> None:
        for text, line in zip(rows.sides[0], rows.lines, strict=True):
            if text.strip() and len(self._unmatched) < MOST_REMEMBERED:
                self._unmatched.setdefault(text, (rows.file, line))

    def add_training(self, rows: Rows) -> None:
        self._matched += map(self._unmatched.pop, self._unmatched.keys() & rows.sides[0])

    def problems(self) -> list[Problem]:
        description = "validation line(s) that are also in the training data"
        return [Problem("overlap", description, len(self._matched), sorted(self._matched)[:5])]
