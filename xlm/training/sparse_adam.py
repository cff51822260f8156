"""Adam's step for embeddings with a sparse gradient, as when a tagger is trained on a CPU.

A row that has never had a gradient has no momentum, and does not move. So this updates only the
others, and its weights and state are those of torch's dense Adam without weight decay.
"""

import torch
from torch import Tensor
from torch.optim.adam import adam

_MOMENTS = ("exp_avg", "exp_avg_sq")


class SparseAdam:
    def __init__(self, optimizer: torch.optim.Optimizer, weight: Tensor) -> None:
        """`optimizer` keeps the weight's state and its rate."""
        self._optimizer, self._weight = optimizer, weight
        self._moving: Tensor | None = None  # [rows], found once a resumed state is loaded

    @torch.no_grad()
    def step(self) -> None:
        """Use up the weight's gradient, which must be coalesced, unless it is dense."""
        weight, state = self._weight, self._optimizer.state[self._weight]
        if weight.grad is None or not weight.grad.is_sparse:
            self._moving = None
            return
        grad, weight.grad = weight.grad, None
        if not state:
            state |= {"step": torch.zeros(())} | {n: torch.zeros_like(weight) for n in _MOMENTS}
        if self._moving is None:
            self._moving = state["exp_avg"].any(1) | state["exp_avg_sq"].any(1)
        self._moving[grad.indices()[0]] = True
        rows = self._moving.nonzero()[:, 0]
        wholes = [weight, *(state[name] for name in _MOMENTS)]
        parts = [whole.index_select(0, rows) for whole in wholes]
        dense = torch.zeros_like(parts[0])
        dense[torch.searchsorted(rows, grad.indices()[0])] = grad.values()
        groups = self._optimizer.param_groups
        group = next(g for g in groups if any(p is weight for p in g["params"]))
        adam(
            parts[:1], [dense], parts[1:2], parts[2:], [], [state["step"]], fused=True,
            amsgrad=False, beta1=group["betas"][0], beta2=group["betas"][1], lr=group["lr"],
            weight_decay=0, eps=group["eps"], maximize=False,
        )  # fmt: skip
        for whole, part in zip(wholes, parts, strict=True):
            whole.index_copy_(0, rows, part)
