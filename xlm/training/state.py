"""A run's progress: with the weights and the optimizer state, all that resuming needs."""

import math
from dataclasses import dataclass, field

from xlm.config import TrainOptions
from xlm.config.train import BUDGETS
from xlm.evaluation.metrics import Metric

_STEADY_UPDATES = 1000  # after which the loss scale doubles
_LOSS_SCALES = (1.0, 2.0**24)


@dataclass
class Progress:
    update: int = 0
    epoch: int = 0  # completed
    epoch_start: int = 0  # the update count when the current epoch began
    seconds: float = 0.0  # spent on updates
    best_loss: float = math.inf
    best_score: float = math.inf  # of --best-metric, negated if higher is better
    score: float | None = None  # of these very weights, if they have been validated
    scores: dict[str, float] = field(default_factory=dict)  # all of that validation's
    stalled: int = 0  # validations since the best
    halvings: int = 0  # of the plateau schedule
    trouble: float = 0.0  # rises with each skipped update and fades with good ones
    loss_scale: float = 2.0**16  # for float16: as high as it goes without overflowing
    steady: int = 0  # updates since it changed
    # Where the schedule began: later than zero once a finished run has been given more budget.
    leg_update: int = 0
    leg_seconds: float = 0.0

    @property
    def step(self) -> int:
        """Updates made in the current epoch."""
        return self.update - self.epoch_start

    def record_update(self, seconds: float, troubled: bool) -> None:
        self.update, self.seconds = self.update + 1, self.seconds + seconds
        self.score, self.scores = None, {}
        self.trouble = max(0, self.trouble + (1 if troubled else -0.1))

    def rescale(self, overflowed: bool) -> bool:
        """Return whether an overflow has been answered with a lower scale."""
        before, (least, most) = self.loss_scale, _LOSS_SCALES
        self.steady = 0 if overflowed else (self.steady + 1) % _STEADY_UPDATES
        if not self.steady:
            self.loss_scale = max(least, before / 2) if overflowed else min(most, before * 2)
        return self.loss_scale < before

    def record_validation(self, scores: dict[str, float], best: str, metric: Metric) -> None:
        """`metric` is that of the score called `best`."""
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

    def last_update(self, options: TrainOptions, epoch_length: int) -> float:
        """Where the budgets of epochs and updates end; infinite if there are none."""
        epochs_left = (options.max_epoch or math.inf) - self.epoch
        return min(options.max_update or math.inf, self.epoch_start + epochs_left * epoch_length)
