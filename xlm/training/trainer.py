"""The training loop. It knows tasks only through `batches` and `losses`."""

import dataclasses
import logging
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor

from xlm import registry
from xlm.checkpoint import describe_network
from xlm.config import TrainOptions, flag
from xlm.config.resolve import UserOptions
from xlm.distributed.single import ProcessGroup, refuse_blind_restart
from xlm.errors import OptionError, TrainingError, is_out_of_memory
from xlm.nn.device import pick_precision, training_on
from xlm.nn.loss import LossMeter
from xlm.paths import user_path
from xlm.tasks.base import Task
from xlm.tasks.batch import Batch
from xlm.training.loader import Loader, update_seeds
from xlm.training.logging import Throughput, TrainingLog, log_header
from xlm.training.optim import Optimizer, lr_factor
from xlm.training.run_dir import STAGES
from xlm.training.setup import run_directory, set_up_run
from xlm.training.validation import Validation

if TYPE_CHECKING:
    from xlm.model import Model

log = logging.getLogger(__name__)

_MAX_SKIPPED = 10  # updates before the run counts as diverged; ten good ones cancel one
_OVERFITTING = 3  # validations without a better score


def train(**flags: Any) -> "Model":
    """Train with the flags of `xlm train` as keywords, and return the best model.

    `task` may also be a subclass of `Task`, or a list of classes and names to mix.
    """
    for trainer, _ in trainers(flags):
        open_best = trainer._train_for_later()
        del trainer  # so that two stages are never in memory at once
    return open_best()


def trainers(flags: Mapping[str, Any]) -> Iterator[tuple["Trainer", Path | None]]:
    """Yield the trainer, or one for each remaining stage with its folder. Run each in turn."""
    user = UserOptions.read(flags)
    resume, savedir = user.values.get("re_training"), user.values.get("savedir")
    refuse_blind_restart(resume, savedir)
    folder = Path(savedir or TrainOptions.savedir if resume in (None, "auto") else resume)
    if user.stages or (resume and (user_path(folder) / STAGES).is_file()):
        yield from registry.hook("stages")(user, user_path(folder))
    else:
        yield Trainer(**flags), None


