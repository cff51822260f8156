"""Matrix products on a CPU, by the fastest way that its instructions allow.

torch's own float32 product reaches under half the speed of an AMD CPU with AVX-512, and its
bfloat16 product generates code for each new shape. So where they can be built, xlm's kernels
multiply. The choice depends on the CPU's instructions and never on a timing, so runs repeat.

Under mixed precision on a CPU with bfloat16 instructions, only a product's operands are rounded.
Every tensor stays float32.
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from xlm.nn import cpu_ops, kernels
from xlm.nn.device import has_bfloat16

_CPU = torch.device("cpu")
_SIZE_BITS = 4  # oneDNN sees sizes of so many significant bits: eight for each doubling


def rounds_products(*operands: Tensor) -> bool:
    """Whether mixed precision asks for products of these in bfloat16, on a CPU that has it."""
    if not torch.is_autocast_enabled("cpu") or torch.get_autocast_dtype("cpu") != torch.bfloat16:
        return False
    return kernels.are_plain_floats(*operands) and has_bfloat16(_CPU)


@functools.cache
def _has_matrix_units() -> bool:
    """Intel's AMX, which only oneDNN uses."""
    return bool(torch.cpu._is_amx_tile_supported())


@functools.cache
def _prefers_onednn() -> bool:
    """Whether it beats torch's float32 product: on AMD's CPUs, which have bfloat16 but no AMX."""
    return has_bfloat16(_CPU) and not _has_matrix_units()


def matmul(a: Tensor, b: Tensor, *, rounded: bool = False, out: Tensor | None = None) -> Tensor:
    """Return `a @ b`, of two matrices or two stacks of them, on any device and outside autograd.

    With `rounded`, which needs a CPU with bfloat16, that is what they are multiplied in. `out` is
    contiguous room that the result may take.
    """
    if a.dim() == 2 and takes_kernel(a, b, rounded):
        if out is None:
            out = a.new_empty(len(a), b.size(1))
        _run_kernel(out, a, b, kernels.product_mode(rounded))
        return out
    if rounded or (a.dim() == 2 and kernels.are_plain_floats(a, b) and _prefers_onednn()):
        return _multiply_in_onednn(a, b, rounded)
    return torch.matmul(a, b, out=out)


def add_product(total: Tensor, a: Tensor, b: Tensor, *, rounded: bool = False) -> None:
    """Add the product of two matrices to `total`."""
    if takes_kernel(a, b, rounded) and kernels.can_take(total) and total.is_contiguous():
        _run_kernel(total, a, b, kernels.product_mode(rounded, accumulates=True))
    elif rounded:
        total += _multiply_in_onednn(a, b, rounded)
    else:
        total.addmm_(a, b)


def takes_kernel(a: Tensor, b: Tensor, rounded: bool) -> bool:
    """Whether the C kernels are the fastest way to multiply these."""
    return kernels.can_take(a, b) and not (rounded and _has_matrix_units())


def _run_kernel(result: Tensor, a: Tensor, b: Tensor, mode: int) -> None:
    rows, depth = a.shape
    columns = b.size(1)
    if len(b) != depth or result.shape != (rows, columns):
        raise RuntimeError(f"shapes {list(a.shape)} and {list(b.shape)} cannot be multiplied")
    if 1 not in a.stride():
        a = a.contiguous()
    if 1 not in b.stride():
        b = b.contiguous()
    kernels.call("matmul", result, a, *a.stride(), b, *b.stride(), rows, depth, columns, mode)


def _multiply_in_onednn(a: Tensor, b: Tensor, rounded: bool) -> Tensor:
    """Pad with zeros to one of a few shapes, since oneDNN generates code for each."""
    rows, depth = a.shape[-2:]
    if rounded:
        a = a.bfloat16()
        b = b.bfloat16()
    a = _padded(a, _rounded_size(rows), _rounded_size(depth))
    b = _padded(b, _rounded_size(depth), b.size(-1))
    if rounded:
        return (a @ b)[..., :rows, :].float()
    product: Tensor = torch.ops.mkldnn._linear_pointwise(a, b.T, None, "none", [], "")
    return product[:rows]


def _rounded_size(size: int) -> int:
    step = 1 << max(0, size.bit_length() - _SIZE_BITS)
    return size + -size % step


def _padded(matrix: Tensor, rows: int, columns: int) -> Tensor:
    if matrix.shape[-2:] == (rows, columns):
        return matrix
    if matrix.stride(-2) == 1 and matrix.stride(-1) != 1:  # Copying it across would be slow.
        return _padded(matrix.mT, columns, rows).mT
    return F.pad(matrix, (0, columns - matrix.size(-1), 0, rows - matrix.size(-2)))


def fast_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    """Return F.linear in the precision that autocast has set, or None if torch's is as fast."""
    if torch.compiler.is_compiling():
        return None
    rounded = torch.is_autocast_enabled("cpu")
    if rounded and not rounds_products(x, weight):
        return None
    result: Tensor | None = None
    if takes_kernel(x, weight, rounded):
        result = cpu_ops.Linear.apply(x, weight, bias, kernels.product_mode(rounded))  # type: ignore[no-untyped-call]
    elif rounded or (_prefers_onednn() and kernels.are_plain_floats(x, weight)):
        result = _OneDNNLinear.apply(x, weight, bias)  # type: ignore[no-untyped-call]
    return result


class _OneDNNLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.rounded = torch.is_autocast_enabled("cpu")
        rows = x.reshape(-1, x.size(-1))
        ctx.save_for_backward(rows if weight.requires_grad else None, weight)
        result = _multiply_in_onednn(rows, weight.T, ctx.rounded)
        if bias is not None:
            result += bias
        # Autograd would forbid changing the result in place if it saw a view.
        return result.view(*x.shape[:-1], len(weight)).detach()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight = ctx.saved_tensors
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad
        row_grads = grad.reshape(-1, len(weight))
        gradients: list[Tensor | None] = [None, None, None]
        if needs_x:
            x_grad = _multiply_in_onednn(row_grads, weight, ctx.rounded)
            gradients[0] = x_grad.view(*grad.shape[:-1], -1)
        if needs_weight:
            gradients[1] = _multiply_in_onednn(row_grads.T, rows, ctx.rounded)
        if needs_bias:
            gradients[2] = row_grads.sum(0)
        return tuple(gradients)
