"""The optimizers, Muon among them, and the learning-rate schedule.

Muon (Jordan et al., 2024) is momentum with each matrix's update made roughly orthogonal. torch's
own works in bfloat16 only, which most CPUs emulate very slowly, and on one matrix at a time.
"""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from xlm.config import TrainOptions
from xlm.nn.adapters import Adapter
from xlm.nn.device import has_bfloat16
from xlm.nn.transformer import Block
from xlm.training.state import Progress

if TYPE_CHECKING:
    from xlm.distributed.single import Strategy

_BETAS = (0.9, 0.98)
_EMBEDDING_BETAS = (0.7, 0.99)  # for the AdamW that accompanies Muon
# With Muon, AdamW's learning rate for embeddings and norms is this * --lr * the embeddings' std.
_EMBEDDING_LR_SCALE = 20
_COUNTED_LR_SCALE = 4  # for a causal model with --count-init, see count_init.py
_DECAY_SHARE = 0.7  # of the budget, for the linear schedule
_WARMUP_WITHOUT_BUDGET = 200  # updates
# Newton–Schulz steps x -> ax + bx³ + cx⁵. The quick ones are minimax fits that take singular values
# down to 2% of the largest into 0.9–1.12; on narrow models they learn as well as the usual five.
_QUICK = [(7.642, -21.491, 15.482), (3.199, -2.354, 0.479), (2.224, -1.581, 0.4)]
_USUAL = [(3.4445, -4.7750, 2.0315)] * 5
_MAX_QUICK_WIDTH = 256


