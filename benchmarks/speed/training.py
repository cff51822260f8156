"""What an update costs: time, memory and padding."""

import statistics
import timeit
from functools import partial
from pathlib import Path

import torch

from benchmarks.command import ratios, row, spread, table
from benchmarks.presets import fixed_preset
from benchmarks.speed.bench import TASKS, Bench, set_up, training_batches
from xlm.nn.device import pick_precision
from xlm.nn.matmul import matmul
from xlm.nn.transformer import TransformerConfig
from xlm.tasks.batch import Batch
from xlm.training.throughput import operations

PAIR_FILES = ("multi30k/train.en", "multi30k/train.de")
_PAD = 1
_UPDATES = 24
_WARM_UP = 6  # of those, which are not timed
_SHAPE = fixed_preset("small") | {"heads": 4, "dropout": 0, "optimizer": "adamw"}
# A preset, a task, the tokens of an update, and the updates to make.
_SHARED_RUNS = [
    ("small", "causal", 8192, 6),
    ("small", "causal", 2048, 15),
    ("small", "masked", 2048, 21),
    ("tiny", "causal", 1024, 60),
]


def product_rate(dtype: torch.dtype) -> float:
    """Operations a second of the fastest product in `dtype`: torch's, oneDNN's or xlm's."""
    rates = []
    for rows, inner, columns in ((2048, 256, 1024), (1024, 1024, 1024), (2048, 2048, 2048)):
        left = torch.randn(rows, inner)
        weight = torch.randn(columns, inner)
        result = torch.empty(rows, columns)
        products = [
            partial(matmul, left, weight.T, rounded=dtype == torch.bfloat16, out=result),
            partial(torch.mm, left.to(dtype), weight.T.to(dtype), out=result.to(dtype)),
        ]
        if torch.backends.mkldnn.is_available():
            onednn = torch.ops.mkldnn._linear_pointwise
            products.append(partial(onednn, left.to(dtype), weight.to(dtype), None, "none", [], ""))
        for product in products:
            seconds = min(timeit.repeat(product, number=1, repeat=7))
            rates.append(2 * rows * inner * columns / seconds)
    return max(rates)


def operations_per_token(batches: Path) -> float:
    """In the products that xlm needs, forward and backward. What it skips is not counted."""
    recorded = torch.load(batches, weights_only=True)
    tokens, targets = torch.cat(recorded["train"], 1)
    lengths = (tokens != _PAD).sum(1)
    prefix = None if recorded["options"]["task"] == "causal" else lengths
    config = TransformerConfig(**recorded["config"])
    return operations(config, Batch("", tokens, targets, prefix), _PAD) / int(lengths.sum())


def throughput(bench: Bench) -> None:
    precision = pick_precision("auto", torch.device("cpu"))
    table(
        "Training tokens/s on AdamW: `small` with 4 heads, 8,000 types, 2,048 tokens an update",
        [
            "Task",
            "xlm",
            "Peers",
            "Against the best",
            f"Fastest product in {precision}, GFLOP/s",
            "xlm's share of that",
        ],
    )
    for task, peers in TASKS.items():
        flags = bench.flags("multi30k", task=task, mask_rate=0.15, max_update=_UPDATES, **_SHAPE)
        flags = bench.with_short_validation(flags)
        batches = bench.record_batches(flags, updates=_UPDATES)
        switches = {name: bench.fastest_switches(name, batches) for name in peers}
        peaks = []
        ours = []
        theirs = {name: [] for name in peers}
        for _ in range(bench.rounds):
            peaks.append(product_rate(precision) / 1e9)
            ours.append(bench.ours(flags | {"valid_updates": _WARM_UP}, _WARM_UP).tokens_per_second)
            for name, rates in theirs.items():
                run = bench.peer(
                    name, batches, 1e-3, updates=_UPDATES, warm_up=_WARM_UP, switches=switches[name]
                )
                rates.append(run.tokens_per_second)
        best = max(theirs.values(), key=statistics.median)
        work = operations_per_token(batches) / 1e9
        row(
            task,
            spread(ours),
            ", ".join(
                f"{name} ({switches[name]}) {spread(rates)}" for name, rates in theirs.items()
            ),
            ratios(ours, best),
            spread(peaks),
            f"{statistics.median(ours) * work / statistics.median(peaks):.0%}",
        )


def processes(bench: Bench) -> None:
    table(
        "Tokens/s of two processes against one, with a thread each",
        ["Preset", "Task", "Tokens an update", "One", "Two", "Ratio", "Two with --shard", "Ratio"],
    )
    for preset, task, tokens, updates in _SHARED_RUNS:
        warm_up = updates // 3
        flags = bench.flags("multi30k", task=task, threads=1, **fixed_preset(preset))
        flags |= {"batch_tokens": tokens, "max_update": updates, "valid_updates": warm_up}
        flags = bench.with_short_validation(flags)
        one = []
        two = []
        sharded = []
        for _ in range(bench.rounds):
            one.append(bench.ours(flags, warm_up).tokens_per_second)
            two.append(bench.ours(flags, warm_up, processes=2).tokens_per_second)
            run = bench.ours(flags | {"shard": True}, warm_up, processes=2)
            sharded.append(run.tokens_per_second)
        row(
            f"`{preset}`",
            task,
            f"{tokens:,}",
            spread(one),
            spread(two),
            ratios(two, one),
            spread(sharded),
            ratios(sharded, one),
        )


def memory(bench: Bench) -> None:
    table(
        "Peak resident MB of causal training at that shape, with 32,000 types",
        ["xlm", *TASKS["causal"], "Against the leanest"],
    )
    flags = bench.flags("wikitext-2", task="causal", vocab_size=32_000, max_update=4, **_SHAPE)
    flags = bench.with_short_validation(flags)
    batches = bench.record_batches(flags, updates=4)
    ours = []
    theirs = {name: [] for name in TASKS["causal"]}
    leanest = []
    for _ in range(bench.rounds):  # where the heap puts its blocks differs from run to run
        ours.append(bench.ours(flags).peak_megabytes)
        for name, peaks in theirs.items():
            peaks.append(
                bench.peer(name, batches, 1e-3, keeps_memory=False, updates=4).peak_megabytes
            )
        leanest.append(min(peaks[-1] for peaks in theirs.values()))
    row(spread(ours), *[spread(peaks) for peaks in theirs.values()], ratios(ours, leanest))


def multi30k_pairs(bench: Bench) -> str:
    english, german = PAIR_FILES
    return f"en,de={bench.data / english},{bench.data / german}"


def padding(bench: Bench) -> None:
    table(
        "An epoch of `--task translation` on Multi30k",
        ["Preset", "Real tokens among those computed"],
    )
    data = {"train": multi30k_pairs(bench), "valid": None}
    for preset in ("tiny", "small"):
        setup = set_up(bench.flags("multi30k", task="translation", **data, **fixed_preset(preset)))
        tokens = torch.cat([batch.tokens.flatten() for batch in training_batches(setup)])
        is_real = tokens != setup.data.tokenizer.pad_id
        row(f"`{preset}`", f"{is_real.float().mean():.1%}")
