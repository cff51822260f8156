"""Inspecting a corpus in one pass and in bounded memory, for `xlm check` and for `xlm train`."""

from collections.abc import Callable, Sequence
from typing import Any

from xlm.data.blocks import Block
from xlm.data.findings import Findings
from xlm.data.reader import read_source
from xlm.data.sources import Source
from xlm.inspection.alignment import Alignment
from xlm.inspection.characters import Damage, Scripts
from xlm.inspection.check import Check, Problem, Rows
from xlm.inspection.repeats import Duplicates, Overlap
from xlm.inspection.sizes import Sizes


class Inspection:
    """`quick` leaves out the figures, and the checks that would slow a run's start."""

    def __init__(self, quick: bool = False) -> None:
        self._quick = quick
        self._checks: dict[str, list[Check]] = {}  # by [valid/]check/LANG
        self._overlaps: dict[str, Overlap] = {}
        self._texts_read: set[object] = set()
        self.files: list[str] = []  # what a Place's file index refers to
        self.notes: list[str] = []

    def read(self, train: Sequence[Source], valid: Sequence[Source]) -> None:
        for source in valid:  # first, so that only the small part is held in memory
            self._read(source, "valid/")
        for source in train:
            self._read(source, "")

    def _read(self, source: Source, part: str) -> None:
        first_file, findings = len(self.files), Findings()
        self.files += map(str, source.paths)
        sides = range(len(source.languages))
        new = [side for side in sides if (part, source.text_key(side)) not in self._texts_read]
        self._texts_read.update((part, source.text_key(side)) for side in sides)
        groups: list[tuple[int, ...]] = [*zip(new), *source.parallel_sides]
        consumers = {group: self._consumers(source, part, group) for group in groups}
        try:
            for block in read_source(source, findings):
                for group, adds in consumers.items():
                    rows = _rows(block, group, first_file, source.layout == "aligned")
                    for add in adds:
                        add(rows)
        finally:
            self.notes += findings.describe(source.name, source.paths)

    def _consumers(
        self, source: Source, part: str, group: tuple[int, ...]
    ) -> list[Callable[[Rows], None]]:
        language = "-".join(source.languages[side] for side in group)
        name = f"{part}check/{language}"
        if name not in self._checks:
            quick: list[Check] = [Alignment() if len(group) > 1 else Damage()]
            slow = [Duplicates()] if len(group) > 1 else [Sizes(), Scripts(), Duplicates()]
            if part and len(group) == 1:
                quick.append(self._overlaps.setdefault(language, Overlap()))
            self._checks[name] = quick if self._quick else slow + quick
        adds: list[Callable[[Rows], None]] = [check.add for check in self._checks[name]]
        if not part and language in self._overlaps:
            adds.append(self._overlaps[language].add_training)
        return adds

    def figures(self) -> dict[str, dict[str, Any]]:
        return {
            name: {key: value for check in checks for key, value in check.figures().items()}
            for name, checks in sorted(self._checks.items(), key=lambda item: "valid/" in item[0])
        }

    def problems(self) -> dict[str, list[Problem]]:
        """Every kind that was looked for, also where its count is 0."""
        return {
            name: [problem for check in self._checks[name] for problem in check.problems()]
            for name in self.figures()
        }


def _rows(block: Block, group: tuple[int, ...], first_file: int, aligned: bool) -> Rows:
    file = first_file + block.file + (group[0] if aligned else 0)
    sides = [block.sides[side] for side in group]
    return Rows(file, block.lines, sides, block.starts, block.ends)
