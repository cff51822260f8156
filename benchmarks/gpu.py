"""Run the GPU's tests, then time `base` beside compiled transformers models, in bfloat16.

    pip install -e '.[dev]'
    python -m benchmarks.gpu DATA

DATA holds wikitext-2/{train,valid}.txt. Without a card, try the same code with
--device cpu --preset tiny --updates 12; those figures say nothing about a GPU.
"""

import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from benchmarks.command import (
    add_rounds,
    describe_machine,
    parser_for,
    ratios,
    require_data,
    row,
    spread,
    table,
)
from benchmarks.presets import fixed_preset
from benchmarks.speed.bench import CORPORA, TASKS, Bench
from benchmarks.speed.switches import Switches
from xlm.nn.device import describe_device, has_bfloat16

TESTS = Path(__file__).parents[1] / "tests" / "training" / "test_gpu.py"
_OPTIMIZERS = ("adamw", "muon")  # the peers' one, and xlm's default
_RECORDED = 20  # updates' batches, which the peers go through in a circle


def time_task(bench: Bench, task: str, device: str, updates: int) -> None:
    warm_up = updates // 3  # not timed: with `base`, over an epoch, in which all shapes compile
    flags = bench.flags("wikitext-2", task=task, device=device, **fixed_preset(bench.preset))
    flags |= {"precision": "bfloat16", "compile": True, "dropout": 0, "mask_rate": 0.15}
    flags |= {"max_update": updates, "valid_updates": warm_up}
    flags = bench.with_short_validation(flags)
    batches = bench.record_batches(flags, updates=_RECORDED)
    ours = {name: [] for name in _OPTIMIZERS}
    theirs = {name: [] for name in TASKS[task]}
    for _ in range(bench.rounds):
        for name, runs in ours.items():
            runs.append(bench.ours(flags | {"optimizer": name}, warm_up))
        for name, rates in theirs.items():
            run = bench.peer(
                name,
                batches,
                3e-4,
                updates=updates,
                warm_up=warm_up,
                device=device,
                switches=Switches("bfloat16", compile=True),
            )
            rates.append(run.tokens_per_second)
    best = max(theirs.values(), key=statistics.median)
    for name, runs in ours.items():
        speeds = [run.tokens_per_second for run in runs]
        shares = [run.utilisation for run in runs]
        row(
            task,
            name,
            spread(speeds),
            ", ".join(f"{peer} {spread(rates)}" for peer, rates in theirs.items()),
            ratios(speeds, best),
            spread(shares, ".1%") if all(shares) else "the peak rate is not known",
        )


def main() -> None:
    parser = parser_for("gpu", __doc__, ["tests", *TASKS])
    add_rounds(parser)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--preset", default="base", help="(default: base)")
    parser.add_argument("--updates", type=int, default=300, help="of each run (default: 300)")
    options = parser.parse_args()
    device = torch.device(options.device)
    require_data(parser, options.data, CORPORA["wikitext-2"])
    if options.device == "cuda" and not (torch.cuda.is_available() and has_bfloat16(device)):
        parser.error("there is no CUDA card with bfloat16; see --help for a trial without one")
    print(describe_device(device), describe_machine("transformers"), flush=True)
    if "tests" in options.only:
        chosen = "gpu" if options.device == "cuda" else "not gpu"
        status = subprocess.call([sys.executable, "-m", "pytest", "-q", "-m", chosen, TESTS])
        if status:
            sys.exit(status)
    table(
        f"Training tokens/s of `{options.preset}`: compiled, bfloat16, no dropout, 15% masking",
        [
            "Task",
            "Optimiser",
            "xlm",
            "Peers, on AdamW",
            "Against the best",
            "Model FLOP utilisation",
        ],
    )
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(options.data, Path(scratch), options.rounds, preset=options.preset)
        for task in options.only:
            if task in TASKS:
                time_task(bench, task, options.device, options.updates)


if __name__ == "__main__":
    main()
