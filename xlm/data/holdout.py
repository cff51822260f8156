"""Choosing the validation split from the training data, by a hash of the text.

The result is a set of sentences, not of rows, so that none of them leaks into training through
another file, another pair or the tokenizer's sample.
"""

import math
import zlib
from collections.abc import Sequence, Set

import numpy as np

from xlm.data.reader import Block, read_source
from xlm.data.sources import Source

SHARE, MOST_ROWS = 0.02, 1000  # the validation split of each source: 2%, up to 1,000 rows


def _keys(block: Block) -> Sequence[Sequence[str]]:
    return [block.keys] if block.keys else block.sides


def choose_held_out(sources: Sequence[Source]) -> list[str]:
    """Return the texts to hold out: every side of each source's rows with the lowest hashes."""
    held: set[str] = set()
    for source in sources:
        lowest: list[tuple[int, tuple[str, ...]]] = []
        rows, cutoff = 0, math.inf
        for block in read_source(source):
            rows += source.format.count_rows(block)
            hashes = np.fromiter(map(zlib.crc32, map(str.encode, _keys(block)[0])), np.int64)
            low = block.select((hashes <= cutoff).nonzero()[0].tolist())
            found = zip(
                hashes[hashes <= cutoff].tolist(), zip(*_keys(low), strict=True), strict=True
            )
            below = {(value, row) for value, row in found if all(map(str.strip, row))}
            lowest = sorted(lowest + list(below.difference(lowest)))[: MOST_ROWS + 1]
            cutoff = lowest[-1][0] if len(lowest) > MOST_ROWS else cutoff
        wanted = min(math.ceil(SHARE * rows), len(lowest) - 1)  # always leave one to train on
        held.update(text for _, row in lowest[:wanted] for text in row)
    return sorted(held)


def split_block(block: Block, held: Set[str]) -> tuple[Block, Block]:
    """Return the training rows and the validation rows. A partly held-out row is in neither."""
    is_held = np.array([list(map(held.__contains__, side)) for side in _keys(block)], bool)
    training, validation = (np.flatnonzero(r).tolist() for r in (~is_held.any(0), is_held.all(0)))
    kept = block if len(training) == len(block) else block.select(training)
    return kept, block.select(validation)
