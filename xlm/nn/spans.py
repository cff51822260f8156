"""Flash attention within variable-length spans, which only a CUDA GPU has.

Flash attention takes no mask: it is causal, or bidirectional within spans. A prefix is such a span
and the tokens after it are causal, so a prefix LM takes two calls and padding one.
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from xlm.nn.attention import AttentionMask, attend, attention_mask, dense_mask
from xlm.nn.ops import to_device


def span_mask(
    prefix: Tensor, parts: Tensor | None, select: Tensor | None, time: int, like: Tensor
) -> AttentionMask:
    device = like.device
    if parts is not None:
        if (prefix < time).any() or (parts.diff() < 0).any():
            return dense_mask(prefix, parts, time, like)
        return AttentionMask(spans=to_device(_bounds(parts), device))
    in_prefix = torch.arange(time, device=prefix.device) < prefix[:, None]
    spans = to_device(_bounds(in_prefix), device)
    if select is not None and not (select.to(prefix.device) & ~in_prefix).any():
        return AttentionMask(spans=spans)  # no selected token is outside the prefix
    return AttentionMask(
        causal=True, spans=spans, in_span=to_device(in_prefix[..., None, None], device)
    )


def _bounds(labels: Tensor) -> Tensor:
    """Return the flattened boundaries of the runs of equal `labels` [batch, time]."""
    starts = F.pad(labels[:, 1:] != labels[:, :-1], (1, 0), value=True)
    return F.pad(starts.flatten(), (0, 1), value=True).nonzero()[:, 0].int()


def within_spans(packed: list[Tensor], bounds: Tensor, longest: int) -> Tensor:
    """Run variable-length attention on packed queries, keys, values [tokens, heads, head_dim]."""
    from torch.nn.attention.varlen import varlen_attn

    queries, keys, values = packed
    # Naming the splits keeps to flash attention. cuDNN would build a plan for each shape.
    flash: Any = {"num_splits": 1} if "num_splits" in (varlen_attn.__kwdefaults__ or ()) else {}
    out = varlen_attn(queries, keys, values, bounds, bounds, longest, longest, **flash)
    assert isinstance(out, Tensor)
    return out


@functools.cache
def kernel_works(device: torch.device, dtype: torch.dtype, head_dim: int) -> bool:
    """Test the variable-length kernel: support depends on the GPU, torch build and head size."""
    time = 130  # torch may choose another kernel above 128 tokens
    inputs = torch.arange(12 * time * head_dim, device=device).sin().view(3, 2, 2, time, -1)
    queries, keys, values = inputs.to(dtype)
    masks = (
        attention_mask(torch.tensor([3, time]), None, None, time, keys, way)
        for way in (True, False)
    )
    try:
        spanned, masked = (attend(queries, keys, values, mask, 0) for mask in masks)
    except (RuntimeError, TypeError, ImportError):
        return False
    return torch.allclose(spanned, masked, atol=0.05)
