"""Batch iterators over memory-mapped ids, and the sampling among tasks and languages.

A batch is a function of the seed and its index, so resuming needs no iterator state.
"""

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


class Stream:
    """Token arrays read as one circular sequence: the first token follows the last."""

    def __init__(self, parts: Sequence[Ids]) -> None:
        self._parts = parts
        self._bounds = np.cumsum([0, *map(len, parts)])

    def __len__(self) -> int:
        return int(self._bounds[-1])

    def head(self, count: int) -> Ids:
        parts = zip(self._parts, (count - self._bounds).clip(0), strict=False)
        return np.concatenate([part[:most] for part, most in parts], dtype=np.int64)

    def read(self, starts: Ids, lengths: Ids, pad_id: int) -> Tensor:
        """Return the given spans as a right-padded tensor [spans, longest length]."""
        steps = np.arange(lengths.max())
        indices = (starts[:, None] + steps) % max(1, len(self))
        rows = np.full(indices.shape, pad_id, np.int64)
        real = steps < lengths[:, None]
        for part, start in zip(self._parts, self._bounds, strict=False):
            inside = real & (indices >= start) & (indices < start + len(part))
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
        flat = np.array([i for sequence in sequences for i in sequence], np.int64)
        return cls.tiling([flat], np.array([len(sequence) for sequence in sequences], np.int64))

    @classmethod
    def tiling(cls, parts: Sequence[Ids], lengths: Ids) -> "Spans":
        """Return consecutive spans of the given lengths over the concatenated `parts`."""
        return cls(Stream(parts), np.cumsum(lengths, dtype=np.int64) - lengths, lengths)

    def cut(self, longest: int) -> "Spans":
        """Split the spans into non-empty pieces of at most `longest` tokens."""
        pieces = -(-self.lengths // longest)
        owner = np.repeat(np.arange(len(self)), pieces)
        offsets = (np.arange(len(owner)) - (np.cumsum(pieces) - pieces)[owner]) * longest
        lengths = np.minimum(self.lengths[owner] - offsets, longest)
        return Spans(self.stream, self.starts[owner] + offsets, lengths)

    def read(self, rows: Ids, pad_id: int) -> Tensor:
        return self.stream.read(self.starts[rows], self.lengths[rows], pad_id)


class Batches(ABC, Generic[B]):
    """A seeded batch iterator. `len` batches make an epoch; each `for` loop runs the next."""

    def __init__(self, seed: int, shuffle: bool) -> None:
        self._seed, self._shuffle = seed, shuffle
        self._planned: int | None = None
        self._loops = 0

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def _plan(self, rng: np.random.Generator) -> None:
        """Shuffle the data for one epoch."""

    @abstractmethod
    def _read(self, step: int) -> B: ...

    def batch(self, index: int) -> B:
        """Return batch number `index`, counted across epochs."""
        epoch, step = divmod(index, len(self))
        if epoch != self._planned:
            self._plan(np.random.default_rng([self._seed, epoch]))
            self._planned = epoch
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
        self._batch_size, self._bptt_len = batch_size, bptt_len
        self._overlap, self._pad_id = overlap, pad_id
        self._windows = -(-len(self._stream) // bptt_len)

    def __len__(self) -> int:
        return -(-self._windows // self._batch_size)

    def _plan(self, rng: np.random.Generator) -> None:
        self._offset = int(rng.integers(len(self._stream))) if self._shuffle else 0
        self._order = rng.permutation(self._windows) if self._shuffle else np.arange(self._windows)

    def _read(self, step: int) -> Tensor:
        starts = self._order[step * self._batch_size :][: self._batch_size] * self._bptt_len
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
        if (batch_size is None) == (batch_tokens is None) or (batch_size or batch_tokens or 0) < 1:
            raise OptionError("give either batch_size or batch_tokens, of at least 1.")
        sizes = [len(side) for side in self._sides]
        if len(set(sizes)) != 1 or not sizes[0]:
            raise DataError(f"the sides must be equally many and not empty, but have {sizes} rows.")
        self._pad_id, self._beside = pad_id, beside
        self._lengths = np.sum([side.lengths for side in self._sides], axis=0) + extra_tokens
        # Shuffling only swaps rows of equal length, so every epoch has the same batch boundaries.
        longest_first = np.sort(self._lengths)[::-1]
        self._cuts = [0]
        while (start := self._cuts[-1]) < sizes[0]:
            rows = batch_size or max(1, (batch_tokens or 0) // max(1, int(longest_first[start])))
            self._cuts.append(start + rows)

    def __len__(self) -> int:
        return len(self._cuts) - 1

    def _plan(self, rng: np.random.Generator) -> None:
        order = rng.permutation if self._shuffle else np.arange
        rows = order(len(self._lengths))
        self._rows = rows[np.argsort(-self._lengths[rows], kind="stable")]
        self._order = order(len(self))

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
        weights = [np.array(group, float) ** alpha for group in sizes]
        quotas = [w / (w.sum() or 1) * sum(group) for w, group in zip(weights, sizes, strict=True)]
        self._bounds = np.cumsum([0, *np.concatenate(quotas)])
        self._epoch = -1

    def __len__(self) -> int:
        return self._length

    def pick(self, epoch: int, step: int) -> tuple[int, int]:
        """Return the source for this update, and the index of its next batch."""
        self._plan(epoch)
        return int(self._sources[step]), int(self._indices[step])

    def served(self, epoch: int, step: int) -> list[int]:
        """Return how many batches each source has served before this update."""
        self._plan(epoch)
        now = np.bincount(self._sources[:step], minlength=len(self._before))
        return [int(count) for count in self._before + now]

    def _draw(self, epoch: int) -> tuple[np.ndarray, np.random.Generator]:
        rng = np.random.default_rng([self._seed, epoch, 1])
        # Stochastic rounding, with one offset for all bounds, meets each quota on average.
        return np.diff(np.floor(self._bounds + rng.uniform(1e-3, 1 - 1e-3))).astype(int), rng

    def _plan(self, epoch: int) -> None:
        if epoch == self._epoch:
            return
        if self._epoch < 0 or epoch < self._epoch:
            self._epoch, self._before = 0, np.zeros(len(self._bounds) - 1, int)
        for earlier in range(self._epoch, epoch):
            self._before += self._draw(earlier)[0]
        self._epoch = epoch
        counts, rng = self._draw(epoch)
        self._sources = rng.permutation(np.repeat(np.arange(len(counts)), counts))
        self._indices = np.empty(self._length, int)
        for source, count in enumerate(counts):
            self._indices[self._sources == source] = self._before[source] + np.arange(count)
