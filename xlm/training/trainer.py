"""The training loop. It knows a task only through `batches` and `losses`."""

import dataclasses
import logging
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor

from xlm.checkpoint import BEST, describe_network
from xlm.config import flag
from xlm.distributed.group import join_processes
from xlm.errors import OptionError, TrainingError, is_out_of_memory
from xlm.evaluation.floors import failures_to_learn
from xlm.model import Model, load
from xlm.nn.device import pick_precision, training_on
from xlm.nn.loss import Loss, LossMeter
from xlm.tasks.base import Task
from xlm.tasks.batch import Batch
from xlm.training.ending import conclude, read_ahead
from xlm.training.header import log_header
from xlm.training.loader import Loader, update_seeds
from xlm.training.logging import TrainingLog
from xlm.training.optim import LossScaler, Optimizer, lr_factor
from xlm.training.pacing import Pacing
from xlm.training.resolve import UserOptions
from xlm.training.run_dir import RunDirectory, summary_of
from xlm.training.setup import run_folder, set_up_run
from xlm.training.tensorboard import TensorBoardLog
from xlm.training.throughput import Throughput
from xlm.training.validation import Validation

log = logging.getLogger(__name__)

_MOST_SKIPPED = 10  # recent updates, before the run counts as diverged
_STALLED_TOO_LONG = 3  # validations without a better score, which suggest overfitting

# A loss's name, its sum on the device, and its number of targets.
_LoggedLoss = tuple[str, Tensor, int]


