"""Attention masks, and the choice of the fastest kernel that can apply one."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

from xlm.nn.ops import to_device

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
    if parts is None and (prefix is None or not (prefix < time).any()):
        return AttentionMask(causal=prefix is None)
    if prefix is None or not by_spans:
        return dense_mask(prefix, parts, time, like)
    from xlm.nn.spans import span_mask

    return span_mask(prefix, parts, select, time, like)


def dense_mask(
    prefix: Tensor | None, parts: Tensor | None, time: int, like: Tensor, reach: int | None = None
) -> AttentionMask:
    """Spell the mask out. With `reach`, a token attends no further than that, either way."""
    steps = torch.arange(time, device=like.device)
    allowed = (steps <= steps[:, None])[None, None]
    if prefix is not None:
        allowed = allowed | (steps < to_device(prefix, like.device)[:, None, None, None])
    if parts is not None:
        parts = to_device(parts, like.device)
        allowed = allowed & (parts[:, None, :, None] == parts[:, None, None, :])
    if reach is not None:
        allowed = allowed & ((steps - steps[:, None]).abs() <= reach)
    # A CPU misreads a float32 mask beside float64 queries.
    return AttentionMask(torch.where(allowed, 0.0, -torch.inf).to(like.dtype))


def attend(
    queries: Tensor, keys: Tensor, values: Tensor, mask: AttentionMask, dropout: float
) -> Tensor:
    """Attend over inputs [batch, heads, time, head_dim]. Return [batch, time, heads, head_dim]."""
    within = None
    if mask.spans is not None:
        from xlm.nn.spans import within_spans

        packed = [
            part.transpose(1, 2).flatten(0, 1).contiguous() for part in (queries, keys, values)
        ]
        batch, heads, time, width = queries.shape
        within = within_spans(packed, mask.spans, time).view(batch, time, heads, width)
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


def can_attend_by_spans(config: "TransformerConfig", device: torch.device, training: bool) -> bool:
    if device.type != "cuda" or not torch.is_autocast_enabled("cuda"):
        return False
    if config.kv_heads or (training and config.attention_dropout):
        return False
    from xlm.nn.spans import kernel_works

    return kernel_works(device, torch.get_autocast_dtype("cuda"), config.head_dim)
