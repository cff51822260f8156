"""Holding validation text out of the training data, by a hash of the text.

The result is a set of sentences, not of rows, so that none of them is trained on through
another file, another pair or the tokenizer's sample.
"""

import heapq
import math
import zlib
from collections.abc import Sequence, Set

from xlm.data.reader import Block, read_source
from xlm.data.sources import Source

SHARE, MOST_ROWS = 0.02, 1000  # of each source


def choose_held_out(sources: Sequence[Source]) -> list[str]:
    """Every side of each source's rows with the lowest hashes."""
    held: set[str] = set()
    for source in sources:
        lowest: list[tuple[int, tuple[str, ...]]] = []
        rows, bar = 0, math.inf
        for block in read_source(source):
            rows += len(block)
            hashes = map(zlib.crc32, map(str.encode, block.sides[0]))
            below = {
                (value, row)
                for value, row in zip(hashes, zip(*block.sides, strict=True), strict=True)
                if value <= bar and all(map(str.strip, row))
            }
            lowest = heapq.nsmallest(MOST_ROWS + 1, below.union(lowest))
            bar = lowest[-1][0] if len(lowest) > MOST_ROWS else bar
        wanted = min(math.ceil(SHARE * rows), len(lowest) - 1)  # always leave one to train on
        held.update(text for _, row in lowest[:wanted] for text in row)
    return sorted(held)


def split_block(block: Block, held: Set[str]) -> tuple[Block, Block]:
    """The rows to train on, and those to validate on. A row with one side held is in neither."""
    if all(held.isdisjoint(side) for side in block.sides):
        return block, block.select([])
    rows = list(zip(*block.sides, strict=True))
    return (
        block.select([index for index, row in enumerate(rows) if held.isdisjoint(row)]),
        block.select([index for index, row in enumerate(rows) if all(s in held for s in row)]),
    )