class Trainer:
    """Takes the flags of `xlm train` as keywords, and prepares the run; `run` then trains."""

    def __init__(self, **flags: Any) -> None:
        user = UserOptions.read(flags)
        if user.stages:
            raise OptionError(
                f"preset {flags['preset']} has stages, which are runs of their own. Use xlm.train."
            )
        self._run_dir = RunDirectory(run_folder(user))
        self._group = join_processes(user.values)
        self.device = self._group.device
        self._stop_requested = False  # in this process
        self._stopping = False  # as all the processes have agreed
        self._save_is_due = False
        self._saved_update: int | None = None
        self._final_scores: dict[str, Any] = {}
        with self._failing_cleanly():
            self._prepare(user)

    def _prepare(self, user: UserOptions) -> None:
        group = self._group
        with group.main_first():
            if group.is_main:
                self._run_dir.open()
            setup = set_up_run(user, self._run_dir.path)
            self.loader = Loader(setup.network, setup.data, setup.progress)
            self._tensorboard = TensorBoardLog(self._run_dir.path, setup.options.tensorboard)
            precision = pick_precision(setup.options.precision, self.device)
        group.require_same(setup.essentials() | {"their cards' precision": precision})
        self._setup = setup
        self.options = setup.options
        self.data = setup.data
        self.network = setup.network
        self.progress = setup.progress

        self.strategy = group.strategy(self.network)
        self.optimizer = Optimizer(self.strategy, setup.slow_embeddings)
        self._pacing = Pacing(self.network, self.strategy.trained, self.loader)
        self._scaler = LossScaler(self.strategy, self.progress)
        throughput = Throughput(self.strategy.trained, precision, group.world_size)
        self._log = TrainingLog(
            self.loader.epoch_length,
            throughput,
            self.network.metrics,
            self.data.validates_on_training,
        )
        if setup.resumed:
            with setup.resumed.unpacking():
                self.optimizer.load_state(setup.resumed.state["optimizer"])
                self._log.load_state(setup.resumed.state["monitor"])

        if group.is_main:
            read_ahead(self.network, self.data)
        log_header(setup, self.loader, self.strategy, group.world_size)
        if self.options.verbose:
            log.info("%s\n%s", self.network.transformer, self.optimizer)
        with self.strategy.evaluating(), group.main_first():
            self._validation = Validation(
                self.network, self.data.valid, self.loader.valid, self.strategy.validation_autocast
            )
            self._valid_epochs = self._validation.epochs_between(
                self.loader.epoch_length, self.device
            )
            self.network.train()
            self.loader.prefetch(ahead=0)  # so that a fault in building batches shows now

    @property
    def finished(self) -> bool:
        """Whether the budget or the patience is used up, so that resuming would add nothing."""
        return self._reached_limit() is not None

    def request_stop(self) -> None:
        """Make `run` save and return after the current update. Safe in a signal handler."""
        self._stop_requested = True

    def run(self) -> Model:
        """Train until the run is finished or paused, and return its best model. It can go on."""
        return load(self.fit(), device=str(self.device), task=self.options.task)

    def fit(self) -> Path:
        """Train until the run is finished or paused, and return its folder."""
        try:
            with self._failing_cleanly():
                self._start()
                while not self.finished and not self._stopping:
                    self._update()
                    self._validate_and_save()
                    if self.progress.update == self.options.stop_after:
                        break
                self._finish()
        finally:
            self._stop_requested = False
            self.close()
        self._log_outcome()
        return self._run_dir.path

    def close(self) -> None:
        """Let go of the run folder and of the other processes. `fit` does so by itself."""
        self._log.close()
        self._tensorboard.close()
        self._run_dir.close()
        self._group.close()

    # One update

    def _update(self) -> None:
        began = time.perf_counter()
        self._pacing.apply(self.progress)
        task, batches = self.loader.next_batches()
        factor = lr_factor(self.options, self.progress, self.loader.epoch_length)
        losses, is_finite = self.train_step(task, batches, factor)
        seconds = self._synchronize(time.perf_counter() - began)

        # An overflow in float16 only lowers the loss scale, and is no sign of divergence.
        skipped = not is_finite and not (losses.is_finite and self._scaler.can_cure_overflow())
        self.progress.record_update(seconds, skipped)
        if skipped:
            update = self.progress.update
            log.warning("Skipped update %d: its loss or gradient is not finite.", update)
            if self.progress.skipped_updates >= _MOST_SKIPPED:
                self._raise_diverged("updates keep being skipped")
            losses = LossMeter()
        self._log.record(self.progress, batches, losses, seconds, factor * self.options.peak_lr)
        self.strategy.release_memory(self.progress.update)

    def train_step(
        self, task: Task, batches: Sequence[Batch], factor: float
    ) -> tuple[LossMeter, bool]:
        """Backward, divide, clip and step. Return the losses, and whether all was finite."""
        logged = self._backward_within_memory(task, batches)
        self._zero_frozen_rows()
        self._scaler.unscale(self.optimizer)
        self.loader.prefetch(ahead=1)  # while the device is busy

        gradients = self.strategy.gradients()
        losses, norm = self._fetch(logged, torch.nn.utils.get_total_norm(gradients))
        # Losses are sums, and the processes average their gradients. One factor undoes both.
        to_mean = self._group.world_size / self._scaler.unit / max(1, losses.targets)
        norm *= to_mean
        is_finite = math.isfinite(norm) and losses.is_finite
        if is_finite and losses.targets:
            clipping = self.options.clip / norm if 0 < self.options.clip < norm else 1
            torch._foreach_mul_(gradients, clipping * to_mean)
            self.optimizer.step(factor)
        self.optimizer.zero_grad()
        return losses, is_finite

    def _backward_within_memory(self, task: Task, batches: Sequence[Batch]) -> list[_LoggedLoss]:
        while True:
            try:
                return self._backward(task, batches)
            except RuntimeError as error:
                if not (is_out_of_memory(error) and self.strategy.halve_micro_batches(batches)):
                    raise
                self.optimizer.zero_grad()

    def _backward(self, task: Task, batches: Sequence[Batch]) -> list[_LoggedLoss]:
        """Add up the gradients of the micro-batches.

        In one process, `strategy` only runs what it is given: the trained task is `task` itself,
        and no batch is a filler. Those differ under torchrun; see `distributed/strategies.py`.
        """
        strategy = self.strategy
        logged: list[_LoggedLoss] = []

        def total_loss(batch: Batch, is_filler: bool) -> Tensor:
            with strategy.autocast():
                losses: dict[str, Loss] = strategy.trained_tasks[task].losses(batch)
            if not is_filler:
                for name, loss in losses.items():
                    logged.append((name, loss.logged.float(), loss.count))
            return torch.stack([loss.total for loss in losses.values()]).sum()

        micro_batches = strategy.micro_batches(batches)
        with strategy.seeded(update_seeds(self.options.seed, self.progress.update).dropout):
            for number, (batch, is_filler) in enumerate(micro_batches, start=1):
                with strategy.gradient_sync(is_last=number == len(micro_batches)):
                    total = strategy.forward(partial(total_loss, batch, is_filler))
                    self._scaler.backward(total, weight=0 if is_filler else 1)
        return logged

    def _zero_frozen_rows(self) -> None:
        """Embeddings have no weight decay, so rows without a gradient stay as they are."""
        for name in self._setup.partly_frozen:
            gradient = self.strategy.trained.get_parameter(name).grad
            if gradient is not None:
                self.strategy.first_rows(gradient, self._setup.inherited_rows).zero_()

    def _fetch(self, logged: list[_LoggedLoss], norm: Tensor) -> tuple[LossMeter, float]:
        """Return the losses and the norm of all processes. An update waits for its device here."""
        totals = [total for _, total, _ in logged]
        norm_value, *total_values = torch.stack([norm.to(self.device), *totals]).tolist()
        losses = LossMeter()
        for (name, _, count), value in zip(logged, total_values, strict=True):
            losses.add(name, value, count)
        return self.strategy.reduce(losses, norm_value)

    def _synchronize(self, seconds: float = 0.0) -> float:
        """Make all ranks agree on whether to save or stop. Return the slowest rank's `seconds`."""
        minutes_unsaved = (time.monotonic() - self._saved_time) / 60
        save_is_due = 0 < self.options.save_minutes < minutes_unsaved
        seconds, saving, stopping = self._group.all_max(seconds, save_is_due, self._stop_requested)
        self._save_is_due = bool(saving)
        self._stopping = bool(stopping)
        return seconds

    # Between updates

    def _validate_and_save(self) -> None:
        options = self.options
        progress = self.progress
        ends_epoch = progress.step == self.loader.epoch_length
        validates = self._validation_is_due(ends_epoch)
        if validates or _is_multiple(progress.update, options.show_updates):
            with self.strategy.evaluating():
                if validates:
                    self._validate()
                if self._group.is_main:
                    self._validation.show_samples(self._run_dir, progress.update)
            self.network.train()
        if not validates and self._log.row_is_due(progress.step):
            self._log_row({})

        keeps_epoch = False
        if ends_epoch:
            progress.end_epoch()
            keeps_epoch = _is_multiple(progress.epoch, options.save_epoch)
        if validates or keeps_epoch or self._save_is_due:
            self._save(keeps_epoch)
        self._run_dir.poll()

    def _validation_is_due(self, ends_epoch: bool) -> bool:
        if self.finished or _is_multiple(self.progress.update, self.options.valid_updates):
            return True
        epoch = self.progress.epoch + 1
        is_last_epoch = epoch == self.options.max_epoch
        return ends_epoch and (is_last_epoch or _is_multiple(epoch, self._valid_epochs))

    def _validate(self) -> None:
        began = time.perf_counter()
        scores = self._validation.scores(self._group.map)
        if not all(math.isfinite(score) for score in scores.values()):
            self._raise_diverged("the validation loss is not finite")
        best = self.options.best_score_name
        self.progress.record_validation(scores, best, self.network.metrics.of(best))
        self._log_row(scores | {"valid/seconds": round(time.perf_counter() - began, 3)})

    def _log_row(self, scores: dict[str, float]) -> None:
        row = self._log.row(self.progress, self.loader.passes(), scores)
        if self._group.is_main:
            self._metrics_file.append(row)
            self._tensorboard.add(row)

    def _save(self, keeps_epoch: bool = False) -> None:
        progress = self.progress
        # Every process takes part in gathering sharded tensors, and then the main one writes.
        weights = {}
        for name, weight in self.strategy.trained.weights().items():
            weights[name] = self.strategy.to_save(weight)
        optimizer_state = self.optimizer.state()
        if not all(weight.isfinite().all() for weight in weights.values()):
            self._raise_diverged("the weights are no longer finite")
        if self._group.is_main:
            self._scaler.store_in(progress)
            state = describe_network(self.network, weights) | {
                "epoch": progress.epoch,
                "iteration": progress.update,
                "best_loss": progress.best_loss,
                "progress": dataclasses.asdict(progress),
                "optimizer": optimizer_state,
                "monitor": self._log.state(),
                "metrics": self._metrics_file.mark,
                "data": self.data.digests,
                "file_layouts": self.data.file_layouts,
                "run": self._setup.run_id,
                "slow_embeddings": self._setup.slow_embeddings,
                "inherited_rows": self._setup.inherited_rows,
            }
            self._run_dir.save(state, keeps_epoch, self.strategy.saves_in_background)
        self._saved_update = progress.update
        self._saved_time = time.monotonic()
        self._synchronize()

    # Starting and ending

    def _start(self) -> None:
        setup = self._setup
        if self._group.is_main:
            if self._saved_update is None:
                self._metrics_file = self._run_dir.begin(
                    self.network, setup.run_id, setup.resumed, setup.origins
                )
            else:  # this Trainer goes on after a pause
                self._run_dir.reopen(setup.run_id)
            self._tensorboard.begin()
        self.optimizer.zero_grad()  # an earlier call may have been interrupted
        setup.resumed = None  # frees its copy of the weights
        self._save()
        if self.finished:
            log.warning("This run has finished. To train on, raise %s.", self._reached_limit())

    def _finish(self) -> None:
        if self._saved_update != self.progress.update:
            self._save()
        self._run_dir.poll(wait=True)
        if self.finished and self._group.is_main:
            self._final_scores = conclude(self._run_dir, self.network, self.data, self.device)
        self._synchronize()

    def _reached_limit(self) -> str | None:
        """Return the flag whose limit has been reached, if any."""
        spent = self.progress.spent_budgets(self.options)
        if spent:
            return flag(spent[0])
        if 0 < self.options.patience <= self.progress.stalled:
            return "--patience"
        return None

    def _log_outcome(self) -> None:
        failures = []
        if self.finished and self._group.is_main:
            best = summary_of(self._run_dir.path / BEST)
            failures = failures_to_learn(best.get("scores", {}) | self._final_scores)
        if self.finished and not failures and self.progress.stalled >= _STALLED_TOO_LONG:
            log.warning(
                "The best checkpoint, which generate uses, is %d validations old. If the model "
                "overfits, try more --dropout, more text or a shorter run.",
                self.progress.stalled,
            )
        outcome = f"Finished ({self._reached_limit()})" if self.finished else "Paused"
        update = self.progress.update
        log.info("%s after update %d; saved in %s.", outcome, update, self._run_dir.path)
        for failure in failures:
            log.warning("%s", failure)

    # Failing

    @contextmanager
    def _failing_cleanly(self) -> Iterator[None]:
        """On an error, tell the other processes, explain it, and let go of the run folder."""
        try:
            with self._group.closing_on_error(), _explaining_failures(), training_on(self.device):
                yield
        except BaseException:
            self._run_dir.close()
            raise

    def _raise_diverged(self, sign: str) -> NoReturn:
        with self._group.main_first():
            raise TrainingError(
                f"training diverged by update {self.progress.update}: {sign}. The checkpoints in "
                f"{self._run_dir.path} are from before that. Resume from one, or start again, with "
                f"a lower --lr (now {self.options.peak_lr:g}), a longer --warmup or --precision "
                "float32."
            )


def _is_multiple(number: int, interval: int) -> bool:
    """An interval of 0 means never."""
    return interval > 0 and number % interval == 0


@contextmanager
def _explaining_failures() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if is_out_of_memory(error):
            raise TrainingError(
                "out of memory. Use a smaller --micro-batch-size, which gives the same result and "
                "may change on resuming, --checkpoint-activations, or --shard on several GPUs; or "
                "start again with a smaller --bptt-len or --preset."
            ) from error
        if type(error).__module__.startswith(("torch._dynamo", "torch._inductor")):
            cause = str(getattr(error, "inner_exception", error)).strip().partition("\n")[0]
            raise TrainingError(
                f"--compile failed: {cause.rstrip('.')}. It needs a C++ compiler and, on a GPU, "
                "Triton. Go on without it by --no-compile."
            ) from error
        raise
