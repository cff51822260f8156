"""Confidence intervals and paired tests, by a bootstrap of the test rows and of the seeds at once.

Resampling only the rows would take a lucky seed for a better setting (Sellam et al., 2022).
"""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import stats

from xlm.compare.measures import Measure

RESAMPLES = 2000
CONFIDENCE = 0.95

Seeds = Sequence[Measure]  # of one setting's runs, on the same rows


@dataclass(frozen=True)
class Estimate:
    mean: float
    std: float | None  # over the seeds, if there are several
    low: float
    high: float
    p_value: float | None  # two-sided, of the difference from the baseline, unless it is that


def estimate(seeds: Seeds, baseline: Seeds | None) -> Estimate:
    scores = [measure.score() for measure in seeds]
    mean = statistics.fmean(scores)
    interval = _bootstrap([seeds], float).confidence_interval
    p_value = None
    if baseline:
        difference = mean - statistics.fmean(measure.score() for measure in baseline)
        resampled = _bootstrap([seeds, baseline], lambda ours, theirs: ours - theirs)
        # Less the observed difference, the resampled ones are as if there were none.
        is_as_large = abs(resampled.bootstrap_distribution - difference) >= abs(difference)
        p_value = (1 + int(is_as_large.sum())) / (1 + RESAMPLES)
    std = statistics.stdev(scores) if len(scores) > 1 else None
    return Estimate(mean, std, float(interval.low), float(interval.high), p_value)


def _bootstrap(settings: Sequence[Seeds], combine: Callable[..., float]) -> Any:
    """Resample `combine` of the settings' means. They share the rows, but not the seeds."""
    row_count = len(settings[0][0].counts)

    def statistic(rows: np.ndarray, *picks: np.ndarray) -> float:
        weights = np.bincount(rows.astype(int), minlength=row_count)
        means = []
        for seeds, picked in zip(settings, picks, strict=True):
            means.append(statistics.fmean(seeds[int(seed)].score(weights) for seed in picked))
        return combine(*means)

    # SciPy wants two values in a sample, so a lone one stands twice.
    sizes = [row_count, *map(len, settings)]
    return stats.bootstrap(
        [np.arange(max(2, size)) % size for size in sizes],
        statistic,
        n_resamples=RESAMPLES,
        batch=100,
        vectorized=False,
        confidence_level=CONFIDENCE,
        method="percentile",
        rng=np.random.default_rng(0),
    )
