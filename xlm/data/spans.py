"""Sequences of ids that stay on disk until a batch asks for them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Ids = NDArray[np.integer[Any]]


def mapped(path: Path, dtype: np.dtype[Any]) -> Ids:
    return np.memmap(path, dtype, "r") if path.stat().st_size else np.zeros(0, dtype)


class Stream:
    """Arrays of ids seen as one ring: the first token follows the last."""

    def __init__(self, parts: Sequence[Ids]) -> None:
        self._parts = parts
        self._bounds = np.cumsum([0, *map(len, parts)])

    def __len__(self) -> int:
        return int(self._bounds[-1])

    def read(self, starts: Ids, lengths: Ids, pad_id: int) -> Tensor:
        """The given spans as right-padded rows."""
        steps = np.arange(lengths.max())
        places = (starts[:, None] + steps) % max(1, len(self))
        rows = np.full(places.shape, pad_id, np.int64)
        real = steps < lengths[:, None]
        for part, start in zip(self._parts, self._bounds, strict=False):
            inside = real & (places >= start) & (places < start + len(part))
            rows[inside] = part[places[inside] - start]
        return torch.from_numpy(rows)


@dataclass(frozen=True)
class Spans:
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
        """Spans that lie end to end."""
        return cls(Stream(parts), np.cumsum(lengths, dtype=np.int64) - lengths, lengths)

    def cut(self, longest: int) -> "Spans":
        """The same tokens in spans of at most `longest`, none of them empty."""
        pieces = -(-self.lengths // longest)
        owner = np.repeat(np.arange(len(self)), pieces)
        offsets = (np.arange(len(owner)) - (np.cumsum(pieces) - pieces)[owner]) * longest
        lengths = np.minimum(self.lengths[owner] - offsets, longest)
        return Spans(self.stream, self.starts[owner] + offsets, lengths)

    def read(self, rows: Ids, pad_id: int) -> Tensor:
        return self.stream.read(self.starts[rows], self.lengths[rows], pad_id)