class Trainer:
    """Takes the flags of `xlm train` as keywords, and prepares the run; `run` then trains."""

    def __init__(self, **flags: Any) -> None:
        user = UserOptions.read(flags)
        if user.stages:
            raise OptionError(
                f"preset {flags['preset']} has stages, which are runs of their own. Use xlm.train."
            )
        self._run_dir, self._group = run_directory(user), ProcessGroup.start(user.values)
        self._stop_requested = self._stopping = self._save_is_due = False
        self._saved_update: int | None = None
        with self._working():
            self._prepare(user)

    def _prepare(self, user: UserOptions) -> None:
        group = self._group
        with group.main_first():
            if group.is_main:
                self._run_dir.open()
            self._setup = setup = set_up_run(user, self._run_dir.path)
            self._options, self._progress, network = setup.options, setup.progress, setup.network
            self._loader = loader = Loader(network, setup.data)
            self._tensorboard = None
            if setup.options.tensorboard or (self._run_dir.path / "tensorboard").exists():
                from xlm.training.tensorboard import TensorBoardLog

                self._tensorboard = TensorBoardLog(self._run_dir.path, setup.options.tensorboard)
            precision = pick_precision(setup.options.precision, group.device)
        group.require_same(setup.essentials() | {"their cards' precision": precision})
        self._strategy = strategy = group.strategy(network)
        self._optimizer = Optimizer(strategy)
        throughput = Throughput(strategy.trained, strategy.precision, group.world_size)
        with setup.resumed.unpacking() if setup.resumed else nullcontext():
            if setup.resumed:
                self._optimizer.load_state(setup.resumed.state["optimizer"])
            logged = setup.resumed.state["monitor"] if setup.resumed else {}
            self._log = TrainingLog(loader.epoch_length, throughput, network.metrics, logged)
        log_header(setup, loader, strategy, group.world_size)
        if setup.options.verbose:
            log.info("%s\n%s", network.transformer, self._optimizer)
        with strategy.evaluating(), group.main_first():
            self._validation = Validation(
                network, setup.data.valid, loader.valid, strategy.autocast
            )
            self._valid_epochs = self._validation.epochs_between(loader.epoch_length, group.device)
            network.train()
            loader.prefetch(self._progress, 0)

    @property
    def finished(self) -> bool:
        """Whether the budget or the patience is used up, so that resuming would add nothing."""
        return self._ending() is not None

    def request_stop(self) -> None:
        """Make `run` save and return after the current update. Safe in a signal handler."""
        self._stop_requested = True

    def run(self) -> "Model":
        """Train until the run is finished or paused, and return its best model. It can go on."""
        return self._train_for_later()()

    def _train_for_later(self) -> Callable[[], "Model"]:
        """Train, and return a loader of the best model that keeps no reference to the trainer."""
        from xlm.model import load

        return partial(load, self._train(), device=str(self._group.device), task=self._options.task)

    def _train(self) -> Path:
        """Train, and return the run directory. The CLI calls this, as it needs no model loaded."""
        setup, progress = self._setup, self._progress
        try:
            with self._working():
                if self._group.is_main:
                    if self._saved_update is None:
                        origins = setup.run_id, setup.resumed, setup.origins
                        self._metrics_file = self._run_dir.begin(setup.network, *origins)
                    else:
                        self._run_dir.reopen(setup.run_id)
                    if self._tensorboard:
                        self._tensorboard.begin()
                self._optimizer.zero_grad()  # an earlier call may have been interrupted
                setup.resumed = None  # frees its copy of the weights
                self._save()
                if self.finished:
                    log.warning("This run has finished. To train on, raise %s.", self._ending())
                while not self.finished and not self._stopping:
                    self._update()
                    self._after_update()
                    self._stopping |= progress.update == self._options.stop_after
                if self._saved_update != progress.update:
                    self._save()
                self._run_dir.poll(wait=True)
                if self.finished and self._options.calibrate and self._group.is_main:
                    self._validation.calibrate(self._run_dir, self._group.device)
                self._synchronize()
        finally:
            self._stop_requested = False
            for part in (self._log, self._tensorboard, self._run_dir, self._group):
                if part:
                    part.close()
        if self.finished and progress.stalled >= _OVERFITTING:
            log.warning(
                "The best checkpoint, which generate uses, is %d validations old. If the model "
                "overfits, try more --dropout, more text or a shorter run.",
                progress.stalled,
            )
        state = f"Finished ({self._ending()})" if self.finished else "Paused"
        log.info("%s after update %d; saved in %s.", state, progress.update, self._run_dir.path)
        return self._run_dir.path

    def _update(self) -> None:
        began, options, progress = time.perf_counter(), self._options, self._progress
        task, batches = self._loader.next_batches(progress)
        factor = lr_factor(options, progress, self._loader.epoch_length)
        losses, is_finite = self._gradient_step(task, batches, factor)
        skipped = not is_finite
        if self._strategy.precision == torch.float16 and losses.is_finite:
            skipped &= not progress.rescale(overflowed=skipped)  # an overflow is no divergence
        seconds = self._synchronize(time.perf_counter() - began)
        progress.record_update(seconds, skipped)
        if skipped:
            log.warning("Skipped update %d: its loss or gradient is not finite.", progress.update)
            if progress.skipped_updates >= _MAX_SKIPPED:
                self._raise_diverged("updates keep being skipped")
        losses = LossMeter() if skipped else losses
        self._log.record(progress, batches, losses, seconds, factor * options.peak_lr)

    def _gradient_step(
        self, task: Task, batches: Sequence[Batch], factor: float
    ) -> tuple[LossMeter, bool]:
        """Accumulate gradients, clip and step. Return the losses, and whether all was finite."""
        strategy, options, progress = self._strategy, self._options, self._progress
        is_float16 = strategy.precision == torch.float16  # only float16 needs loss scaling
        scale = progress.loss_scale / options.tokens_per_update if is_float16 else 1.0
        logged = None
        while logged is None:
            try:
                logged = self._accumulate(task, batches, scale)
            except torch.OutOfMemoryError:
                if not strategy.halve_micro_batches(batches):
                    raise
                self._optimizer.zero_grad()
        for weight in map(strategy.trained.get_parameter, self._setup.partly_frozen):
            if weight.grad is not None:  # embeddings have no weight decay, so these stay frozen
                strategy.first_rows(weight.grad, self._setup.inherited_rows).zero_()
        self._loader.prefetch(progress, 1)  # while the device is busy

        # Fetch the gradient norm and the losses together: one device synchronization per update.
        grads = strategy.gradients()
        norms = torch._foreach_norm(grads or [torch.zeros(1, device=strategy.device)])
        norm, *totals = torch.stack(
            [torch.stack(norms).norm(), *(x for _, x, _ in logged)]
        ).tolist()
        losses = LossMeter()
        for (name, _, count), value in zip(logged, totals, strict=True):
            losses.add(name, value, count)
        losses, norm = strategy.reduce(losses, norm)

        # Divide by the update's target count, and undo loss scaling and the average over ranks.
        to_mean = self._group.world_size / scale / max(1, losses.targets)
        norm *= to_mean
        is_finite = math.isfinite(norm) and losses.is_finite
        if is_finite and losses.targets:
            clipping = options.clip / norm if 0 < options.clip < norm else 1
            torch._foreach_mul_(grads, clipping * to_mean)
            self._optimizer.step(factor)
        self._optimizer.zero_grad()
        return losses, is_finite

    def _accumulate(
        self, task: Task, batches: Sequence[Batch], scale: float
    ) -> list[tuple[str, Tensor, int]]:
        """Add up the micro-batches' gradients. Return each loss's name, sum and targets."""
        strategy = self._strategy
        logged: list[tuple[str, Tensor, int]] = []

        def summed_loss(batch: Batch, is_real: bool) -> Tensor:
            with strategy.autocast():
                losses = strategy.trained_tasks[task].losses(batch)
            if is_real:  # not a filler that keeps this rank in step with the others
                logged.extend((name, x.logged.float(), x.count) for name, x in losses.items())
            return torch.stack([loss.total for loss in losses.values()]).sum()

        micro_batches = strategy.micro_batches(batches)
        with strategy.seeded(update_seeds(self._options.seed, self._progress.update)[1]):
            for number, (batch, is_real) in enumerate(micro_batches, start=1):
                with strategy.gradient_sync(is_last=number == len(micro_batches)):
                    total = strategy.forward(partial(summed_loss, batch, is_real))
                    total.backward(torch.full_like(total, scale * is_real))
        return logged

    def _synchronize(self, seconds: float = 0.0) -> float:
        """Make all ranks agree on whether to save or stop. Return the slowest rank's `seconds`."""
        is_due = 0 < 60 * self._options.save_minutes < time.monotonic() - self._saved_time
        seconds, *requests = self._group.all_max(seconds, is_due, self._stop_requested)
        self._save_is_due, self._stopping = map(bool, requests)
        return seconds

    def _after_update(self) -> None:
        options, progress = self._options, self._progress
        ends_epoch = progress.step == self._loader.epoch_length
        on_interval = options.valid_updates and progress.update % options.valid_updates == 0
        is_due = ends_epoch and (progress.epoch + 1) % self._valid_epochs == 0
        is_last = ends_epoch and progress.epoch + 1 == options.max_epoch
        validates = is_due or is_last or on_interval or self.finished
        if validates or (options.show_updates and progress.update % options.show_updates == 0):
            with self._strategy.evaluating():
                if validates:
                    self._validate()
                if self._group.is_main:
                    self._validation.show_samples(self._run_dir.path, progress.update)
            self._setup.network.train()
        if not validates and self._log.row_is_due(progress.step):
            self._log_row({})
        if ends_epoch:
            progress.epoch, progress.epoch_start = progress.epoch + 1, progress.update
        periodic = (
            ends_epoch and options.save_epoch > 0 and progress.epoch % options.save_epoch == 0
        )
        if validates or periodic or self._save_is_due:
            self._save(periodic)
        self._run_dir.poll()

    def _validate(self) -> None:
        began, scores = time.perf_counter(), self._validation.scores(self._group.map)
        if not all(map(math.isfinite, scores.values())):
            self._raise_diverged("the validation loss is not finite")
        best = self._options.best_score_name
        self._progress.record_validation(scores, best, self._setup.network.metrics.of(best))
        self._log_row(scores | {"valid/seconds": round(time.perf_counter() - began, 3)})

    def _log_row(self, scores: dict[str, float]) -> None:
        row = self._log.row(self._progress, self._loader.passes(self._progress), scores)
        if self._group.is_main:
            self._metrics_file.append(row)
            if self._tensorboard:
                self._tensorboard.add(row)

    def _save(self, periodic: bool = False) -> None:
        progress, setup, strategy = self._progress, self._setup, self._strategy
        weights = {name: strategy.to_save(w) for name, w in strategy.trained.weights().items()}
        optimizer_state = self._optimizer.state()
        if not all(weight.isfinite().all() for weight in weights.values()):
            self._raise_diverged("the weights are no longer finite")
        if self._group.is_main:
            state = describe_network(setup.network, weights) | {
                "epoch": progress.epoch,
                "iteration": progress.update,
                "best_loss": progress.best_loss,
                "progress": dataclasses.asdict(progress),
                "optimizer": optimizer_state,
                "monitor": self._log.state(),
                "metrics": self._metrics_file.mark,
                "data": setup.data.digests,
                "reader": setup.data.reader,
                "run": setup.run_id,
                "inherited_rows": setup.inherited_rows,
            }
            self._run_dir.save(state, periodic, strategy.saves_in_background)
        self._saved_update, self._saved_time = progress.update, time.monotonic()
        self._synchronize()

    @contextmanager
    def _working(self) -> Iterator[None]:
        try:
            with (
                self._group.closing_on_error(),
                _explaining_failures(),
                training_on(self._group.device),
            ):
                yield
        except BaseException:
            self._run_dir.close()
            raise

    def _ending(self) -> str | None:
        """Return the flag whose limit has been reached, if any."""
        if spent := self._progress.spent_budgets(self._options):
            return flag(spent[0])
        return "--patience" if 0 < self._options.patience <= self._progress.stalled else None

    def _raise_diverged(self, sign: str) -> NoReturn:
        with self._group.main_first():
            raise TrainingError(
                f"training diverged by update {self._progress.update}: {sign}. The checkpoints in "
                f"{self._run_dir.path} are from before that. Resume from one, or start again, with "
                f"a lower --lr (now {self._options.peak_lr:g}), a longer --warmup or --precision "
                "float32."
            )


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
