"""What a run reports: its header, progress bar, metrics rows, throughput and TensorBoard."""

import logging
import math
import sys
import time
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from tqdm import tqdm

from xlm.config import flag
from xlm.config.train import BUDGETS, DEFAULT_EPOCHS
from xlm.data.dataset import Corpus
from xlm.distributed.single import Strategy
from xlm.errors import listed
from xlm.evaluation.losses import TaskFeed
from xlm.metrics.base import ACCURACY, LOSSES, Metrics
from xlm.nn.device import describe_device
from xlm.nn.loss import LossMeter, perplexity
from xlm.nn.transformer import TransformerConfig
from xlm.tasks.batch import NO_TARGET, Batch
from xlm.tasks.multitask import MultiTaskModel
from xlm.training.loader import Loader
from xlm.training.setup import RunSetup
from xlm.training.state import Progress

log = logging.getLogger(__name__)

_ROW_UPDATES = 100  # the most updates between two rows of metrics.jsonl
_MOST_FEEDS = 50  # in the header
_LINE_SECONDS = 30  # between plain progress lines
_GPU_STATS = {"train/peak_gigabytes": ", {:.1f} GB", "train/flop_utilisation": ", MFU {:.0%}"}


def log_header(setup: RunSetup, loader: Loader, strategy: Strategy, processes: int) -> None:
    options, network = setup.options, strategy.trained
    config, tokenizer = network.transformer.config, network.tokenizer
    budgets = [f"{flag(n)} {value:g}" for n in BUDGETS if (value := getattr(options, n))]
    budget = ", ".join(budgets) or "no limit"
    if budgets == [f"--max-epoch {DEFAULT_EPOCHS}"]:
        budget += " (the default)"
    batch = f"{options.batch_size} sequences" if options.batch_size else None
    updates = loader.epoch_length
    device = f"{processes} processes, the first on " * (processes > 1) + describe_device(
        strategy.device
    )
    longest = max(task.longest_input()[0] for task in network.by_name.values())
    best = [f"the best checkpoint is chosen by {options.best_score_name}"]
    sections = {
        "Data": _data(setup, loader.train),
        "Vocabulary": [f"{len(tokenizer):,} types, {tokenizer.splitter.kind}"],
        "Task": [": ".join(filter(None, [n, t.describe()])) for n, t in network.by_name.items()],
        "Model": [
            f"{sum(p.numel() for p in network.parameters()):,} parameters: {config.layers} "
            f"{config.architecture} layers of width {config.embed_dim}, {config.heads} heads, "
            f"inputs of up to {longest} tokens"
        ],
        "Training": [
            f"{options.optimizer} at {options.peak_lr:g}, {options.schedule} schedule, {budget}",
            f"{updates:,} update{'s' * (updates > 1)} an epoch, of "
            + (batch or f"{options.tokens_per_update:,} tokens"),
            *best * (options.best_score_name != "valid/loss"),
            *setup.notes,
        ],
        "Device": [", ".join([device, *strategy.describe()])],
        "Folder": [options.savedir],
    }
    for title, lines in sections.items():
        for index, line in enumerate(lines):
            log.info("%-11s %s", "" if index else title, line)
    for warning in setup.data.warnings:
        log.warning("%s", warning)


def _data(setup: RunSetup, feeds: Sequence[TaskFeed]) -> list[str]:
    options, data = setup.options, setup.data
    lines = []
    if not options.train:
        lines.append("no --train: using the built-in synthetic sample; its scores mean nothing")

    def amount(corpus: Corpus, language: str) -> str:
        return " and ".join(f"{n:,} {unit}" for unit, n in corpus.sizes(language).items() if n)

    for language in data.train.languages:
        counts = data.train.counts(language)
        tokens = counts.sum()
        text_tokens = max(1, tokens - counts[data.tokenizer.eos_id])
        coverage = 1 - counts[data.tokenizer.fallback_ids].sum() / text_tokens
        lines.append(
            f"{language}: {amount(data.train, language)}, {tokens:,} tokens, "
            f"{(counts > 0).sum():,} types, {coverage:.2%} coverage"
        )
    for _, feed in feeds[:_MOST_FEEDS]:
        dropped = [f"dropped {count:,} {reason}" for reason, count in feed.dropped.items()]
        if feed.summary or dropped:
            lines.append(f"{feed.name}: {'; '.join(filter(None, [feed.summary, *dropped]))}")
    if rest := [feed for _, feed in feeds[_MOST_FEEDS:] if feed.summary or feed.dropped]:
        left = sum(sum(feed.dropped.values()) for feed in rest)
        lines.append(f"and {len(rest):,} more, of which {left:,} rows are dropped")
    if sizes := [f"{name} {amount(data.valid, name)}" for name in data.valid.languages]:
        origin = "validation" if options.valid else "no --valid: held out for validation"
        lines.append(f"{origin}: {listed(sizes)}")
    return lines + data.notes


def operations(config: TransformerConfig, batch: Batch, pad_id: int) -> float:
    """Return a batch's matmul FLOPs, forward and backward, without padding and skipped work."""
    tokens, time = int((batch.tokens != pad_id).sum()), batch.tokens.size(-1)
    targets = int((batch.targets != NO_TARGET).sum())
    width, shared = config.embed_dim, config.head_dim * (config.kv_heads or config.heads)
    seen = time / 2 if batch.prefix is None else time
    inner = config.heads * config.head_dim
    attending = width * (inner + 2 * shared) + 2 * seen * inner
    rest = width * (inner + (2 + config.switches.is_gated) * config.intermediate_size)
    head = width * config.vocab_size if batch.targets.shape == batch.tokens.shape else 0
    return 6 * (tokens * (config.layers * (attending + rest) - rest) + targets * (rest + head))


