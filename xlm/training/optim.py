"""The optimizer of a run, its loss scaling, and the learning-rate schedule."""

import math
from typing import Any

import torch
from torch import Tensor

from xlm.config import TrainOptions
from xlm.distributed.single import Strategy
from xlm.training.muon import Muon
from xlm.training.sparse_adam import SparseAdam
from xlm.training.state import Progress

_BETAS = (0.9, 0.98)  # the Transformer's
_EMBEDDING_BETAS = (0.7, 0.99)  # beside Muon; a token's gradient comes seldom, and soon goes stale
# Beside Muon, AdamW's learning rate is --lr times the embeddings' initial std times this.
_EMBEDDING_LR_SCALE = 20
_SLOW_EMBEDDING_LR_SCALE = 4  # keeps what --count-init has put there
_SGD_MOMENTUM = 0.9

_DECAY_SHARE = 0.7  # of the budget, for the linear schedule
_WARMUP_WITHOUT_BUDGET = 200  # updates
_LEAST_RAMP = 1e-4  # of a budget in minutes: the first update comes before any time has passed
_SCALE_GROWTH_INTERVAL = 1000  # updates without overflow, after which the loss scale doubles


class Optimizer:
    """One or two of torch's optimizers, as --optimizer says, behind one interface."""

    def __init__(self, strategy: Strategy, slow_embeddings: bool = False) -> None:
        self._strategy = strategy
        self.parts = _make_optimizers(strategy, slow_embeddings)
        self._peak_lrs = [group["lr"] for group in self._groups()]
        self._sparse_adam = None
        embedding = strategy.trained.transformer.embedding
        if embedding.sparse:
            self._sparse_adam = SparseAdam(self.parts[-1], embedding.weight)

    def _groups(self) -> list[dict[str, Any]]:
        groups = []
        for optimizer in self.parts:
            groups += optimizer.param_groups
        return groups

    def __repr__(self) -> str:
        return "\n".join(repr(optimizer) for optimizer in self.parts)

    def step(self, lr_factor: float) -> None:
        """Take an optimizer step, with each group's learning rate at `lr_factor` times its peak."""
        for group, peak in zip(self._groups(), self._peak_lrs, strict=True):
            group["lr"] = peak * lr_factor
        if self._sparse_adam:
            self._sparse_adam.step()
        for optimizer in self.parts:
            optimizer.step()

    def zero_grad(self) -> None:
        for parameter in self._strategy.parameters:
            parameter.grad = None

    def state(self) -> list[dict[int, Any]]:
        """Return each optimizer's state by parameter. Hyperparameters come from the options."""
        to_save = self._strategy.to_save
        states = []
        for optimizer in self.parts:
            state = {}
            for index, tensors in sorted(optimizer.state_dict()["state"].items()):
                state[index] = {name: to_save(tensor) for name, tensor in tensors.items()}
            states.append(state)
        return states

    def load_state(self, states: list[dict[int, Any]]) -> None:
        to_load = self._strategy.to_load
        for optimizer, saved in zip(self.parts, states, strict=True):
            parameters = []
            for group in optimizer.param_groups:
                parameters += group["params"]
            state = {}
            for index, tensors in saved.items():
                parameter = parameters[index]
                state[index] = {name: to_load(value, parameter) for name, value in tensors.items()}
            optimizer.load_state_dict(optimizer.state_dict() | {"state": state})


