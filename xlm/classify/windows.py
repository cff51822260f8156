"""Dividing a text, or a pair of texts, that is longer than a classifier reads at once."""

import math
from collections.abc import Sequence

from torch import Tensor

Texts = Sequence[Tensor]  # the ids of one text, or of the two of a pair, without padding

# Neighbours share an eighth of a window, so that a phrase at the border is whole in one of them.
_OVERLAP_SHARE = 1 / 8


def windows_of(texts: Texts, room: int) -> list[Texts]:
    """Return windows of at most `room` tokens that cover the texts. Texts that fit are one."""
    if len(texts) == 1:
        return [[piece] for piece in _pieces(texts[0], room)]

    # A short text, such as a question, stands whole beside each piece of the long one.
    first, second = texts
    first_room = min(len(first), max(room // 2, room - len(second)))
    first_pieces = _pieces(first, first_room)
    second_pieces = _pieces(second, room - first_room)
    # Two long texts are read side by side. Every piece with every other would take quadratic time.
    count = max(len(first_pieces), len(second_pieces))
    windows: list[Texts] = []
    for index in range(count):
        first_piece = first_pieces[index * len(first_pieces) // count]
        second_piece = second_pieces[index * len(second_pieces) // count]
        windows.append([first_piece, second_piece])
    return windows


def _pieces(ids: Tensor, room: int) -> list[Tensor]:
    """Return the fewest overlapping pieces, about equally long so that all can count alike."""
    if len(ids) <= room:
        return [ids]
    overlap = int(room * _OVERLAP_SHARE)
    length = len(ids) - overlap  # which the pieces share out, before each gets its overlap
    count = math.ceil(length / (room - overlap))
    pieces = []
    for index in range(count):
        start = index * length // count
        end = (index + 1) * length // count
        pieces.append(ids[start : end + overlap])
    return pieces
