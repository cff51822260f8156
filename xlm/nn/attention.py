"""Attention masks, and the choice of the fastest kernel that can apply one.

Flash attention takes no mask: it is causal, or bidirectional within variable-length spans. A prefix
is such a span and the tokens after it are causal, so a prefix LM takes two calls and padding one.
"""

import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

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
    spans: Tensor | None = None  # cumulative span lengths (cu_seqlens) over the flattened batch
    in_span: Tensor | None = None  # [batch, time, 1, 1]; if set, the other tokens are causal


def attention_mask(
    prefix: Tensor | None,
    parts: Tensor | None,
    select: Tensor | None,
    time: int,
    like: Tensor,
    by_spans: bool,
) -> AttentionMask:
    """Build the mask for `Transformer.forward`'s arguments, with the device and dtype of `like`."""
    is_mixed = prefix is not None and bool((prefix < time).any())
    if parts is None and not is_mixed:
        return AttentionMask(causal=prefix is None)
    if prefix is None or not by_spans:
        return dense_mask(prefix, parts, time, like)
    if parts is not None:
        if is_mixed or (parts.diff() < 0).any():
            return dense_mask(prefix, parts, time, like)
        return AttentionMask(spans=send(_bounds(parts), like.device))
    in_prefix = torch.arange(time, device=prefix.device) < prefix[:, None]
    spans = send(_bounds(in_prefix), like.device)
    if select is not None and not (select.to(prefix.device) & ~in_prefix).any():
        return AttentionMask(spans=spans)  # no selected token is outside the prefix
    return AttentionMask(
        causal=True, spans=spans, in_span=send(in_prefix[..., None, None], like.device)
    )


def dense_mask(
    prefix: Tensor | None, parts: Tensor | None, time: int, like: Tensor, reach: int | None = None
) -> AttentionMask:
    """Spell the mask out. With `reach`, a token attends no further than that, either way."""
    steps = torch.arange(time, device=like.device)
    allowed = (steps <= steps[:, None])[None, None]
    if prefix is not None:
        allowed = allowed | (steps < send(prefix, like.device)[:, None, None, None])
    if parts is not None:
        parts = send(parts, like.device)
        allowed = allowed & (parts[:, None, :, None] == parts[:, None, None, :])
    if reach is not None:
        allowed = allowed & ((steps - steps[:, None]).abs() <= reach)
    # A CPU misreads a float32 mask beside float64 queries.
    return AttentionMask(torch.where(allowed, 0.0, -torch.inf).to(like.dtype))


def _bounds(labels: Tensor) -> Tensor:
    """Return the flattened boundaries of the runs of equal `labels` [batch, time]."""
    starts = F.pad(labels[:, 1:] != labels[:, :-1], (1, 0), value=True)
    return F.pad(starts.flatten(), (0, 1), value=True).nonzero()[:, 0].int()


def attend(
    queries: Tensor, keys: Tensor, values: Tensor, mask: AttentionMask, dropout: float
) -> Tensor:
    """Attend over inputs [batch, heads, time, head_dim]. Return [batch, time, heads, head_dim]."""
    within = None
    if mask.spans is not None:
        packed = [
            part.transpose(1, 2).flatten(0, 1).contiguous() for part in (queries, keys, values)
        ]
        batch, heads, time, width = queries.shape
        within = _within_spans(packed, mask.spans, time).view(batch, time, heads, width)
        if mask.in_span is None:
            return within
    groups = queries.size(1) // keys.size(1)
    if groups > 1 and not _has_grouped_kernel(queries, mask):
        keys, values = (part.repeat_interleave(groups, 1) for part in (keys, values))
    if queries.is_mps:  # its kernel misreads transposed inputs (pytorch#181133)
        queries, keys, values = queries.contiguous(), keys.contiguous(), values.contiguous()
    is_gqa = keys.size(1) != queries.size(1)
    out = F.scaled_dot_product_attention(
        queries, keys, values, mask.bias, dropout, mask.causal, enable_gqa=bool(is_gqa)
    ).transpose(1, 2)
    return out if within is None or mask.in_span is None else within.where(mask.in_span, out)


def _has_grouped_kernel(queries: Tensor, mask: AttentionMask) -> bool:
    """On a GPU only flash attention shares keys between heads; else memory would be quadratic."""
    if not queries.is_cuda:
        return True
    is_low = queries.element_size() == 2 or torch.is_autocast_enabled("cuda")
    return is_low and mask.bias is None and torch.cuda.get_device_capability(queries.device)[0] > 7


def _within_spans(packed: list[Tensor], bounds: Tensor, longest: int) -> Tensor:
    """Run variable-length attention on packed queries, keys, values [tokens, heads, head_dim]."""
    from torch.nn.attention.varlen import varlen_attn

    queries, keys, values = packed
    # Naming the splits keeps to flash attention. cuDNN would build a plan for each shape.
    flash: Any = {"num_splits": 1} if "num_splits" in (varlen_attn.__kwdefaults__ or ()) else {}
    out = varlen_attn(queries, keys, values, bounds, bounds, longest, longest, **flash)
    assert isinstance(out, Tensor)
    return out


def can_attend_by_spans(config: "TransformerConfig", device: torch.device, training: bool) -> bool:
    if device.type != "cuda" or not torch.is_autocast_enabled("cuda"):
        return False
    if config.shared_heads or (training and config.attention_dropout):
        return False
    return _kernel_works(device, torch.get_autocast_dtype("cuda"), config.head_dim)


@functools.cache
def _kernel_works(device: torch.device, dtype: torch.dtype, head_dim: int) -> bool:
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
