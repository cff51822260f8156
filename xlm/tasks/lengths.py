"""Fitting a length limit to the data, how much a limit may lose, and windows beyond it."""

import math
from collections.abc import Sequence

import numpy as np

from xlm.data.iterators import Ids
from xlm.tasks.model_config import MOST_CONTROLS

# No limit grows past this by itself. Attention is quadratic, and a laptop can still train on it.
LONGEST_ROW = 4096  # tokens
# A limit that the user has not chosen may lose this share of the data. Beyond it, the command asks.
MOST_LOST_SHARE = 0.03
# So few long rows are accidents, such as lines that ran together, and do not move a limit.
_OUTLIER_SHARE = 0.01
_LENGTH_STEP = 64  # A fitted limit is a round number, with some room for new text.


def room_in(context: int) -> int:
    """Return the most tokens of text in one row of a model. A `context` of 0 sets no bound."""
    if not context:
        return LONGEST_ROW
    return min(LONGEST_ROW, context - MOST_CONTROLS)


def fitted_length(lengths: Ids, default: int, most: int) -> int:
    """Return `default` if nearly all `lengths` fit it, or else a limit for all, up to `most`."""
    too_long = lengths[lengths > default]
    if len(too_long) <= _OUTLIER_SHARE * len(lengths) or most <= default:
        return default
    longest = int(np.max(too_long))
    return min(most, _LENGTH_STEP * math.ceil(longest / _LENGTH_STEP))


def loses_too_much(lost: int, total: int) -> bool:
    return lost > MOST_LOST_SHARE * total


def equal_windows(ids: Sequence[int], longest: int) -> list[Sequence[int]]:
    """Split `ids` into as few windows of up to `longest` as hold them, of about equal length."""
    count = math.ceil(len(ids) / longest)
    windows = []
    for index in range(count):
        start = len(ids) * index // count
        end = len(ids) * (index + 1) // count
        windows.append(ids[start:end])
    return windows
