"""The limits of a run on pairs, fitted to their lengths, and the question if many would be lost."""

import math
import sys
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from xlm.config import TrainOptions
from xlm.data.dataset import Corpus
from xlm.errors import DataError
from xlm.tasks.defaults import Data
from xlm.tasks.lengths import MOST_LOST_SHARE, fitted_length, loses_too_much, room_in
from xlm.tasks.model_config import MOST_CONTROLS
from xlm.tasks.pairs import Direction
from xlm.tasks.translator import MAX_LENGTH_MARGIN, MAX_LENGTH_RATIO

ANY_LENGTH = [(1, sys.maxsize), (1, sys.maxsize)]  # as limits of `Corpus.pairs`
_RATIO_HEADROOM = 1.5  # over the ratio that nearly all training pairs stay within


def fitted_limits(options: TrainOptions, data: Data) -> dict[str, Any]:
    """Return --src-maxlen and --tgt-maxlen, if the pairs need more than the default.

    Both get one value, since either language may be the source, or be written by the model.
    """
    most = room_in(data.context) // 2
    if data.context:  # The user may have given one side more than its half.
        most = min(most, data.context - MOST_CONTROLS - max(options.src_maxlen, options.tgt_maxlen))

    default = TrainOptions.src_maxlen
    longest = default
    for corpus in (data.train, data.synthetic):
        parallel = corpus.only(lambda source: len(set(source.languages)) > 1)
        for language in parallel.languages:
            lengths = parallel.sentences(language).lengths
            longest = max(longest, fitted_length(lengths[lengths > 0], default, most))
    if longest == default:
        return {}
    # An --init model keeps any further room that it has had.
    return {
        "src_maxlen": max(longest, options.src_maxlen),
        "tgt_maxlen": max(longest, options.tgt_maxlen),
    }


def fitted_ratio(train: Corpus, directions: Sequence[Direction]) -> dict[str, Any]:
    """Return a higher limit on a translation's length, if the default would cut many targets."""
    in_corpus = {frozenset(pair) for pair in train.language_pairs}
    needed = 0.0
    for direction in directions:
        if frozenset(direction) not in in_corpus:
            continue
        pairs = train.pairs(*direction, ANY_LENGTH)
        if len(pairs.first):
            ratios = (pairs.second.lengths - MAX_LENGTH_MARGIN) / pairs.first.lengths
            needed = max(needed, float(np.quantile(ratios, 1 - MOST_LOST_SHARE)))
    if needed <= MAX_LENGTH_RATIO:
        return {}
    return {"longest_ratio": float(math.ceil(_RATIO_HEADROOM * needed))}


def refuse_lost_pairs(
    corpus: Corpus, pair: Direction, options: TrainOptions, data: Data, chosen: Collection[str]
) -> None:
    """Raise if the limits that the user has not `chosen` would drop many of the pairs."""
    limits = [(1, options.src_maxlen), (1, options.tgt_maxlen)]
    chosen_limits = [
        limits[0] if "src_maxlen" in chosen else ANY_LENGTH[0],
        limits[1] if "tgt_maxlen" in chosen else ANY_LENGTH[1],
    ]
    wanted = corpus.pairs(*pair, chosen_limits)
    total = len(wanted.first)
    lost = total - len(corpus.pairs(*pair, limits).first)
    if not loses_too_much(lost, total):
        return

    longest_source = int(wanted.first.lengths.max())
    longest_target = int(wanted.second.lengths.max())
    if data.context and longest_source + longest_target + MOST_CONTROLS > data.context:
        advice = f"The model reads {data.context:,} tokens at once, so split them into sentences"
    else:
        advice = (
            f"Split them into sentences, or keep them with --src-maxlen {longest_source} "
            f"--tgt-maxlen {longest_target}, which takes more memory"
        )
    raise DataError(
        f"{lost:,} of the {total:,} {'-'.join(pair)} pairs are too long, and would not be trained "
        f"on. {advice}. To train without them, give --src-maxlen {options.src_maxlen} "
        f"--tgt-maxlen {options.tgt_maxlen}."
    )
