"""The output layer and its cross-entropy, computed in chunks.

Logits for a whole batch are the largest tensor of a training step. Here a chunk's logits turn
into their own gradient in place, and none are kept for the backward pass.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_CHUNK_LOGITS = {"cpu": 1 << 23, "cuda": 1 << 27}
_MIN_CHUNK_ROWS = 256  # below this, the matrix multiplications become slow
_ALIGNMENT = 8  # 16-bit matmuls on a GPU are fastest at multiples of this


@dataclass(frozen=True)
class Loss:
    """A loss summed over `count` targets. The trainer divides by the count of a whole update."""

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
            counts["correct"] += _is_argmax(logits, targets[rows]).sum()
    if not smoothing:
        return Loss(plain, len(targets), counts=counts)
    # Label smoothing: the loss on a uniform target is the plain loss + target logit - mean logit.
    above = (hidden * (F.embedding(targets, weight) - weight.mean(0))).sum()
    if bias is not None:
        above = above + (bias.gather(0, targets) - bias.mean()).sum()
    return Loss(plain + smoothing * above, len(targets), plain, counts)


def _is_argmax(logits: Tensor, targets: Tensor) -> Tensor:
    if logits.is_cpu and logits.dtype == torch.float32:  # where argmax is slow, and ties are rare
        return logits.gather(1, targets[:, None])[:, 0] == logits.amax(1)
    return logits.argmax(1) == targets


def _chunks(hidden: Tensor, weight: Tensor) -> list[slice]:
    """Split the rows into equal chunks, since a small last one would cost nearly as much."""
    logits_at_once = _CHUNK_LOGITS.get(hidden.device.type, _CHUNK_LOGITS["cuda"])
    rows = len(hidden)
    count = -(-rows // max(_MIN_CHUNK_ROWS, logits_at_once // len(weight)))
    return [slice(rows * n // count, rows * (n + 1) // count) for n in range(count)]


def _into_gradient(logits: Tensor, wanted: Tensor) -> Tensor:
    """Overwrite `logits` with the loss's gradient. Return the log-probabilities of `wanted`."""
    if logits.element_size() > 2:
        picked = torch.softmax(logits, -1, out=logits).gather(1, wanted)
        logits.scatter_(1, wanted, picked - 1)
        # One token's loss is capped, at 87 in float32, but its gradient is not.
        return picked.clamp(min=torch.finfo(picked.dtype).tiny).log()
    # In 16 bits, a probability near one would round to one, but its logarithm keeps its digits.
    picked = torch.log_softmax(logits, -1, out=logits).gather(1, wanted)
    logits.exp_().scatter_(1, wanted, picked.expm1().to(logits.dtype))
    return picked.float()


def _autocast(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> list[Any]:
    """Cast to the autocast dtype once for all chunks. Padded vocabulary rows get no probability."""
    kind = hidden.device.type
    if not torch.amp.is_autocast_available(kind) or not torch.is_autocast_enabled(kind):
        return [hidden, weight, bias]
    low, extra = torch.get_autocast_dtype(kind), -len(weight) % _ALIGNMENT
    hidden, weight = hidden.to(low), weight.to(low)
    if extra:
        bias = F.pad(
            weight.new_zeros(len(weight)) if bias is None else bias, (0, extra), value=-1e4
        )
        weight = F.pad(weight, (0, 0, 0, extra))
    return [hidden, weight, None if bias is None else bias.to(low)]


def _headroom(hidden: Tensor) -> Tensor:
    """Return a power of two to divide `hidden` by, so that no sum over its rows overflows."""
    bound = hidden.abs().sum(0, dtype=torch.float32).amax()  # a gradient is at most 1
    return (2 * bound / torch.finfo(hidden.dtype).max).clamp(min=1).log2().ceil().exp2()


class _ChunkedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor
    ) -> Tensor:
        total, hidden_grad, size = weight.new_zeros(()), torch.empty_like(hidden), len(weight)
        weight_grad = torch.zeros_like(weight) if weight.requires_grad else None
        bias_grad = None if bias is None else torch.zeros_like(bias)
        hidden, weight, bias = _autocast(hidden, weight, bias)
        chunks = _chunks(hidden, weight)
        # One buffer for all chunks: repeated large allocations would fragment the heap.
        scratch = weight.new_empty(-(-len(hidden) // max(1, len(chunks))), len(weight))
        for rows in chunks:
            wanted = targets[rows, None]
            grad = torch.mm(hidden[rows], weight.T, out=scratch[: len(wanted)])
            total -= _into_gradient(grad if bias is None else grad.add_(bias), wanted).sum()
            hidden_grad[rows] = grad @ weight
            if weight_grad is not None and weight_grad.dtype == grad.dtype:
                weight_grad.addmm_(grad[:, :size].T, hidden[rows])
            elif weight_grad is not None:
                shrink = _headroom(hidden[rows])
                weight_grad.addcmul_((grad.T @ (hidden[rows] / shrink))[:size], shrink)
            if bias_grad is not None:
                bias_grad += grad[:, :size].sum(0, dtype=bias_grad.dtype)
        ctx.save_for_backward(hidden_grad, weight_grad, bias_grad)
        return total

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *(None if saved is None else saved * grad for saved in ctx.saved_tensors), None


@dataclass
class LossMeter:
    """Summed losses and their numbers of targets, by name."""

    sums: dict[str, tuple[float, int]] = field(default_factory=dict)

    def add(self, name: str, total: float, count: int) -> None:
        if count:
            so_far, counted = self.sums.get(name, (0.0, 0))
            self.sums[name] = (so_far + total, counted + count)

    @classmethod
    def of(cls, meters: Iterable["LossMeter"]) -> "LossMeter":
        whole = cls()
        for name, (total, count) in (entry for each in meters for entry in each.sums.items()):
            whole.add(name, total, count)
        return whole

    @property
    def targets(self) -> int:
        return sum(count for _, count in self.sums.values())

    @property
    def is_finite(self) -> bool:
        return all(math.isfinite(total) for total, _ in self.sums.values())

    def means(self) -> dict[str, float]:
        return {name: total / count for name, (total, count) in sorted(self.sums.items())}

    def mean(self) -> float:
        """Return the mean loss over all targets, or NaN if there are none."""
        return sum(total for total, _ in self.sums.values()) / (self.targets or math.nan)
