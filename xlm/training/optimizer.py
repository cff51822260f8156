"""The optimisers of a run, behind one interface."""

import math
from typing import Any

import torch

from xlm.config import TrainOptions
from xlm.tasks.network import Network
from xlm.training.muon import Muon

_BETAS = (0.9, 0.98)
_EMBEDDING_BETAS = (0.7, 0.99)  # beside Muon
# Beside Muon, AdamW's rate for embeddings and norms is this times --lr times their first deviation.
_EMBEDDING_RATE = 20


class Optimizer:
    def __init__(self, network: Network, options: TrainOptions) -> None:
        self._clip = options.clip
        self._parameters = [p for p in network.parameters() if p.requires_grad]
        in_blocks = {p for p in network.transformer.blocks.parameters() if p.dim() == 2}
        matrices = [p for p in self._parameters if p in in_blocks]
        others = {"params": [p for p in self._parameters if p not in in_blocks], "weight_decay": 0}
        groups = [{"params": matrices, "weight_decay": options.weight_decay}, others]
        lr, optim = options.peak_lr, torch.optim
        self._parts: list[optim.Optimizer]
        match options.optimizer:
            case "muon":
                rate = lr * _EMBEDDING_RATE * network.transformer.config.embed_std
                self._parts = [
                    Muon([{"params": matrices}], lr, options.weight_decay),
                    optim.AdamW([others], rate, _EMBEDDING_BETAS, fused=True),
                ]
            case "adamw":
                self._parts = [optim.AdamW(groups, lr, _BETAS, fused=True)]
            case "adam":
                self._parts = [optim.Adam([{"params": self._parameters}], lr, _BETAS, fused=True)]
            case "sgd":
                self._parts = [optim.SGD(self._parameters, lr, momentum=0.9)]
            case _:
                self._parts = [optim.Adagrad(self._parameters, lr)]
        self._peaks = [group["lr"] for group in self._groups()]

    def _groups(self) -> list[dict[str, Any]]:
        return [group for part in self._parts for group in part.param_groups]

    def __repr__(self) -> str:
        return "\n".join(map(repr, self._parts))

    def step(self, targets: int, rate_factor: float) -> bool:
        """Apply gradients that are sums over `targets`. If they are not finite, return False."""
        gradients = [p.grad for p in self._parameters if p.grad is not None]
        norm = float(torch.nn.utils.get_total_norm(gradients, foreach=True)) / targets
        if not math.isfinite(norm):
            return False
        clipping = self._clip / norm if 0 < self._clip < norm else 1
        torch._foreach_mul_(gradients, clipping / targets)
        for group, peak in zip(self._groups(), self._peaks, strict=True):
            group["lr"] = peak * rate_factor
        for part in self._parts:
            part.step()
        return True

    def zero_grad(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    def state(self) -> list[dict[int, Any]]:
        """The moments alone: rates and the like always come from the options."""
        return [part.state_dict()["state"] for part in self._parts]

    def load_state(self, states: list[dict[int, Any]]) -> None:
        for part, state in zip(self._parts, states, strict=True):
            part.load_state_dict(
                {"state": state, "param_groups": part.state_dict()["param_groups"]}
            )
