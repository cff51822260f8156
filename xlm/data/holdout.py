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
_MOST_LINKS = 3  # sources to follow a sentence through; each takes two passes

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
    return min(share * rows + SPARE_ROWS, rows / 2)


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
            rows = _holding(block, texts)
            groups.update((number, frozenset(texts.intersection(row))) for row in rows)
    return groups, sizes


def _by_source(groups: Counter[Group], some: Iterable[Group]) -> Counter[int]:
    rows = Counter[int]()
    for group in some:
        rows[group[0]] += groups[group]
    return rows


class _Budget:
    """Holds out candidate texts for as long as the rows that they remove stay within bounds."""

    def __init__(self, sources: Sequence[Source], candidates: set[str], held: set[str]) -> None:
        self._groups, self.sizes = _count_groups(sources, candidates | held)
        self._groups_of: dict[str, set[Group]] = {text: set() for text in candidates | held}
        for group in self._groups:
            for text in group[1]:
                self._groups_of[text].add(group)
        self._costs = {t: _by_source(self._groups, some) for t, some in self._groups_of.items()}
        self._held, self._taken = held, {group for group in self._groups if group[1] & held}
        self.removed = _by_source(self._groups, self._taken)

    def rarest_first(self, texts: Iterable[str]) -> list[str]:
        return sorted(filter(str.strip, {*texts}), key=lambda t: (self._costs[t].total(), t))

    def hold(self, text: str, most: Callable[[int], float] = _most) -> None:
        if any(rows > most(self.sizes[n]) for n, rows in self._costs[text].items()):
            return
        more = _by_source(self._groups, self._groups_of[text] - self._taken)
        if all(self.removed[n] + rows <= most(self.sizes[n]) for n, rows in more.items()):
            self._held.add(text)
            self._taken.update(self._groups_of[text])
            self.removed.update(more)


def _choose_bounded(sources: Sequence[Source]) -> set[str]:
    """Hold out row after row while each source's bound allows, less any too common side."""
    whole_rows = [
        _lowest(source, lambda keys: map("\t".join, zip(*keys, strict=True)), any)[0]
        for source in sources
    ]
    held, seen = set[str](), {text for rows in whole_rows for row in rows for text in row}
    budget = _Budget(sources, {*filter(str.strip, seen)}, held)
    for number, rows in enumerate(whole_rows):
        for row in rows:
            if budget.removed[number] < min(SHARE * budget.sizes[number], MOST_ROWS):
                for text in budget.rarest_first(row):
                    budget.hold(text)
        if not budget.removed[number]:  # its rows come in a few large groups, so take the smallest
            for text in budget.rarest_first(text for row in rows for text in row)[:1]:
                budget.hold(text, lambda size: size / 3)
    # A held text makes validation rows in other sources too, whose other sides must not leak.
    tried = set[str]()
    for _ in range(_MOST_LINKS):
        hits = (_holding(block, held) for source in sources for block in read_source(source))
        others = {text for rows in hits for row in rows for text in row if text.strip()}
        if not (others := others - held - tried):
            break
        budget, tried = _Budget(sources, others, held), tried | others
        for text in budget.rarest_first(others):
            budget.hold(text)
    return held


def _holding(block: Block, texts: set[str]) -> Iterable[Row]:
    """Return the rows that hold any of `texts`."""
    hit = block.select(np.flatnonzero(_is_held(block, texts).any(0)).tolist())
    return zip(*_keys(hit), strict=True)


def _is_held(block: Block, texts: set[str] | frozenset[str]) -> np.ndarray:
    """Return whether each side of each row is among `texts`, [sides, rows]."""
    return np.array([list(map(texts.__contains__, side)) for side in _keys(block)], bool)


def split_block(block: Block, held: HeldOut) -> tuple[Block, Block]:
    """Return the training rows and the validation rows."""
    is_held = _is_held(block, held.texts)
    training = np.flatnonzero(~is_held.any(0)).tolist()
    validation = np.flatnonzero(is_held.any(0) if held.by_any_side else is_held.all(0)).tolist()
    is_whole = len(training) == len(block)
    return block if is_whole else block.select(training), block.select(validation)
