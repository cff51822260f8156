"""Muon (Jordan et al., 2024): momentum, with each matrix's update made roughly orthogonal.

torch's own works in bfloat16 only, which most CPUs emulate very slowly, and one matrix at a time.
"""

import functools

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from xlm.distributed.single import ShardLayout
from xlm.nn import cpu_ops, kernels
from xlm.nn.device import has_bfloat16
from xlm.nn.matmul import matmul, takes_kernel

# The coefficients of Newton–Schulz steps x -> ax + bx³ + cx⁵.
_STANDARD_STEPS = [(3.4445, -4.7750, 2.0315)] * 5
# Minimax fits that take singular values down to 2% of the largest into 0.9–1.12. On narrow models
# these three learn as well as the standard five.
_QUICK_STEPS = [(7.642, -21.491, 15.482), (3.199, -2.354, 0.479), (2.224, -1.581, 0.4)]
_MAX_QUICK_WIDTH = 256
_TINY = 1e-12  # keeps a matrix of zeros from being divided by zero


def orthogonalise(matrices: Tensor, rounded: bool = False) -> Tensor:
    """Push the singular values of `matrices` [n, rows, columns] to about 1, by Newton–Schulz.

    With `rounded`, a CPU that has bfloat16 multiplies in it.
    """
    _, rows, columns = matrices.shape
    is_narrow = min(rows, columns) <= _MAX_QUICK_WIDTH
    steps = _QUICK_STEPS if is_narrow else _STANDARD_STEPS
    if takes_kernel(matrices, matrices, rounded):
        return cpu_ops.orthogonalise(matrices, steps, kernels.product_mode(rounded))
    if rows > columns:  # the Gram matrix of the shorter side is cheaper
        return orthogonalise(matrices.mT, rounded).mT
    x: Tensor = matrices
    if not is_narrow and matrices.is_cuda and has_bfloat16(matrices.device):
        x = matrices.bfloat16()

    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=_TINY)
    for number, (a, b, c) in enumerate(steps):
        gram = matmul(x, x.mT, rounded=rounded)
        if number == 0:
            # The Gram matrix's norm bounds the largest singular value more tightly than x's does,
            # so x is scaled up. The scale goes into the small matrices, where it costs less.
            scale = gram.norm(dim=(1, 2), keepdim=True).clamp(min=_TINY).rsqrt()
            gram *= scale.square()
        factor = matmul(gram, gram, rounded=rounded).mul_(c).add_(gram, alpha=b)
        factor.diagonal(dim1=1, dim2=2).add_(a)
        if number == 0:
            factor *= scale
        x = matmul(factor, x, rounded=rounded)
    return x


class Muon(torch.optim.Optimizer):
    def __init__(
        self,
        matrices: ParamsT,
        lr: float,
        weight_decay: float,
        momentum: float = 0.85,
        layout: ShardLayout | None = None,
        rounded: bool = False,
    ) -> None:
        super().__init__(matrices, {"lr": lr, "weight_decay": weight_decay, "momentum": momentum})
        self._layout = layout or ShardLayout()
        self._orthogonalise = functools.partial(orthogonalise, rounded=rounded)

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            # Matrices of one shape are orthogonalised together, in batched products.
            by_shape: dict[tuple[int, int], list[Tensor]] = {}
            for matrix in group["params"]:
                if matrix.grad is not None:
                    by_shape.setdefault(matrix.shape, []).append(matrix)
            for (rows, columns), matrices in by_shape.items():
                directions = self._nesterov(matrices, group["momentum"])
                steps = self._layout.by_owner(self._orthogonalise, directions, rows)
                weights = [self._layout.local(matrix) for matrix in matrices]
                steps = steps.to(weights[0].dtype).contiguous()
                # A tall orthogonal matrix has smaller entries, which this makes up for.
                lr = group["lr"] * max(1, rows / columns) ** 0.5
                torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])
                torch._foreach_add_(weights, steps.unbind(), alpha=-lr)

    def _nesterov(self, matrices: list[Tensor], momentum: float) -> Tensor:
        """Update the momentum, and return the directions [n, rows, columns] that look ahead."""
        gradients = []
        averages = []
        for matrix in matrices:
            state = self.state[matrix]
            if not state:
                state["momentum"] = torch.zeros_like(matrix)
            assert matrix.grad is not None
            gradients.append(self._layout.local(matrix.grad))
            averages.append(self._layout.local(state["momentum"]))
        torch._foreach_lerp_(averages, gradients, 1 - momentum)
        return torch.stack(torch._foreach_lerp(gradients, averages, momentum))
