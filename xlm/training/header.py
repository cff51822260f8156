"""What a run says about itself before its first update."""

import logging
from collections.abc import Sequence

from xlm.config import flag
from xlm.config.train import BUDGETS, DEFAULT_EPOCHS
from xlm.data.corpus import Corpus
from xlm.evaluation.losses import TaskFeed
from xlm.nn.device import describe_device
from xlm.training.engine import Engine
from xlm.training.startup import Start

log = logging.getLogger(__name__)


def log_header(start: Start, feeds: Sequence[TaskFeed], engine: Engine, processes: int) -> None:
    options, network = start.options, engine.trained
    config, tokenizer = network.transformer.config, network.tokenizer
    budgets = [f"{flag(n)} {value:g}" for n in BUDGETS if (value := getattr(options, n))]
    budget = ", ".join(budgets) or "no limit"
    if budgets == [f"--max-epoch {DEFAULT_EPOCHS}"]:
        budget += " (the default)"
    batch = f"{options.batch_size} sequences" if options.batch_size else None
    updates = sum(len(feed.batches) for _, feed in feeds)
    device = f"{processes} processes, the first on " * (processes > 1) + describe_device(
        engine.device
    )
    context = max(
        t.longest_input()[0] if t.reads_records else options.bptt_len
        for t in network.by_name.values()
    )
    best = [f"the best checkpoint is chosen by {options.best_score_name}"]
    sections = {
        "Data": _data(start, feeds),
        "Vocabulary": [f"{len(tokenizer):,} types, {tokenizer.splitter.kind}"],
        "Task": [": ".join(filter(None, [n, t.describe()])) for n, t in network.by_name.items()],
        "Model": [
            f"{sum(p.numel() for p in network.parameters()):,} parameters: {config.layers} "
            f"{config.architecture} layers of width {config.embed_dim}, {config.heads} heads, "
            f"context {context}"
        ],
        "Training": [
            f"{options.optimizer} at {options.peak_lr:g}, {options.schedule} schedule, {budget}",
            f"{updates:,} update{'s' * (updates > 1)} an epoch, of "
            + (batch or f"{options.tokens_per_update:,} tokens"),
            *best * (options.best_score_name != "valid/loss"),
            *start.notes,
        ],
        "Device": [", ".join([device, *engine.describe()])],
        "Folder": [options.savedir],
    }
    for title, lines in sections.items():
        for index, line in enumerate(lines):
            log.info("%-11s %s", "" if index else title, line)
    for warning in start.data.warnings:
        log.warning("%s", warning)


def _data(start: Start, feeds: Sequence[TaskFeed]) -> list[str]:
    options, data = start.options, start.data
    lines = []
    if not options.train:
        lines.append("no --train: using the built-in synthetic sample; its scores mean nothing")
    unit = "passages" if options.lines == "document" else "lines"
    unit = "examples" if options.template else unit
    for language in data.train.languages:
        counts = data.train.counts(language)
        tokens = counts.sum()
        text_tokens = max(1, tokens - counts[data.tokenizer.eos_id])
        coverage = 1 - counts[data.tokenizer.fallback_ids].sum() / text_tokens
        lines.append(
            f"{language}: {_amount(data.train, language, unit)}, {tokens:,} tokens, "
            f"{(counts > 0).sum():,} types, {coverage:.2%} coverage"
        )
    for _, feed in feeds:
        dropped = [f"dropped {count:,} {reason}" for reason, count in feed.dropped.items()]
        if feed.summary or dropped:
            lines.append(f"{feed.name}: {'; '.join(filter(None, [feed.summary, *dropped]))}")
    if sizes := [f"{name} {_amount(data.valid, name, unit)}" for name in data.valid.languages]:
        origin = "validation" if options.valid else "no --valid: held out for validation"
        lines.append(f"{origin}: {', '.join(sizes)}")
    return lines + data.notes


def _amount(corpus: Corpus, language: str, unit: str) -> str:
    tables = sum(int(each.is_first.sum()) for name, each in corpus.sheets() if name == language)
    counts = {unit: corpus.rows(language), "tables": tables}
    return " and ".join(f"{count:,} {name}" for name, count in counts.items() if count)
