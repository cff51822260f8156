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
from collections.abc import Callable, Iterable, Sequence, Set
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from xlm.data.blocks import Block
from xlm.data.formats import Source
from xlm.data.reader import read_source

# Each source's validation split: little to lose, and more rows would only slow validation down.
SHARE = 0.02
MOST_ROWS = 1000
# What it may remove, with the repeats of its sentences. The spare rows are for tiny sources.
MOST_SHARE = 0.03
SPARE_ROWS = 5
# How many sources a sentence is followed through. Each step takes two passes over the data.
_MOST_LINKS = 3

Row = tuple[str, ...]


class _Group(NamedTuple):
    """Stands for the rows of one source that hold just these of the candidate texts."""

    source: int
    texts: frozenset[str]


@dataclass(frozen=True)
class HeldOut:
    texts: frozenset[str] = frozenset()
    # Whether one held side makes a validation row. If not, such a row is in neither split.
    by_any_side: bool = False
    # The texts that --valid shares with the training data. Their rows are in neither split.
    overlap: frozenset[str] = frozenset()

    @cached_property
    def digest(self) -> str:
        described = json.dumps([sorted(self.texts), self.by_any_side, sorted(self.overlap)])
        return hashlib.sha256(described.encode()).hexdigest()


def split_block(block: Block, held: HeldOut) -> tuple[Block, Block]:
    """Return the training rows and the validation rows."""
    block = without_overlap(block, held)
    is_held = _is_among(block, held.texts)  # [sides, rows]
    is_training = ~is_held.any(0)
    is_validation = is_held.any(0) if held.by_any_side else is_held.all(0)
    training = block if is_training.all() else _where(block, is_training)
    return training, _where(block, is_validation)


def without_overlap(block: Block, held: HeldOut) -> Block:
    if not held.overlap:
        return block
    rows = zip(*identifying_texts(block), strict=True)
    return _where(block, list(map(held.overlap.isdisjoint, rows)))


def identifying_texts(block: Block) -> Sequence[Sequence[str]]:
    """Return the rows' keys and, of several sides, each row as a whole: [text][row]."""
    if len(block.sides) == 1:
        return _keys(block)
    # A row may be rare though its key, or each of its sides, is common.
    return [*_keys(block), list(map("\t".join, zip(*block.sides, strict=True)))]


def choose_held_out(sources: Sequence[Source]) -> tuple[list[str], bool]:
    """Return the fields of a `HeldOut`: every side of each source's rows with the lowest hashes."""
    texts: set[str] = set()
    for source in sources:
        lowest_rows, row_count = _lowest_rows(source, by_whole_row=False)
        wanted = min(math.ceil(SHARE * row_count), len(lowest_rows) - 1)  # leave one to train on
        for row in lowest_rows[:wanted]:
            texts.update(row)

    rows_by_group, source_sizes = _count_groups(sources, texts)
    removed = _rows_by_source(rows_by_group, rows_by_group)
    is_affordable = all(removed[source] <= _allowance(n) for source, n in source_sizes.items())
    if texts and is_affordable:
        return sorted(texts), False
    # Some side repeats so often, as `yes` or a speaker's name does, that it must stay in training.
    return sorted(_choose_within_allowance(sources)), True


def _allowance(source_size: int) -> float:
    """Return how many of a source's rows may leave training."""
    return min(MOST_SHARE * source_size + SPARE_ROWS, source_size / 2)


def _last_allowance(source_size: int) -> float:
    """Return how many may leave if there would otherwise be no validation rows at all."""
    return source_size / 3


def _keys(block: Block) -> Sequence[Sequence[str]]:
    """Return the texts by which rows are held out, [side][row]."""
    return [block.keys] if block.keys else block.sides


def _key_rows(block: Block) -> Iterable[Row]:
    return zip(*_keys(block), strict=True)


def _is_among(block: Block, texts: Set[str]) -> np.ndarray:
    """Return whether each side of each row is among `texts`, [sides, rows]."""
    return np.array([list(map(texts.__contains__, side)) for side in _keys(block)], bool)


def _where(block: Block, is_wanted: ArrayLike) -> Block:
    return block.select(np.flatnonzero(is_wanted).tolist())


def _rows_holding(block: Block, texts: Set[str]) -> Iterable[Row]:
    return _key_rows(_where(block, _is_among(block, texts).any(0)))


def _filled_texts(rows: Iterable[Row]) -> set[str]:
    texts: set[str] = set()
    for row in rows:
        texts.update(filter(str.strip, row))
    return texts


