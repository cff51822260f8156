"""The training loop. It knows tasks only through `batches` and `losses`."""

import dataclasses
import logging
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from xlm.checkpoint import describe_network
from xlm.config import TrainOptions, flag
from xlm.errors import TrainingError
from xlm.evaluation.losses import Tally
from xlm.model import Model, load
from xlm.nn.device import pick_precision
from xlm.training.board import Board
from xlm.training.feeds import Feeds, update_seeds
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
        self._folder.open()
        try:
            with _explaining_memory():
                self._prepare(flags)
        except BaseException:
            self._folder.close()
            raise

    def _prepare(self, flags: dict[str, Any]) -> None:
        self._start = start = start_run(flags, self._folder)
        self._options, self._network, self._progress = start.options, start.network, start.progress
        self._device = start.network.transformer.device
        self._precision = pick_precision(start.options.precision, self._device)
        self._feeds = Feeds(start.network, start.data)
        self._optimizer = Optimizer(start.network, start.options)
        self._monitor = Monitor(self._feeds.epoch_length)
        self._stop_requested = False
        if start.resumed:
            with start.resumed.unpacking():
                self._optimizer.load_state(start.resumed.state["optimizer"])
                self._monitor = Monitor(self._feeds.epoch_length, start.resumed.state["monitor"])
        log_header(start, self._feeds.train, self._precision)
        if start.options.verbose:
            log.info("%s\n%s", start.network.transformer, self._optimizer)
        self._board = Board(self._folder.path, start.options.tensorboard)
        self._validation = Validation(
            start.network, start.data.valid, self._feeds.valid, self._autocast
        )
        self._network.train()
        self._feeds.next_batches(self._progress)

    @property
    def finished(self) -> bool:
        """Whether the budget or the patience is used up, so that resuming would add nothing."""
        return self._ending() is not None

    def request_stop(self) -> None:
        """Make `run` save and return after the current update. Safe in a signal handler."""
        self._stop_requested = True

    def run(self) -> Model:
        """Train until the run is finished or paused, and return its best model."""
        return load(self._train(), device=str(self._device), task=self._options.task)

    def _train(self) -> Path:
        """Return the run folder. The command stops here, and spares a second model's memory."""
        start, progress = self._start, self._progress
        try:
            self._metrics = self._folder.begin(
                self._network, start.run_id, start.resumed, start.origins
            )
            self._board.begin()
            start.resumed = None  # frees its copy of the weights
            self._save()
            if self.finished:
                log.warning("This run has finished. To train on, raise %s.", self._ending())
            with _explaining_memory():
                while not self.finished and not self._stop_requested:
                    self._update()
                    self._after_update()
                    self._stop_requested |= progress.update == self._options.stop_after
            if self._saved_update != progress.update:
                self._save()
            self._monitor.close()
            if self.finished and progress.stalled >= _OVERFITTING:
                log.warning(
                    "The best checkpoint, which generate uses, is %d validations old. If the model "
                    "overfits, try more --dropout, more text or a shorter run.",
                    progress.stalled,
                )
            state = f"Finished ({self._ending()})" if self.finished else "Paused"
            log.info("%s after update %d; saved in %s.", state, progress.update, self._folder.path)
            return self._folder.path
        finally:
            self._monitor.close()
            self._board.close()
            self._folder.close()

    def _ending(self) -> str | None:
        """The flag that ends the run here."""
        if spent := self._progress.spent_budgets(self._options):
            return flag(spent[0])
        return "--patience" if 0 < self._options.patience <= self._progress.stalled else None

    def _update(self) -> None:
        began, options, progress = time.perf_counter(), self._options, self._progress
        self._network.train()
        task, batches = self._feeds.next_batches(progress)
        factor = rate_factor(options, progress, self._feeds.epoch_length)
        tally = Tally()
        with self._seeded(update_seeds(options.seed, progress.update)[1]):
            for part in (
                part for batch in batches for part in batch.split(options.micro_batch_size)
            ):
                with self._autocast():
                    losses = task.losses(part)
                torch.stack([loss.total for loss in losses.values()]).sum().backward()
                tally.add_losses(losses)
        targets = sum(count for _, count in tally.sums.values())
        sound = not targets or (
            math.isfinite(tally.mean()) and self._optimizer.step(targets, factor)
        )
        self._optimizer.zero_grad()

        seconds = time.perf_counter() - began
        progress.update, progress.seconds = progress.update + 1, progress.seconds + seconds
        progress.score, progress.scores = None, {}
        progress.trouble = max(0, progress.trouble + (-0.1 if sound else 1))
        if not sound:
            log.warning("Skipped update %d: its loss or gradient is not finite.", progress.update)
            if progress.trouble >= _MOST_TROUBLE:
                raise self._diverged("updates keep being skipped")
        tokens = sum(int((batch.tokens != task.tokenizer.pad_id).sum()) for batch in batches)
        rate = factor * options.peak_lr
        self._monitor.record(progress, tally if sound else Tally(), tokens, seconds, rate)

    def _after_update(self) -> None:
        options, progress = self._options, self._progress
        ends_epoch = progress.step == self._feeds.epoch_length
        on_interval = options.valid_updates and progress.update % options.valid_updates == 0
        began = time.perf_counter()
        scores = self._validation.scores() if ends_epoch or on_interval or self.finished else {}
        if not all(map(math.isfinite, scores.values())):
            raise self._diverged("the validation loss is not finite")
        if scores:
            progress.record_validation(scores, options.best_score_name)
            scores["valid/seconds"] = round(time.perf_counter() - began, 3)
        if scores or self._monitor.row_is_due(progress.step):
            row = self._monitor.row(progress, self._feeds.passes(progress), scores)
            self._metrics.append(row)
            self._board.add(row)
        if scores:
            self._validation.show_samples(self._folder.path, progress.update)
        if ends_epoch:
            progress.epoch, progress.epoch_start = progress.epoch + 1, progress.update
        if scores or 0 < 60 * options.save_minutes < time.monotonic() - self._saved_time:
            self._save(
                ends_epoch and options.save_epoch > 0 and progress.epoch % options.save_epoch == 0
            )

    def _save(self, periodic: bool = False) -> None:
        progress, state = self._progress, describe_network(self._network)
        if not all(weight.isfinite().all() for weight in state["weights"].values()):
            raise self._diverged("the weights are no longer finite")
        state |= {
            "epoch": progress.epoch,
            "iteration": progress.update,
            "best_loss": progress.best_loss,
            "progress": dataclasses.asdict(progress),
            "optimizer": self._optimizer.state(),
            "monitor": self._monitor.state(),
            "metrics": self._metrics.mark,
            "data": self._start.data.digests,
            "run": self._start.run_id,
            "inherited_rows": self._start.inherited_rows,
        }
        self._folder.save(state, periodic, self._options.keep_last)
        self._saved_update, self._saved_time = progress.update, time.monotonic()

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self._device.type, torch.bfloat16, self._precision != torch.float32)

    @contextmanager
    def _seeded(self, seed: int) -> Iterator[None]:
        """Dropout depends on the update alone, and the caller's random state is left as it was."""
        gpus = [self._device.index] if self._device.type == "cuda" else []
        with torch.random.fork_rng(devices=gpus):
            for generator in (
                torch.default_generator,
                *(torch.cuda.default_generators[i] for i in gpus),
            ):
                generator.manual_seed(seed)
            yield

    def _diverged(self, sign: str) -> TrainingError:
        return TrainingError(
            f"training diverged by update {self._progress.update}: {sign}. The checkpoints in "
            f"{self._folder.path} are from before that. Resume from one, or start again, with a "
            f"lower --lr (now {self._options.peak_lr:g}), a longer --warmup or --precision float32."
        )


@contextmanager
def _explaining_memory() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        is_memory = isinstance(error, MemoryError | torch.OutOfMemoryError)
        if not is_memory and "can't allocate memory" not in str(error):
            raise
        raise TrainingError(
            "out of memory. Use a smaller --micro-batch-size, which gives the same result and may "
            "change on resuming; or start again with a smaller --bptt-len or --preset."
        ) from error


def train(**flags: Any) -> Model:
    """Train with the flags of `xlm train` as keywords, and return the best model."""
    return Trainer(**flags).run()
