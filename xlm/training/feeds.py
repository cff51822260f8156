"""A run's batches: which feed each update reads, and what validation reads."""

import logging

import numpy as np
import torch

from xlm.data.mixture import Mixture
from xlm.errors import DataError
from xlm.evaluation.losses import TaskFeed
from xlm.tasks.base import Task
from xlm.tasks.batch import Batch
from xlm.tasks.network import Network
from xlm.training.data import Data
from xlm.training.progress import Progress

log = logging.getLogger(__name__)


def update_seeds(seed: int, update: int) -> tuple[int, int]:
    """One for an update's masks and one for its dropout."""
    masks, dropout = np.random.SeedSequence([seed, update, 2]).generate_state(2)
    return int(masks), int(dropout)


class Feeds:
    def __init__(self, network: Network, data: Data) -> None:
        self._seed = network.options.seed
        self._names: list[str] = []
        self.train: list[TaskFeed] = []
        self.valid: list[TaskFeed] = []
        sizes = []
        for name, task in network.by_name.items():
            feeds = task.train().feeds(data.train)
            if not feeds:
                raise DataError(f"--train has nothing that the task {name} can read.")
            sizes.append([len(feed.batches) for feed in feeds])
            self.train += [(task, feed) for feed in feeds]
            self._names += [f"{name}/{feed.name}" for feed in feeds]
            checking = task.eval().feeds(data.valid)
            if not checking and not network.options.valid:
                log.warning(
                    "Too little text to hold any out: %s validates on what it trains on.", name
                )
                checking = task.feeds(data.train)
            elif not checking:
                log.warning(
                    "--valid has nothing for the task %s, which will not be validated.", name
                )
            self.valid += [(task, feed) for feed in checking]
        self._mixture = Mixture(sizes, network.options.lang_alpha, self._seed)
        self._ready: dict[int, tuple[Task, list[Batch]]] = {}  # by update

    @property
    def epoch_length(self) -> int:
        return len(self._mixture)

    def next_batches(self, progress: Progress) -> tuple[Task, list[Batch]]:
        return self._ready.pop(progress.update, None) or self._build(progress, 0)

    def prefetch(self, progress: Progress, ahead: int) -> None:
        """Build a coming update's batches now, while the device is busy."""
        if progress.step + ahead < self.epoch_length:
            self._ready[progress.update + ahead] = self._build(progress, ahead)

    def _build(self, progress: Progress, ahead: int) -> tuple[Task, list[Batch]]:
        source, index = self._mixture.pick(progress.epoch, progress.step + ahead)
        task, feed = self.train[source]
        rng = torch.Generator().manual_seed(update_seeds(self._seed, progress.update + ahead)[0])
        return task, task.batches(feed.sides(index), feed.languages, rng)

    def passes(self, progress: Progress) -> dict[str, float]:
        """How often each feed has been read through."""
        served = self._mixture.served(progress.epoch, progress.step)
        return {
            name: count / len(feed.batches)
            for name, count, (_, feed) in zip(self._names, served, self.train, strict=True)
        }
