"""Time `base` on a GPU beside compiled transformers models.

    python -m benchmarks.speed.card [DATA]

DATA holds wikitext-2/{train,valid}.txt. Without it, the text is made-up words, which fill a
vocabulary as real ones do. Without a card, try the same code with
--device cpu --preset tiny --updates 12; those figures say nothing about a GPU.
"""

import argparse
import random
import statistics
import string
import sys
import tempfile
from pathlib import Path

import torch

from benchmarks.command import add_rounds, ratios, require_data, row, spread, table
from benchmarks.presets import fixed_preset
from benchmarks.speed.bench import CORPORA, TASKS, Bench
from benchmarks.speed.switches import Switches
from xlm.nn.device import pick_device, pick_precision

_CORPUS = "wikitext-2"
_OPTIMIZERS = ("muon", "adamw")  # xlm's default, and the peers' one
_RECORDED = 20  # updates' batches, which the peers go through in a circle
_MADE_UP_WORDS = 50_000  # distinct ones, more than `base` has tokens
_MADE_UP_LINES = 20_000
_WORDS_PER_LINE = 50


def write_made_up_text(data: Path) -> None:
    """Write the corpus's files. The words' frequencies follow Zipf's law."""
    rng = random.Random(0)
    words = []
    for _ in range(_MADE_UP_WORDS):
        words.append("".join(rng.choices(string.ascii_lowercase, k=rng.randint(2, 9))))
    weights = [1 / rank for rank in range(1, len(words) + 1)]
    text = rng.choices(words, weights, k=_MADE_UP_LINES * _WORDS_PER_LINE)
    lines = []
    for start in range(0, len(text), _WORDS_PER_LINE):
        lines.append(" ".join(text[start : start + _WORDS_PER_LINE]) + "\n")

    train, valid = (data / name for name in CORPORA[_CORPUS])
    train.parent.mkdir(parents=True)
    train.write_text("".join(lines[100:]), "utf-8")
    valid.write_text("".join(lines[:100]), "utf-8")


def time_task(bench: Bench, task: str, options: argparse.Namespace) -> None:
    device = options.device
    updates = options.updates
    warm_up = updates // 3  # not timed
    # The peers have no loss scaling, so on a card without bfloat16 all train in float32.
    has_bfloat16 = pick_precision("auto", pick_device(device)) == torch.bfloat16
    precision = "bfloat16" if has_bfloat16 else "float32"
    switches = Switches(precision, compile=options.compile)

    flags = bench.flags(_CORPUS, task=task, device=device, **fixed_preset(bench.preset))
    flags |= {"precision": precision, "compile": options.compile, "dropout": 0, "mask_rate": 0.15}
    flags |= {"max_update": updates, "valid_updates": warm_up}
    if options.batch_tokens:
        flags["batch_tokens"] = options.batch_tokens
    flags = bench.with_short_validation(flags)
    batches = bench.record_batches(flags, updates=_RECORDED)

    ours = {name: [] for name in _OPTIMIZERS[: options.contenders]}
    theirs = {name: [] for name in TASKS[task][: options.contenders]}
    for _ in range(bench.rounds):
        for name, runs in ours.items():
            runs.append(bench.ours(flags | {"optimizer": name}, warm_up))
            _tell(f"{task}, xlm with {name}, {switches}", runs[-1].tokens_per_second)
        for name, rates in theirs.items():
            budget = {"updates": updates, "warm_up": warm_up, "validates": False}
            run = bench.peer(name, batches, 3e-4, device=device, switches=switches, **budget)
            rates.append(run.tokens_per_second)
            _tell(f"{task}, {name}, {switches}", rates[-1])

    best = max(theirs.values(), key=statistics.median)
    for name, runs in ours.items():
        speeds = [run.tokens_per_second for run in runs]
        shares = [run.utilisation for run in runs]
        row(
            task,
            precision,
            name,
            spread(speeds),
            ", ".join(f"{peer} {spread(rates)}" for peer, rates in theirs.items()),
            ratios(speeds, best),
            spread(shares, ".1%") if all(shares) else "the peak rate is not known",
        )


def _tell(contender: str, tokens_per_second: float) -> None:
    """Show a figure at once, in case a later contender fails."""
    print(f"{contender}: {tokens_per_second:,.0f} tokens/s", file=sys.stderr, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.speed.card",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("data", nargs="?", type=Path, metavar="DATA")
    parser.add_argument("--only", nargs="+", choices=list(TASKS), default=list(TASKS))
    add_rounds(parser)
    parser.add_argument("--device", choices=("cuda", "mps", "cpu"), default="cuda")
    parser.add_argument("--preset", default="base", help="(default: base)")
    parser.add_argument("--batch-tokens", type=int, help="for a small card (default: the preset's)")
    parser.add_argument("--updates", type=int, default=300, help="of each run (default: 300)")
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument(
        "--contenders",
        type=int,
        choices=(1, 2),
        default=2,
        help="how many of xlm's optimizers, and how many peers (default: 2)",
    )
    options = parser.parse_args()
    if options.data:
        require_data(parser, options.data, CORPORA[_CORPUS])

    table(
        f"Training tokens/s of `{options.preset}`: no dropout, 15% masking",
        ["Task", "Precision", "Optimizer", "xlm", "Peers, on AdamW", "Against the best", "MFU"],
    )
    with tempfile.TemporaryDirectory() as scratch:
        data = (options.data or Path(scratch)).absolute()
        if not options.data:
            write_made_up_text(data)
        bench = Bench(data, Path(scratch), options.rounds, preset=options.preset)
        for task in options.only:
            time_task(bench, task, options)


if __name__ == "__main__":
    main()
