"""Finding the stretches of parallel text whose sides do not belong together.

A translation's length follows its source's. Where a line has gone missing on one side, lengths fit
a neighbouring row better than their own; in shuffled or unrelated files they fit no row. Each row
adds evidence for or against each of these, and a stretch is a run of rows with a large sum.
"""

from typing import NamedTuple

import numpy as np

LENGTH_PADDING = 10  # characters added to each length, so that short lines may differ more

# The second side is tried this many rows earlier and later. A larger shift shows as unrelated.
_SHIFTS = (-5, -4, -3, -2, -1, 1, 2, 3, 4, 5)
_RADIUS = 50  # rows on either side, by whose mean and spread a length is standardized
# A misfit is a difference of standardized lengths. Its mean is 0.2 to 0.6 in translations, and 1
# in unrelated lines. These are taken off each row's evidence, so that noise sums to less than 0.
_SHIFT_DRIFT = 0.25
_UNRELATED_DRIFT = 0.85
_MAX_MISFIT = 2  # caps what one wild pair can add
# Some 30 shifted or 70 unrelated rows give this much. Sound translations stay under half of it.
_THRESHOLD = 12
# Of log lengths. A smaller spread, as in a corpus sorted by length, is noise and is not magnified.
_LEAST_SPREAD = 0.17

# Lengths tell nothing where only one side's vary, or in a word list.
_LEAST_RATIO_OF_SPREADS = 0.55
_LEAST_MEAN_LENGTH = 15  # characters, of the longer side
# Such rows count slightly against a stretch, so that it neither grows into them nor ends at one.
_MUTE_EVIDENCE = -0.02


class Stretch(NamedTuple):
    start: int
    stop: int
    is_shifted: bool  # if not, its sides are unrelated


def false_stretches(source_lengths: np.ndarray, target_lengths: np.ndarray) -> list[Stretch]:
    """Return the stretches of false pairs in order, given each pair's lengths in characters."""
    evidence = _evidence_by_row(source_lengths, target_lengths)
    stretches = []
    unsearched = [(0, len(source_lengths))]
    while unsearched:
        start, stop = unsearched.pop()
        stretch = _strongest_stretch(evidence, start, stop)
        if stretch:
            stretches.append(stretch)
            unsearched += [(start, stretch.start), (stretch.stop, stop)]
    return sorted(stretches)


def _strongest_stretch(evidence: np.ndarray, start: int, stop: int) -> Stretch | None:
    """Return the run of rows with the largest sum for any one hypothesis, if that is enough."""
    # Column n is the sum of the first n rows.
    sums = np.pad(evidence[:, start:stop].cumsum(axis=1), ((0, 0), (1, 0)))
    rises = sums - np.minimum.accumulate(sums, axis=1)
    hypothesis, end = np.unravel_index(rises.argmax(), rises.shape)
    if rises[hypothesis, end] < _THRESHOLD:
        return None
    beginning = sums[hypothesis, :end].argmin()
    return Stretch(start + int(beginning), start + int(end), int(hypothesis) < len(_SHIFTS))


def _evidence_by_row(source_lengths: np.ndarray, target_lengths: np.ndarray) -> np.ndarray:
    """Return how much each row speaks for each shift, and lastly for unrelated sides."""
    sources, source_spreads = _standardized(source_lengths)
    targets, target_spreads = _standardized(target_lengths)
    misfit = np.minimum(np.abs(sources - targets), _MAX_MISFIT)
    hypotheses = []
    for shift in _SHIFTS:
        shifted_misfit = np.minimum(np.abs(sources - np.roll(targets, -shift)), _MAX_MISFIT)
        hypotheses.append(misfit - shifted_misfit - _SHIFT_DRIFT)
    hypotheses.append(misfit - _UNRELATED_DRIFT)

    lesser_spreads = np.minimum(source_spreads, target_spreads)
    greater_spreads = np.maximum(source_spreads, target_spreads)
    is_telling = lesser_spreads > _LEAST_RATIO_OF_SPREADS * greater_spreads
    is_telling &= _moving_mean(np.maximum(source_lengths, target_lengths)) > _LEAST_MEAN_LENGTH
    return np.where(is_telling, np.stack(hypotheses), _MUTE_EVIDENCE)  # [hypotheses, rows]


def _standardized(lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the log lengths as z-scores among their neighbours, and the neighbours' spread."""
    log_lengths = np.log(lengths + LENGTH_PADDING)
    deviations = log_lengths - _moving_mean(log_lengths)
    spreads = np.sqrt(_moving_mean(deviations**2))
    return deviations / np.maximum(spreads, _LEAST_SPREAD), spreads


def _moving_mean(values: np.ndarray) -> np.ndarray:
    window = np.ones(2 * _RADIUS + 1)
    sums = np.convolve(values, window)[_RADIUS:-_RADIUS]
    counts = np.convolve(np.ones(len(values)), window)[_RADIUS:-_RADIUS]
    means: np.ndarray = sums / counts
    return means
