"""Rotary positions: each pair of a query's or key's units turns at a speed of its own."""

import math
from functools import lru_cache

import torch
from torch import Tensor

from xlm.nn.config import TransformerConfig


@lru_cache  # not a buffer, which casting the model would round
def speeds_of(config: TransformerConfig, device: torch.device) -> Tensor:
    """Radians a position, [3, 1, head_dim / 2]: for queries, for keys, and none for values."""
    pairs = torch.arange(0, config.head_dim, 2, device=device)
    speeds = config.rotary_base ** -(pairs / config.head_dim)
    if config.rotary_stretch:
        factor, few, many, length = config.rotary_stretch
        unchanged = ((speeds * length / math.tau - few) / (many - few)).clamp(0, 1)
        speeds = torch.lerp(speeds / factor, speeds, unchanged)
    return torch.stack([speeds, speeds, 0 * speeds])[:, None]


def rotate_pairs(x: Tensor, turns: Tensor) -> Tensor:
    """Interleaved projections [batch, time, 3 * dim] as [batch, time, 3, heads, head_dim]."""
    exact = x.to(torch.promote_types(x.dtype, torch.float32))  # there is no complex bfloat16
    pairs = exact.view(*x.shape[:2], 3, -1, turns.size(-2), 2)
    turned = torch.view_as_real(torch.view_as_complex(pairs) * torch.view_as_complex(turns))
    return turned.flatten(4).to(x.dtype)


def rotate_halves(x: Tensor, turns: Tensor) -> Tensor:
    """Queries or keys [batch, time, heads, head_dim], whose two halves make the pairs."""
    (first, second), (cos, sin) = x.chunk(2, -1), turns[:, :, 0].unbind(-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)
