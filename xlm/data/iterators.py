"""Batch iterators over memory-mapped ids, and the sampling among tasks and languages.

A batch is a function of the seed and its index, so resuming needs no iterator state.
"""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from xlm.errors import DataError, OptionError

Ids = NDArray[np.integer[Any]]
B = TypeVar("B", covariant=True)

# Keeps a random offset away from 0 and 1, where rounding errors could add or lose an update.
_ROUNDING_MARGIN = 1e-3


class Stream:
    """Token arrays read as one circular sequence: the first token follows the last."""

    def __init__(self, parts: Sequence[Ids]) -> None:
        self._parts = parts
        self._bounds = np.cumsum([0, *map(len, parts)])  # where each part starts, and the end

    def __len__(self) -> int:
        return int(self._bounds[-1])

    def head(self, count: int) -> Ids:
        """Return the first `count` tokens, or all if there are fewer."""
        pieces = []
        for part, start in zip(self._parts, self._bounds, strict=False):
            pieces.append(part[: max(0, count - start)])
        return np.concatenate(pieces, dtype=np.int64)

    def read(self, starts: Ids, lengths: Ids, pad_id: int) -> Tensor:
        """Return the given spans as a right-padded tensor [spans, longest length]."""
        steps = np.arange(lengths.max())
        indices = (starts[:, None] + steps) % max(1, len(self))
        rows = np.full(indices.shape, pad_id, np.int64)
        is_token = steps < lengths[:, None]
        for part, start in zip(self._parts, self._bounds, strict=False):
            inside = is_token & (indices >= start) & (indices < start + len(part))
            rows[inside] = part[indices[inside] - start]
        return torch.from_numpy(rows)


