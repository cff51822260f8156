"""Which feed, and which of its batches, each update trains on."""

from collections.abc import Sequence
from dataclasses import dataclass

from xlm.config import TrainOptions
from xlm.data.iterators import Mixture
from xlm.tasks.batch import Feed


@dataclass(frozen=True)
class Position:
    """Where in a run an update lies."""

    update: int
    epoch: int
    step: int  # updates before it in its epoch
    budget_spent: float  # from 0 to 1


class Schedule:
    """Gives each task its share of the updates, and samples its languages by --lang-alpha.

    Feeds are numbered through all the tasks. A pick depends on the seed and the position alone.
    """

    def __init__(self, feeds_by_task: Sequence[Sequence[Feed]], options: TrainOptions) -> None:
        sizes = []
        for feeds in feeds_by_task:
            sizes.append([self.batches_per_epoch(feed) for feed in feeds])
        self._mixture = Mixture(sizes, options.lang_alpha, options.seed)

    def batches_per_epoch(self, feed: Feed) -> int:
        return len(feed.batches)

    @property
    def epoch_length(self) -> int:
        return len(self._mixture)

    def pick(self, position: Position) -> tuple[int, int]:
        """Return the number of the update's feed, and the index of its batch."""
        return self._mixture.pick(position.epoch, position.step)

    def record(self, position: Position) -> None:
        """Note that the update is being made. `pick` may have been asked ahead of time."""

    def served(self, position: Position) -> list[int]:
        """Return how many batches each feed has served before the update."""
        return self._mixture.served(position.epoch, position.step)
