"""Training progress: the state that resuming needs besides the weights and the optimizer."""

import math
from dataclasses import dataclass, field

from xlm.config import TrainOptions
from xlm.metrics.base import Metric

_FORGIVEN_PER_UPDATE = 0.1  # ten good updates cancel a skipped one
# Of two equal scores, the one with the lower loss is better. Unequal ones differ by far more.
_TIE_BREAKING_WEIGHT = 1e-9


@dataclass
class Progress:
    update: int = 0
    epoch: int = 0  # completed
    epoch_start: int = 0  # the update count when the current epoch began
    seconds: float = 0.0  # spent on updates

    best_loss: float = math.inf
    best_score: float = math.inf  # of --best-metric, negated if higher is better
    score: float | None = None  # the same for the current weights, if they have been validated
    scores: dict[str, float] = field(default_factory=dict)  # all scores of that validation
    stalled: int = 0  # validations since the best
    halvings: int = 0  # of the learning rate, under the plateau schedule

    skipped_updates: float = 0.0  # recent ones, whose gradient was not finite
    loss_scale: float = 2.0**16  # for float16
    steady: int = 0  # updates since the loss scale changed

    # Where the learning-rate schedule began: nonzero once a finished run has been extended.
    leg_update: int = 0
    leg_seconds: float = 0.0
    moved: dict[str, int] = field(default_factory=dict)  # batches by feed, by --finetune-share

    @property
    def step(self) -> int:
        """Updates made in the current epoch."""
        return self.update - self.epoch_start

    @property
    def is_extended(self) -> bool:
        """Whether the run had finished once, and was then given a larger budget."""
        return self.leg_update > 0

    def record_update(self, seconds: float, skipped: bool) -> None:
        self.update += 1
        self.seconds += seconds
        self.score = None
        self.scores = {}
        if skipped:
            self.skipped_updates += 1
        else:
            self.skipped_updates = max(0, self.skipped_updates - _FORGIVEN_PER_UPDATE)

    def end_epoch(self) -> None:
        self.epoch += 1
        self.epoch_start = self.update

    def record_validation(self, scores: dict[str, float], best: str, metric: Metric) -> None:
        """Record a validation. `best` names the --best-metric score, and `metric` describes it."""
        self.scores = dict(scores)
        self.best_loss = min(self.best_loss, scores["valid/loss"])
        self.score = scores[best] if metric.lower_is_better else -scores[best]
        if metric.scale:  # it counts right answers, and so is often tied
            self.score += _TIE_BREAKING_WEIGHT * scores["valid/loss"]
        if self.score < self.best_score:
            self.best_score = self.score
            self.stalled = 0
        else:
            self.stalled += 1
            self.halvings += 1

    def forget_validations(self) -> None:
        self.best_loss = math.inf
        self.best_score = math.inf
        self.score = None
        self.scores = {}
        self.stalled = 0

    def extend(self) -> None:
        """Begin the learning-rate schedule again, for a finished run that gets a larger budget."""
        self.leg_update = self.update
        self.leg_seconds = self.seconds
        self.stalled = 0
        self.halvings = 0

    def spent_budgets(self, options: TrainOptions) -> list[str]:
        """Return the names of the options whose limit has been reached."""
        used = {
            "max_epoch": self.epoch,
            "max_update": self.update,
            "max_minutes": self.seconds / 60,
        }
        spent = []
        for name, amount in used.items():
            limit = getattr(options, name)
            if limit and amount >= limit:
                spent.append(name)
        return spent

    # The budget of an extended run counts from where it was extended.

    def planned_updates(self, options: TrainOptions, epoch_length: int) -> float:
        """Return the updates that --max-epoch and --max-update allow, or infinity."""
        epochs_left = (options.max_epoch or math.inf) - self.epoch
        by_epochs = self.epoch_start + epochs_left * epoch_length
        return min(options.max_update or math.inf, by_epochs) - self.leg_update

    def projected_passes(self, options: TrainOptions, epoch_length: int) -> float:
        """Return how many epochs the whole run will have made, at its speed so far."""
        by_time = self.update * 60 * (options.max_minutes or math.inf) / self.seconds
        by_updates = self.leg_update + self.planned_updates(options, epoch_length)
        return min(by_time, by_updates) / epoch_length

    def share_of_time(self, options: TrainOptions) -> float:
        """Return the share used of --max-minutes, or 0 without it."""
        planned_seconds = 60 * (options.max_minutes or math.inf) - self.leg_seconds
        return (self.seconds - self.leg_seconds) / planned_seconds

    def share_spent(self, options: TrainOptions, epoch_length: int) -> float:
        """Return the share used of the budget that ends first."""
        by_updates = (self.update - self.leg_update) / self.planned_updates(options, epoch_length)
        return min(1, max(by_updates, self.share_of_time(options)))
