"""The training loop. It knows tasks only through `batches` and `losses`."""

import dataclasses
import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import torch

from xlm.checkpoint import describe_network
from xlm.config import TrainOptions, flag
from xlm.errors import TrainingError
from xlm.evaluation.losses import Tally
from xlm.model import Model, load
from xlm.nn.device import pick_precision, training_on
from xlm.training.board import Board
from xlm.training.distributed import Team
from xlm.training.engine import explaining_failures
from xlm.training.feeds import Feeds, update_seeds
from xlm.training.gauge import Gauge
from xlm.training.header import log_header
from xlm.training.monitor import Monitor
from xlm.training.optimizer import Optimizer
from xlm.training.schedule import rate_factor
from xlm.training.startup import run_folder, start_run
from xlm.training.validation import Validation

log = logging.getLogger(__name__)

_MOST_TROUBLE = 10  # skipped updates, of which each ten good ones forgive one
_OVERFITTING = 3  # validations without a better score


class Trainer:
    """Takes the flags of `xlm train` as keywords, and prepares the run; `run` then trains."""

    def __init__(self, **flags: Any) -> None:
        flags = TrainOptions.convert(flags)
        self._folder = run_folder(flags)
        self._team = Team(flags)
        self._stop_requested = self._stopping = self._save_is_due = False
        with self._working():
            self._prepare(flags)

    def _prepare(self, flags: dict[str, Any]) -> None:
        team = self._team
        with team.leader_first():
            if team.leads:
                self._folder.open()
            self._start = start = start_run(flags, self._folder)
            self._options, self._progress = start.options, start.progress
            self._feeds = feeds = Feeds(start.network, start.data)
            self._board = Board(self._folder.path, start.options.tensorboard)
            precision = pick_precision(start.options.precision, team.device)
        team.require_same(start.essentials() | {"their cards' precision": precision})
        self._engine = engine = team.engine(start.network, start.inherited_rows)
        self._optimizer = Optimizer(engine)
        gauge = Gauge(engine.trained, engine.precision, team.size)
        self._monitor = Monitor(feeds.epoch_length, gauge, None)
        if start.resumed:
            with start.resumed.unpacking():
                self._optimizer.load_state(start.resumed.state["optimizer"])
                self._monitor = Monitor(feeds.epoch_length, gauge, start.resumed.state["monitor"])
        log_header(start, feeds.train, engine, team.size)
        if start.options.verbose:
            log.info("%s\n%s", start.network.transformer, self._optimizer)
        with engine.evaluating(), team.leader_first():
            self._validation = Validation(
                start.network, start.data.valid, feeds.valid, engine.autocast
            )
            start.network.train()
            feeds.prefetch(self._progress, 0)

    @property
    def finished(self) -> bool:
        """Whether the budget or the patience is used up, so that resuming would add nothing."""
        return self._ending() is not None

    def request_stop(self) -> None:
        """Make `run` save and return after the current update. Safe in a signal handler."""
        self._stop_requested = True

    def run(self) -> Model:
        """Train until the run is finished or paused, and return its best model."""
        return self._train_for_later()()

    def _train_for_later(self) -> Callable[[], Model]:
        """What it returns opens the best model, and holds nothing of this one."""
        return partial(load, self._train(), device=str(self._team.device), task=self._options.task)

    def _train(self) -> Path:
        """Return the run folder. The command stops here, and spares a second model's memory."""
        start, progress = self._start, self._progress
        try:
            with self._working():
                if self._team.leads:
                    origins = start.run_id, start.resumed, start.origins
                    self._metrics = self._folder.begin(start.network, *origins)
                    self._board.begin()
                start.resumed = None  # frees its copy of the weights
                self._save()
                if self.finished:
                    log.warning("This run has finished. To train on, raise %s.", self._ending())
                while not self.finished and not self._stopping:
                    self._update()
                    self._after_update()
                    self._stopping |= progress.update == self._options.stop_after
                if self._saved_update != progress.update:
                    self._save()
        finally:
            for part in (self._monitor, self._board, self._folder, self._team):
                part.close()
        if self.finished and progress.stalled >= _OVERFITTING:
            log.warning(
                "The best checkpoint, which generate uses, is %d validations old. If the model "
                "overfits, try more --dropout, more text or a shorter run.",
                progress.stalled,
            )
        state = f"Finished ({self._ending()})" if self.finished else "Paused"
        log.info("%s after update %d; saved in %s.", state, progress.update, self._folder.path)
        return self._folder.path

    @contextmanager
    def _working(self) -> Iterator[None]:
        try:
            with (
                self._team.closing_on_error(),
                explaining_failures(),
                training_on(self._team.device),
            ):
                yield
        except BaseException:
            self._folder.close()
            raise

    def _ending(self) -> str | None:
        """The flag that ends the run here."""
        if spent := self._progress.spent_budgets(self._options):
            return flag(spent[0])
        return "--patience" if 0 < self._options.patience <= self._progress.stalled else None

    def _update(self) -> None:
        began, options, progress = time.perf_counter(), self._options, self._progress
        task, batches = self._feeds.next_batches(progress)
        seed = update_seeds(options.seed, progress.update)[1]
        self._engine.backward(task, batches, seed, progress.loss_scale)
        self._feeds.prefetch(progress, 1)
        gradient = self._engine.gradient()
        factor = rate_factor(options, progress, self._feeds.epoch_length)
        if gradient.is_finite and gradient.losses.targets:
            self._optimizer.step(gradient, factor)
        self._optimizer.zero_grad()

        troubled = not gradient.is_finite
        if self._engine.precision == torch.float16 and gradient.losses.is_finite:
            troubled &= not progress.rescale(overflowed=troubled)
        seconds = self._agree(time.perf_counter() - began)
        progress.record_update(seconds, troubled)
        if troubled:
            log.warning("Skipped update %d: its loss or gradient is not finite.", progress.update)
            if progress.trouble >= _MOST_TROUBLE:
                self._diverged("updates keep being skipped")
        losses = Tally() if troubled else gradient.losses
        self._monitor.record(progress, batches, losses, seconds, factor * options.peak_lr)

    def _agree(self, seconds: float = 0.0) -> float:
        """Processes have their own clocks and signals, but must act as one."""
        is_due = 0 < 60 * self._options.save_minutes < time.monotonic() - self._saved_time
        seconds, *wishes = self._team.largest(seconds, is_due, self._stop_requested)
        self._save_is_due, self._stopping = map(bool, wishes)
        return seconds

    def _after_update(self) -> None:
        options, progress = self._options, self._progress
        ends_epoch = progress.step == self._feeds.epoch_length
        on_interval = options.valid_updates and progress.update % options.valid_updates == 0
        validates = ends_epoch or on_interval or self.finished
        if validates or (options.show_updates and progress.update % options.show_updates == 0):
            with self._engine.evaluating():
                if validates:
                    self._validate()
                if self._team.leads:
                    self._validation.show_samples(self._folder.path, progress.update)
            self._start.network.train()
        if not validates and self._monitor.row_is_due(progress.step):
            self._log_row({})
        if ends_epoch:
            progress.epoch, progress.epoch_start = progress.epoch + 1, progress.update
        if validates or self._save_is_due:
            self._save(
                ends_epoch and options.save_epoch > 0 and progress.epoch % options.save_epoch == 0
            )

    def _validate(self) -> None:
        began, scores = time.perf_counter(), self._validation.scores(self._team.map)
        if not all(map(math.isfinite, scores.values())):
            self._diverged("the validation loss is not finite")
        self._progress.record_validation(scores, self._options.best_score_name)
        self._log_row(scores | {"valid/seconds": round(time.perf_counter() - began, 3)})

    def _log_row(self, scores: dict[str, float]) -> None:
        row = self._monitor.row(self._progress, self._feeds.passes(self._progress), scores)
        if self._team.leads:
            self._metrics.append(row)
            self._board.add(row)

    def _save(self, periodic: bool = False) -> None:
        progress, start, engine = self._progress, self._start, self._engine
        weights = {name: engine.to_save(w) for name, w in engine.trained.weights().items()}
        moments = self._optimizer.state()
        if not all(weight.isfinite().all() for weight in weights.values()):
            self._diverged("the weights are no longer finite")
        if self._team.leads:
            state = describe_network(start.network, weights) | {
                "epoch": progress.epoch,
                "iteration": progress.update,
                "best_loss": progress.best_loss,
                "progress": dataclasses.asdict(progress),
                "optimizer": moments,
                "monitor": self._monitor.state(),
                "metrics": self._metrics.mark,
                "data": start.data.digests,
                "run": start.run_id,
                "inherited_rows": start.inherited_rows,
            }
            self._folder.save(state, periodic, self._options.keep_last)
        self._saved_update, self._saved_time = progress.update, time.monotonic()
        self._agree()

    def _diverged(self, sign: str) -> NoReturn:
        with self._team.leader_first():
            raise TrainingError(
                f"training diverged by update {self._progress.update}: {sign}. The checkpoints in "
                f"{self._folder.path} are from before that. Resume from one, or start again, with "
                f"a lower --lr (now {self._options.peak_lr:g}), a longer --warmup or --precision "
                "float32."
            )
