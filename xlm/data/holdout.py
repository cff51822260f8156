"""Choosing the validation split from the training data, by a hash of the text.

The result is a set of sentences, not of rows, so that none of them leaks into training through
another file, another pair or the tokenizer's sample. A sentence may be in many rows, so the rows
that the set really removes are counted, and bounded.
"""

import hashlib
import json
import math
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from xlm.data.reader import Block, read_source
from xlm.data.sources import Source

SHARE, MOST_ROWS = 0.02, 1000  # the validation split of each source: 2%, up to 1,000 rows
MOST_SHARE, SPARE_ROWS = 0.03, 5  # what it may remove, with the repeats of its sentences
_SETTLED_SHARE = 0.25  # a run of the first release keeps its split unless that removed more

Row = tuple[str, ...]
Group = tuple[int, frozenset[str]]  # a source's rows that hold just these of the candidate texts


@dataclass(frozen=True)
class HeldOut:
    texts: frozenset[str] = frozenset()
    # Whether one held side makes a validation row. If not, such a row is in neither split.
    by_any_side: bool = False

    @cached_property
    def digest(self) -> str:
        described = json.dumps([sorted(self.texts), self.by_any_side])
        return hashlib.sha256(described.encode()).hexdigest()


def _keys(block: Block) -> Sequence[Sequence[str]]:
    return [block.keys] if block.keys else block.sides


def choose_held_out(sources: Sequence[Source]) -> tuple[list[str], bool]:
    """Return the fields of a `HeldOut`: every side of each source's rows with the lowest hashes."""
    held: set[str] = set()
    for source in sources:
        lowest, rows = _lowest(source, lambda keys: keys[0], all)
        wanted = min(math.ceil(SHARE * rows), len(lowest) - 1)  # always leave one to train on
        held.update(text for row in lowest[:wanted] for text in row)
    groups, sizes = _count_groups(sources, held)
    removed, is_settled = _by_source(groups, groups), bool(sources[0].options.settled)
    share = _SETTLED_SHARE if is_settled else MOST_SHARE
    if (held or is_settled) and all(removed[n] <= _most(size, share) for n, size in sizes.items()):
        return sorted(held), False
    return sorted(_choose_bounded(sources)), True


def _most(rows: int, share: float = MOST_SHARE) -> float:
    return min(share * rows + SPARE_ROWS, max(1, rows / 2))


def _lowest(
    source: Source,
    hashed: Callable[[Sequence[Sequence[str]]], Iterable[str]],
    is_filled: Callable[[Iterable[str]], bool],
) -> tuple[list[Row], int]:
    """Return the distinct rows with the lowest hashes, and the number of all rows."""
    lowest: list[tuple[int, Row]] = []
    rows, cutoff = 0, math.inf
    for block in read_source(source):
        rows += source.format.count_rows(block)
        hashes = np.fromiter(map(zlib.crc32, map(str.encode, hashed(_keys(block)))), np.int64)
        low = block.select((hashes <= cutoff).nonzero()[0].tolist())
        found = zip(hashes[hashes <= cutoff].tolist(), zip(*_keys(low), strict=True), strict=True)
        below = {(value, row) for value, row in found if is_filled(map(str.strip, row))}
        lowest = sorted(lowest + list(below.difference(lowest)))[: MOST_ROWS + 1]
        cutoff = lowest[-1][0] if len(lowest) > MOST_ROWS else cutoff
    return [row for _, row in lowest], rows


def _count_groups(
    sources: Sequence[Source], texts: set[str]
) -> tuple[Counter[Group], Counter[int]]:
    """Count the rows that hold any of `texts`, and all rows of each source."""
    groups, sizes = Counter[Group](), Counter[int]()
    for number, source in enumerate(sources):
        for block in read_source(source):
            sizes[number] += len(block)
            hit = block.select(np.flatnonzero(_is_held(block, texts).any(0)).tolist())
            rows = zip(*_keys(hit), strict=True)
            groups.update((number, frozenset(texts.intersection(row))) for row in rows)
    return groups, sizes


def _by_source(groups: Counter[Group], some: Iterable[Group]) -> Counter[int]:
    rows = Counter[int]()
    for group in some:
        rows[group[0]] += groups[group]
    return rows


def _choose_bounded(sources: Sequence[Source]) -> set[str]:
    """Hold out row after row while each source's bound allows, less any too common side."""
    whole_rows = [
        _lowest(source, lambda keys: map("\t".join, zip(*keys, strict=True)), any)[0]
        for source in sources
    ]
    candidates = {text for rows in whole_rows for row in rows for text in row if text.strip()}
    groups, sizes = _count_groups(sources, candidates)
    groups_of: dict[str, set[Group]] = {text: set() for text in candidates}
    for group in groups:
        for text in group[1]:
            groups_of[text].add(group)
    costs = {text: _by_source(groups, some) for text, some in groups_of.items()}
    held, taken, removed = set[str](), set[Group](), Counter[int]()

    def hold(text: str, most: Callable[[int], float]) -> bool:
        if any(rows > most(sizes[n]) for n, rows in costs[text].items()):
            return False
        more = _by_source(groups, groups_of[text] - taken)
        if fits := all(removed[n] + rows <= most(sizes[n]) for n, rows in more.items()):
            held.add(text)
            taken.update(groups_of[text])
            removed.update(more)
        return fits

    def rarest_first(texts: Iterable[str]) -> list[str]:
        return sorted(candidates.intersection(texts), key=lambda text: (costs[text].total(), text))

    for number, rows in enumerate(whole_rows):
        for row in rows:
            if removed[number] < min(SHARE * sizes[number], MOST_ROWS):
                for text in rarest_first(row):
                    hold(text, _most)
        if not removed[number]:  # its rows come in a few large groups, so take the smallest
            for text in rarest_first(text for row in rows for text in row)[:1]:
                hold(text, lambda size: size / 3)
    return held


def _is_held(block: Block, texts: set[str] | frozenset[str]) -> np.ndarray:
    """Return whether each side of each row is among `texts`, [sides, rows]."""
    return np.array([list(map(texts.__contains__, side)) for side in _keys(block)], bool)


def split_block(block: Block, held: HeldOut) -> tuple[Block, Block]:
    """Return the training rows and the validation rows."""
    is_held = _is_held(block, held.texts)
    training = np.flatnonzero(~is_held.any(0)).tolist()
    validation = np.flatnonzero(is_held.any(0) if held.by_any_side else is_held.all(0)).tolist()
    return block if len(training) == len(block) else block.select(training), block.select(
        validation
    )
