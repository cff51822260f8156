"""Prompts as ids, and running any number of them in batches of similar length."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor
from tqdm import tqdm

log = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass(frozen=True)
class Prompt:
    ids: Sequence[int]
    max_new: int = 0
    prefix: int = 0  # length of the prefix with bidirectional attention
    positions: Sequence[int] | None = None  # new tokens count on from the last position,
    segments: Sequence[int] | None = None  # and stay in the last segment
    seed: int = 0
    added: Sequence[Sequence[int]] | None = None  # tag ids per token; new ones copy the last's
    may_copy: bool = False  # whether the prompt's tokens are exempt from the repetition penalty
    min_new: int = 0  # <eos> is forbidden before this many new tokens


def padded(rows: Sequence[Sequence[int]], device: torch.device) -> Tensor:
    """Right-pad rows with 0. The padding id does not matter, as no real token attends to it."""
    longest = max(map(len, rows))
    return torch.tensor([[*row, *[0] * (longest - len(row))] for row in rows], device=device)


def prompt_tensors(prompts: Sequence[Prompt], device: torch.device) -> tuple[Tensor, ...]:
    """Return the tokens, positions and segments, each [batch, time]."""
    return (
        padded([p.ids for p in prompts], device),
        padded([p.positions or range(len(p.ids)) for p in prompts], device),
        padded([p.segments or [0] * len(p.ids) for p in prompts], device),
    )


def in_batches(
    prompts: Sequence[Prompt], size: int, run: Callable[[list[Prompt]], Sequence[T]]
) -> list[T]:
    """Call `run` on batches of similar length, and return the results in the prompts' order."""
    order = sorted(range(len(prompts)), key=lambda index: len(prompts[index].ids))
    results: dict[int, T] = {}
    quiet = None if log.isEnabledFor(logging.INFO) else True  # None shows it on a terminal
    with tqdm(total=len(prompts), unit="text", disable=quiet, delay=2, leave=False) as bar:
        for start in range(0, len(order), size):
            batch = order[start : start + size]
            results.update(zip(batch, run([prompts[index] for index in batch]), strict=True))
            bar.update(len(batch))
    return [results[index] for index in range(len(prompts))]
