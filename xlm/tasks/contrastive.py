"""--contrastive-weight: pulling a sentence's embedding towards its translation's.

Each sentence must pick out its translation among those of its batch, by the InfoNCE loss.
"""

import dataclasses
import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from xlm.nn.loss import Loss
from xlm.nn.ops import mean_where, to_device
from xlm.tasks.batch import NO_TARGET, Batch
from xlm.tasks.layout import TokenLayout

CONTRASTED_SHARE = 0.2  # of updates, since the sentences must be read once more, each alone
_TEMPERATURE = 0.05  # It spreads the cosines over a range in which a softmax can be sure.
_GROUP_ROWS = 64  # the most pairs contrasted together; one process holds all their states


def contrastive_batches(
    layout: TokenLayout,
    sides: Sequence[Tensor],
    languages: Sequence[str],
    rng: torch.Generator | None,
) -> list[Batch]:
    """Return contrastive batches for some updates. A pair shares a row, to minimize padding."""
    first, second = sides
    is_contrasted = torch.rand((), generator=rng) < CONTRASTED_SHARE
    if not is_contrasted or len(first) < 2:  # A lone pair has no wrong translation to reject.
        return []

    before, after = layout.around_sentence()
    groups = math.ceil(len(first) / _GROUP_ROWS)
    batches = []
    for firsts, seconds in zip(
        first.tensor_split(groups), second.tensor_split(groups), strict=True
    ):
        pieces = [(before, firsts, after), (before, seconds, after)]
        rows = layout.pack(pieces, languages, apart=True)
        batch = dataclasses.replace(
            rows,
            name=f"contrastive/{'-'.join(languages)}",
            targets=torch.full_like(rows.tokens, NO_TARGET),
            divisible=False,
        )
        batches.append(batch)
    return batches


def contrastive_loss(states: Tensor, parts: Tensor, weight: float) -> Loss:
    """Return the loss for `states` [rows, time, dim]. `parts` says which side a token is on."""
    states = states.float()
    parts = to_device(parts, states.device)
    first = F.normalize(mean_where(states, parts == 0), dim=1)  # [rows, dim]
    second = F.normalize(mean_where(states, parts == 1), dim=1)
    # Not a matmul: the temperature would magnify its reduced-precision rounding on a GPU.
    logits = (first[:, None] * second).sum(-1) / _TEMPERATURE  # [rows, rows]
    # Each first side picks among the second sides, and each second side among the first.
    partners = torch.arange(len(logits), device=logits.device).repeat(2)
    total = F.cross_entropy(torch.cat([logits, logits.T]), partners, reduction="sum")
    return Loss(weight * total, len(partners), reported=total)