class Throughput:
    """Counts an update's tokens and, on a GPU, its memory and its FLOP utilization (MFU)."""

    def __init__(self, network: MultiTaskModel, precision: torch.dtype, processes: int) -> None:
        self._config, self._pad_id = network.transformer.config, network.tokenizer.pad_id
        self._device, self._flops = network.transformer.device, 0.0
        all_trainable = all(parameter.requires_grad for parameter in network.parameters())
        if self._device.type == "cuda" and precision != torch.float32 and all_trainable:
            from xlm.nn.device import peak_rate

            self._flops = processes * (peak_rate(torch.cuda.get_device_name(self._device)) or 0)

    def tokens(self, batches: Sequence[Batch]) -> int:
        return sum(int((batch.tokens != self._pad_id).sum()) for batch in batches)

    def least_seconds(self, batches: Sequence[Batch]) -> float:
        """Return the time that an update would take at peak FLOP/s, or 0 if that is unknown."""
        if not self._flops:
            return 0.0
        return sum(operations(self._config, batch, self._pad_id) for batch in batches) / self._flops

    def peak_gigabytes(self) -> float:
        """Return the peak memory allocated on this rank's GPU, or 0 on other devices."""
        is_gpu = self._device.type == "cuda"
        return torch.cuda.max_memory_allocated(self._device) / 1e9 if is_gpu else 0.0


def _highlights(scores: Mapping[str, float], metrics: Metrics) -> dict[str, dict[str, str]]:
    """Format the scores other than losses, by title and language. Keep only the best layer's."""
    found: dict[str, dict[str, str]] = {}
    for name, score in sorted(scores.items(), key=lambda each: each[1] * ("@" in each[0])):
        subject, _, last = name.rpartition("/")
        metric, layer, language = metrics.of(name), last.partition("@")[2], subject.split("/")[-1]
        language = "mean" if language == "valid" else language
        is_of_tokens = metric == ACCURACY and f"{subject}/perplexity" in scores
        if metric not in LOSSES and not is_of_tokens and last not in ("seconds", "chance"):
            title = metric.title or (metric.name if layer else last).replace("_", " ")
            entry = f"{language} {metric.shown(score)}" + f" at layer {layer}" * bool(layer)
            if metric.by_type and (kind := last.removeprefix(metric.name)[1:]):
                title, entry = f"{metric.name} by type", entry.replace(" ", f" {kind} ", 1)
            found.setdefault(title, {})[f"{language} {last * (not layer)}"] = entry
    return {title: dict(sorted(entries.items())) for title, entries in found.items()}


class TrainingLog:
    """The progress bar, the summary at each validation, and the rows of metrics.jsonl."""

    def __init__(
        self, epoch_length: int, throughput: Throughput, metrics: Metrics, state: Mapping[str, Any]
    ) -> None:
        self._epoch_length, self._throughput, self._metrics = epoch_length, throughput, metrics
        # Totals since the last row.
        self._losses = LossMeter(dict(state.get("sums", {})))
        self._tokens: int = state.get("tokens", 0)
        self._seconds: float = state.get("seconds", 0.0)
        self._least_seconds: float = state.get("least_seconds", 0.0)
        self._lr = 0.0
        self._bar: tqdm[Any] | None = None
        self._last_line = time.monotonic()

    def state(self) -> dict[str, Any]:
        times = {"seconds": self._seconds, "least_seconds": self._least_seconds}
        return {"sums": {**self._losses.sums}, "tokens": self._tokens, **times}

    def record(
        self,
        progress: Progress,
        batches: Sequence[Batch],
        losses: LossMeter,
        seconds: float,
        rate: float,
    ) -> None:
        self._losses, self._lr = LossMeter.of([self._losses, losses]), rate
        self._tokens += self._throughput.tokens(batches)
        self._seconds += seconds
        self._least_seconds += self._throughput.least_seconds(batches)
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
        loss = self._losses.mean()
        return (
            f"loss {loss:.3f}, ppl {perplexity(loss):.1f}, lr {self._lr:.2g}, "
            f"{self._tokens / self._seconds:,.0f} tokens/s"
            + "".join(_GPU_STATS[name].format(n) for name, n in self._gpu_stats().items())
        )

    def _gpu_stats(self) -> dict[str, float]:
        figures = self._throughput.peak_gigabytes(), self._least_seconds / self._seconds
        return {name: round(n, 3) for name, n in zip(_GPU_STATS, figures, strict=True) if n}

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
            **({"train/loss": self._losses.mean()} if self._losses.sums else {}),
            **{f"train/{name}/loss": loss for name, loss in self._losses.means().items()},
            **{f"train/{name}/passes": round(count, 3) for name, count in passes.items()},
            **scores,
        }
        if scores:
            self._summarise(progress, passes, scores)
        self._losses, self._tokens, self._seconds, self._least_seconds = LossMeter(), 0, 0.0, 0.0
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
            log.info("  valid: %s", listed(f"{name[6:-5]} {scores[name]:.3f}" for name in parts))
        for title, entries in _highlights(scores, self._metrics).items():
            log.info("  %s: %s", title, listed(entries.values()))
        if len(passes) > 1:
            log.info("  passes: %s", listed(f"{name} {n:.1f}" for name, n in passes.items()))
        self._last_line = time.monotonic()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None
