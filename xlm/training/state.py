"""Training progress: the state that resuming needs besides the weights and the optimizer."""

import math
from dataclasses import dataclass, field

from xlm.config import TrainOptions
from xlm.config.train import BUDGETS
from xlm.metrics.base import Metric

_GROWTH_INTERVAL = 1000  # updates without overflow, after which the loss scale doubles
_LOSS_SCALES = (1.0, 2.0**24)


@dataclass
class Progress:
    update: int = 0
    epoch: int = 0  # completed
    epoch_start: int = 0  # the update count when the current epoch began
    seconds: float = 0.0  # spent on updates
    best_loss: float = math.inf
    best_score: float = math.inf  # of --best-metric, negated if higher is better
    score: float | None = None  # of the current weights, if they have been validated
    scores: dict[str, float] = field(default_factory=dict)  # all scores of that validation
    stalled: int = 0  # validations since the best
    halvings: int = 0  # of the learning rate, under the plateau schedule
    skipped_updates: float = (
        0.0  # +1 for each skipped update, -0.1 for each good one; detects divergence
    )
    loss_scale: float = 2.0**16  # dynamic loss scaling, for float16
    steady: int = 0  # updates since the loss scale changed
    # Where the learning-rate schedule began: nonzero once a finished run has been extended.
    leg_update: int = 0
    leg_seconds: float = 0.0
    moved: dict[str, int] = field(default_factory=dict)  # batches by feed, by --finetune-share

    @property
    def step(self) -> int:
        """Updates made in the current epoch."""
        return self.update - self.epoch_start

    def record_update(self, seconds: float, skipped: bool) -> None:
        self.update, self.seconds = self.update + 1, self.seconds + seconds
        self.score, self.scores = None, {}
        self.skipped_updates = max(0, self.skipped_updates + (1 if skipped else -0.1))

    def rescale(self, overflowed: bool) -> bool:
        """Update the loss scale, and return whether an overflow lowered it."""
        before, (least, most) = self.loss_scale, _LOSS_SCALES
        self.steady = 0 if overflowed else (self.steady + 1) % _GROWTH_INTERVAL
        if not self.steady:
            self.loss_scale = max(least, before / 2) if overflowed else min(most, before * 2)
        return self.loss_scale < before

    def record_validation(self, scores: dict[str, float], best: str, metric: Metric) -> None:
        """Record a validation. `best` names the --best-metric score, and `metric` describes it."""
        self.best_loss = min(self.best_loss, scores["valid/loss"])
        score = scores[best] * (1 if metric.lower_is_better else -1)
        self.scores, self.score = dict(scores), score
        if score < self.best_score:
            self.best_score, self.stalled = score, 0
        else:
            self.stalled += 1
            self.halvings += 1

    def spent_budgets(self, options: TrainOptions) -> list[str]:
        used = dict(zip(BUDGETS, (self.epoch, self.update, self.seconds / 60), strict=True))
        return [name for name in used if used[name] >= (getattr(options, name) or math.inf)]

    def share_spent(self, options: TrainOptions, epoch_length: int) -> float:
        """Return the share used of the budget that ends first. An extension counts by itself."""
        updates = self.last_update(options, epoch_length) - self.leg_update
        seconds = 60 * (options.max_minutes or math.inf) - self.leg_seconds
        by_time = (self.seconds - self.leg_seconds) / seconds
        return min(1, max((self.update - self.leg_update) / updates, by_time))

    def last_update(self, options: TrainOptions, epoch_length: int) -> float:
        """Return the update at which --max-epoch or --max-update ends the run, or infinity."""
        epochs_left = (options.max_epoch or math.inf) - self.epoch
        return min(options.max_update or math.inf, self.epoch_start + epochs_left * epoch_length)
