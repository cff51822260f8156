"""Attention masks, and the choice of the fastest kernel that can apply one.

Flash attention takes no mask: it is causal, or on a CUDA GPU bidirectional within spans of any
length. A prefix is such a span and the tokens after it are causal, so there a prefix LM takes two
calls, and padding one. Everywhere else, and in short rows, the mask is spelled out.
"""

import functools
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from xlm.nn import cpu_ops
from xlm.nn.matmul import rounds_products
from xlm.nn.ops import to_device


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
    if parts is None:
        if prefix is None:
            return AttentionMask(causal=True)
        if (prefix >= time).all():
            return AttentionMask()  # Every token attends to every other.
    if by_spans and prefix is not None:
        return _span_mask(prefix, parts, select, time, like)
    return dense_mask(prefix, parts, time, like)


def dense_mask(
    prefix: Tensor | None, parts: Tensor | None, time: int, like: Tensor, reach: int | None = None
) -> AttentionMask:
    """Spell the mask out. With `reach`, a token attends no further than that, either way."""
    keys = torch.arange(time, device=like.device)
    queries = keys[:, None]
    allowed = (keys <= queries)[None, None]  # [1, 1, queries, keys]
    if prefix is not None:
        allowed = allowed | (keys < to_device(prefix, like.device)[:, None, None, None])
    if parts is not None:
        parts = to_device(parts, like.device)
        allowed = allowed & (parts[:, None, :, None] == parts[:, None, None, :])
    if reach is not None:
        allowed = allowed & ((keys - queries).abs() <= reach)
    # A CPU misreads a float32 mask beside float64 queries.
    return AttentionMask(torch.where(allowed, 0.0, -torch.inf).to(like.dtype))


def _span_mask(
    prefix: Tensor, parts: Tensor | None, select: Tensor | None, time: int, like: Tensor
) -> AttentionMask:
    if parts is not None:
        # A part is a span only if it is bidirectional and in one piece.
        if (prefix < time).any() or (parts.diff() < 0).any():
            return dense_mask(prefix, parts, time, like)
        return AttentionMask(spans=to_device(_span_bounds(parts), like.device))

    in_prefix = torch.arange(time, device=prefix.device) < prefix[:, None]
    spans = to_device(_span_bounds(in_prefix), like.device)
    if select is not None and not (select.to(prefix.device) & ~in_prefix).any():
        return AttentionMask(spans=spans)  # No state after the prefix is wanted.
    in_span = to_device(in_prefix[..., None, None], like.device)
    return AttentionMask(causal=True, spans=spans, in_span=in_span)


def _span_bounds(labels: Tensor) -> Tensor:
    """Return the flattened boundaries of the runs of equal `labels` [batch, time]."""
    starts = F.pad(labels[:, 1:] != labels[:, :-1], (1, 0), value=True)
    return F.pad(starts.flatten(), (0, 1), value=True).nonzero()[:, 0].int()


def attend(
    queries: Tensor, keys: Tensor, values: Tensor, mask: AttentionMask, dropout: float
) -> Tensor:
    """Attend over inputs [batch, heads, time, head_dim]. Return [batch, time, heads, head_dim]."""
    if mask.spans is None and queries.is_cpu:
        return _attend_on_cpu(queries, keys, values, mask, dropout)
    if mask.spans is None:
        return _attend_with_mask(queries, keys, values, mask, dropout)
    within_spans = _attend_within_spans(queries, keys, values, mask.spans)
    if mask.in_span is None:
        return within_spans
    causal = _attend_with_mask(queries, keys, values, mask, dropout)
    return torch.where(mask.in_span, within_spans, causal)


def _attend_on_cpu(
    queries: Tensor, keys: Tensor, values: Tensor, mask: AttentionMask, dropout: float
) -> Tensor:
    by_time = (queries.transpose(1, 2), keys.transpose(1, 2), values.transpose(1, 2))
    if cpu_ops.Attention.suits(*by_time, mask.bias):
        attended: Tensor = cpu_ops.Attention.apply(*by_time, mask.bias, mask.causal, dropout)  # type: ignore[no-untyped-call]
        return attended
    if rounds_products(queries, keys, values):
        # torch's backward pass is several times slower in bfloat16 than in float32.
        with torch.autocast("cpu", enabled=False):
            return _attend_with_mask(queries, keys, values, mask, dropout)
    return _attend_with_mask(queries, keys, values, mask, dropout)


