"""The loader: each update's task and batches, as a function of the seed and the update."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from xlm.backtranslation.schedule import SyntheticSchedule
from xlm.backtranslation.synthetic import synthetic_feeds
from xlm.data.sources import SYNTHETIC
from xlm.errors import DataError
from xlm.evaluation.losses import TaskFeed
from xlm.tasks.base import Task
from xlm.tasks.batch import Batch, Feed
from xlm.tasks.defaults import Data
from xlm.tasks.multitask import MultiTaskModel
from xlm.tasks.schedule import Position, Schedule
from xlm.training.state import Progress
from xlm.training.subword_dropout import SubwordDropout

log = logging.getLogger(__name__)


class Seeds(NamedTuple):
    batches: int  # for masks and other noise in the data
    dropout: int


def update_seeds(seed: int, update: int) -> Seeds:
    # The last number keeps this sequence apart from those that shuffle the data.
    batches, dropout = np.random.SeedSequence([seed, update, 2]).generate_state(2)
    return Seeds(int(batches), int(dropout))


class _Pick(NamedTuple):
    update: int
    feed: int  # its place in `Loader.train`
    batch: int  # its index in that feed


class Loader:
    """Builds the batches of the update that `progress` has reached."""

    def __init__(self, network: MultiTaskModel, data: Data, progress: Progress) -> None:
        self._options = network.options
        self._progress = progress
        self.train: list[TaskFeed] = []
        self.valid: list[TaskFeed] = []
        self._names: list[str] = []  # TASK/LANG, for each of `train`
        self._feeds_by_task: list[Sequence[Feed]] = []
        self._prefetched: dict[_Pick, tuple[Task, list[Batch]]] = {}

        for name, task in network.by_name.items():
            # A task's mode tells it whether to make feeds for training or for validation.
            feeds = task.train().feeds(data.train)
            if not feeds:
                raise DataError(f"--train has nothing that the task {name} can read.")
            self._add_feeds(name, task, feeds)
            for feed in self._validation_feeds(name, task.eval(), data):
                self.valid.append((task, feed))
        if self._options.synthetic:
            translator, feeds = synthetic_feeds(network, data.synthetic)
            self._add_feeds(SYNTHETIC, translator, feeds)

        self.subword_dropout: SubwordDropout | None = None
        if self._options.subword_dropout:
            self.subword_dropout = SubwordDropout.for_run(network.tokenizer, self._options)
        self._schedule = self._make_schedule()

    def _add_feeds(self, name: str, task: Task, feeds: Sequence[Feed]) -> None:
        self._feeds_by_task.append(feeds)
        for feed in feeds:
            self.train.append((task, feed))
            self._names.append(f"{name}/{feed.name}")

    def _validation_feeds(self, name: str, task: Task, data: Data) -> list[Feed]:
        feeds = task.feeds(data.valid)
        if feeds:
            return feeds
        if not data.valid.is_held_out:
            log.warning(
                "The validation data has nothing for the task %s, which gets no score.", name
            )
            return []
        log.warning("Too little text to hold any out: %s validates on what it trains on.", name)
        return task.feeds(data.train)

    def _make_schedule(self) -> Schedule:
        if self._options.finetune_share or any(feed.synthetic for _, feed in self.train):
            return SyntheticSchedule(
                self._feeds_by_task, self._options, self._names, self._progress.moved
            )
        return Schedule(self._feeds_by_task, self._options)

    @property
    def epoch_length(self) -> int:
        return self._schedule.epoch_length

    def next_batches(self) -> tuple[Task, list[Batch]]:
        position = self._position(ahead=0)
        self._schedule.record(position)
        pick = self._pick(position)
        if pick in self._prefetched:
            return self._prefetched.pop(pick)
        return self._build(pick)

    def prefetch(self, ahead: int) -> None:
        """Build a coming update's batches now, while the device is busy."""
        position = self._position(ahead)
        if position.step >= self.epoch_length:
            return
        pick = self._pick(position)
        task, _ = self.train[pick.feed]
        if not task.decodes_batches:  # those must wait for the optimizer's step
            self._prefetched[pick] = self._build(pick)

    def passes(self) -> dict[str, float]:
        """Return how many passes training has made over each feed."""
        served = self._schedule.served(self._position(ahead=0))
        passes = {}
        for name, count, (_, feed) in zip(self._names, served, self.train, strict=True):
            passes[name] = count / len(feed.batches)
        return passes

    def _position(self, ahead: int) -> Position:
        progress = self._progress
        return Position(
            update=progress.update + ahead,
            epoch=progress.epoch,
            step=progress.step + ahead,
            budget_spent=progress.share_spent(self._options, self.epoch_length),
        )

    def _pick(self, position: Position) -> _Pick:
        feed, batch = self._schedule.pick(position)
        return _Pick(position.update, feed, batch)

    def _build(self, pick: _Pick) -> tuple[Task, list[Batch]]:
        task, feed = self.train[pick.feed]
        rng = torch.Generator().manual_seed(update_seeds(self._options.seed, pick.update).batches)
        sides = feed.sides(pick.batch)
        if feed.augment:
            sides = feed.augment(sides, rng)
        if self.subword_dropout:
            sides = self.subword_dropout.split_sides(sides, task, feed, rng)
        if feed.build:
            return task, feed.build(sides)
        if task.decodes_batches:
            spent = self._position(ahead=0).budget_spent
            # A finished run that is extended does not go through its early stages again.
            task.budget_spent = 1.0 if self._progress.is_extended else spent
        return task, task.batches(sides, feed.languages, rng)
