"""What a run reports as it trains: a progress bar, summaries, and the rows of metrics.jsonl."""

import logging
import math
import sys
import time
from collections.abc import Mapping, Sequence
from typing import Any

from tqdm import tqdm

from xlm.errors import listed
from xlm.metrics.base import ACCURACY, LOSSES, Metrics
from xlm.nn.loss import LossMeter, perplexity
from xlm.tasks.batch import Batch
from xlm.training.state import Progress
from xlm.training.throughput import Throughput

log = logging.getLogger(__name__)

_ROW_UPDATES = 100  # the most updates between two rows of metrics.jsonl
_LINE_SECONDS = 30  # between progress lines, where there is no terminal for a bar
_PEAK_GIGABYTES = "train/peak_gigabytes"
_UTILIZATION = "train/flop_utilisation"


class TrainingLog:
    def __init__(
        self,
        epoch_length: int,
        throughput: Throughput,
        metrics: Metrics,
        validates_on_training: bool = False,
    ) -> None:
        self._label = " (on training data)" if validates_on_training else ""
        self._epoch_length = epoch_length
        self._throughput = throughput
        self._metrics = metrics
        self._lr = 0.0
        self._bar: tqdm[Any] | None = None
        self._last_line_time = time.monotonic()
        self._reset_totals()

    def _reset_totals(self) -> None:
        """These run from one row to the next."""
        self._losses = LossMeter()
        self._tokens = 0
        self._seconds = 0.0
        self._least_seconds = 0.0

    def state(self) -> dict[str, Any]:
        return {
            "sums": dict(self._losses.sums),
            "tokens": self._tokens,
            "seconds": self._seconds,
            "least_seconds": self._least_seconds,
        }

    def load_state(self, state: Mapping[str, Any]) -> None:
        self._losses = LossMeter(dict(state["sums"]))
        self._tokens = state["tokens"]
        self._seconds = state["seconds"]
        self._least_seconds = state["least_seconds"]

    def record(
        self,
        progress: Progress,
        batches: Sequence[Batch],
        losses: LossMeter,
        seconds: float,
        lr: float,
    ) -> None:
        self._losses = LossMeter.of([self._losses, losses])
        self._lr = lr
        self._tokens += self._throughput.tokens(batches)
        self._seconds += seconds
        self._least_seconds += self._throughput.least_seconds(batches)
        if log.isEnabledFor(logging.INFO):
            self._show_progress(progress)

    def _show_progress(self, progress: Progress) -> None:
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
        elif time.monotonic() - self._last_line_time > _LINE_SECONDS:
            log.info("%s, %d/%d: %s", title, progress.step, self._epoch_length, self._status())
            self._last_line_time = time.monotonic()

    def _status(self) -> str:
        loss = self._losses.mean()
        status = (
            f"loss {loss:.3f}, ppl {perplexity(loss):.1f}, lr {self._lr:.2g}, "
            f"{self._tokens / self._seconds:,.0f} tokens/s"
        )
        gpu_stats = self._gpu_stats()
        if _PEAK_GIGABYTES in gpu_stats:
            status += f", {gpu_stats[_PEAK_GIGABYTES]:.1f} GB"
        if _UTILIZATION in gpu_stats:
            status += f", MFU {100 * gpu_stats[_UTILIZATION]:.2g}%"
        return status

    def _gpu_stats(self) -> dict[str, float]:
        stats = {}
        gigabytes = self._throughput.peak_gigabytes()
        if gigabytes:
            stats[_PEAK_GIGABYTES] = round(gigabytes, 3)
        if self._least_seconds:
            # A small model uses under a thousandth of a large card.
            stats[_UTILIZATION] = round(self._least_seconds / self._seconds, 6)
        return stats

    def row_is_due(self, step: int) -> bool:
        """Rows divide an epoch evenly, so that the last one does not rest on a few updates."""
        rows = math.ceil(self._epoch_length / _ROW_UPDATES)
        return step * rows // self._epoch_length > (step - 1) * rows // self._epoch_length

    def row(
        self, progress: Progress, passes: Mapping[str, float], scores: Mapping[str, float]
    ) -> dict[str, float]:
        """Return the next metrics row and reset the totals. With `scores`, also log a summary."""
        row = {
            "epoch": progress.epoch + 1,
            "update": progress.update,
            "seconds": round(progress.seconds, 3),
            "train/lr": self._lr,
            "train/tokens_per_second": round(self._tokens / self._seconds),
            **self._gpu_stats(),
        }
        if self._losses.sums:  # all its updates may have been skipped
            row["train/loss"] = self._losses.mean()
        for name, loss in self._losses.means().items():
            row[f"train/{name}/loss"] = loss
        for name, count in passes.items():
            row[f"train/{name}/passes"] = round(count, 3)
        row.update(scores)
        if scores:
            self._summarise(progress, passes, scores)
        self._reset_totals()
        return row

    def _summarise(
        self, progress: Progress, passes: Mapping[str, float], scores: Mapping[str, float]
    ) -> None:
        self.close()
        minutes, seconds = divmod(round(progress.seconds), 60)
        loss = scores["valid/loss"]
        best = "" if progress.stalled else " (best)"
        log.info(
            f"epoch {progress.epoch + 1} | update {progress.update} | {minutes}:{seconds:02} | "
            f"train {self._status()} | valid loss {loss:.3f}, ppl {perplexity(loss):.1f}"
            f"{self._label}{best}"
        )
        losses = []
        for name, score in scores.items():
            if name.endswith("/loss") and name != "valid/loss":
                losses.append(f"{name.removeprefix('valid/').removesuffix('/loss')} {score:.3f}")
        if len(losses) > 1:
            log.info("  valid: %s", listed(losses))
        for title, entries in _highlights(scores, self._metrics).items():
            log.info("  %s: %s", title, listed(entries))
        if len(passes) > 1:
            log.info("  passes: %s", listed(f"{name} {n:.1f}" for name, n in passes.items()))
        self._last_line_time = time.monotonic()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None


def _highlights(scores: Mapping[str, float], metrics: Metrics) -> dict[str, list[str]]:
    """Format the scores other than losses, such as "en-de 41.2", under their metrics' titles."""
    # A score such as accuracy@4 is a layer's. The best comes last, and replaces the others.
    by_layer = sorted((name for name in scores if "@" in name), key=scores.__getitem__)
    names = [name for name in scores if "@" not in name] + by_layer

    entries: dict[str, dict[tuple[str, str], str]] = {}
    for name in names:
        subject, _, score_name = name.rpartition("/")
        metric = metrics.of(name)
        is_token_accuracy = metric == ACCURACY and f"{subject}/perplexity" in scores
        if metric in LOSSES or is_token_accuracy or score_name in ("seconds", "chance"):
            continue
        language = "mean" if subject == "valid" else subject.rpartition("/")[2]
        shown = metric.shown(scores[name])
        layer = score_name.partition("@")[2]
        label_type = score_name.removeprefix(f"{metric.name}_")  # as in f1_PER
        if layer:
            title = metric.title or metric.name.replace("_", " ")
            entries.setdefault(title, {})[language, ""] = f"{language} {shown} at layer {layer}"
        elif metric.by_type and label_type not in (score_name, "floor"):
            title = f"{metric.name} by type"
            entries.setdefault(title, {})[language, score_name] = f"{language} {label_type} {shown}"
        else:
            title = metric.title or score_name.replace("_", " ")
            entries.setdefault(title, {})[language, score_name] = f"{language} {shown}"

    highlights = {}
    for title, by_language in entries.items():
        highlights[title] = [by_language[key] for key in sorted(by_language)]
    return highlights
