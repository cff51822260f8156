"""The output layer and its cross-entropy, computed in chunks.

Logits for a whole batch are the largest tensor of a training step. Here each chunk's gradient
is taken while its logits are still in the CPU's cache, and none are kept for the backward pass.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

_CHUNK_LOGITS = {"cpu": 1 << 20, "cuda": 1 << 26}
_FEWEST_CHUNK_ROWS = 128  # below this, the products with the weight become slow


@dataclass(frozen=True)
class Loss:
    """A sum over `count` targets. The trainer divides once, by the count of a whole update."""

    total: Tensor
    count: int
    reported: Tensor | None = None  # the sum to log, if not `total` (as with label smoothing)

    @property
    def logged(self) -> Tensor:
        return (self.total if self.reported is None else self.reported).detach()


def output_loss(hidden: Tensor, weight: Tensor, targets: Tensor, smoothing: float = 0.0) -> Loss:
    """Cross-entropy of `hidden @ weight.T` ([n, dim], [vocab, dim]) against `targets` ([n])."""
    grad = torch.is_grad_enabled()
    total, plain = _ChunkedLoss.apply(hidden, weight, targets, smoothing, grad)  # type: ignore[no-untyped-call]
    return Loss(total, len(targets), plain)


class _ChunkedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, smoothing: float, grad: bool
    ) -> tuple[Tensor, Tensor]:
        vocab = len(weight)
        plain, uniform = weight.new_zeros(()), weight.new_zeros(())
        if grad:
            hidden_grad, weight_grad = torch.empty_like(hidden), torch.zeros_like(weight)
            ctx.save_for_backward(hidden_grad, weight_grad)
        logits_at_once = _CHUNK_LOGITS.get(hidden.device.type, _CHUNK_LOGITS["cuda"])
        size = max(_FEWEST_CHUNK_ROWS, logits_at_once // vocab)
        for start in range(0, len(hidden), size):
            rows = slice(start, start + size)
            wanted = targets[rows, None]
            log_probs = (hidden[rows] @ weight.T).log_softmax(-1, dtype=weight.dtype)
            picked = log_probs.gather(1, wanted)
            plain -= picked.sum()
            if smoothing:
                uniform -= log_probs.sum() / vocab
            if grad:
                logits_grad = log_probs.exp_().scatter_(1, wanted, picked.exp() - (1 - smoothing))
                if smoothing:
                    logits_grad -= smoothing / vocab
                hidden_grad[rows] = logits_grad @ weight
                weight_grad += logits_grad.T @ hidden[rows]
        ctx.mark_non_differentiable(plain)
        return (1 - smoothing) * plain + smoothing * uniform, plain

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor, Tensor, None, None, None]:
        hidden_grad, weight_grad = ctx.saved_tensors
        return hidden_grad * grad, weight_grad * grad, None, None, None
