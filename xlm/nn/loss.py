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

from xlm.nn import kernels
from xlm.nn.matmul import add_product, matmul, rounds_products
from xlm.nn.ops import linear
from xlm.nn.shapes import padded_rows

# The logits of one chunk: 32 MB for a CPU's cache, and enough to keep a GPU busy.
CPU_CHUNK_LOGITS = 2**23
GPU_CHUNK_LOGITS = 2**27
_MIN_CHUNK_ROWS = 256  # Below this, the matrix multiplications become slow.
_ALIGNMENT = 8  # 16-bit matmuls on a GPU are fastest at multiples of this.
_PADDING_LOGIT = -1e4  # It gives no probability, and still fits in float16.
_IGNORED = -100  # the target that torch's cross-entropy skips
_LARGEST_EXPONENT = 700  # math.exp overflows soon after this.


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
    return math.exp(min(loss, _LARGEST_EXPONENT))


def loss_of_logits(
    logits: Tensor, targets: Tensor, smoothing: float = 0.0, rdrop: float = 0.0
) -> Loss:
    """Cross-entropy of `logits` [n, vocab] against `targets` [n]: what `output_loss` speeds up."""
    counts = {}
    if not torch.is_grad_enabled():
        counts["correct"] = _is_argmax(logits, targets).sum()
    plain = F.cross_entropy(logits, targets, reduction="sum")
    if not (smoothing or rdrop):
        return Loss(plain, len(targets), counts=counts)
    total = F.cross_entropy(logits, targets, reduction="sum", label_smoothing=smoothing)
    if rdrop:
        twins = logits.detach().roll(len(logits) // 2, 0).softmax(-1)
        pull = F.cross_entropy(logits, twins, reduction="sum")
        gradient_only = pull - pull.detach()  # The value stays that of `output_loss`.
        total = total + rdrop * gradient_only
    return Loss(total, len(targets), reported=plain, counts=counts)


def output_loss(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    smoothing: float = 0.0,
    bias: Tensor | None = None,
    rdrop: float = 0.0,
) -> Loss:
    """Cross-entropy of `hidden @ weight.T` ([n, dim], [vocab, dim]) against `targets` ([n]).

    With `rdrop`, the second half of the rows repeats the first under other dropout, and each row
    also learns its twin's prediction, with that weight. This changes only the gradient.
    """
    count = len(targets)
    hidden = padded_rows(hidden)
    ids = padded_rows(targets)  # These are tokens also in the padding, and so can be looked up.
    targets = padded_rows(targets, _IGNORED)

    counts = {}
    if torch.is_grad_enabled():
        arguments = (hidden, weight, bias, ids, count, smoothing, rdrop)
        total, plain = _ChunkedLoss.apply(*arguments)  # type: ignore[no-untyped-call]
    else:
        plain = weight.new_zeros(())
        counts["correct"] = targets.new_zeros(())
        for rows in _chunks(hidden, weight):
            chunk_loss = loss_of_logits(linear(hidden[rows], weight, bias), targets[rows])
            plain += chunk_loss.total
            counts["correct"] += chunk_loss.counts["correct"]
        total = plain
        if smoothing:
            total = plain + smoothing * _TargetMargin(hidden, weight, bias, ids, count).total
    return Loss(total, count, reported=plain if smoothing else None, counts=counts)


class _TargetMargin:
    """By how much the targets' logits exceed the mean logit, in sum.

    The loss on a uniform target is the plain loss plus this, so label smoothing needs no logits.
    """

    def __init__(
        self, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, count: int
    ) -> None:
        self._is_real = (torch.arange(len(targets), device=hidden.device) < count).to(weight.dtype)
        self._targets = targets
        self._hidden = hidden * self._is_real[:, None]
        self._directions = F.embedding(targets, weight) - weight.mean(0)  # [n, dim]
        self.total = (self._hidden * self._directions).sum()
        if bias is not None:
            self.total += ((bias.gather(0, targets) - bias.mean()) * self._is_real).sum()

    def add_gradients(
        self,
        share: float,
        hidden_grad: Tensor,
        weight_grad: Tensor | None,
        bias_grad: Tensor | None,
    ) -> None:
        """Add them in place. Autograd would make several further tensors of the weight's size."""
        hidden_grad.addcmul_(self._directions, self._is_real[:, None], value=share)
        for grad, rows in ((weight_grad, self._hidden), (bias_grad, self._is_real)):
            if grad is not None:
                grad.index_add_(0, self._targets, rows.to(grad.dtype), alpha=share)
                grad.sub_(rows.sum(0), alpha=share / len(grad))


def _is_argmax(logits: Tensor, targets: Tensor) -> Tensor:
    if logits.is_cpu and logits.dtype == torch.float32:
        # A CPU's argmax is slow, and in 32 bits ties are rare.
        return logits.gather(1, targets[:, None])[:, 0] == logits.amax(1)
    return logits.argmax(1) == targets


def _chunks(hidden: Tensor, weight: Tensor) -> list[slice]:
    """Split the rows into equal chunks, since a small last one would cost nearly as much."""
    chunk_logits = CPU_CHUNK_LOGITS if hidden.is_cpu else GPU_CHUNK_LOGITS
    rows = len(hidden)
    count = math.ceil(rows / max(_MIN_CHUNK_ROWS, chunk_logits // len(weight)))
    return [slice(rows * n // count, rows * (n + 1) // count) for n in range(count)]


class _ChunkedLoss(torch.autograd.Function):
    """The summed loss. The forward pass computes its gradients, and the backward scales them."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        count: int,
        smoothing: float,
        rdrop: float,
    ) -> tuple[Tensor, Tensor]:
        """Return the smoothed and the plain loss. Any rows after the first `count` are padding."""
        vocab_size = len(weight)
        total = weight.new_zeros(())
        hidden_grad = torch.zeros_like(hidden)
        weight_grad = torch.zeros_like(weight) if weight.requires_grad else None
        bias_grad = None if bias is None else torch.zeros_like(bias)

        smoothed = weight.new_zeros(())
        if smoothing:
            margin = _TargetMargin(hidden, weight, bias, targets, count)
            margin.add_gradients(smoothing, hidden_grad, weight_grad, bias_grad)
            smoothed += smoothing * margin.total

        mixed = _mixed_with_twins(hidden, count, rdrop)
        rounded = rounds_products(hidden, weight)
        if not rounded:
            hidden, weight, bias = _autocast(hidden, weight, bias)
            mixed = mixed.to(hidden.dtype)
        chunks = _chunks(hidden, weight)
        # One buffer serves all chunks: repeated large allocations would fragment the heap.
        most_rows = math.ceil(len(hidden) / max(1, len(chunks)))
        buffer = weight.new_empty(most_rows, len(weight))
        for rows in chunks:
            chunk = hidden[rows]
            logits = matmul(chunk, weight.T, rounded=rounded, out=buffer[: len(chunk)])
            if bias is not None:
                logits += bias
            log_probs = turn_into_gradient(logits, targets[rows, None])
            logits_grad = logits
            if rows.stop > count:
                padding = slice(max(0, count - rows.start), None)
                log_probs[padding].zero_()
                logits_grad[padding].zero_()
            total -= log_probs.sum()

            hidden_grad[rows] += matmul(logits_grad, weight, rounded=rounded)
            if weight_grad is not None:
                _add_weight_gradient(weight_grad, logits_grad, mixed[rows], rounded)
            if bias_grad is not None:
                bias_grad += logits_grad[:, :vocab_size].sum(0, dtype=bias_grad.dtype)
        hidden_grad = _mixed_with_twins(hidden_grad, count, rdrop)
        ctx.save_for_backward(hidden_grad, weight_grad, bias_grad)
        ctx.mark_non_differentiable(total)
        return total + smoothed, total

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        gradients = [None if saved is None else saved * grad for saved in ctx.saved_tensors]
        return *gradients, None, None, None, None  # The other arguments have no gradient.


def _mixed_with_twins(rows: Tensor, count: int, rdrop: float) -> Tensor:
    """Add to each of the first `count` rows `rdrop` times its difference from its twin.

    R-Drop does just this to the logits' gradient, in which the twins' common target cancels. That
    gradient is only used in products, so their far smaller tensors can be mixed instead.
    """
    if not rdrop:
        return rows
    real = rows[:count]
    return torch.cat([real + rdrop * (real - real.roll(count // 2, 0)), rows[count:]])


def turn_into_gradient(logits: Tensor, targets: Tensor) -> Tensor:
    """Overwrite `logits` with the loss's gradient. Return the log-probabilities of `targets`."""
    if kernels.can_take(logits) and logits.is_contiguous():
        rows, vocab_size = logits.shape
        logits.gather(1, targets)  # This checks the targets, as C does not.
        log_probs = logits.new_empty(targets.shape)
        kernels.call("cross_entropy", log_probs, logits, targets.contiguous(), rows, vocab_size)
        return log_probs
    if logits.element_size() > 2:
        probs = torch.softmax(logits, -1, out=logits).gather(1, targets)
        logits.scatter_(1, targets, probs - 1)
        # One token's loss is capped, at 87 in float32, but its gradient is not.
        return probs.clamp(min=torch.finfo(probs.dtype).tiny).log()
    # In 16 bits, a probability near one would round to one, but its logarithm keeps its digits.
    log_probs = torch.log_softmax(logits, -1, out=logits).gather(1, targets)
    logits.exp_().scatter_(1, targets, log_probs.expm1().to(logits.dtype))
    return log_probs.float()


def _autocast(
    hidden: Tensor, weight: Tensor, bias: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Cast to the autocast dtype once for all chunks, and pad the vocabulary to a fast size."""
    device_type = hidden.device.type
    if not (
        torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)
    ):
        return hidden, weight, bias
    dtype = torch.get_autocast_dtype(device_type)
    weight = weight.to(dtype)
    padding = -len(weight) % _ALIGNMENT
    if padding:
        if bias is None:
            bias = weight.new_zeros(len(weight))
        bias = F.pad(bias, (0, padding), value=_PADDING_LOGIT)
        weight = F.pad(weight, (0, 0, 0, padding))
    return hidden.to(dtype), weight, None if bias is None else bias.to(dtype)


def _add_weight_gradient(
    weight_grad: Tensor, logits_grad: Tensor, hidden: Tensor, rounded: bool
) -> None:
    vocab_size = len(weight_grad)  # The logits may be padded beyond it.
    if weight_grad.dtype == logits_grad.dtype:
        add_product(weight_grad, logits_grad[:, :vocab_size].T, hidden, rounded=rounded)
        return
    # A sum over the rows could overflow 16 bits, so `hidden` is first divided by a power of two.
    largest_sum = hidden.abs().sum(0, dtype=torch.float32).amax()  # A logit's gradient is ≤ 1.
    divisor = (2 * largest_sum / torch.finfo(hidden.dtype).max).clamp(min=1).log2().ceil().exp2()
    weight_grad.addcmul_((logits_grad.T @ (hidden / divisor))[:vocab_size], divisor)


@dataclass
class LossMeter:
    """Summed losses and their numbers of targets, by name."""

    sums: dict[str, tuple[float, int]] = field(default_factory=dict)

    def add(self, name: str, total: float, count: int) -> None:
        if count:
            earlier_total, earlier_count = self.sums.get(name, (0.0, 0))
            self.sums[name] = (earlier_total + total, earlier_count + count)

    @classmethod
    def of(cls, meters: Iterable["LossMeter"]) -> "LossMeter":
        """Return the sum of several meters."""
        combined = cls()
        for meter in meters:
            for name, (total, count) in meter.sums.items():
                combined.add(name, total, count)
        return combined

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
        if not self.targets:
            return math.nan
        return sum(total for total, _ in self.sums.values()) / self.targets
