"""The header that a run prints before it trains: its data, model and settings."""

import logging
from collections.abc import Sequence

from xlm.config import TrainOptions, flag
from xlm.config.train import BUDGETS
from xlm.data.dataset import Corpus
from xlm.distributed.single import Strategy
from xlm.errors import listed
from xlm.nn.device import describe_device
from xlm.nn.stock import find_change
from xlm.tasks.batch import Feed
from xlm.tasks.defaults import Data
from xlm.tasks.multitask import MultiTaskModel
from xlm.training.loader import Loader
from xlm.training.setup import RunSetup

log = logging.getLogger(__name__)

_MOST_FEEDS = 50  # get a line each; a multi-way corpus may have thousands


def log_header(setup: RunSetup, loader: Loader, strategy: Strategy, processes: int) -> None:
    options = setup.options
    network = strategy.trained
    tokenizer = network.tokenizer
    sections = {
        "Data": _data_lines(options, setup.data, [feed for _, feed in loader.train]),
        "Vocabulary": [f"{len(tokenizer):,} types, {tokenizer.splitter.kind}"],
        "Task": _task_lines(network),
        "Model": [_model_line(network), *_change_lines(setup.network)],
        "Training": _training_lines(options, loader.epoch_length) + setup.notes,
        "Device": [_device_line(strategy, processes)],
        "Folder": [options.savedir],
    }
    for title, lines in sections.items():
        for number, line in enumerate(lines):
            log.info("%-11s %s", title if number == 0 else "", line)
    for warning in setup.data.warnings:
        log.warning("%s", warning)


def _data_lines(options: TrainOptions, data: Data, feeds: Sequence[Feed]) -> list[str]:
    lines = []
    if not options.train:
        lines.append("no --train: using the built-in synthetic sample; its scores mean nothing")
    for language in data.train.languages:
        lines.append(_language_line(data, language))
    lines += _feed_lines(feeds)
    sizes = [f"{name} {_amount(data.valid, name)}" for name in data.valid.languages]
    if sizes:
        origin = "no --valid: held out for validation" if data.valid.is_held_out else "validation"
        if data.validates_on_training:
            origin = "validation, on training data"
        lines.append(f"{origin}: {listed(sizes)}")
    return lines + data.notes


def _amount(corpus: Corpus, language: str) -> str:
    sizes = corpus.sizes(language)
    return " and ".join(f"{count:,} {unit}" for unit, count in sizes.items() if count)


def _language_line(data: Data, language: str) -> str:
    counts = data.train.counts(language)
    tokens = counts.sum()
    # Coverage is the share of the text that is not spelt in bytes or as <unk>.
    text_tokens = max(1, tokens - counts[data.tokenizer.eos_id])
    coverage = 1 - counts[data.tokenizer.fallback_ids].sum() / text_tokens
    return (
        f"{language}: {_amount(data.train, language)}, {tokens:,} tokens, "
        f"{(counts > 0).sum():,} types, {coverage:.2%} coverage"
    )


def _feed_lines(feeds: Sequence[Feed]) -> list[str]:
    lines = []
    for feed in feeds[:_MOST_FEEDS]:
        parts = [feed.summary] if feed.summary else []
        for reason, count in feed.dropped.items():
            parts.append(f"dropped {count:,} {reason}")
        if parts:
            lines.append(f"{feed.name}: {'; '.join(parts)}")
    others = [feed for feed in feeds[_MOST_FEEDS:] if feed.summary or feed.dropped]
    if others:
        dropped = sum(feed.dropped.total() for feed in others)
        lines.append(f"and {len(others):,} more, of which {dropped:,} rows are dropped")
    return lines


def _task_lines(network: MultiTaskModel) -> list[str]:
    lines = []
    for name, task in network.by_name.items():
        description = task.describe()
        lines.append(f"{name}: {description}" if description else name)
    return lines


def _model_line(network: MultiTaskModel) -> str:
    config = network.transformer.config
    parameters = sum(weight.numel() for weight in network.parameters())
    longest = max(task.longest_input()[0] for task in network.by_name.values())
    return (
        f"{parameters:,} parameters: {config.layers} {config.architecture} layers of width "
        f"{config.embed_dim}, {config.heads} heads, inputs of up to {longest} tokens"
    )


def _change_lines(network: MultiTaskModel) -> list[str]:
    lines = []
    if network.transformer.config.qk_norm:
        lines.append("with QK-norm")
    change = find_change(network.transformer)
    if change:
        lines.append(f"a changed model: {change}")
    return lines


def _training_lines(options: TrainOptions, epoch_length: int) -> list[str]:
    limits = []
    for name in BUDGETS:
        if getattr(options, name):
            limits.append(f"{flag(name)} {getattr(options, name):g}")
    budget = ", ".join(limits) or "no limit"
    updates = "1 update" if epoch_length == 1 else f"{epoch_length:,} updates"
    if options.batch_size:
        batch = f"{options.batch_size} sequences"
    else:
        batch = f"{options.tokens_per_update:,} tokens"
    lines = [
        f"{options.optimizer} at {options.peak_lr:g}, {options.schedule} schedule, {budget}",
        f"{updates} an epoch, of {batch}",
    ]
    if options.best_score_name != "valid/loss":
        lines.append(f"the best checkpoint is chosen by {options.best_score_name}")
    return lines


def _device_line(strategy: Strategy, processes: int) -> str:
    device = describe_device(strategy.device)
    if processes > 1:
        device = f"{processes} processes, the first on {device}"
    return ", ".join([device, *strategy.describe()])
