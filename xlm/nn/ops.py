"""torch's layers, with faster paths for a CPU."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from xlm.nn import cpu_ops, kernels
from xlm.nn.matmul import fast_linear

# torch multiplies up to about this many rows on one core alone, unless the weight is split.
_FEW_ROWS = 64
# For fewer rows, copying the weight into the kernel's order costs more than it saves.
_FEWEST_KERNEL_ROWS = 12
WEIGHT_PARTS = 8  # enough to keep a laptop's cores busy

_skips_init = ContextVar("skips_init", default=False)


@contextmanager
def skipping_init(skip: bool = True) -> Iterator[None]:
    """Leave new `Embedding` and `Linear` layers unfilled, as their weights will be loaded."""
    token = _skips_init.set(skip)
    try:
        yield
    finally:
        _skips_init.reset(token)


class Embedding(nn.Embedding):
    def __init__(self, rows: int, width: int, *, std: float = 1.0) -> None:
        self.std = std
        super().__init__(rows, width)

    def reset_parameters(self) -> None:
        if not _skips_init.get():
            nn.init.normal_(self.weight, std=self.std)


class Linear(nn.Linear):
    def reset_parameters(self) -> None:
        if not _skips_init.get():
            super().reset_parameters()

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """F.linear, by the fastest way that the CPU has for so many rows."""
    outputs, inputs = weight.shape
    is_training = torch.is_grad_enabled()
    if x.is_cpu and (is_training or x.numel() >= _FEWEST_KERNEL_ROWS * inputs):
        product = fast_linear(x, weight, bias)
        if product is not None:
            return product
    if is_training or not x.is_cpu or not 0 < x.numel() <= _FEW_ROWS * inputs:
        return F.linear(x, weight, bias)

    # With the weight split, all cores share the work.
    rows = x.reshape(-1, inputs)
    divisible = outputs - outputs % WEIGHT_PARTS
    if divisible == outputs:
        products = multiply_by_parts(rows, split_weight(weight, WEIGHT_PARTS)).transpose(0, 1)
    else:
        parts = multiply_by_parts(rows, split_weight(weight[:divisible], WEIGHT_PARTS))
        products = torch.cat([*parts.unbind(), rows @ weight[divisible:].T], 1)
    result = products.contiguous().view(*x.shape[:-1], outputs)
    return result if bias is None else result.add_(bias)


def split_weight(weight: Tensor, parts: int) -> Tensor:
    """View a weight [outputs, inputs] as [parts, inputs, outputs / parts]."""
    outputs, inputs = weight.shape
    return weight.view(parts, outputs // parts, inputs).mT


def multiply_by_parts(x: Tensor, parts: Tensor) -> Tensor:
    """Multiply `x` [rows, inputs] by a split weight. Return [parts, rows, outputs / parts]."""
    return torch.bmm(x.expand(parts.size(0), -1, -1), parts)


def mean_where(states: Tensor, chosen: Tensor) -> Tensor:
    """Mean-pool `states` [rows, time, dim] over the `chosen` [rows, time] positions."""
    return (states * chosen[..., None]).sum(1) / chosen.sum(1, keepdim=True).clamp(min=1)


class LayerNorm(nn.LayerNorm):
    def forward(self, x: Tensor) -> Tensor:
        weight = _upcast(self.weight, x)
        bias = None if self.bias is None else _upcast(self.bias, x)
        return F.layer_norm(x, self.normalized_shape, weight, bias, self.eps)


def _upcast(weight: Tensor, x: Tensor) -> Tensor:
    """Upcast `weight` to match `x`: --shard gathers weights in 16 bits, but `x` stays in 32."""
    return weight.to(x.dtype) if weight.element_size() < x.element_size() else weight


class RMSNorm(nn.Module):
    def __init__(self, width: int, eps: float = 1e-5) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight.to(x.dtype)  # Under mixed precision, either may have 16 bits.
        normed: Tensor
        if kernels.can_take(x, weight) and x.shape[-1:] == weight.shape:
            normed = cpu_ops.RMSNorm.apply(x, weight, self.eps)  # type: ignore[no-untyped-call]
        elif x.is_cpu and torch.is_grad_enabled() and not torch.compiler.is_compiling():
            normed = _RMSNorm.apply(x, weight, self.eps)  # type: ignore[no-untyped-call]
        else:
            normed = F.rms_norm(x, x.shape[-1:], weight, self.eps)
        return normed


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
        width = len(weight)
        product = grad * unit
        weight_grad = product.reshape(-1, width).sum(0)
        # The norm cancels any change along x, so that component leaves the gradient.
        along_x = product @ weight[:, None]
        x_grad = (grad * weight).addcmul_(unit, along_x, value=-1 / width).mul_(scale)
        return x_grad, weight_grad, None


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    if kernels.can_take(gate, up) and gate.shape == up.shape:
        result: Tensor = cpu_ops.SwiGLU.apply(gate, up)  # type: ignore[no-untyped-call]
        return result
    return F.silu(gate) * up


def dropout(x: Tensor, rate: float, training: bool = True) -> Tensor:
    if not rate or not training:
        return x
    if not x.is_cpu or torch.compiler.is_compiling():
        return F.dropout(x, rate)

    # On a CPU, sampling is the main cost, so one 64-bit draw serves four units.
    random_bits = torch.empty(math.ceil(x.numel() / 4), dtype=torch.int64).random_(-(2**63), None)
    draws = random_bits.view(torch.int16)[: x.numel()].view(x.shape)
    # A draw is one of 2**16 values, from -2**15 up. The lowest of them drop the unit.
    dropping_values = min(round(rate * 2**16), 2**16 - 1)
    threshold = dropping_values - 2**15
    scale = 2**16 / (2**16 - dropping_values)
    if kernels.can_take(x):
        dropped: Tensor = cpu_ops.Dropout.apply(x, draws, threshold, scale)  # type: ignore[no-untyped-call]
        return dropped
    return x * draws.ge_(threshold).to(x.dtype).mul_(scale)


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy `tensor` to `device`, through pinned memory so as not to wait for a GPU."""
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
