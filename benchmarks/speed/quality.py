"""How soon xlm, with its defaults, reaches the validation loss of the best tuned peer."""

import math
import sys
from pathlib import Path

from benchmarks.command import row, table
from benchmarks.speed.bench import TASKS, Bench, Flags, Run

# Each peer starts from the middle one of three rates, a factor of two apart.
_FIRST_RATES = {"Llama": 3e-3, "GPT-2": 3e-3, "ModernBERT": 3e-3, "BERT": 1.5e-3}
_MOST_RATES = 6
_STEP = 1.5  # between xlm's budgets
_RECORDED_TOKENS_PER_SECOND = 40_000  # a faster peer would see its masks twice


def time_to_quality(bench: Bench) -> None:
    table(
        f"Time to the best peer's validation loss after {bench.peer_seconds:g} s, `{bench.preset}`",
        "Corpus", "Task", "Peers' loss (best rate)", "xlm's loss by budget", "xlm needs", "Sooner",
        "Start-up + validation, s: xlm; peer",
    )  # fmt: skip
    for corpus in bench.corpora:
        for task in bench.tasks:
            flags = bench.flags(corpus, task=task, preset=bench.preset)
            tokens = int(bench.peer_seconds * _RECORDED_TOKENS_PER_SECOND)
            batches = bench.record_batches(flags, tokens=tokens)
            peers = {name: _tuned(bench, name, batches) for name in TASKS[task]}
            best = min((run for _, run in peers.values()), key=lambda run: run.loss)
            runs = _bracket(bench, flags, best.loss)
            seconds = _crossing(runs, best.loss)
            row(
                corpus,
                task,
                ", ".join(f"{name} {run.loss:.3f} ({lr:g})" for name, (lr, run) in peers.items()),
                ", ".join(f"{run.training_seconds:.0f} s: {run.loss:.3f}" for run in runs),
                f"{seconds:.0f} s" if seconds else "longer",
                f"{bench.peer_seconds / seconds:.1f}×" if seconds else "no",
                "; ".join(
                    f"{run.other_seconds:.1f} + {run.validation_seconds:.1f}"
                    for run in (runs[-1], best)
                ),
            )


def _tuned(bench: Bench, name: str, batches: Path) -> tuple[float, Run]:
    """The best rate and its run. The search widens while the best lies at its edge."""
    runs: dict[float, Run] = {}
    best = _FIRST_RATES[name]
    while untried := [lr for lr in (best, best / 2, best * 2) if lr not in runs]:
        if len(runs) >= _MOST_RATES:
            break
        for lr in untried:
            runs[lr] = bench.peer(name, batches, lr, seconds=bench.peer_seconds)
            print(f"{name} at {lr:g}: {runs[lr]}", file=sys.stderr, flush=True)
        best = min(runs, key=lambda lr: runs[lr].loss if math.isfinite(runs[lr].loss) else math.inf)
    return best, runs[best]


def _bracket(bench: Bench, flags: Flags, target: float) -> list[Run]:
    """Whole runs, shortest first, until one misses `target` and one reaches it.

    The schedule spans the budget, so a point on a long run's curve would not be a short run's end.
    """
    runs: list[Run] = []
    seconds = bench.peer_seconds / 4
    while len({run.loss <= target for run in runs}) < 2 and seconds < 2 * bench.peer_seconds:
        runs.append(bench.ours(flags | {"max_minutes": seconds / 60}))
        print(f"xlm: {runs[-1]}", file=sys.stderr, flush=True)
        seconds *= 1 / _STEP if runs[-1].loss <= target else _STEP
    return sorted(runs, key=lambda run: run.training_seconds)


def _crossing(runs: list[Run], target: float) -> float | None:
    """Between the two runs, loss is taken as linear in the logarithm of time."""
    reaching = [index for index, run in enumerate(runs) if run.loss <= target]
    if not reaching:
        return None
    short, long = runs[reaching[0] - 1], runs[reaching[0]]
    share = (short.loss - target) / (short.loss - long.loss)
    return short.training_seconds * (long.training_seconds / short.training_seconds) ** share
