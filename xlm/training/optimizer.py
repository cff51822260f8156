"""The optimisers of a run, behind one interface."""

from typing import Any

import torch

from xlm.nn.adapter import Adapter
from xlm.nn.blocks import Block
from xlm.training.engine import Engine, Gradient
from xlm.training.muon import Muon

_BETAS = (0.9, 0.98)
_EMBEDDING_BETAS = (0.7, 0.99)  # beside Muon
# Beside Muon, AdamW's rate for embeddings and norms is this times --lr times their first deviation.
_EMBEDDING_RATE = 20


class Optimizer:
    def __init__(self, engine: Engine) -> None:
        network, options = engine.trained, engine.trained.options
        self._engine, self._clip, self._parameters = engine, options.clip, engine.parameters
        blocks = (module for module in network.modules() if isinstance(module, Block | Adapter))
        named = (each for block in blocks for each in block.named_parameters())
        in_blocks = {p for name, p in named if p.dim() == 2 and not name.endswith("rows.weight")}
        matrices = [p for p in self._parameters if p in in_blocks]
        others = {"params": [p for p in self._parameters if p not in in_blocks], "weight_decay": 0}
        groups = [{"params": matrices, "weight_decay": options.weight_decay}, others]
        lr, optim = options.peak_lr, torch.optim
        self._parts: list[optim.Optimizer]
        match options.optimizer:
            case "muon":
                rate = lr * _EMBEDDING_RATE * network.transformer.config.embed_std
                self._parts = [
                    Muon([{"params": matrices}], lr, options.weight_decay, layout=engine),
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

    def step(self, gradient: Gradient, rate_factor: float) -> None:
        grads = [self._engine.local(p.grad) for p in self._parameters if p.grad is not None]
        clipping = self._clip / gradient.norm if 0 < self._clip < gradient.norm else 1
        torch._foreach_mul_(grads, clipping * gradient.unit)
        for group, peak in zip(self._groups(), self._peaks, strict=True):
            group["lr"] = peak * rate_factor
        for part in self._parts:
            part.step()

    def zero_grad(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    def state(self) -> list[dict[int, Any]]:
        """The moments alone: rates and the like always come from the options."""
        return [
            {
                index: {name: self._engine.to_save(moment) for name, moment in moments.items()}
                for index, moments in sorted(part.state_dict()["state"].items())
            }
            for part in self._parts
        ]

    def load_state(self, states: list[dict[int, Any]]) -> None:
        for part, saved in zip(self._parts, states, strict=True):
            parameters = [p for group in part.param_groups for p in group["params"]]
            state = {
                index: {n: self._engine.to_load(m, parameters[index]) for n, m in moments.items()}
                for index, moments in saved.items()
            }
            part.load_state_dict(part.state_dict() | {"state": state})
