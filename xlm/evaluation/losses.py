"""Adding up named losses, and scoring a model on validation feeds."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch

from xlm.nn.loss import Loss
from xlm.tasks.base import Task
from xlm.tasks.batch import Batch, Feed

TaskFeed = tuple[Task, Feed]


def perplexity(loss: float) -> float:
    return math.exp(min(loss, 700))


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
    """Every loss with its perplexity, and `loss`: the mean over tasks of each task's mean.

    The tasks must be in evaluation mode. A `probe` stops each feed as soon as it has had targets,
    which is enough to learn the names of the scores.
    """
    tallies: dict[Task, Tally] = {}
    for task, feed in feeds:
        tally = tallies.setdefault(task, Tally())
        for index in range(len(feed.batches)):
            batches = validation_batches(task, feed, index)
            parts = (part for batch in batches for part in batch.split(micro_batch_size))
            losses = [task.losses(part) for part in parts]
            for each in losses:
                tally.add_losses(each)
            if probe and any(loss.count for each in losses for loss in each.values()):
                break
    means = [tally.means() for tally in tallies.values() if tally.sums]
    if not means:
        return {}
    scores = {"loss": statistics.fmean(statistics.fmean(each.values()) for each in means)}
    for name, loss in (item for each in means for item in each.items()):
        scores |= {f"{name}/loss": loss, f"{name}/perplexity": perplexity(loss)}
    return scores
