"""The kernels' layers as autograd functions. Callers first ask `kernels.can_take`."""

import ctypes
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from xlm.nn import kernels

# A norm's rows are summed in so many groups, however many threads there are, so that the number
# of threads does not change the rounding.
_ROW_GROUPS = 32


class Linear(torch.autograd.Function):
    """F.linear, in one of the modes of `kernels.product_mode`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, mode: int) -> Tensor:
        outputs, inputs = weight.shape
        *leading, width = x.shape
        ctx.x_shape = x.shape
        if width != inputs:
            raise RuntimeError(
                f"shapes {[*leading, width]} and {[inputs, outputs]} cannot be multiplied"
            )
        x = x.contiguous()
        weight = weight.contiguous()
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        ctx.sizes = (x.numel() // inputs, outputs, inputs, mode)
        result = x.new_empty((*leading, outputs))
        kernels.call("linear_forward", result, x, weight, *ctx.sizes)
        return result if bias is None else result.add_(bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        needs_x, needs_weight, needs_bias, _ = ctx.needs_input_grad
        grad = grad.contiguous()
        x_grad = grad.new_empty(ctx.x_shape) if needs_x else None
        weight_grad = torch.empty_like(weight) if needs_weight else None
        kernels.call("linear_backward", x_grad, weight_grad, grad, x, weight, *ctx.sizes)
        bias_grad = grad.view(-1, len(weight)).sum(0) if needs_bias else None
        return x_grad, weight_grad, bias_grad, None


class RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        x = x.contiguous()
        weight = weight.contiguous()
        ctx.save_for_backward(x, weight)
        ctx.eps = float(eps)
        normed = torch.empty_like(x)
        width = len(weight)
        kernels.call("rms_norm", normed, x, weight, x.numel() // width, width, ctx.eps)
        return normed

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight = ctx.saved_tensors
        width = len(weight)
        x_grad = torch.empty_like(x)
        weight_grads = x.new_empty(_ROW_GROUPS, width)
        tensors = (x_grad, weight_grads, grad.contiguous(), x, weight)
        kernels.call("rms_norm_backward", *tensors, _ROW_GROUPS, x.numel() // width, width, ctx.eps)
        return x_grad, weight_grads.sum(0), None


class SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        gate = gate.contiguous()
        up = up.contiguous()
        ctx.save_for_backward(gate, up)
        result = torch.empty_like(gate)
        kernels.call("swiglu", result, gate, up, gate.numel())
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        gate_grad = torch.empty_like(gate)
        up_grad = torch.empty_like(up)
        kernels.call("swiglu_backward", gate_grad, up_grad, grad.contiguous(), gate, up, up.numel())
        return gate_grad, up_grad


class Dropout(torch.autograd.Function):
    """Scales the units whose draw, a contiguous int16, is at least `threshold`. The rest are 0."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, draws: Tensor, threshold: int, scale: float) -> Tensor:
        ctx.save_for_backward(draws)
        ctx.settings = (threshold, scale)
        result = x.new_empty(x.shape)
        kernels.call("dropout", result, x.contiguous(), draws, x.numel(), *ctx.settings)
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        (draws,) = ctx.saved_tensors
        result = grad.new_empty(grad.shape)
        kernels.call("dropout", result, grad.contiguous(), draws, grad.numel(), *ctx.settings)
        return result, None, None, None


class Rotate(torch.autograd.Function):
    """Takes the arguments of `Rotation.apply`. The angles get no gradient."""

    @staticmethod
    def suits(x: Tensor, cos: Tensor, signed_sin: Tensor) -> bool:
        if x.dim() != 4 or cos.requires_grad or not kernels.can_take(x, cos, signed_sin):
            return False
        batch, time, _, head_dim = x.shape
        return cos.shape in ((1, time, 1, head_dim), (batch, time, 1, head_dim))

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, signed_sin: Tensor) -> Tensor:
        ctx.cos = cos.contiguous()
        ctx.signed_sin = signed_sin.expand_as(cos).contiguous()
        return _rotate(x.contiguous(), ctx.cos, ctx.signed_sin, direction=1.0)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _rotate(grad.contiguous(), ctx.cos, ctx.signed_sin, direction=-1.0), None, None


