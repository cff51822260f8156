"""Sharing a run between real and synthetic data, by --synthetic-share and --finetune-share."""

from collections.abc import Sequence

from xlm.config import TrainOptions
from xlm.data.iterators import Mixture
from xlm.errors import OptionError
from xlm.tasks.batch import Feed
from xlm.tasks.schedule import Position, Schedule


class SyntheticSchedule(Schedule):
    """Repeats the real data so that it does not drown, and may end the run on it alone."""

    def __init__(
        self,
        feeds_by_task: Sequence[Sequence[Feed]],
        options: TrainOptions,
        names: Sequence[str],
        moved: dict[str, int],
    ) -> None:
        """`moved` counts the batches that the ending took from or gave to each feed, by its name.

        It is updated in place, so that checkpoints store it.
        """
        self._names = names
        self._moved = moved
        self._finetune_share = options.finetune_share

        real_sizes: list[list[int]] = []  # in batches, for each task and feed
        synthetic_batches = 0
        for feeds in feeds_by_task:
            real_sizes.append([])
            for feed in feeds:
                if feed.synthetic:
                    real_sizes[-1].append(0)  # it keeps its number, and is never picked
                    synthetic_batches += len(feed.batches)
                else:
                    real_sizes[-1].append(len(feed.batches))
        self._real_mixture = Mixture(real_sizes, options.lang_alpha, options.seed)
        real_batches = len(self._real_mixture)
        if options.finetune_share and not (real_batches and synthetic_batches):
            raise OptionError("--finetune-share needs real pairs, beside plain or synthetic data.")

        # An epoch is one pass over the synthetic data, and at least one over the real.
        wanted_real_batches = synthetic_batches * (1 / options.synthetic_share - 1)
        self._repeats = max(1, wanted_real_batches / max(1, real_batches))
        super().__init__(feeds_by_task, options)

    def batches_per_epoch(self, feed: Feed) -> int:
        if feed.synthetic:
            return len(feed.batches)
        return round(len(feed.batches) * self._repeats)

    def pick(self, position: Position) -> tuple[int, int]:
        if self._finetune_share and position.budget_spent >= 1 - self._finetune_share:
            epoch, step = divmod(position.update, len(self._real_mixture))
            return self._real_mixture.pick(epoch, step)
        return super().pick(position)

    def record(self, position: Position) -> None:
        planned, _ = super().pick(position)
        picked, _ = self.pick(position)
        if picked != planned:
            self._move(planned, -1)
            self._move(picked, 1)

    def _move(self, feed_number: int, batches: int) -> None:
        name = self._names[feed_number]
        self._moved[name] = self._moved.get(name, 0) + batches

    def served(self, position: Position) -> list[int]:
        served = list(super().served(position))
        for feed_number, name in enumerate(self._names):
            served[feed_number] += self._moved.get(name, 0)
        return served
