"""The output layer and its cross-entropy, computed in chunks.

Logits for a whole batch are the largest tensor of a training step. Here a chunk's logits turn
into their own gradient in place, and none are kept for the backward pass.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_CHUNK_LOGITS = {"cpu": 1 << 23, "cuda": 1 << 26}
_FEWEST_CHUNK_ROWS = 256  # below this, the products with the weight become slow


@dataclass(frozen=True)
class Loss:
    """A sum over `count` targets. The trainer divides once, by the count of a whole update."""

    total: Tensor
    count: int
    reported: Tensor | None = None  # the sum to log, if not `total` (as with label smoothing)
    counts: Mapping[str, Tensor] = field(default_factory=dict)  # added up for `Task.scores`

    @property
    def logged(self) -> Tensor:
        return (self.total if self.reported is None else self.reported).detach()


def perplexity(loss: float) -> float:
    return math.exp(min(loss, 700))


def output_loss(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    smoothing: float = 0.0,
    bias: Tensor | None = None,
) -> Loss:
    """Cross-entropy of `hidden @ weight.T` ([n, dim], [vocab, dim]) against `targets` ([n])."""
    counts = {}
    if torch.is_grad_enabled():
        plain = _ChunkedLoss.apply(hidden, weight, bias, targets)  # type: ignore[no-untyped-call]
    else:
        plain, counts["correct"] = weight.new_zeros(()), targets.new_zeros(())
        for rows in _chunks(hidden, weight):
            logits = F.linear(hidden[rows], weight, bias)
            plain += F.cross_entropy(logits, targets[rows], reduction="sum")
            counts["correct"] += _are_likeliest(logits, targets[rows]).sum()
    if not smoothing:
        return Loss(plain, len(targets), counts=counts)
    # A uniform target costs as much more as the target's logit lies above the mean one.
    above = (hidden * (F.embedding(targets, weight) - weight.mean(0))).sum()
    if bias is not None:
        above = above + (bias.gather(0, targets) - bias.mean()).sum()
    return Loss(plain + smoothing * above, len(targets), plain, counts)


def _are_likeliest(logits: Tensor, targets: Tensor) -> Tensor:
    if logits.is_cpu and logits.dtype == torch.float32:  # where argmax is slow, and ties are rare
        return logits.gather(1, targets[:, None])[:, 0] == logits.amax(1)
    return logits.argmax(1) == targets


def _chunks(hidden: Tensor, weight: Tensor) -> list[slice]:
    """Of even size, since a last small one would cost nearly as much as the others."""
    logits_at_once = _CHUNK_LOGITS.get(hidden.device.type, _CHUNK_LOGITS["cuda"])
    rows = len(hidden)
    count = -(-rows // max(_FEWEST_CHUNK_ROWS, logits_at_once // len(weight)))
    return [slice(rows * n // count, rows * (n + 1) // count) for n in range(count)]


def _add_product(total: Tensor, a: Tensor, b: Tensor, keep: int) -> Tensor:
    if torch.is_autocast_enabled(total.device.type):  # which in-place products ignore
        return total.add_(a @ b) if keep else total.copy_(a @ b)
    return total.addmm_(a, b, beta=keep)


class _ChunkedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor
    ) -> Tensor:
        total, hidden_grad = weight.new_zeros(()), torch.empty_like(hidden)
        weight_grad = torch.zeros_like(weight) if weight.requires_grad else None
        bias_grad = None if bias is None else torch.zeros_like(bias)
        chunks = _chunks(hidden, weight)
        # One block for all chunks: large ones that come and go would scatter the heap.
        scratch = weight.new_empty(-(-len(hidden) // max(1, len(chunks))), len(weight))
        for rows in chunks:
            wanted = targets[rows, None]
            probs = _add_product(scratch[: len(wanted)], hidden[rows], weight.T, keep=0)
            torch.softmax(probs if bias is None else probs.add_(bias), -1, out=probs)
            picked = probs.gather(1, wanted)
            # One token's loss is capped, at 87 in float32, but its gradient is not.
            total -= picked.clamp(min=torch.finfo(picked.dtype).tiny).log().sum()
            probs.scatter_(1, wanted, picked - 1)  # now the gradient of the logits
            hidden_grad[rows] = probs @ weight
            if weight_grad is not None:
                _add_product(weight_grad, probs.T, hidden[rows], keep=1)
            if bias_grad is not None:
                bias_grad += probs.sum(0)
        ctx.save_for_backward(hidden_grad, weight_grad, bias_grad)
        return total

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *(None if saved is None else saved * grad for saved in ctx.saved_tensors), None