def _attend_with_mask(
    queries: Tensor, keys: Tensor, values: Tensor, mask: AttentionMask, dropout: float
) -> Tensor:
    groups = queries.size(1) // keys.size(1)
    if groups > 1 and not has_grouped_kernel(queries, mask):
        keys = keys.repeat_interleave(groups, 1)
        values = values.repeat_interleave(groups, 1)
    if queries.is_mps:
        # Its kernel misreads transposed inputs (pytorch#181133).
        queries = queries.contiguous()
        keys = keys.contiguous()
        values = values.contiguous()
    is_grouped = bool(keys.size(1) != queries.size(1))  # The compiler's sizes are symbolic.
    attended = F.scaled_dot_product_attention(
        queries, keys, values, mask.bias, dropout, mask.causal, enable_gqa=is_grouped
    )
    return attended.transpose(1, 2)


def has_grouped_kernel(queries: Tensor, mask: AttentionMask) -> bool:
    """Whether heads can share keys. On a GPU, all but flash attention take quadratic memory."""
    if not queries.is_cuda:
        return True
    is_16_bit = queries.element_size() == 2 or torch.is_autocast_enabled("cuda")
    if not is_16_bit or mask.bias is not None:
        return False
    generation, _ = torch.cuda.get_device_capability(queries.device)
    return generation >= 8  # Flash attention needs an Ampere card or a later one.


def _attend_within_spans(queries: Tensor, keys: Tensor, values: Tensor, bounds: Tensor) -> Tensor:
    # Importing this takes a second, which only a GPU should pay.
    from torch.nn.attention import varlen

    def packed(x: Tensor) -> Tensor:
        return x.transpose(1, 2).flatten(0, 1).contiguous()  # [tokens, heads, head_dim]

    # Naming the splits keeps torch to flash attention; cuDNN would build a plan for each shape.
    # The versions of torch that lack the argument have no cuDNN kernel for this either.
    options: dict[str, Any] = {}
    if "num_splits" in (varlen.varlen_attn.__kwdefaults__ or ()):
        options["num_splits"] = 1
    batch, heads, time, head_dim = queries.shape
    attended = varlen.varlen_attn(
        packed(queries), packed(keys), packed(values), bounds, bounds, time, time, **options
    )
    assert isinstance(attended, Tensor)
    return attended.view(batch, time, heads, head_dim)


def can_attend_by_spans(device: torch.device, head_dim: int) -> bool:
    """Whether attention within spans runs here, at the precision that autocast has set."""
    if device.type != "cuda" or not torch.is_autocast_enabled("cuda"):
        return False
    return span_kernel_works(device, torch.get_autocast_dtype("cuda"), head_dim)


@functools.cache
def span_kernel_works(device: torch.device, dtype: torch.dtype, head_dim: int) -> bool:
    """Try the kernel against a mask: its support depends on the GPU, torch build and head size."""
    time = 130  # torch may choose another kernel above 128 tokens.
    shape = (3, 2, 2, time, head_dim)  # Queries, keys and values, for two rows of two heads.
    inputs = torch.arange(12 * time * head_dim, device=device).sin().view(shape)
    queries, keys, values = inputs.to(dtype)
    prefix = torch.tensor([3, time])
    by_spans = _span_mask(prefix, None, None, time, keys)
    spelled_out = dense_mask(prefix, None, time, keys)
    try:
        result = attend(queries, keys, values, by_spans, 0)
        expected = attend(queries, keys, values, spelled_out, 0)
    except (RuntimeError, TypeError, ImportError):
        return False
    return torch.allclose(result, expected, atol=0.05)  # bfloat16 has two or three digits.
