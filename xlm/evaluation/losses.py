"""Adding up named losses, and scoring a model on validation feeds."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from xlm.nn.loss import Loss
from xlm.tasks.base import Task
from xlm.tasks.batch import Batch, Feed

TaskFeed = tuple[Task, Feed]


@dataclass
class Tally:
    sums: dict[str, tuple[float, int]] = field(default_factory=dict)  # name: loss, targets

    def add(self, name: str, total: float, count: int) -> None:
        if count:
            so_far, counted = self.sums.get(name, (0.0, 0))
            self.sums[name] = (so_far + total, counted + count)

    def add_losses(self, losses: Mapping[str, Loss]) -> None:
        for name, loss in losses.items():
            self.add(name, float(loss.logged), loss.count)

    def means(self) -> dict[str, float]:
        return {name: total / count for name, (total, count) in sorted(self.sums.items())}

    def mean(self) -> float:
        """Over all targets; NaN if there are none."""
        count = sum(count for _, count in self.sums.values())
        return sum(total for total, _ in self.sums.values()) / count if count else math.nan


def validation_batches(task: Task, feed: Feed, index: int) -> list[Batch]:
    rng = torch.Generator().manual_seed(index)  # the same masks in every run
    return task.batches(feed.sides(index), feed.languages, rng)


@torch.no_grad()
def validation_scores(
    feeds: Sequence[TaskFeed], micro_batch_size: int | None, *, probe: bool = False
) -> dict[str, float]:
    """Every loss with its task's scores, and `loss`: the mean over tasks of each task's mean.

    The tasks must be in evaluation mode. A `probe` stops each feed as soon as it has had targets,
    which is enough to learn the names of the scores.
    """
    tallies: dict[Task, Tally] = {}
    counted: dict[str, tuple[Feed, dict[str, Tensor]]] = {}
    for task, feed in feeds:
        tally = tallies.setdefault(task, Tally())
        for index in range(len(feed.batches)):
            batches = validation_batches(task, feed, index)
            parts = (part for batch in batches for part in batch.split(micro_batch_size))
            losses = [named for part in parts for named in task.losses(part).items()]
            for name, loss in losses:
                tally.add(name, float(loss.logged), loss.count)
                _, counts = counted.setdefault(name, (feed, {}))
                counts |= {kind: counts.get(kind, 0) + n for kind, n in loss.counts.items()}
            if probe and any(loss.count for _, loss in losses):
                break
    if not (means := [statistics.fmean(t.means().values()) for t in tallies.values() if t.sums]):
        return {}
    scores = {"loss": statistics.fmean(means)}
    for task, tally in tallies.items():
        for name, mean in tally.means().items():
            feed, counts = counted[name]
            own = {"loss": mean} | task.scores(feed, mean, tally.sums[name][1], counts)
            scores |= {f"{name}/{metric}": score for metric, score in own.items()}
    return scores
