"""Padding tensors to a few sizes, for a device that pays for each new shape.

MPS compiles a graph for every operation and shape, and keeps them all (pytorch#132596). Batches of
sentences seldom have one shape twice, so without padding most of a run would be compiling.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

Forward = TypeVar("Forward", bound=Callable[..., Tensor])
OptionalTensor = TypeVar("OptionalTensor", bound=Tensor | None)

_STEPS_TO_A_POWER = 8  # Between 32 and 64 lie 40, 48 and 56, so padding adds at most a quarter.
_LEAST_TIME_STEP = 8  # tokens; padding short rows costs little


def pads_shapes(device: torch.device) -> bool:
    return device.type == "mps"


def power_of_two(size: int) -> int:
    """Round up. This is for decoding, whose steps take about as long for twice the size."""
    return 1 << (size - 1).bit_length()


def padded_size(size: int, least_step: int = 1) -> int:
    step = max(least_step, power_of_two(size) // _STEPS_TO_A_POWER)
    return step * math.ceil(size / step)


def padded_time(time: int) -> int:
    return padded_size(time, _LEAST_TIME_STEP)


def with_rows(tensor: Tensor, rows: int, value: int = 0) -> Tensor:
    """Pad the first axis. Unlike F.pad, filling and copying need no graph for the old shape."""
    padded = tensor.new_full((rows, *tensor.shape[1:]), value)
    padded[: len(tensor)] = tensor
    return padded


def padded_rows(tensor: Tensor, value: int = 0) -> Tensor:
    """Pad the first axis to one of a few sizes, if the tensor's device needs that."""
    if not pads_shapes(tensor.device):
        return tensor
    return with_rows(tensor, padded_size(len(tensor)), value)


@dataclass(frozen=True)
class BatchPadding:
    """Rows below a batch and tokens after it, which no real token attends to."""

    rows: int  # without the padding
    time: int
    is_needed: bool

    @classmethod
    def of(cls, tokens: Tensor) -> "BatchPadding":
        rows, time = tokens.shape
        return cls(rows, time, pads_shapes(tokens.device))

    def added_to(self, tensor: OptionalTensor) -> OptionalTensor:
        """Pad `tensor` [rows, time, ...] with zeros."""
        if tensor is None or not self.is_needed:
            return tensor
        shape = (padded_size(self.rows), padded_time(self.time), *tensor.shape[2:])
        padded = tensor.new_zeros(shape)
        padded[: self.rows, : self.time] = tensor
        return cast(OptionalTensor, padded)

    def prefix(self, prefix: Tensor | None) -> Tensor | None:
        """Return the prefixes of the padded batch, which end before its padding."""
        if prefix is None or not self.is_needed:
            return prefix
        return with_rows(prefix.clamp(max=self.time), padded_size(self.rows))

    def removed_from(self, states: Tensor) -> Tensor:
        if not self.is_needed:
            return states
        return states[: self.rows, : self.time].contiguous()


def in_few_shapes(forward: Forward) -> Forward:
    """Pad the arguments of `Transformer.forward` where that is needed, and cut its result back."""

    @functools.wraps(forward)
    def padded_forward(transformer: Any, tokens: Tensor, **arguments: Any) -> Tensor:
        if not pads_shapes(tokens.device):
            return forward(transformer, tokens, **arguments)

        padding = BatchPadding.of(tokens)
        select = arguments.get("select")
        if arguments.get("cache") is None:  # Decoding pads its own batches, to fit its cache.
            if arguments.get("positions") is None:  # Learned ones may end before the padding does.
                arguments["positions"] = torch.arange(padding.time, device=tokens.device)[None]
            tokens = padding.added_to(tokens)
            for name, value in arguments.items():
                if name == "prefix":
                    arguments[name] = padding.prefix(value)
                elif isinstance(value, Tensor):
                    arguments[name] = padding.added_to(value)

        states = forward(transformer, tokens, **arguments)
        return padding.removed_from(states) if select is None else states[: int(select.sum())]

    return cast(Forward, padded_forward)
