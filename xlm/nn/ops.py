"""torch's layers, with faster paths for a CPU. Initialization is left to `xlm.nn.init`."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_FEW_ROWS = 64
_PARTS = 8


class Embedding(nn.Embedding):
    def reset_parameters(self) -> None:
        """Skip initialization: most models are built only to load weights."""


class Linear(nn.Linear):
    def reset_parameters(self) -> None:
        """Skip initialization: most models are built only to load weights."""

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """F.linear. For a few rows on a CPU, split the weight so that all cores share the matmul."""
    outputs, inputs = weight.shape
    if torch.is_grad_enabled() or not x.is_cpu or not 0 < x.numel() <= _FEW_ROWS * inputs:
        return F.linear(x, weight, bias)
    rows, even = x.reshape(-1, inputs), outputs - outputs % _PARTS
    parts = weight[:even].view(_PARTS, even // _PARTS, inputs).mT
    pieces = torch.bmm(rows.expand(_PARTS, -1, -1), parts).unbind()
    result = torch.cat([*pieces, rows @ weight[even:].T], 1).view(*x.shape[:-1], outputs)
    return result if bias is None else result.add_(bias)


def mean_where(states: Tensor, chosen: Tensor) -> Tensor:
    """Mean-pool `states` [rows, time, dim] over the `chosen` [rows, time] positions."""
    return (states * chosen[..., None]).sum(1) / chosen.sum(1, keepdim=True).clamp(min=1)


def _upcast(weight: Tensor, x: Tensor) -> Tensor:
    """Upcast `weight` to match `x`: --shard gathers weights in 16 bits, but `x` stays in 32."""
    return weight.to(x.dtype) if weight.element_size() < x.element_size() else weight


class LayerNorm(nn.LayerNorm):
    def forward(self, x: Tensor) -> Tensor:
        weight, bias = _upcast(self.weight, x), None if self.bias is None else _upcast(self.bias, x)
        return F.layer_norm(x, self.normalized_shape, weight, bias, self.eps)


class RMSNorm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(width)), eps

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight.to(x.dtype)  # under mixed precision, either may have 16 bits
        if x.is_cpu and torch.is_grad_enabled() and not torch.compiler.is_compiling():
            normed: Tensor = _RMSNorm.apply(x, weight, self.eps)  # type: ignore[no-untyped-call]
            return normed
        return F.rms_norm(x, x.shape[-1:], weight, self.eps)


class _RMSNorm(torch.autograd.Function):
    """A manual backward: a CPU has no fused RMSNorm, and autograd takes twice as many passes."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        squares = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_()
        scale = squares.div_(x.size(-1)).add_(eps).rsqrt_()
        unit: Tensor = x * scale
        ctx.save_for_backward(unit, scale, weight)
        return unit * weight

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        unit, scale, weight = ctx.saved_tensors
        product = grad * unit
        along = product @ weight[:, None]  # the component along x, which the norm cancels
        x_grad = (grad * weight).addcmul_(unit, along, value=-1 / len(weight)).mul_(scale)
        return x_grad, product.view(-1, len(weight)).sum(0), None


def dropout(x: Tensor, rate: float) -> Tensor:
    """Apply dropout. On a CPU, sampling is the main cost, so one draw serves four units."""
    if not rate:
        return x
    if not x.is_cpu or torch.compiler.is_compiling():
        return F.dropout(x, rate)
    numbers = torch.empty(-(-x.numel() // 4), dtype=torch.int64).random_(-(2**63), None)
    draws = numbers.view(torch.int16)[: x.numel()].view(x.shape)
    dropped = min(round(rate * 2**16), 2**16 - 1)
    kept = draws.ge_(dropped - 2**15).to(x.dtype)
    return x * kept.mul_(2**16 / (2**16 - dropped))


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy `tensor` to `device`, through pinned memory so as not to wait for a GPU."""
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