class Optimizer:
    """One or two of torch's optimizers, as --optimizer says, behind one interface."""

    def __init__(self, strategy: "Strategy") -> None:
        network, options = strategy.trained, strategy.trained.options
        self._strategy, self._parameters = strategy, strategy.parameters
        blocks = [module for module in network.modules() if isinstance(module, Block | Adapter)]
        blocks += network.transformer.layers  # A researcher's own blocks may be of any class.
        named = (each for block in blocks for each in block.named_parameters())
        in_blocks = {p for name, p in named if p.dim() == 2 and not name.endswith("rows.weight")}
        matrices = [p for p in self._parameters if p in in_blocks]
        others = {"params": [p for p in self._parameters if p not in in_blocks], "weight_decay": 0}
        groups = [{"params": matrices, "weight_decay": options.weight_decay}, others]
        lr, optim = options.peak_lr, torch.optim
        self._inner: list[optim.Optimizer]
        match options.optimizer:
            case "muon":
                is_slow = options.count_init and options.task == "causal"
                scale = _COUNTED_LR_SCALE if is_slow else _EMBEDDING_LR_SCALE
                adamw_lr = lr * scale * network.transformer.config.embed_std
                self._inner = [
                    Muon([{"params": matrices}], lr, options.weight_decay, layout=strategy),
                    optim.AdamW([others], adamw_lr, _EMBEDDING_BETAS, fused=True),
                ]
            case "adamw":
                self._inner = [optim.AdamW(groups, lr, _BETAS, fused=True)]
            case "adam":
                self._inner = [optim.Adam([{"params": self._parameters}], lr, _BETAS, fused=True)]
            case "sgd":
                self._inner = [optim.SGD(self._parameters, lr, momentum=0.9)]
            case _:
                self._inner = [optim.Adagrad(self._parameters, lr)]
        self._peak_lrs = [group["lr"] for group in self._groups()]
        self._sparse = None
        if (embedding := network.transformer.embedding).sparse:
            from xlm.training.sparse_adam import SparseAdam

            self._sparse = SparseAdam(self._inner[-1], embedding.weight)

    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self._inner for group in optimizer.param_groups]

    def __repr__(self) -> str:
        return "\n".join(map(repr, self._inner))

    def step(self, factor: float) -> None:
        """Take an optimizer step, with each group's learning rate at `factor` times its peak."""
        for group, peak in zip(self._groups(), self._peak_lrs, strict=True):
            group["lr"] = peak * factor
        if self._sparse:
            self._sparse.step()
        for optimizer in self._inner:
            optimizer.step()

    def zero_grad(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    def state(self) -> list[dict[int, Any]]:
        """Return the per-parameter optimizer state. Hyperparameters come from the options."""
        return [
            {
                index: {name: self._strategy.to_save(entry) for name, entry in entries.items()}
                for index, entries in sorted(optimizer.state_dict()["state"].items())
            }
            for optimizer in self._inner
        ]

    def load_state(self, states: list[dict[int, Any]]) -> None:
        for optimizer, saved in zip(self._inner, states, strict=True):
            parameters = [p for group in optimizer.param_groups for p in group["params"]]
            state = {
                index: {n: self._strategy.to_load(m, parameters[index]) for n, m in entries.items()}
                for index, entries in saved.items()
            }
            optimizer.load_state_dict(optimizer.state_dict() | {"state": state})


def lr_factor(options: TrainOptions, progress: Progress, epoch_length: int) -> float:
    """Return the next update's learning rate over the peak. The budget ending first sets it."""
    done = progress.update - progress.leg_update
    updates = progress.last_update(options, epoch_length) - progress.leg_update
    seconds = 60 * (options.max_minutes or math.inf) - progress.leg_seconds
    by_time = (progress.seconds - progress.leg_seconds) / seconds
    spent = progress.share_spent(options, epoch_length)

    if options.warmup >= 1 or not options.warmup:
        ramp = (done + 1) / max(1, options.warmup)
    elif updates == seconds == math.inf:
        ramp = (done + 1) / _WARMUP_WITHOUT_BUDGET
    else:
        ramp = max((done + 1) / updates, by_time, 1e-4) / options.warmup

    decay = {
        "linear": min(1, (1 - spent) / _DECAY_SHARE),
        "cosine": (1 + math.cos(math.pi * spent)) / 2,
        "inverse-sqrt": max(1, ramp) ** -0.5,
        "constant": 1,
        "plateau": 0.5**progress.halvings,
    }[options.schedule]
    return float(min(ramp, max(decay, options.min_lr / options.peak_lr)))


def orthogonalise(matrices: Tensor) -> Tensor:
    """Push the singular values of `matrices` [n, rows, columns] to about 1, by Newton–Schulz."""
    if matrices.size(1) > matrices.size(2):
        return orthogonalise(matrices.mT).mT
    is_quick = matrices.size(1) <= _MAX_QUICK_WIDTH
    x: Tensor = matrices.bfloat16() if not is_quick and has_bfloat16(matrices.device) else matrices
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


class ShardLayout:
    """How weights are sharded across ranks. This base class keeps them whole in one process."""

    def local(self, tensor: Tensor) -> Tensor:
        """Return this rank's shard of `tensor`."""
        return tensor

    def by_owner(self, work: Callable[[Tensor], Tensor], stack: Tensor, rows: int) -> Tensor:
        """Apply `work` to full matrices of `rows` rows; `stack` holds this rank's shards."""
        return work(stack)


class Muon(torch.optim.Optimizer):
    def __init__(
        self,
        matrices: ParamsT,
        lr: float,
        weight_decay: float,
        momentum: float = 0.85,
        layout: ShardLayout | None = None,
    ) -> None:
        super().__init__(matrices, {"lr": lr, "weight_decay": weight_decay, "momentum": momentum})
        self._layout = layout or ShardLayout()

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
                lr = group["lr"] * max(1, rows / columns) ** 0.5
                torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])
                torch._foreach_add_(weights, steps.unbind(), alpha=-lr)

    def _nesterov(self, matrices: list[Tensor], momentum: float) -> Tensor:
        for matrix in matrices:
            if not self.state[matrix]:
                self.state[matrix]["momentum"] = torch.zeros_like(matrix)
        gradients = [self._layout.local(m.grad) for m in matrices if m.grad is not None]
        averages = [self._layout.local(self.state[matrix]["momentum"]) for matrix in matrices]
        torch._foreach_lerp_(averages, gradients, 1 - momentum)
        return torch.stack(torch._foreach_lerp(gradients, averages, momentum))