def _lowest_rows(source: Source, by_whole_row: bool) -> tuple[list[Row], int]:
    """Return the distinct rows with the lowest hashes, and the number of all rows.

    The hash is of the first side, and no side may be blank. `by_whole_row` hashes all sides, and
    needs only one that is not blank.
    """
    is_usable = any if by_whole_row else all
    lowest: list[tuple[int, Row]] = []
    row_count = 0
    cutoff = math.inf
    for block in read_source(source):
        row_count += source.format.count_rows(block)
        texts = map("\t".join, _key_rows(block)) if by_whole_row else _keys(block)[0]
        hashes = np.fromiter(map(zlib.crc32, map(str.encode, texts)), np.int64)
        # After the first blocks, only a few rows pass the cutoff and reach the Python loop.
        is_low = hashes <= cutoff
        low_rows = _key_rows(_where(block, is_low))
        candidates = set(lowest)
        for row_hash, row in zip(hashes[is_low].tolist(), low_rows, strict=True):
            if is_usable(map(str.strip, row)):
                candidates.add((row_hash, row))
        if len(candidates) > len(lowest):
            lowest = sorted(candidates)[: MOST_ROWS + 1]
        if len(lowest) > MOST_ROWS:
            cutoff, _ = lowest[-1]
    return [row for _, row in lowest], row_count


def _count_groups(
    sources: Sequence[Source], texts: set[str]
) -> tuple[Counter[_Group], Counter[int]]:
    """Count the rows that hold any of `texts`, by group, and all rows of each source."""
    rows_by_group: Counter[_Group] = Counter()
    source_sizes: Counter[int] = Counter()
    for index, source in enumerate(sources):
        for block in read_source(source):
            source_sizes[index] += len(block)
            for row in _rows_holding(block, texts):
                rows_by_group[_Group(index, frozenset(texts.intersection(row)))] += 1
    return rows_by_group, source_sizes


def _rows_by_source(rows_by_group: Counter[_Group], groups: Iterable[_Group]) -> Counter[int]:
    rows: Counter[int] = Counter()
    for group in groups:
        rows[group.source] += rows_by_group[group]
    return rows


class _Budget:
    """Adds candidate texts to `held` for as long as the rows that they remove are affordable."""

    def __init__(self, sources: Sequence[Source], candidates: set[str], held: set[str]) -> None:
        self._held = held
        texts = candidates | held
        self._rows_by_group, self.source_sizes = _count_groups(sources, texts)
        self._groups_of: dict[str, set[_Group]] = {text: set() for text in texts}
        self._removed_groups: set[_Group] = set()
        for group in self._rows_by_group:
            for text in group.texts:
                self._groups_of[text].add(group)
            if group.texts & held:
                self._removed_groups.add(group)
        self.removed = _rows_by_source(self._rows_by_group, self._removed_groups)
        # The rows of each source that hold a text, whether they are removed already or not.
        self._rows_with: dict[str, Counter[int]] = {}
        for text, groups in self._groups_of.items():
            self._rows_with[text] = _rows_by_source(self._rows_by_group, groups)

    def rarest_first(self, texts: Iterable[str]) -> list[str]:
        return sorted(texts, key=lambda text: (self._rows_with[text].total(), text))

    def hold(self, text: str, allowance: Callable[[int], float] = _allowance) -> None:
        """Hold a text out, unless that removes more rows of any source than it allows."""
        # A very common text is turned down at once, without a look at its many groups.
        for source, rows in self._rows_with[text].items():
            if rows > allowance(self.source_sizes[source]):
                return
        new_groups = self._groups_of[text] - self._removed_groups
        new_rows = _rows_by_source(self._rows_by_group, new_groups)
        for source, rows in new_rows.items():
            if self.removed[source] + rows > allowance(self.source_sizes[source]):
                return
        self._held.add(text)
        self._removed_groups.update(new_groups)
        self.removed.update(new_rows)


def _choose_within_allowance(sources: Sequence[Source]) -> set[str]:
    """Hold out row after row while each source's allowance lasts, less any too common side."""
    rows_by_source = []
    candidates: set[str] = set()
    for source in sources:
        lowest_rows, _ = _lowest_rows(source, by_whole_row=True)
        rows_by_source.append(lowest_rows)
        candidates |= _filled_texts(lowest_rows)

    held: set[str] = set()
    budget = _Budget(sources, candidates, held)
    for index, rows in enumerate(rows_by_source):
        wanted = min(SHARE * budget.source_sizes[index], MOST_ROWS)
        for row in rows:
            if budget.removed[index] >= wanted:
                break
            for text in budget.rarest_first(_filled_texts([row])):
                budget.hold(text)
        # If all its rows come in a few large groups, take the smallest.
        if rows and not budget.removed[index]:
            rarest = budget.rarest_first(_filled_texts(rows))[0]
            budget.hold(rarest, _last_allowance)
    _hold_linked_texts(sources, held)
    return held


def _hold_linked_texts(sources: Sequence[Source], held: set[str]) -> None:
    """A held text makes validation rows in other sources too, whose other sides must not leak."""
    tried: set[str] = set()
    for _ in range(_MOST_LINKS):
        linked: set[str] = set()
        for source in sources:
            for block in read_source(source):
                linked |= _filled_texts(_rows_holding(block, held))
        linked -= held | tried
        if not linked:
            return
        tried |= linked
        budget = _Budget(sources, linked, held)
        for text in budget.rarest_first(linked):
            budget.hold(text)
