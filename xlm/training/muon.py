"""Muon: momentum, with each matrix's update made roughly orthogonal (Jordan et al., 2024).

torch's own works in bfloat16 only, which most CPUs emulate very slowly, and a matrix at a time.
"""

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

# Newton–Schulz steps x -> ax + bx³ + cx⁵. The quick ones are minimax fits that take singular values
# down to 2% of the largest into 0.9–1.12; on narrow models they learn as well as the usual five.
_QUICK = [(7.642, -21.491, 15.482), (3.199, -2.354, 0.479), (2.224, -1.581, 0.4)]
_USUAL = [(3.4445, -4.7750, 2.0315)] * 5
_WIDEST_QUICK = 256


def orthogonalise(matrices: Tensor) -> Tensor:
    """Push the singular values of [n, rows, columns], rows <= columns, to about 1."""
    is_quick = matrices.size(1) <= _WIDEST_QUICK
    x: Tensor = matrices.bfloat16() if matrices.is_cuda and not is_quick else matrices
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-12)
    for step, (a, b, c) in enumerate(_QUICK if is_quick else _USUAL):
        gram, scale = x @ x.mT, None
        if step == 0:  # its norm bounds the largest singular value more tightly than x's does
            scale = gram.norm(dim=(1, 2), keepdim=True).clamp(min=1e-12).rsqrt()
            gram *= scale.square()
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        factor.diagonal(dim1=1, dim2=2).add_(a)
        x = (factor if scale is None else factor.mul_(scale)) @ x
    return x


class Muon(torch.optim.Optimizer):
    def __init__(
        self, matrices: ParamsT, lr: float, weight_decay: float, momentum: float = 0.85
    ) -> None:
        super().__init__(matrices, {"lr": lr, "weight_decay": weight_decay, "momentum": momentum})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            by_shape: dict[tuple[int, ...], list[Tensor]] = {}
            for matrix in group["params"]:
                if matrix.grad is not None:
                    by_shape.setdefault(tuple(sorted(matrix.shape)), []).append(matrix)
            for matrices in by_shape.values():
                directions = [_wide(self._nesterov(m, group["momentum"])) for m in matrices]
                for matrix, step in zip(
                    matrices, orthogonalise(torch.stack(directions)), strict=True
                ):
                    rows, columns = matrix.shape
                    matrix.mul_(1 - group["lr"] * group["weight_decay"])
                    _wide(matrix).add_(step, alpha=-group["lr"] * max(1, rows / columns) ** 0.5)

    def _nesterov(self, matrix: Tensor, momentum: float) -> Tensor:
        state, gradient = self.state[matrix], matrix.grad
        assert gradient is not None
        if not state:
            state["momentum"] = torch.zeros_like(matrix)
        return gradient.lerp(state["momentum"].lerp_(gradient, 1 - momentum), momentum)


def _wide(matrix: Tensor) -> Tensor:
    return matrix.T if matrix.size(0) > matrix.size(1) else matrix
