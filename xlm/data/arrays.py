"""Arrays of numbers in the cache: written piece by piece, and read by memory-mapping."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from xlm.data.iterators import Ids, Spans

INT32 = np.dtype("<i4")
# A smaller array is not worth a write, or a memory map, of its own.
BUFFER_BYTES = 1 << 17
# The system counts torch's map as memory that may be written, and may refuse a large one.
_LARGEST_TORCH_MAP = 1 << 28


@dataclass(frozen=True)
class Side:
    """The tokenized text of one column: one language of a parallel corpus, or one field."""

    tokens: Ids  # all rows concatenated, with <eos> after each sentence
    lengths: Ids  # tokens per row, <eos> included; 0 for a blank row
    counts: Ids  # occurrences of each token id
    size: int  # bytes of UTF-8 text, plus one for each <eos>


def spans_of(sides: Sequence[Side]) -> Spans:
    """Return the rows of several sides, one after the other, each with its <eos>."""
    lengths = np.concatenate([side.lengths for side in sides])
    return Spans.tiling([side.tokens for side in sides], lengths)


def id_type(vocab_size: int) -> np.dtype[Any]:
    return np.dtype("<u2" if vocab_size <= 1 << 16 else "<u4")


@contextmanager
def array_writer(folder: Path) -> Iterator[Callable[..., None]]:
    """Yield a function that appends numbers to a named file, for `mapped` to memory-map."""
    # No file stays open, since a corpus may have more sides than a process may open files.
    buffers: dict[str, bytearray] = {}

    def flush(name: str) -> None:
        with (folder / name).open("ab") as file:
            file.write(buffers.pop(name))

    def append(name: str, numbers: ArrayLike, dtype: np.dtype[Any] = INT32) -> None:
        buffer = buffers.setdefault(name, bytearray())
        buffer.extend(np.asarray(numbers, dtype).tobytes())
        if len(buffer) > BUFFER_BYTES:
            flush(name)

    yield append
    for name in list(buffers):
        flush(name)


def mapped(path: Path, dtype: np.dtype[Any] = INT32) -> Ids:
    """Memory-map a file. One that was never written to is an empty array."""
    if not path.exists():
        return np.zeros(0, dtype)
    size = path.stat().st_size
    if size < BUFFER_BYTES:
        return np.fromfile(path, dtype)
    # NumPy's map keeps the file open, and a process may open only a few. torch's does not.
    torch_can_map = size <= _LARGEST_TORCH_MAP and str(path).isascii() and os.name == "posix"
    if not torch_can_map:
        return np.memmap(path, dtype, "r")
    file_bytes = torch.from_file(str(path), shared=False, size=size, dtype=torch.uint8)
    ids: Ids = file_bytes.numpy().view(dtype)
    return ids