def _rotate(x: Tensor, cos: Tensor, signed_sin: Tensor, direction: float) -> Tensor:
    batch, time, heads, head_dim = x.shape
    result = torch.empty_like(x)
    sizes = (len(cos) * time, batch * time, heads, head_dim)
    kernels.call("rotate", result, x, cos, signed_sin, *sizes, direction)
    return result


class _AttentionCall(ctypes.Structure):
    """`Attention` in attention.c, which explains the fields."""

    _fields_ = (
        ("batch", ctypes.c_long),
        ("time", ctypes.c_long),
        ("heads", ctypes.c_long),
        ("head_dim", ctypes.c_long),
        ("queries", ctypes.c_void_p),
        ("keys", ctypes.c_void_p),
        ("values", ctypes.c_void_p),
        ("bias", ctypes.c_void_p),
        ("bias_stride", ctypes.c_long),
        ("is_causal", ctypes.c_long),
        ("seed", ctypes.c_long),
        ("dropout", ctypes.c_float),
    )


class Attention(torch.autograd.Function):
    """Self-attention over [batch, time, heads, head_dim], with a bias [batch, 1, time, time]."""

    @staticmethod
    def suits(queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None) -> bool:
        if not kernels.can_take(queries, keys, values):
            return False
        batch, time, _, head_dim = queries.shape
        if bias is not None:
            if bias.shape not in ((1, 1, time, time), (batch, 1, time, time)):
                return False
            if bias.requires_grad or not kernels.can_take(bias):
                return False
        return queries.shape == keys.shape == values.shape and head_dim % kernels.lanes() == 0

    @staticmethod
    def forward(
        ctx: Any,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        bias: Tensor | None,
        is_causal: bool,
        dropout: float,
    ) -> Tensor:
        inputs = [queries.contiguous(), keys.contiguous(), values.contiguous()]
        if bias is not None:
            inputs.append(bias.contiguous())
        ctx.save_for_backward(*inputs)
        ctx.settings = {"is_causal": is_causal, "dropout": dropout}
        if dropout:
            # A run seeds torch's generator, and activation checkpointing restores it.
            ctx.settings["seed"] = int(torch.randint(2**62, ()))
        result = queries.new_empty(queries.shape)
        _attend("attention_forward", inputs, ctx.settings, [result])
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gradients = [grad.new_empty(grad.shape) for _ in range(3)]
        inputs = list(ctx.saved_tensors)
        _attend("attention_backward", inputs, ctx.settings, [grad.contiguous(), *gradients])
        return *gradients, None, None, None


def _attend(name: str, inputs: list[Tensor], settings: dict[str, Any], rest: list[Tensor]) -> None:
    """`inputs` are the queries, keys, values and any bias; `rest` ends the kernel's arguments."""
    queries = inputs[0]
    addresses = [tensor.data_ptr() for tensor in inputs]
    call = _AttentionCall(*queries.shape, *addresses, **settings)
    if len(inputs) == 4 and len(inputs[3]) > 1:
        call.bias_stride = inputs[3].stride(0)
    library = kernels.library()
    assert library is not None
    scratch = queries.new_empty(
        torch.get_num_threads(), library.attention_scratch(ctypes.byref(call))
    )
    kernels.call(name, call, scratch, *rest)


def orthogonalise(matrices: Tensor, steps: Sequence[Sequence[float]], mode: int) -> Tensor:
    """Take Newton–Schulz `steps` on each of `matrices` [n, rows, columns], as Muon does."""
    count, rows, columns = matrices.shape
    results = matrices.new_empty(matrices.shape)
    scratch_size = rows * columns + 2 * min(rows, columns) ** 2
    scratch = matrices.new_empty(torch.get_num_threads(), scratch_size)
    arguments = (scratch, scratch_size, matrices.new_tensor(steps), len(steps))
    kernels.call(
        "orthogonalise", results, matrices.contiguous(), *arguments, count, rows, columns, mode
    )
    return results