@dataclass(frozen=True)
class Spans:
    """Variable-length token sequences, stored as start offsets and lengths into a `Stream`."""

    stream: Stream
    starts: Ids
    lengths: Ids

    def __len__(self) -> int:
        return len(self.starts)

    @classmethod
    def of(cls, sequences: Sequence[Sequence[int]]) -> "Spans":
        ids = np.array(list(itertools.chain.from_iterable(sequences)), np.int64)
        lengths = np.array([len(sequence) for sequence in sequences], np.int64)
        return cls.tiling([ids], lengths)

    @classmethod
    def tiling(cls, parts: Sequence[Ids], lengths: Ids) -> "Spans":
        """Return consecutive spans of the given lengths over the concatenated `parts`."""
        starts = np.cumsum(lengths, dtype=np.int64) - lengths
        return cls(Stream(parts), starts, lengths)

    def cut(self, longest: int) -> "Spans":
        """Split the spans into non-empty pieces of at most `longest` tokens."""
        piece_counts = -(-self.lengths // longest)  # [spans], rounded up
        first_pieces = np.cumsum(piece_counts) - piece_counts  # [spans]
        spans = np.repeat(np.arange(len(self)), piece_counts)  # [pieces]: the span of each
        offsets = (np.arange(len(spans)) - first_pieces[spans]) * longest  # within that span
        lengths = np.minimum(self.lengths[spans] - offsets, longest)
        return Spans(self.stream, self.starts[spans] + offsets, lengths)

    def read(self, rows: Ids, pad_id: int) -> Tensor:
        return self.stream.read(self.starts[rows], self.lengths[rows], pad_id)


class Batches(ABC, Generic[B]):
    """A seeded batch iterator. `len` batches make an epoch; each `for` loop runs the next."""

    def __init__(self, seed: int, shuffle: bool) -> None:
        self._seed = seed
        self._shuffle = shuffle
        self._planned_epoch: int | None = None
        self._loops = 0

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def _plan(self, rng: np.random.Generator) -> None:
        """Shuffle the data for one epoch."""

    @abstractmethod
    def _read(self, step: int) -> B: ...

    def _order_of(self, count: int, rng: np.random.Generator) -> Ids:
        return rng.permutation(count) if self._shuffle else np.arange(count)

    def batch(self, index: int) -> B:
        """Return batch number `index`, counted across epochs."""
        epoch, step = divmod(index, len(self))
        if epoch != self._planned_epoch:
            self._plan(np.random.default_rng([self._seed, epoch]))
            self._planned_epoch = epoch
        return self._read(step)

    def __iter__(self) -> Iterator[B]:
        first = self._loops * len(self)
        self._loops += 1
        return map(self.batch, range(first, first + len(self)))


class BPTTIterator(Batches[Tensor]):
    """Windows [batch_size, overlap + bptt_len] over a stream of ids.

    An epoch serves every token once, starting at a new random offset and wrapping round at the
    end. Each window begins with the `overlap` tokens before it, which a causal model needs in
    order to predict the first.
    """

    def __init__(
        self,
        tokens: Sequence[int] | Ids | Tensor | Stream,
        *,
        batch_size: int,
        bptt_len: int,
        overlap: int = 1,
        pad_id: int = 1,
        seed: int = 0,
        shuffle: bool = True,
    ) -> None:
        super().__init__(seed, shuffle)
        self._stream = tokens if isinstance(tokens, Stream) else Stream([np.asarray(tokens)])
        if min(batch_size, bptt_len) < 1:
            raise OptionError("batch_size and bptt_len must be at least 1.")
        if not len(self._stream):
            raise DataError("there are no tokens to make batches of.")
        self._batch_size = batch_size
        self._bptt_len = bptt_len
        self._overlap = overlap
        self._pad_id = pad_id
        self._windows = math.ceil(len(self._stream) / bptt_len)

    def __len__(self) -> int:
        return math.ceil(self._windows / self._batch_size)

    def _plan(self, rng: np.random.Generator) -> None:
        self._offset = int(rng.integers(len(self._stream))) if self._shuffle else 0
        self._order = self._order_of(self._windows, rng)

    def _read(self, step: int) -> Tensor:
        windows = self._order[step * self._batch_size : (step + 1) * self._batch_size]
        starts = windows * self._bptt_len
        # The last window is cut where the first begins.
        lengths = np.minimum(len(self._stream) - starts, self._bptt_len)
        return self._stream.read(
            starts + self._offset - self._overlap, lengths + self._overlap, self._pad_id
        )


class BucketIterator(Batches[tuple[Tensor, ...]]):
    """Length-bucketed batches of aligned sequences, as one padded tensor for each side.

    Rows are sorted by the total length of their sides, since the model sees them concatenated.
    `batch_tokens` bounds a batch's padded size, counting `extra_tokens` special tokens per row.
    `beside` holds further columns, such as labels: they come last and do not count towards it.
    """

    def __init__(
        self,
        *sides: Sequence[Sequence[int]] | Spans,
        batch_size: int | None = None,
        batch_tokens: int | None = None,
        extra_tokens: int | Ids = 0,
        beside: Sequence[Spans] = (),
        pad_id: int = 1,
        seed: int = 0,
        shuffle: bool = True,
    ) -> None:
        super().__init__(seed, shuffle)
        self._sides = [side if isinstance(side, Spans) else Spans.of(side) for side in sides]
        limits = [limit for limit in (batch_size, batch_tokens) if limit is not None]
        if len(limits) != 1 or limits[0] < 1:
            raise OptionError("give either batch_size or batch_tokens, of at least 1.")
        sizes = [len(side) for side in self._sides]
        if len(set(sizes)) != 1 or not sizes[0]:
            raise DataError(f"the sides must be equally many and not empty, but have {sizes} rows.")
        self._pad_id = pad_id
        self._beside = beside
        self._lengths = np.sum([side.lengths for side in self._sides], axis=0) + extra_tokens
        # Shuffling only swaps rows of equal length, so every epoch has the same batch boundaries.
        longest_first = np.sort(self._lengths)[::-1]
        self._cuts = [0]
        while self._cuts[-1] < len(longest_first):
            start = self._cuts[-1]
            if batch_tokens is None:
                rows = limits[0]
            else:
                padded_length = max(1, int(longest_first[start]))
                rows = max(1, batch_tokens // padded_length)
            self._cuts.append(start + rows)

    def __len__(self) -> int:
        return len(self._cuts) - 1

    def _plan(self, rng: np.random.Generator) -> None:
        rows = self._order_of(len(self._lengths), rng)
        self._rows = rows[np.argsort(-self._lengths[rows], kind="stable")]
        self._order = self._order_of(len(self), rng)

    def _read(self, step: int) -> tuple[Tensor, ...]:
        bucket = self._order[step]
        rows = self._rows[self._cuts[bucket] : self._cuts[bucket + 1]]
        return tuple(side.read(rows, self._pad_id) for side in (*self._sides, *self._beside))


class Mixture:
    """Samples a source for each update. An epoch has as many updates as all sources have batches.

    `sizes[task][source]` counts batches. A task keeps its share of the updates, and within it a
    source is drawn in proportion to size^alpha (temperature sampling). Each source cycles alone.
    """

    def __init__(self, sizes: Sequence[Sequence[int]], alpha: float, seed: int) -> None:
        self._seed = seed
        self._length = sum(map(sum, sizes))
        quotas = [0.0]  # each source's updates in an epoch, which need not be a whole number
        for task_sizes in sizes:
            weights = np.array(task_sizes, float) ** alpha
            shares = weights / (weights.sum() or 1)  # a task may have no batches at all
            quotas.extend(shares * sum(task_sizes))
        self._bounds = np.cumsum(quotas)
        self._source_count = len(quotas) - 1
        # The epoch that is planned, and the batches that each source has served before it.
        self._epoch: int | None = None
        self._served_before = np.zeros(self._source_count, int)

    def __len__(self) -> int:
        return self._length

    def pick(self, epoch: int, step: int) -> tuple[int, int]:
        """Return the source for this update, and the index of its next batch."""
        self._plan(epoch)
        return int(self._sources[step]), int(self._indices[step])

    def served(self, epoch: int, step: int) -> list[int]:
        """Return how many batches each source has served before this update."""
        self._plan(epoch)
        served_now = np.bincount(self._sources[:step], minlength=self._source_count)
        return [int(count) for count in self._served_before + served_now]

    def _rng(self, epoch: int) -> np.random.Generator:
        # The 1 keeps these draws apart from those with which `Batches` shuffles.
        return np.random.default_rng([self._seed, epoch, 1])

    def _draw_counts(self, rng: np.random.Generator) -> np.ndarray:
        """Round the quotas at random, with one offset for all, which meets each on average."""
        offset = rng.uniform(_ROUNDING_MARGIN, 1 - _ROUNDING_MARGIN)
        counts: np.ndarray = np.diff(np.floor(self._bounds + offset)).astype(int)
        return counts

    def _plan(self, epoch: int) -> None:
        if epoch == self._epoch:
            return
        if self._epoch is None or epoch < self._epoch:
            self._epoch = 0
            self._served_before = np.zeros(self._source_count, int)
        for earlier_epoch in range(self._epoch, epoch):
            self._served_before += self._draw_counts(self._rng(earlier_epoch))
        self._epoch = epoch

        rng = self._rng(epoch)
        counts = self._draw_counts(rng)
        self._sources = rng.permutation(np.repeat(np.arange(self._source_count), counts))
        self._indices = np.empty(self._length, int)
        for source, count in enumerate(counts):
            self._indices[self._sources == source] = self._served_before[source] + np.arange(count)
