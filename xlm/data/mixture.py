"""Which source each update draws from, when there are several tasks or languages."""

from collections.abc import Sequence

import numpy as np


class Mixture:
    """An epoch has as many updates as all sources have batches; each source cycles on its own.

    `sizes` holds the batches of each task's sources. A task keeps its share of the updates, and
    within it a source is drawn in proportion to its size^alpha.
    """

    def __init__(self, sizes: Sequence[Sequence[int]], alpha: float, seed: int) -> None:
        self._seed = seed
        self._length = sum(map(sum, sizes))
        weights = [np.array(group, float) ** alpha for group in sizes]
        quotas = [w / w.sum() * sum(group) for w, group in zip(weights, sizes, strict=True)]
        self._bounds = np.cumsum([0, *np.concatenate(quotas)])
        self._epoch = -1

    def __len__(self) -> int:
        return self._length

    def pick(self, epoch: int, step: int) -> tuple[int, int]:
        """The source of that update, and how many batches it has given before."""
        self._plan(epoch)
        return int(self._sources[step]), int(self._indices[step])

    def served(self, epoch: int, step: int) -> list[int]:
        """How many batches each source has given before that update."""
        self._plan(epoch)
        now = np.bincount(self._sources[:step], minlength=len(self._before))
        return [int(count) for count in self._before + now]

    def _draw(self, epoch: int) -> tuple[np.ndarray, np.random.Generator]:
        rng = np.random.default_rng([self._seed, epoch, 1])
        # Rounding all bounds by one random amount gives each source its quota on average.
        return np.diff(np.floor(self._bounds + rng.uniform(1e-3, 1 - 1e-3))).astype(int), rng

    def _plan(self, epoch: int) -> None:
        if epoch == self._epoch:
            return
        if self._epoch < 0 or epoch < self._epoch:
            self._epoch, self._before = 0, np.zeros(len(self._bounds) - 1, int)
        for earlier in range(self._epoch, epoch):
            self._before += self._draw(earlier)[0]
        self._epoch = epoch
        counts, rng = self._draw(epoch)
        self._sources = rng.permutation(np.repeat(np.arange(len(counts)), counts))
        self._indices = np.empty(self._length, int)
        for source, count in enumerate(counts):
            self._indices[self._sources == source] = self._before[source] + np.arange(count)
