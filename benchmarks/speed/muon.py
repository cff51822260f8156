"""Muon as Jordan et al. (2024) describe it, for the peers. It imports nothing of xlm.

torch's own works only in bfloat16, which would slow the peers on most CPUs. This one takes all
matrices of one shape together, and treats the parts of a fused matrix apart.
"""

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor

_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_STEPS = 5
_MOMENTUM = 0.95
_WEIGHT_DECAY = 0.01
_FUSED = {"Wqkv": 3, "Wi": 2}  # in ModernBERT


class Muon(torch.optim.Optimizer):
    def __init__(self, matrices: Mapping[str, Tensor], lr: float, in_bfloat16: bool) -> None:
        super().__init__(matrices.values(), {"lr": lr})
        self._dtype = torch.bfloat16 if in_bfloat16 else torch.float32
        self._parts = {p: _FUSED.get(name.split(".")[-2], 1) for name, p in matrices.items()}
        self._momenta = {p: torch.zeros_like(p) for p in matrices.values()}

    @torch.no_grad()
    def step(self) -> None:
        lr = self.param_groups[0]["lr"]
        by_shape = defaultdict(list)
        for matrix, count in self._parts.items():
            momentum = self._momenta[matrix].lerp_(matrix.grad, 1 - _MOMENTUM)
            nesterov = matrix.grad.lerp(momentum, _MOMENTUM)
            for weight, direction in zip(matrix.chunk(count), nesterov.chunk(count), strict=True):
                by_shape[weight.shape].append((weight, direction))
        for (rows, columns), pairs in by_shape.items():
            weights, directions = zip(*pairs, strict=True)
            steps = _newton_schulz(torch.stack(directions).to(self._dtype)).float().unbind()
            torch._foreach_mul_(weights, 1 - lr * _WEIGHT_DECAY)
            torch._foreach_add_(weights, steps, alpha=-lr * max(1, rows / columns) ** 0.5)


def _newton_schulz(x: Tensor) -> Tensor:
    if x.size(1) > x.size(2):
        return _newton_schulz(x.mT).mT
    a, b, c = _COEFFICIENTS
    x = x / (x.norm(dim=(1, 2), keepdim=True) + 1e-7)
    for _ in range(_STEPS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x
