"""Muon: momentum, with each matrix's update made roughly orthogonal (Jordan et al., 2024).

torch's own works in bfloat16 only, which most CPUs emulate very slowly, and a matrix at a time.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from xlm.nn.device import has_bfloat16

# Newton–Schulz steps x -> ax + bx³ + cx⁵. The quick ones are minimax fits that take singular values
# down to 2% of the largest into 0.9–1.12; on narrow models they learn as well as the usual five.
_QUICK = [(7.642, -21.491, 15.482), (3.199, -2.354, 0.479), (2.224, -1.581, 0.4)]
_USUAL = [(3.4445, -4.7750, 2.0315)] * 5
_WIDEST_QUICK = 256


def orthogonalise(matrices: Tensor) -> Tensor:
    """Push the singular values of [n, rows, columns] to about 1."""
    if matrices.size(1) > matrices.size(2):
        return orthogonalise(matrices.mT).mT
    is_quick = matrices.size(1) <= _WIDEST_QUICK
    x: Tensor = matrices.bfloat16() if has_bfloat16(matrices.device) and not is_quick else matrices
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


class Layout:
    """Where a weight's rows are kept. Here, all in this process."""

    def local(self, tensor: Tensor) -> Tensor:
        """The rows that this process keeps."""
        return tensor

    def by_owner(self, work: Callable[[Tensor], Tensor], stack: Tensor, rows: int) -> Tensor:
        """Apply `work` to whole matrices of `rows` rows, whose local rows are in `stack`."""
        return work(stack)


class Muon(torch.optim.Optimizer):
    def __init__(
        self,
        matrices: ParamsT,
        lr: float,
        weight_decay: float,
        momentum: float = 0.85,
        layout: Layout | None = None,
    ) -> None:
        super().__init__(matrices, {"lr": lr, "weight_decay": weight_decay, "momentum": momentum})
        self._layout = layout or Layout()

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            by_shape: dict[tuple[int, int], list[Tensor]] = {}
            for matrix in group["params"]:
                if matrix.grad is not None:
                    by_shape.setdefault(matrix.shape, []).append(matrix)
            for (rows, columns), matrices in by_shape.items():
                directions = self._nesterov(matrices, group["momentum"])
                steps = self._layout.by_owner(orthogonalise, directions, rows)
                weights = [self._layout.local(matrix) for matrix in matrices]
                steps = steps.to(weights[0].dtype).contiguous()
                rate = group["lr"] * max(1, rows / columns) ** 0.5
                torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])
                torch._foreach_add_(weights, steps.unbind(), alpha=-rate)

    def _nesterov(self, matrices: list[Tensor], momentum: float) -> Tensor:
        for matrix in matrices:
            if not self.state[matrix]:
                self.state[matrix]["momentum"] = torch.zeros_like(matrix)
        gradients = [self._layout.local(m.grad) for m in matrices if m.grad is not None]
        averages = [self._layout.local(self.state[matrix]["momentum"]) for matrix in matrices]
        torch._foreach_lerp_(averages, gradients, 1 - momentum)
        return torch.stack(torch._foreach_lerp(gradients, averages, momentum))
