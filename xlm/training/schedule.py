"""The learning rate, as a factor on its peak."""

import math

from xlm.config import TrainOptions
from xlm.training.progress import Progress

_DECAY_SHARE = 0.7  # of the budget, for the linear schedule
_WARMUP_WITHOUT_BUDGET = 200  # updates


def rate_factor(options: TrainOptions, progress: Progress, epoch_length: int) -> float:
    """For the next update. With two budgets, the one nearer its end sets the pace."""
    done = progress.update - progress.leg_update
    updates = progress.last_update(options, epoch_length) - progress.leg_update
    seconds = 60 * (options.max_minutes or math.inf) - progress.leg_seconds
    by_time = (progress.seconds - progress.leg_seconds) / seconds
    spent = min(1, max(done / updates, by_time))

    if options.warmup >= 1 or not options.warmup:
        ramp = (done + 1) / max(1, options.warmup)
    elif updates == seconds == math.inf:
        ramp = (done + 1) / _WARMUP_WITHOUT_BUDGET
    else:
        ramp = max((done + 1) / updates, by_time, 1e-4) / options.warmup

    decay = {
        "linear": min(1, (1 - spent) / _DECAY_SHARE),
        "cosine": (1 + math.cos(math.pi * spent)) / 2,
        "inverse-sqrt": max(1, ramp) ** -0.5,
        "constant": 1,
        "plateau": 0.5**progress.halvings,
    }[options.schedule]
    return float(min(ramp, max(decay, options.min_lr / options.peak_lr)))
