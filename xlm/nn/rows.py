"""Carrying a table's rows over to another vocabulary."""

from collections.abc import Sequence

import torch
from torch import Tensor


def respelt(table: Tensor, spellings: Sequence[Sequence[int]], size: int) -> Tensor:
    """`size` rows, each the mean of the rows that its spelling names.

    Those past the spellings get the mean of all rows. As an output row, that has the mean logit,
    and so takes next to no probability from the trained ones.
    """
    rows = torch.empty(size, *table.shape[1:])
    rows[: len(spellings)] = table[torch.tensor([spelling[0] for spelling in spellings])]
    for index, spelling in enumerate(spellings):
        if len(spelling) > 1:
            rows[index] = table[list(spelling)].mean(0, dtype=rows.dtype)
    if size > len(spellings):
        rows[len(spellings) :] = table.mean(0, dtype=rows.dtype)
    return rows


def resized(table: Tensor, size: int) -> Tensor:
    return table[:size] if size <= len(table) else respelt(table, [*zip(range(len(table)))], size)
