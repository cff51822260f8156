"""A model's losses on validation data, with the scores that come from the same pass."""

import functools
import statistics
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from xlm.errors import warn
from xlm.nn.loss import LossMeter
from xlm.tasks.base import Task
from xlm.tasks.batch import Batch, Feed

TaskFeed = tuple[Task, Feed]
Map = Callable[[Callable[[Any], Any], Sequence[Any]], Iterable[Any]]  # as the built-in one
_Scored = tuple[str, float, int, dict[str, Tensor]]  # a loss's name, sum, targets and counts


def validation_batches(task: Task, feed: Feed, index: int) -> list[Batch]:
    rng = torch.Generator().manual_seed(index)  # the same masks in every run
    return task.batches(feed.sides(index), feed.languages, rng)


@torch.no_grad()
def _score_batch(task: Task, feed: Feed, index: int, rows: int | None) -> list[_Scored]:
    batches = validation_batches(task, feed, index)
    return [
        (name, float(loss.logged), loss.count, {kind: n.cpu() for kind, n in loss.counts.items()})
        for batch in batches
        for part in batch.split(rows)
        for name, loss in task.losses(part).items()
    ]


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
    counted: dict[str, tuple[Feed, dict[str, Tensor]]] = {}
    for task, feed in feeds:
        meter = meters.setdefault(task, LossMeter())
        score = functools.partial(_score_batch, task, feed, rows=micro_batch_size)
        for losses in share(score, range(len(feed.batches))):
            for name, total, targets, more in losses:
                meter.add(name, total, targets)
                _, counts = counted.setdefault(name, (feed, {}))
                counts |= {kind: counts.get(kind, 0) + n for kind, n in more.items()}
            if probe and any(targets for _, _, targets, _ in losses):
                break
    if not (means := [statistics.fmean(t.means().values()) for t in meters.values() if t.sums]):
        return {}
    scores = {"loss": statistics.fmean(means)}
    for task, meter in meters.items():
        for name, mean in meter.means().items():
            if f"{name}/loss" in scores:
                warn(f"two tasks call their batches {name}, so only the last one's scores show")
            feed, counts = counted[name]
            own = {"loss": mean} | task.scores(feed, mean, meter.sums[name][1], counts)
            scores |= {f"{name}/{metric}": value for metric, value in own.items()}
    return scores
