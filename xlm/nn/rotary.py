"""Rotary positions (RoPE), in Llama's layout: dimension i of a head pairs with i + head_dim / 2."""

import functools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from xlm.nn.cpu_ops import Rotate


@functools.lru_cache  # This is no buffer, since casting the model would round a buffer.
def inverse_frequencies(
    head_dim: int,
    base: float,
    scaling: tuple[float, float, float, int] | None,
    device: torch.device,
    dtype: torch.dtype,
) -> Tensor:
    """Return how fast each pair turns, in radians per position: [head_dim / 2]."""
    exponents = torch.arange(0, head_dim, 2, device=device, dtype=dtype) / head_dim
    inv_freq: Tensor = base**-exponents
    if scaling is None:
        return inv_freq
    # Llama 3 slows the pairs that turn few times in its original context, and keeps the fast ones.
    factor, few_turns, many_turns, original_context = scaling
    turns = inv_freq * original_context / math.tau
    unchanged = ((turns - few_turns) / (many_turns - few_turns)).clamp(0, 1)
    return torch.lerp(inv_freq / factor, inv_freq, unchanged)


@dataclass(frozen=True)
class Rotation:
    """The turn of each token's queries and keys. Both fields are [batch, time, 1, head_dim]."""

    cos: Tensor
    signed_sin: Tensor  # negated in the first half

    @classmethod
    def at(cls, positions: Tensor, inv_freq: Tensor) -> "Rotation":
        angles = positions[:, :, None, None] * inv_freq
        cos = angles.cos()
        sin = angles.sin()
        return cls(torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1))

    def apply(self, x: Tensor) -> Tensor:
        """Rotate queries or keys [batch, time, heads, head_dim]."""
        if Rotate.suits(x, self.cos, self.signed_sin):
            rotated: Tensor = Rotate.apply(x, self.cos, self.signed_sin)  # type: ignore[no-untyped-call]
            return rotated
        partners = x.roll(x.size(-1) // 2, -1)
        return torch.addcmul(x * self.cos, partners, self.signed_sin).to(x.dtype)
