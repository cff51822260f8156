"""Attention masks, and the choice of the fastest kernel that can apply one.

Flash attention takes no mask: only causality, or spans that each see themselves. A prefix is such
a span, and the tokens after it are causal. So a prefix LM is two calls, and padding is one.
"""

import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

from xlm.nn.ops import send

if TYPE_CHECKING:
    from xlm.nn.transformer import TransformerConfig


@dataclass(frozen=True)
class AttentionMask:
    bias: Tensor | None = None  # [batch, 1, queries, keys], added to the scores
    causal: bool = False
    spans: Tensor | None = None  # their bounds, with the batch's rows end to end
    in_span: Tensor | None = None  # [batch, time, 1, 1]; if set, the other tokens are causal


def attention_mask(
    prefix: Tensor | None,
    parts: Tensor | None,
    select: Tensor | None,
    time: int,
    like: Tensor,
    by_spans: bool,
) -> AttentionMask:
    """For the arguments of `Transformer.forward`, on the device and in the type of `like`."""
    is_mixed = prefix is not None and bool((prefix < time).any())
    if parts is None and not is_mixed:
        return AttentionMask(causal=prefix is None)
    if prefix is None or not by_spans:
        return _masked(prefix, parts, time, like)
    if parts is not None:
        if is_mixed or (parts.diff() < 0).any():
            return _masked(prefix, parts, time, like)
        return AttentionMask(spans=send(_bounds(parts), like.device))
    in_prefix = torch.arange(time, device=prefix.device) < prefix[:, None]
    spans = send(_bounds(in_prefix), like.device)
    if select is not None and not (select.to(prefix.device) & ~in_prefix).any():
        return AttentionMask(spans=spans)  # nothing that is asked for sees the rest
    return AttentionMask(
        causal=True, spans=spans, in_span=send(in_prefix[..., None, None], like.device)
    )


def _masked(prefix: Tensor | None, parts: Tensor | None, time: int, like: Tensor) -> AttentionMask:
    steps = torch.arange(time, device=like.device)
    seen = (steps <= steps[:, None])[None, None]
    if prefix is not None:
        seen = seen | (steps < send(prefix, like.device)[:, None, None, None])
    if parts is not None:
        parts = send(parts, like.device)
        seen = seen & (parts[:, None, :, None] == parts[:, None, None, :])
    # A CPU misreads a float32 mask beside float64 queries.
    return AttentionMask(torch.where(seen, 0.0, -torch.inf).to(like.dtype))


def _bounds(labels: Tensor) -> Tensor:
    """Of the runs of equal `labels` [batch, time]."""
    starts = F.pad(labels[:, 1:] != labels[:, :-1], (1, 0), value=True)
    return F.pad(starts.flatten(), (0, 1), value=True).nonzero()[:, 0].int()


def attend(
    queries: Tensor, keys: Tensor, values: Tensor, mask: AttentionMask, dropout: float
) -> Tensor:
    """All are [batch, heads, time, head_dim], but the result is [batch, time, heads, head_dim]."""
    within = None
    if mask.spans is not None:
        packed = [
            part.transpose(1, 2).flatten(0, 1).contiguous() for part in (queries, keys, values)
        ]
        batch, heads, time, width = queries.shape
        within = _within_spans(packed, mask.spans, time).view(batch, time, heads, width)
        if mask.in_span is None:
            return within
    shares_heads = keys.size(1) != queries.size(1)
    mixed = F.scaled_dot_product_attention(
        queries, keys, values, mask.bias, dropout, mask.causal, enable_gqa=bool(shares_heads)
    ).transpose(1, 2)
    return mixed if within is None or mask.in_span is None else within.where(mask.in_span, mixed)


def _within_spans(packed: list[Tensor], bounds: Tensor, longest: int) -> Tensor:
    """Of queries, keys and values [tokens, heads, head_dim]."""
    from torch.nn.attention.varlen import varlen_attn

    queries, keys, values = packed
    mixed = varlen_attn(queries, keys, values, bounds, bounds, longest, longest)
    assert isinstance(mixed, Tensor)
    return mixed


def can_attend_by_spans(config: "TransformerConfig", device: torch.device, training: bool) -> bool:
    if device.type != "cuda" or not torch.is_autocast_enabled("cuda"):
        return False
    if config.shared_heads or (training and config.attention_dropout):
        return False
    return _kernel_works(device, torch.get_autocast_dtype("cuda"), config.head_dim)


@functools.cache
def _kernel_works(device: torch.device, dtype: torch.dtype, head_dim: int) -> bool:
    """That depends on the card, the build of torch and the width, so it is tried."""
    inputs = torch.arange(3 * 2 * 2 * 5 * head_dim, device=device).sin().view(3, 2, 2, 5, -1)
    queries, keys, values = inputs.to(dtype)
    masks = (
        attention_mask(torch.tensor([3, 5]), None, None, 5, keys, way) for way in (True, False)
    )
    try:
        spanned, masked = (attend(queries, keys, values, mask, 0) for mask in masks)
    except (RuntimeError, TypeError, ImportError):
        return False
    return torch.allclose(spanned, masked, atol=0.05)
