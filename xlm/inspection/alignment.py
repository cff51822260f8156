"""Signs that the sides of pairs do not belong together, from their lengths alone.

A translation's length follows its source's. Where a line has gone missing on one side, lengths
fit a neighbouring row better than their own from there on. A running sum of that evidence (Page's
CUSUM) tells a slip from chance, and its last zero is where the slip begins.
"""

from typing import Any

import numpy as np

from xlm.inspection.check import Check, Place, Problem, Rows

_PADDING = 10  # characters added to each length, so that short lines may differ more
_UNEQUAL = np.log(2)  # beyond the corpus's usual ratio
_FARTHEST = 5
_SHIFTS = [shift for shift in range(-_FARTHEST, _FARTHEST + 1) if shift]
# What each row takes from the evidence, and how much evidence is enough.
_SHIFT_DRIFT, _UNEQUAL_DRIFT, _ENOUGH = 0.06, 0.03, 10


class Alignment(Check):
    def __init__(self) -> None:
        self._pairs = 0
        self._usual: float | None = None  # log of the ratio of lengths
        self._blank = Problem("blank_sides", "pair(s) with a blank side")
        self._identical = Problem("identical_sides", "pair(s) with identical sides")
        self._unequal = Problem("unequal_sides", "pair(s) with wildly unequal sides")
        self._slip = Problem("slipped_alignment", "place from which the sides seem out of step")
        # One sum for each shift, and one for a run of unequal pairs, which a long slip leaves.
        self._evidence = np.zeros(len(_SHIFTS) + 1)
        self._since: list[Place | None] = [None] * len(self._evidence)

    def add(self, rows: Rows) -> None:
        first, second = (np.fromiter(map(len, side), int) for side in rows.sides)
        whole = (first > 0) & (second > 0)
        self._pairs += int(whole.sum())
        self._blank.add(rows, np.flatnonzero(~whole & (first + second > 0)))
        pairs = enumerate(zip(*rows.sides, strict=True))
        self._identical.add(rows, (index for index, (a, b) in pairs if a and a == b))
        if not whole.any():
            return
        sizes, other_sizes = np.log(first + _PADDING), np.log(second + _PADDING)
        if self._usual is None:
            self._usual = float(np.median((sizes - other_sizes)[whole]))
        sizes -= self._usual
        misfit = np.abs(sizes - other_sizes)
        unequal = whole & (misfit > _UNEQUAL)
        self._unequal.add(rows, np.flatnonzero(unequal))
        if not self._slip.count:
            shifted = np.abs(sizes - np.stack([np.roll(other_sizes, -shift) for shift in _SHIFTS]))
            gains = np.minimum(misfit, 1) - np.minimum(shifted, 1) - _SHIFT_DRIFT
            self._weigh(rows, np.vstack([gains, unequal - _UNEQUAL_DRIFT]) * whole)

    def _weigh(self, rows: Rows, gains: np.ndarray) -> None:
        """`gains` is [kinds of evidence, rows]."""
        sums = np.cumsum(np.hstack([self._evidence[:, None], gains]), axis=1)
        evidence = sums - np.minimum.accumulate(np.minimum(sums, 0), axis=1)  # never below zero
        enough = np.flatnonzero(evidence.max(0) > _ENOUGH)
        end = enough[0] if len(enough) else len(rows)
        for kind, history in enumerate(evidence[:, : end + 1]):
            if len(zeros := np.flatnonzero(history == 0)):
                self._since[kind] = (rows.file, rows.lines[min(zeros[-1], len(rows) - 1)])
        self._evidence = evidence[:, end]
        if len(enough) and (since := self._since[int(self._evidence.argmax())]):
            self._slip.count, self._slip.places = 1, [since]

    def figures(self) -> dict[str, Any]:
        return {"pairs": self._pairs}

    def problems(self) -> list[Problem]:
        return [self._slip, self._blank, self._identical, self._unequal]
