"""Batches of ids. Each is a function of the seed and its index, so resuming needs no state."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Generic, TypeVar

import numpy as np
from torch import Tensor

from xlm.data.spans import Ids, Spans, Stream
from xlm.errors import DataError, OptionError

B = TypeVar("B", covariant=True)


class Batches(ABC, Generic[B]):
    """`len` batches make one pass over the data. Each `for` loop makes the next pass."""

    def __init__(self, seed: int, shuffle: bool) -> None:
        self._seed, self._shuffle = seed, shuffle
        self._planned: int | None = None
        self._loops = 0

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def _plan(self, rng: np.random.Generator) -> None:
        """Decide the order of one pass."""

    @abstractmethod
    def _read(self, step: int) -> B: ...

    def batch(self, index: int) -> B:
        """Batch number `index`, counted over all passes."""
        passes, step = divmod(index, len(self))
        if passes != self._planned:
            self._plan(np.random.default_rng([self._seed, passes]))
            self._planned = passes
        return self._read(step)

    def __iter__(self) -> Iterator[B]:
        first = self._loops * len(self)
        self._loops += 1
        return map(self.batch, range(first, first + len(self)))


class BPTTIterator(Batches[Tensor]):
    """Windows [batch_size, overlap + bptt_len] over a stream of ids.

    A pass serves every token once, cutting the stream at a new offset and wrapping round at its
    end. Each window is led by the `overlap` tokens before it, which a causal model needs in order
    to predict the first.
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
    """Batches of aligned sequences, as one padded tensor for each side.

    Rows are sorted by the length of their sides together, since that is how the model sees them.
    `batch_tokens` bounds a batch's padded size, with `extra_tokens` a row for what a task adds.
    What goes `beside` the sides comes after them in a batch, and does not count towards its size.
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
        # Shuffling only swaps rows of equal length, so every pass is cut at the same places.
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
