"""Prompts as ids, and running any number of them in batches of similar length."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from tqdm import tqdm

from xlm.errors import is_out_of_memory
from xlm.nn.decode_step import Inputs
from xlm.nn.ops import to_device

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
    spared: Sequence[int] = ()  # tokens to which the search's bias does not apply
    terms: Sequence[tuple[str, str]] = ()  # words of a source, and all that a draft offers for them


def prompt_inputs(prompts: Sequence[Prompt], device: torch.device, time: int = 0) -> Inputs:
    """Return the prompts as right-padded tensors [batch, time], by default of the longest's."""
    time = time or max(len(prompt.ids) for prompt in prompts)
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
        added = pad_sequence(rows, batch_first=True)
        added = to_device(F.pad(added, (0, 0, 0, time - added.size(1))), device)
    return Inputs(
        tokens=_padded(tokens, time, device),
        positions=_padded(positions, time, device),
        segments=_padded(segments, time, device),
        added=added,
    )


def _padded(rows: Sequence[Sequence[int]], time: int, device: torch.device) -> Tensor:
    """Right-pad rows with 0. The padding id does not matter, as no real token attends to it."""
    padded_rows = [list(row) + [0] * (time - len(row)) for row in rows]
    return to_device(torch.tensor(padded_rows), device)


def in_batches(
    prompts: Sequence[Prompt], size: int, run: Callable[[list[Prompt]], Sequence[Result]]
) -> list[Result]:
    """Call `run` on batches of similar length, and return the results in the prompts' order.

    If a batch does not fit in memory, it and the later ones are halved, which changes no result.
    """
    by_length = sorted(range(len(prompts)), key=lambda index: len(prompts[index].ids))
    results: dict[int, Result] = {}
    # With None, tqdm shows the bar only on a terminal.
    disable = None if log.isEnabledFor(logging.INFO) else True
    with tqdm(
        total=len(prompts), unit="text", disable=disable, delay=_PROGRESS_DELAY, leave=False
    ) as progress:
        while len(results) < len(prompts):
            indices = by_length[len(results) : len(results) + size]
            batch = [prompts[index] for index in indices]
            try:
                batch_results = run(batch)
            except RuntimeError as error:
                if len(batch) == 1 or not is_out_of_memory(error):
                    raise
                size = len(batch) // 2
                log.debug("%d prompts do not fit in memory; trying %d.", len(batch), size)
                continue
            results.update(zip(indices, batch_results, strict=True))
            progress.update(len(batch))
    return [results[index] for index in range(len(prompts))]
