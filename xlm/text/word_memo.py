"""Encoding many lines by looking their words up, which is far quicker than splitting each again."""

from collections.abc import Callable, Sequence
from itertools import chain
from struct import pack

import numpy as np
from numpy.typing import NDArray

Packed = tuple[NDArray[np.int32], NDArray[np.int64]]  # rows of ids end to end, and their lengths

_REMEMBERED_CHARACTERS = 1_000_000
_LINE_END = -1


def packed(rows: Sequence[Sequence[int]]) -> Packed:
    return np.fromiter(chain.from_iterable(rows), np.int32), np.fromiter(map(len, rows), np.int64)


class WordMemo:
    """For an `encode` that treats each word between spaces alone.

    `space_id` stands for a space that no word follows, and no text may hold the `separator`.
    """

    def __init__(
        self, encode: Callable[[list[str]], list[list[int]]], space_id: int, separator: str
    ) -> None:
        self._encode, self._joint = encode, f" {separator} "
        self._fixed = {"": pack("i", space_id), separator: pack("i", _LINE_END)}
        self._known, self._characters = dict(self._fixed), 0

    def encode(self, texts: Sequence[str]) -> Packed:
        if self._characters > _REMEMBERED_CHARACTERS:
            self._known, self._characters = dict(self._fixed), 0
        # All lines as one, so that no step in Python is taken for a line or a known word.
        words = self._joint.join([*filter(None, texts), ""]).split(" ")[:-1]
        new = list(set(words).difference(self._known))
        for word, pieces in zip(new, self._encode(new), strict=True):
            self._known[word] = pack(f"{len(pieces)}i", *pieces)
        self._characters += sum(map(len, new))
        ids = np.frombuffer(b"".join(map(self._known.__getitem__, words)), np.int32)
        ends, lengths = ids == _LINE_END, np.zeros(len(texts), np.int64)
        lengths[np.fromiter(map(bool, texts), bool)] = np.diff(ends.nonzero()[0], prepend=-1) - 1
        return ids[~ends], lengths
