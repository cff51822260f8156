"""Following a run: the progress bar, epoch summaries and the rows of metrics.jsonl."""

import logging
import math
import sys
import time
from collections.abc import Mapping, Sequence
from typing import Any

from tqdm import tqdm

from xlm.evaluation.losses import Tally
from xlm.nn.loss import perplexity
from xlm.tasks.batch import Batch
from xlm.training.gauge import Gauge
from xlm.training.progress import Progress

log = logging.getLogger(__name__)

_ROW_UPDATES = 100  # at most, between rows
_LINE_SECONDS = 30  # between plain progress lines
_GPU_FIGURES = {"train/peak_gigabytes": ", {:.1f} GB", "train/flop_utilisation": ", MFU {:.0%}"}


def _highlights(scores: Mapping[str, float]) -> dict[str, list[str]]:
    """The scores that a loss does not show."""
    split = ((name.split("/"), score) for name, score in scores.items())
    named = [(parts[1], parts[2], parts[3], score) for parts, score in split if len(parts) == 4]
    best_layers = {
        pair: f"{pair} {score:.1%} at layer {metric.partition('@')[2]}"
        for _, pair, metric, score in sorted(named, key=lambda entry: entry[3])
        if "@" in metric
    }
    return {
        "retrieval": sorted(best_layers.values()),
        "TLM gain": [f"{pair} {score:.3f}" for _, pair, metric, score in named if metric == "gain"],
        "BLEU": [f"{pair} {score:.1f}" for _, pair, metric, score in named if metric == "bleu"],
        "accuracy": [
            f"{language} {score:.1%}"
            for objective, language, metric, score in named
            if metric == "accuracy" and f"valid/{objective}/{language}/macro_f1" in scores
        ],
        "names": [
            f"{at} {score:.1%}" for _, at, metric, score in named if metric == "name_accuracy"
        ],
    }


class Monitor:
    def __init__(self, epoch_length: int, gauge: Gauge, state: Mapping[str, Any] | None) -> None:
        self._epoch_length, self._gauge, state = epoch_length, gauge, state or {}
        # What has happened since the last row.
        self._tally = Tally(dict(state.get("sums", {})))
        self._tokens: int = state.get("tokens", 0)
        self._seconds: float = state.get("seconds", 0.0)
        self._least_seconds: float = state.get("least_seconds", 0.0)
        self._rate = 0.0
        self._bar: tqdm[Any] | None = None
        self._last_line = time.monotonic()

    def state(self) -> dict[str, Any]:
        times = {"seconds": self._seconds, "least_seconds": self._least_seconds}
        return {"sums": self._tally.sums, "tokens": self._tokens, **times}

    def record(
        self,
        progress: Progress,
        batches: Sequence[Batch],
        losses: Tally,
        seconds: float,
        rate: float,
    ) -> None:
        self._tally, self._rate = Tally.of([self._tally, losses]), rate
        self._tokens += self._gauge.tokens(batches)
        self._seconds += seconds
        self._least_seconds += self._gauge.least_seconds(batches)
        if not log.isEnabledFor(logging.INFO):
            return
        title = f"epoch {progress.epoch + 1}"
        if sys.stderr.isatty():
            if self._bar is None:
                self._bar = tqdm(
                    desc=title,
                    total=self._epoch_length,
                    initial=progress.step - 1,
                    leave=False,
                    dynamic_ncols=True,
                    bar_format="{desc} {bar} {n_fmt}/{total_fmt} {remaining}{postfix}",
                )
            self._bar.set_postfix_str(self._status(), refresh=False)
            self._bar.update()
        elif time.monotonic() - self._last_line > _LINE_SECONDS:
            log.info("%s, %d/%d: %s", title, progress.step, self._epoch_length, self._status())
            self._last_line = time.monotonic()

    def _status(self) -> str:
        loss = self._tally.mean()
        return (
            f"loss {loss:.3f}, ppl {perplexity(loss):.1f}, lr {self._rate:.2g}, "
            f"{self._tokens / self._seconds:,.0f} tokens/s"
            + "".join(_GPU_FIGURES[name].format(n) for name, n in self._gpu_figures().items())
        )

    def _gpu_figures(self) -> dict[str, float]:
        figures = self._gauge.peak_gigabytes(), self._least_seconds / self._seconds
        return {name: round(n, 3) for name, n in zip(_GPU_FIGURES, figures, strict=True) if n}

    def row_is_due(self, step: int) -> bool:
        """Rows divide an epoch evenly, so that the last one does not rest on a few updates."""
        rows = math.ceil(self._epoch_length / _ROW_UPDATES)
        return step * rows // self._epoch_length > (step - 1) * rows // self._epoch_length

    def row(
        self, progress: Progress, passes: Mapping[str, float], scores: Mapping[str, float]
    ) -> dict[str, float]:
        """Close the stretch since the last row. With validation `scores`, also sum it up."""
        row = {
            "epoch": progress.epoch + 1,
            "update": progress.update,
            "seconds": round(progress.seconds, 3),
            "train/lr": self._rate,
            "train/tokens_per_second": round(self._tokens / self._seconds),
            **self._gpu_figures(),
            **({"train/loss": self._tally.mean()} if self._tally.sums else {}),
            **{f"train/{name}/loss": loss for name, loss in self._tally.means().items()},
            **{f"train/{name}/passes": round(count, 3) for name, count in passes.items()},
            **scores,
        }
        if scores:
            self._summarise(progress, passes, scores)
        self._tally, self._tokens, self._seconds, self._least_seconds = Tally(), 0, 0.0, 0.0
        return row

    def _summarise(
        self, progress: Progress, passes: Mapping[str, float], scores: Mapping[str, float]
    ) -> None:
        self.close()
        minutes, seconds = divmod(round(progress.seconds), 60)
        loss, best = scores["valid/loss"], "" if progress.stalled else " (best)"
        log.info(
            f"epoch {progress.epoch + 1} | update {progress.update} | {minutes}:{seconds:02} | "
            f"train {self._status()} | valid loss {loss:.3f}, ppl {perplexity(loss):.1f}{best}"
        )
        parts = [name for name in scores if name.endswith("/loss") and name != "valid/loss"]
        if len(parts) > 1:
            log.info("  valid: %s", ", ".join(f"{name[6:-5]} {scores[name]:.3f}" for name in parts))
        for title, entries in _highlights(scores).items():
            if entries:
                log.info("  %s: %s", title, ", ".join(entries))
        if len(passes) > 1:
            log.info("  passes: %s", ", ".join(f"{name} {n:.1f}" for name, n in passes.items()))
        self._last_line = time.monotonic()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None
