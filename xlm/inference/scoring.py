"""The log-probability of texts, by the task that can score each."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from xlm.config import GenerateOptions
from xlm.errors import CheckpointError
from xlm.nn.ops import to_device
from xlm.tasks.base import Task
from xlm.tasks.batch import NO_TARGET, Batch
from xlm.tasks.translation import TranslationLM
from xlm.text.tokenizer import checked

_TEXTS_AT_ONCE = 512  # enough for rows of equal length to meet and share a batch
# These bound the memory of a forward pass, and of its logits (64 MB).
_TOKENS_AT_ONCE = 2**13
_LOGITS_AT_ONCE = 2**24
# These `losses` are plain cross-entropies, which can be computed for each row of a shared batch.
_CROSS_ENTROPIES = (Task.losses, TranslationLM.losses)


@dataclasses.dataclass(frozen=True)
class Score:
    """A text's log-probability in nats, summed over its predicted tokens."""

    log_probability: float
    tokens: int

    @property
    def perplexity(self) -> float:
        return math.exp(-self.log_probability / max(1, self.tokens))


def scoring_batches(
    tasks: Mapping[str, Task], text: str, options: GenerateOptions
) -> tuple[Task, list[Batch]]:
    """Return the task that scores a text, and its batches for it."""
    text = checked(text)
    # A task of plain text would take a record or a pair too, so it is asked last.
    for task in sorted(
        tasks.values(), key=lambda task: (not task.data.layout, not task.data.parallel)
    ):
        batches = task.scoring_batches(text, options)
        if batches is not None:
            return task, batches
    raise CheckpointError(
        f"this {'+'.join(tasks)} model cannot score {text[:40]!r}. Causal and masked models score "
        "a text, models that translate score source<TAB>target, and prompted ones a record."
    )


def score_texts(
    tasks: Mapping[str, Task], texts: Sequence[str], options: GenerateOptions
) -> Iterator[Score]:
    for start in range(0, len(texts), _TEXTS_AT_ONCE):
        yield from _score_together(tasks, texts[start : start + _TEXTS_AT_ONCE], options)


@torch.inference_mode()
def _score_together(
    tasks: Mapping[str, Task], texts: Sequence[str], options: GenerateOptions
) -> list[Score]:
    totals = _Totals(len(texts))
    for index, text in enumerate(texts):
        task, batches = scoring_batches(tasks, text, options)
        for batch in batches:
            rows_that_fit = _TOKENS_AT_ONCE // max(1, batch.tokens.size(1))
            batch_rows = max(1, min(options.batch_size, rows_that_fit))
            for part in batch.split(batch_rows):
                totals.add(index, task, part, batch_rows)
    return totals.scores()


class _Totals:
    """Sums each text's losses. Rows of equal length wait to share a batch, with no padding."""

    def __init__(self, texts: int) -> None:
        self._sums = torch.zeros(texts, 2, dtype=torch.float64)  # the loss, and the targets
        # By task, batch name and length: the batches, and the text that each of their rows is of.
        self._waiting: dict[tuple[Task, str, int], tuple[list[Batch], list[int]]] = {}

    def add(self, text_index: int, task: Task, batch: Batch, batch_rows: int) -> None:
        if not _can_share(task, batch):
            self._sums[text_index] += _batch_loss(task, batch)
            return
        key = (task, batch.name, batch.tokens.size(1))
        batches, text_indices = self._waiting.setdefault(key, ([], []))
        batches.append(batch)
        text_indices += [text_index] * len(batch.tokens)
        if len(text_indices) >= batch_rows:
            self._run(key)

    def scores(self) -> list[Score]:
        for key in list(self._waiting):
            self._run(key)
        return [Score(-loss, round(targets)) for loss, targets in self._sums.tolist()]

    def _run(self, key: tuple[Task, str, int]) -> None:
        task, _, _ = key
        batches, text_indices = self._waiting.pop(key)
        self._sums.index_add_(0, torch.tensor(text_indices), _row_losses(task, _joined(batches)))


def _can_share(task: Task, batch: Batch) -> bool:
    is_plain_batch = type(batch) is Batch and batch.parts is None and batch.added is None
    return is_plain_batch and type(task).losses in _CROSS_ENTROPIES


def _batch_loss(task: Task, batch: Batch) -> Tensor:
    """Return the summed loss and the number of targets, as the task itself computes them."""
    losses = task.losses(batch)
    if batch.name in losses:  # Beside the batch's own loss, any others are auxiliary.
        losses = {batch.name: losses[batch.name]}
    total = sum(float(loss.logged) for loss in losses.values())
    count = sum(loss.count for loss in losses.values())
    return torch.tensor([total, count], dtype=torch.float64)


def _joined(batches: Sequence[Batch]) -> Batch:
    """Return one batch with the rows of all `batches`."""
    tensors: dict[str, Any] = {}
    for name, value in vars(batches[0]).items():
        if isinstance(value, Tensor):
            tensors[name] = torch.cat([getattr(batch, name) for batch in batches])
    return dataclasses.replace(batches[0], **tensors)


def _row_losses(task: Task, batch: Batch) -> Tensor:
    """Return the summed loss and the number of targets of each row: [rows, 2]."""
    transformer = task.transformer.through(batch.adapter)
    has_target = batch.targets != NO_TARGET  # [rows, time]
    hidden = task.hidden(batch, select=has_target)  # [n, dim]
    targets = to_device(batch.targets[has_target], transformer.device)  # [n]

    chunk_size = max(1, _LOGITS_AT_ONCE // transformer.config.vocab_size)
    chunk_losses = []
    for states, ids in zip(hidden.split(chunk_size), targets.split(chunk_size), strict=True):
        logits = transformer.logits(states).float()
        chunk_losses.append(F.cross_entropy(logits, ids, reduction="none"))
    losses = torch.zeros(has_target.shape, dtype=torch.float64)
    losses[has_target] = torch.cat(chunk_losses).cpu().double()
    return torch.stack([losses.sum(1), has_target.sum(1)], 1)
