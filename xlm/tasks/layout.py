"""Putting texts and control tokens end to end in the rows of a batch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from xlm.errors import DataError
from xlm.tasks.base import Task
from xlm.tasks.batch import Batch

Piece = Tensor | Sequence[int]  # padded texts [rows, time], or control tokens for every row


def lay_out(
    task: Task, sides: Sequence[Sequence[Piece]], languages: Sequence[str], *, apart: bool = False
) -> Batch:
    """One or two `sides` a row, read both ways. The name and the targets are left unset.

    Sides that are `apart` do not see each other: each is read as it would be alone.
    """
    pad_id, config = task.tokenizer.pad_id, task.transformer.config
    rows = next(len(piece) for piece in sides[0] if isinstance(piece, Tensor))
    padded = [
        torch.cat([torch.as_tensor(piece, dtype=torch.long).expand(rows, -1) for piece in side], 1)
        for side in sides
    ]
    whole = torch.cat(padded, 1)
    ends, lengths = ((ids != pad_id).sum(1, keepdim=True) for ids in (padded[0], whole))
    steps = torch.arange(int(lengths.max())).expand(rows, -1)
    tokens = torch.full(steps.shape, pad_id)
    tokens[steps < lengths] = whole[whole != pad_id]
    if 0 < config.positions < tokens.size(1) - apart * int(ends.min()):
        raise DataError(f"an input of {tokens.size(1):,} tokens is too long for this model.")

    is_second = (steps >= ends) & (len(sides) > 1)
    positions = segments = parts = None
    # Without something to tell the sides apart, equal positions would be confused.
    if apart or task.options.lang_embed:
        positions = steps - ends * is_second
    if task.options.lang_embed:
        segments = torch.where(is_second, task.segment(languages[-1]), task.segment(languages[0]))
    elif config.segments > 1 and not apart:  # BERT's token types
        segments = is_second.long()
    if apart:
        parts = torch.where(steps < lengths, is_second.long(), len(sides))
        lengths = torch.full_like(lengths, tokens.size(1))  # the padding is a part of its own
    return Batch("", tokens, tokens, lengths[:, 0], positions, segments, parts=parts)
