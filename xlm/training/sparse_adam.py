"""Adam's step for embeddings with a sparse gradient, as when a tagger is trained on a CPU.

A row that has never had a gradient has no momentum, and does not move. So this updates only the
others, and its weights and state are those of torch's dense Adam without weight decay.
"""

from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam


class SparseAdam:
    def __init__(self, optimizer: torch.optim.Optimizer, weight: Tensor) -> None:
        """`optimizer` keeps the weight's state and its rate."""
        self._optimizer = optimizer
        self._weight = weight
        self._is_moving: Tensor | None = None  # [rows]; found once a resumed state is loaded

    @torch.no_grad()
    def step(self) -> None:
        """Use up the weight's gradient, which must be coalesced, unless it is dense."""
        weight = self._weight
        grad = weight.grad
        if grad is None or not grad.is_sparse:
            self._is_moving = None  # a dense step may move any row
            return
        weight.grad = None

        state = self._optimizer.state[weight]
        if not state:
            state["step"] = torch.zeros(())
            state["exp_avg"] = torch.zeros_like(weight)
            state["exp_avg_sq"] = torch.zeros_like(weight)
        if self._is_moving is None:
            self._is_moving = state["exp_avg"].any(1) | state["exp_avg_sq"].any(1)
        rows_with_gradient = grad.indices()[0]
        self._is_moving[rows_with_gradient] = True
        rows = self._is_moving.nonzero()[:, 0]

        # Take a dense step on a copy of the moving rows, and write them back.
        values = weight.index_select(0, rows)
        exp_avg = state["exp_avg"].index_select(0, rows)
        exp_avg_sq = state["exp_avg_sq"].index_select(0, rows)
        dense_grad = torch.zeros_like(values)
        dense_grad[torch.searchsorted(rows, rows_with_gradient)] = grad.values()
        group = self._group()
        adam(
            params=[values],
            grads=[dense_grad],
            exp_avgs=[exp_avg],
            exp_avg_sqs=[exp_avg_sq],
            max_exp_avg_sqs=[],
            state_steps=[state["step"]],
            fused=True,
            amsgrad=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            lr=group["lr"],
            weight_decay=0,
            eps=group["eps"],
            maximize=False,
        )
        weight.index_copy_(0, rows, values)
        state["exp_avg"].index_copy_(0, rows, exp_avg)
        state["exp_avg_sq"].index_copy_(0, rows, exp_avg_sq)

    def _group(self) -> dict[str, Any]:
        for group in self._optimizer.param_groups:
            if any(parameter is self._weight for parameter in group["params"]):
                return group
        raise ValueError("the optimizer does not train this weight")
