"""Prompts as ids, and running any number of them in batches of similar length."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from tqdm import tqdm

from xlm.nn.decode_step import Inputs

log = logging.getLogger(__name__)

Result = TypeVar("Result")

_PROGRESS_DELAY = 2  # Seconds without a progress bar, which a short job is better without.


@dataclass(frozen=True)
class Prompt:
    ids: Sequence[int]
    max_new: int = 0
    prefix: int = 0  # length of the prefix with bidirectional attention
    positions: Sequence[int] | None = None  # New tokens count on from the last position,
    segments: Sequence[int] | None = None  # and stay in the last segment.
    seed: int = 0
    added: Sequence[Sequence[int]] | None = None  # tag ids per token; new ones copy the last's
    may_copy: bool = False  # whether the prompt's tokens are exempt from the repetition penalty
    min_new: int = 0  # <eos> is forbidden before this many new tokens


def prompt_inputs(prompts: Sequence[Prompt], device: torch.device) -> Inputs:
    """Return the prompts as right-padded tensors [batch, time]."""
    tokens = []
    positions = []
    segments = []
    for prompt in prompts:
        tokens.append(prompt.ids)
        positions.append(prompt.positions or range(len(prompt.ids)))
        segments.append(prompt.segments or [0] * len(prompt.ids))
    added = None
    if prompts[0].added is not None:
        rows = [torch.tensor(prompt.added) for prompt in prompts]
        added = pad_sequence(rows, batch_first=True).to(device)
    return Inputs(
        tokens=_padded(tokens, device),
        positions=_padded(positions, device),
        segments=_padded(segments, device),
        added=added,
    )


def _padded(rows: Sequence[Sequence[int]], device: torch.device) -> Tensor:
    """Right-pad rows with 0. The padding id does not matter, as no real token attends to it."""
    longest = max(len(row) for row in rows)
    padded_rows = [list(row) + [0] * (longest - len(row)) for row in rows]
    return torch.tensor(padded_rows, device=device)


def in_batches(
    prompts: Sequence[Prompt], size: int, run: Callable[[list[Prompt]], Sequence[Result]]
) -> list[Result]:
    """Call `run` on batches of similar length, and return the results in the prompts' order."""
    by_length = sorted(range(len(prompts)), key=lambda index: len(prompts[index].ids))
    results: dict[int, Result] = {}
    # With None, tqdm shows the bar only on a terminal.
    disable = None if log.isEnabledFor(logging.INFO) else True
    with tqdm(
        total=len(prompts), unit="text", disable=disable, delay=_PROGRESS_DELAY, leave=False
    ) as progress:
        for start in range(0, len(by_length), size):
            indices = by_length[start : start + size]
            batch = [prompts[index] for index in indices]
            results.update(zip(indices, run(batch), strict=True))
            progress.update(len(batch))
    return [results[index] for index in range(len(prompts))]
