"""Checking parallel text by the lengths of its sides, which needs no model and no dictionary."""

from typing import Any

import numpy as np

from xlm.check.base import Check, Place, Problem, Rows

LENGTH_PADDING = 10  # characters added to each length, so that short lines may differ more
# A pair is unequal if its ratio of lengths is over twice, or under half, the corpus's median.
MAX_LOG_RATIO = np.log(2)

# The second side is tried this many rows earlier and later. A larger shift shows as unequal pairs.
_SHIFTS = (-5, -4, -3, -2, -1, 1, 2, 3, 4, 5)
_MAX_MISFIT = 1  # caps what one wild pair can add to the evidence
# Each row takes a drift off the evidence, so that noise alone keeps it near zero.
_SHIFT_DRIFT = 0.06
_UNEQUAL_DRIFT = 0.03
# A run of unequal pairs counts once they are about this share as common as in unrelated lines.
_SHARE_OF_CHANCE = 0.8
_CHANCE_RADIUS = 20  # rows on either side, over which that rate in unrelated lines is measured
_THRESHOLD = 10  # the evidence at which a slip is reported: at least ten rows that fit badly


class Alignment(Check):
    """Finds blank, identical and unequal sides, and the place where two files go out of step.

    A translation's length follows its source's. Where a line has gone missing on one side, lengths
    fit a neighbouring row better than their own from there on. A running sum of that evidence
    (Page's CUSUM) tells a shift from noise, and its last zero is where the shift begins.
    """

    def __init__(self) -> None:
        self._pairs = 0
        self._median_log_ratio: float | None = None  # of the lengths in the first block
        self._blank = Problem("blank_sides", "pair(s) with a blank side")
        self._identical = Problem("identical_sides", "pair(s) with identical sides")
        self._unequal = Problem("unequal_sides", "pair(s) with wildly unequal sides")
        self._slip = Problem("slipped_alignment", "place from which the sides seem out of step")
        # There is one hypothesis for each shift, and a last one for a run of unequal pairs.
        self._evidence = np.zeros(len(_SHIFTS) + 1)
        self._last_zero: list[Place | None] = [None] * len(self._evidence)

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

        # Both are log lengths of the target: the actual one, and the one that its source predicts.
        actual = np.log(target_lengths + LENGTH_PADDING)
        source_log_lengths = np.log(source_lengths + LENGTH_PADDING)
        if self._median_log_ratio is None:
            self._median_log_ratio = float(np.median((source_log_lengths - actual)[is_pair]))
        expected = source_log_lengths - self._median_log_ratio

        is_unequal = is_pair & (np.abs(expected - actual) > MAX_LOG_RATIO)
        self._unequal.add(rows, np.flatnonzero(is_unequal))
        # Only the first slip is reported: what follows it is out of step anyway.
        if not self._slip.count:
            gains = _evidence_by_row(expected, actual, is_unequal)
            self._accumulate(rows, np.where(is_pair, gains, 0))

    def _accumulate(self, rows: Rows, gains: np.ndarray) -> None:
        """Add `gains` [hypotheses, rows] to the evidence, and record a slip if there is enough."""
        # This is `evidence = max(0, evidence + gain)` for all rows at once. Column n is the
        # evidence before row n, so there is one column more than there are rows.
        sums = np.cumsum(np.hstack([self._evidence[:, None], gains]), axis=1)
        evidence = sums - np.minimum.accumulate(np.minimum(sums, 0), axis=1)

        row_count = len(rows.lines)
        over_threshold = np.flatnonzero(evidence.max(0) > _THRESHOLD)
        has_slipped = len(over_threshold) > 0
        end = over_threshold[0] if has_slipped else row_count
        for hypothesis, history in enumerate(evidence[:, : end + 1]):
            zeros = np.flatnonzero(history == 0)
            if len(zeros):
                self._last_zero[hypothesis] = rows.place(min(zeros[-1], row_count - 1))
        self._evidence = evidence[:, end]

        start = self._last_zero[int(self._evidence.argmax())]
        if has_slipped and start:
            self._slip.count = 1
            self._slip.places = [start]

    def figures(self) -> dict[str, Any]:
        return {"pairs": self._pairs}

    def problems(self) -> list[Problem]:
        return [self._slip, self._blank, self._identical, self._unequal]


def _evidence_by_row(
    expected: np.ndarray, actual: np.ndarray, is_unequal: np.ndarray
) -> np.ndarray:
    """Return how much each row speaks for each kind of slip: [hypotheses, rows]."""
    misfit = np.abs(expected - actual)  # [rows]
    shifted = np.stack([np.roll(actual, -shift) for shift in _SHIFTS])
    shifted_misfit = np.abs(expected - shifted)  # [shifts, rows]
    improvement = np.minimum(misfit, _MAX_MISFIT) - np.minimum(shifted_misfit, _MAX_MISFIT)

    # Loose translations are often unequal, but far less often than unrelated lines. The shifted
    # rows are unrelated, so their moving average gives that rate for this part of the corpus.
    window = 2 * _CHANCE_RADIUS + 1
    unequal_share = (shifted_misfit > MAX_LOG_RATIO).mean(0)
    chance = np.convolve(unequal_share, np.full(window, 1 / window))[_CHANCE_RADIUS:-_CHANCE_RADIUS]
    unequal_drift = np.maximum(_UNEQUAL_DRIFT, _SHARE_OF_CHANCE * (chance - 2 * _UNEQUAL_DRIFT))
    return np.vstack([improvement - _SHIFT_DRIFT, is_unequal.astype(float) - unequal_drift])