def _make_optimizers(strategy: Strategy, slow_embeddings: bool) -> list[torch.optim.Optimizer]:
    """State is saved by a parameter's place in its optimizer, so these orders must stay."""
    network = strategy.trained
    options = network.options
    parameters = strategy.parameters
    lr = options.peak_lr

    # Only the blocks' matrices have weight decay, and only they go to Muon.
    block_matrices = network.block_matrices()
    matrices = [parameter for parameter in parameters if parameter in block_matrices]
    others = [parameter for parameter in parameters if parameter not in block_matrices]
    matrix_group = {"params": matrices, "weight_decay": options.weight_decay}
    other_group = {"params": others, "weight_decay": 0}

    match options.optimizer:
        case "muon":
            scale = _SLOW_EMBEDDING_LR_SCALE if slow_embeddings else _EMBEDDING_LR_SCALE
            adamw_lr = lr * scale * network.transformer.config.embed_std
            return [
                Muon(
                    [matrix_group],
                    lr,
                    options.weight_decay,
                    layout=strategy,
                    rounded=strategy.rounds_products,
                ),
                torch.optim.AdamW([other_group], adamw_lr, _EMBEDDING_BETAS, fused=True),
            ]
        case "adamw":
            return [torch.optim.AdamW([matrix_group, other_group], lr, _BETAS, fused=True)]
        case "adam":
            return [torch.optim.Adam(parameters, lr, _BETAS, fused=True)]
        case "sgd":
            return [torch.optim.SGD(parameters, lr, momentum=_SGD_MOMENTUM)]
        case _:
            return [torch.optim.Adagrad(parameters, lr)]


class LossScaler:
    """Keeps float16's gradients from underflowing. In any other precision, it changes nothing."""

    def __init__(self, strategy: Strategy, progress: Progress) -> None:
        is_float16 = strategy.precision == torch.float16
        # Losses are sums. In float16, they are first brought to about the size of a mean.
        self.unit = 1 / strategy.trained.options.tokens_per_update if is_float16 else 1.0
        self._scaler = torch.amp.GradScaler(
            strategy.device.type, growth_interval=_SCALE_GROWTH_INTERVAL, enabled=is_float16
        )
        # `steady` counts the updates since the scale last changed, as torch's tracker does.
        saved = {"scale": progress.loss_scale, "_growth_tracker": progress.steady}
        self._scaler.load_state_dict(self._scaler.state_dict() | saved)

    def backward(self, total: Tensor, weight: float) -> None:
        self._scaler.scale(total).backward(torch.full_like(total, weight * self.unit))

    def unscale(self, optimizer: Optimizer) -> None:
        """Leave the gradients as those of the loss times `unit`, and adjust the scale."""
        for part in optimizer.parts:
            self._scaler.unscale_(part)
        self._scaler.update()

    def can_cure_overflow(self) -> bool:
        """Whether a gradient that was not finite may just have had too large a scale."""
        return self._scaler.is_enabled() and self._scaler.get_scale() >= 1

    def store_in(self, progress: Progress) -> None:
        """Reading the scale waits for the GPU, so it is done only for a checkpoint."""
        if self._scaler.is_enabled():
            state = self._scaler.state_dict()
            progress.loss_scale = state["scale"]
            progress.steady = state["_growth_tracker"]


def lr_factor(options: TrainOptions, progress: Progress, epoch_length: int) -> float:
    """Return the next update's learning rate over the peak. The budget ending first sets it."""
    ramp = _warmup_ramp(options, progress, epoch_length)
    spent = progress.share_spent(options, epoch_length)
    match options.schedule:
        case "linear":
            decay = min(1, (1 - spent) / _DECAY_SHARE)
        case "cosine":
            decay = (1 + math.cos(math.pi * spent)) / 2
        case "inverse-sqrt":
            decay = max(1, ramp) ** -0.5
        case "plateau":
            decay = 0.5**progress.halvings
        case _:
            decay = 1
    return float(min(ramp, max(decay, options.min_lr / options.peak_lr)))


def _warmup_ramp(options: TrainOptions, progress: Progress, epoch_length: int) -> float:
    """Return how far the warm-up is: it ends at 1, and the ramp goes on rising."""
    update = progress.update - progress.leg_update + 1  # an extended run warms up again
    is_share = 0 < options.warmup < 1
    if not is_share:
        return update / max(1, options.warmup)
    planned_updates = progress.planned_updates(options, epoch_length)
    if planned_updates == math.inf and not options.max_minutes:
        return update / _WARMUP_WITHOUT_BUDGET
    spent = max(update / planned_updates, progress.share_of_time(options), _LEAST_RAMP)
    return spent / options.warmup
