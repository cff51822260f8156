"""Checking parallel text by the lengths of its sides, which needs no model and no dictionary."""

from typing import Any, NamedTuple

import numpy as np

from xlm.check.base import Check, Problem, Rows
from xlm.check.slips import LENGTH_PADDING, false_stretches

# A pair is unequal if its ratio of lengths is over twice, or under half, the corpus's median.
MAX_LOG_RATIO = np.log(2)
# Slips are sought in about this many pairs at a time, which bounds the memory.
_BATCH_PAIRS = 20_000


class FalsePairs(NamedTuple):
    """Consecutive lines whose sides do not belong together."""

    file: int
    first_line: int
    last_line: int
    is_shifted: bool  # if not, the sides are unrelated


class Alignment(Check):
    """Finds blank, identical and unequal sides, and where two files are out of step."""

    def __init__(self) -> None:
        self._pairs = 0
        self._median_log_ratio: float | None = None  # of the lengths in the first block
        self._blank = Problem("blank_sides", "pair(s) with a blank side")
        self._identical = Problem("identical_sides", "pair(s) with identical sides")
        self._unequal = Problem("unequal_sides", "pair(s) with wildly unequal sides")
        self._slipped = Problem("slipped_alignment", "pair(s) that seem out of step")
        self._unrelated = Problem("unrelated_sides", "pair(s) whose sides seem unrelated")
        self._false_pairs: list[FalsePairs] = []
        # One file's pairs that are yet to be searched: their lines, and the lengths of each side.
        self._file = 0
        self._unsearched = np.zeros((3, 0), int)

    def add(self, rows: Rows) -> None:
        sources, targets = rows.sides
        source_lengths = np.fromiter(map(len, sources), int)
        target_lengths = np.fromiter(map(len, targets), int)
        has_source = source_lengths > 0
        has_target = target_lengths > 0
        is_pair = has_source & has_target
        self._pairs += int(is_pair.sum())
        self._blank.add(rows, np.flatnonzero(has_source != has_target))
        for index, (source, target) in enumerate(zip(sources, targets, strict=True)):
            if source and source == target:
                self._identical.add(rows, [index])
        if not is_pair.any():
            return

        log_ratios = np.log((source_lengths + LENGTH_PADDING) / (target_lengths + LENGTH_PADDING))
        if self._median_log_ratio is None:
            self._median_log_ratio = float(np.median(log_ratios[is_pair]))
        is_unequal = is_pair & (np.abs(log_ratios - self._median_log_ratio) > MAX_LOG_RATIO)
        self._unequal.add(rows, np.flatnonzero(is_unequal))

        if rows.file != self._file:
            self._search(self._unsearched.shape[1])
            self._file = rows.file
        pairs = np.stack([np.array(rows.lines), source_lengths, target_lengths])[:, is_pair]
        self._unsearched = np.hstack([self._unsearched, pairs])
        # A batch is always left over, so that the file's last one is not too short to judge.
        while self._unsearched.shape[1] >= 2 * _BATCH_PAIRS:
            self._search(_BATCH_PAIRS)

    def _search(self, count: int) -> None:
        """Look for false pairs among the first `count` unsearched ones."""
        if not count:
            return
        lines, source_lengths, target_lengths = self._unsearched[:, :count]
        self._unsearched = self._unsearched[:, count:]
        for start, stop, is_shifted in false_stretches(source_lengths, target_lengths):
            first_line = int(lines[start])
            last_line = int(lines[stop - 1])
            self._false_pairs.append(FalsePairs(self._file, first_line, last_line, is_shifted))
            problem = self._slipped if is_shifted else self._unrelated
            problem.add_run((self._file, first_line), stop - start)

    def false_pairs(self) -> list[FalsePairs]:
        self._search(self._unsearched.shape[1])
        return self._false_pairs

    def figures(self) -> dict[str, Any]:
        return {"pairs": self._pairs}

    def problems(self) -> list[Problem]:
        self._search(self._unsearched.shape[1])
        return [self._slipped, self._unrelated, self._blank, self._identical, self._unequal]
