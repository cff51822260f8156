"""A model's losses on validation data, with the scores that come from the same pass."""

import functools
import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from xlm.errors import warn
from xlm.nn.loss import LossMeter
from xlm.tasks.base import Task
from xlm.tasks.batch import Batch, Feed

TaskFeed = tuple[Task, Feed]
Map = Callable[[Callable[[Any], Any], Sequence[Any]], Iterable[Any]]  # as the built-in one


@dataclass(frozen=True)
class _BatchLoss:
    """One loss of one batch. It is on the CPU, so that it can be sent to another process."""

    name: str
    total: float
    targets: int
    counts: dict[str, Tensor]  # as in `Loss.counts`


@dataclass
class _Tally:
    """What a task's `scores` needs beside a loss: its feed, and the sums of its counts."""

    feed: Feed
    counts: dict[str, Tensor] = field(default_factory=dict)

    def add(self, counts: dict[str, Tensor]) -> None:
        for kind, count in counts.items():
            self.counts[kind] = self.counts.get(kind, 0) + count


@dataclass(frozen=True)
class RowLosses:
    bytes_per_token: float | None
    rows: list[tuple[float, int]] = field(default_factory=list)  # each one's sum and its targets


def row_losses(feeds: Sequence[TaskFeed]) -> dict[str, RowLosses]:
    """Return the loss of each window or row that `validation_scores` reads, by OBJECTIVE/LANG."""
    by_name: dict[str, RowLosses] = {}
    for task, feed in feeds:
        for index in range(len(feed.batches)):
            for loss in _batch_losses(task, feed, index, rows=1):
                losses = by_name.setdefault(loss.name, RowLosses(feed.bytes_per_token))
                losses.rows.append((loss.total, loss.targets))
    return by_name


def validation_batches(task: Task, feed: Feed, index: int) -> list[Batch]:
    """Return the batches at a feed's `index`, with the same masks in every run."""
    rng = torch.Generator().manual_seed(index)
    return task.batches(feed.sides(index), feed.languages, rng)


def validation_scores(
    feeds: Sequence[TaskFeed],
    micro_batch_size: int | None,
    *,
    probe: bool = False,
    share: Map = map,
) -> dict[str, float]:
    """Return every loss with its task's scores, and `loss`: the mean over tasks of their means.

    The tasks must be in evaluation mode. `probe` stops each feed at its first batch with targets,
    which is enough to learn the names of the scores. `share` can shard batches across processes.
    """
    meters: dict[Task, LossMeter] = {}
    tallies: dict[str, _Tally] = {}  # by the loss's name
    for task, feed in feeds:
        meter = meters.setdefault(task, LossMeter())
        losses_at = functools.partial(_batch_losses, task, feed, rows=micro_batch_size)
        for losses in share(losses_at, range(len(feed.batches))):
            for loss in losses:
                meter.add(loss.name, loss.total, loss.targets)
                tallies.setdefault(loss.name, _Tally(feed)).add(loss.counts)
            if probe and any(loss.targets for loss in losses):
                break
    return _named_scores(meters, tallies)


@torch.no_grad()
def _batch_losses(task: Task, feed: Feed, index: int, rows: int | None) -> list[_BatchLoss]:
    losses = []
    for batch in validation_batches(task, feed, index):
        for micro_batch in batch.split(rows):
            for name, loss in task.losses(micro_batch).items():
                counts = {kind: count.cpu() for kind, count in loss.counts.items()}
                losses.append(_BatchLoss(name, float(loss.logged), loss.count, counts))
    return losses


def _named_scores(meters: dict[Task, LossMeter], tallies: dict[str, _Tally]) -> dict[str, float]:
    # Each task weighs alike, and so does each of its languages, however much text it has.
    task_losses = []
    for meter in meters.values():
        if meter.targets:
            task_losses.append(statistics.fmean(meter.means().values()))
    if not task_losses:
        return {}

    scores = {"loss": statistics.fmean(task_losses)}
    for task, meter in meters.items():
        for name, mean_loss in meter.means().items():
            if f"{name}/loss" in scores:
                warn(f"two tasks call their batches {name}, so only the last one's scores show")
            scores[f"{name}/loss"] = mean_loss
            _, targets = meter.sums[name]
            tally = tallies[name]
            for metric, score in task.scores(tally.feed, mean_loss, targets, tally.counts).items():
                scores[f"{name}/{metric}"] = score
    return scores
