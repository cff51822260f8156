"""What an update costs: time, memory and padding."""

import statistics
import time
from pathlib import Path

import torch

from benchmarks.command import row, spread, table
from benchmarks.speed.bench import TASKS, Bench, batches_at, feeds_of
from xlm.nn.transformer import TransformerConfig
from xlm.tasks.batch import Batch
from xlm.training.throughput import operations

_PAD = 1
PAIR_FILES = ("multi30k/train.en", "multi30k/train.de")
_UPDATES = 16
_SHAPE = {"preset": "small", "heads": 4, "batch_tokens": 2048, "dropout": 0, "optimizer": "adamw"}
# A preset, a task, the tokens of an update, and the updates to make.
_SHARED_RUNS = [
    ("small", "causal", 8192, 6),
    ("small", "causal", 2048, 15),
    ("small", "masked", 2048, 21),
    ("tiny", "causal", 1024, 60),
]


def product_rate() -> float:
    """Float32 operations a second: the best of several sizes of torch's matrix product."""
    rates = []
    for rows, inner, columns in ((2048, 256, 1024), (1024, 1024, 1024), (2048, 2048, 2048)):
        a, b = torch.randn(rows, inner), torch.randn(inner, columns)
        result, times = a @ b, []
        for _ in range(7):
            began = time.perf_counter()
            torch.mm(a, b, out=result)
            times.append(time.perf_counter() - began)
        rates.append(2 * rows * inner * columns / statistics.median(times))
    return max(rates)


def operations_per_token(batches: Path) -> float:
    """In the products that xlm needs, forward and backward. What it skips is not counted."""
    recorded = torch.load(batches, weights_only=True)
    tokens, targets = torch.cat(recorded["train"], 1)
    prefix = None if recorded["options"]["task"] == "causal" else (tokens != _PAD).sum(1)
    batch, config = Batch("", tokens, targets, prefix), TransformerConfig(**recorded["config"])
    return operations(config, batch, _PAD) / int((tokens != _PAD).sum())


def throughput(bench: Bench) -> None:
    table(
        "Training tokens/s on AdamW: `small` with 4 heads, 8,000 types, 2,048 tokens an update",
        "Task", "xlm", "Peers", "Against the best", "Products, GFLOP/s", "xlm's share of that",
    )  # fmt: skip
    for task, peers in TASKS.items():
        flags = bench.flags("multi30k", task=task, mask_rate=0.15, max_update=_UPDATES, **_SHAPE)
        flags = bench.with_short_validation(flags)
        batches = bench.record_batches(flags, updates=_UPDATES)
        ours, theirs, peaks = [], {name: [] for name in peers}, []
        for _ in range(bench.rounds):
            peaks.append(product_rate() / 1e9)
            ours.append(bench.ours(flags).tokens_per_second)
            for name, rates in theirs.items():
                rates.append(bench.peer(name, batches, 1e-3, updates=_UPDATES).tokens_per_second)
        best = max(theirs.values(), key=statistics.median)
        work = operations_per_token(batches) / 1e9
        row(
            task,
            spread(ours),
            ", ".join(f"{name} {spread(rates)}" for name, rates in theirs.items()),
            spread([a / b for a, b in zip(ours, best, strict=True)], ".2f"),
            spread(peaks),
            f"{statistics.median(ours) * work / statistics.median(peaks):.0%}",
        )


def processes(bench: Bench) -> None:
    table(
        "Tokens/s of two processes against one, with a thread each",
        "Preset", "Task", "Tokens an update", "One", "Two", "Ratio", "Two with --shard", "Ratio",
    )  # fmt: skip
    for preset, task, tokens, updates in _SHARED_RUNS:
        flags = bench.flags("multi30k", task=task, preset=preset, threads=1, max_update=updates)
        flags |= {"batch_tokens": tokens}
        flags = bench.with_short_validation(flags | {"valid_updates": updates // 3})
        ways = [(flags, 1), (flags, 2), (flags | {"shard": True}, 2)]
        rounds = [
            [bench.ours(way, updates // 3, count).tokens_per_second for way, count in ways]
            for _ in range(bench.rounds)
        ]
        one, two, sharded = map(spread, zip(*rounds, strict=True))
        ratios = [spread([rates[n] / rates[0] for rates in rounds], ".2f") for n in (1, 2)]
        row(f"`{preset}`", task, f"{tokens:,}", one, two, ratios[0], sharded, ratios[1])


def memory(bench: Bench) -> None:
    table(
        "Peak resident MB of causal training at that shape, with 32,000 types",
        "xlm", *TASKS["causal"], "Against the leanest",
    )  # fmt: skip
    flags = bench.flags("wikitext-2", task="causal", vocab_size=32_000, max_update=4, **_SHAPE)
    flags = bench.with_short_validation(flags)
    batches = bench.record_batches(flags, updates=4)
    rounds = []
    for _ in range(bench.rounds):  # where the heap puts its blocks differs from run to run
        peers = (bench.peer(name, batches, 1e-3, updates=4) for name in TASKS["causal"])
        rounds.append([run.peak_megabytes for run in (bench.ours(flags), *peers)])
    shares = [ours / min(theirs) for ours, *theirs in rounds]
    row(*map(spread, zip(*rounds, strict=True)), spread(shares, ".2f"))


def padding(bench: Bench) -> None:
    table(
        "An epoch of `--task translation` on Multi30k", "Preset", "Real tokens among those computed"
    )
    pairs = "en,de=" + ",".join(str(bench.data / name) for name in PAIR_FILES)
    for preset in ("tiny", "small"):
        flags = bench.flags("multi30k", task="translation", preset=preset, train=pairs, valid=None)
        feeds = feeds_of(flags)
        pad_id = feeds.train[0][0].train().tokenizer.pad_id
        updates = range(feeds.epoch_length)
        inputs = [batch.tokens.flatten() for n in updates for batch in batches_at(feeds, n)]
        row(f"`{preset}`", f"{(torch.cat(inputs) != pad_id).float().mean():.1%}")
