"""A term that draws a sentence's vector to its translation's, and from the others of its batch."""

import dataclasses
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from xlm.nn.device import send
from xlm.nn.layers import mean_where
from xlm.nn.loss import Loss
from xlm.tasks.base import Task
from xlm.tasks.batch import NO_TARGET, Batch
from xlm.tasks.layout import lay_out

CONTRASTED_SHARE = 0.2  # of updates, since the sentences must be read once more, each alone
_TEMPERATURE = 0.05
_MOST_ROWS = 64  # compared with each other; a micro-batch cannot split them


def contrastive_batches(
    task: Task, sides: Sequence[Tensor], languages: Sequence[str], rng: torch.Generator | None
) -> list[Batch]:
    """Mostly none. A pair shares a row, which then needs as little padding as for translating."""
    if torch.rand((), generator=rng) >= CONTRASTED_SHARE or len(sides[0]) < 2:
        return []
    (before, after), groups = task.around_sentence(), -(-len(sides[0]) // _MOST_ROWS)
    batches = []
    for group in zip(*(side.tensor_split(groups) for side in sides), strict=True):
        batch = lay_out(task, [[before, side, after] for side in group], languages, apart=True)
        name, targets = (
            f"contrastive/{'-'.join(languages)}",
            torch.full_like(batch.tokens, NO_TARGET),
        )
        batches.append(dataclasses.replace(batch, name=name, targets=targets, divisible=False))
    return batches


def contrastive_loss(task: Task, batch: Batch, weight: float) -> Loss:
    """Each sentence is one target: to pick its translation by the cosine of mean states."""
    assert batch.parts is not None
    states = task.hidden(batch).float()
    parts = send(batch.parts, states.device)
    first, second = (F.normalize(mean_where(states, parts == side), dim=1) for side in (0, 1))
    # Not a matrix product, whose rounding on a GPU the temperature would magnify.
    scores = (first[:, None] * second).sum(-1) / _TEMPERATURE
    own = torch.arange(len(scores), device=scores.device).repeat(2)
    total = F.cross_entropy(torch.cat([scores, scores.T]), own, reduction="sum")
    return Loss(weight * total, len(own), total)
