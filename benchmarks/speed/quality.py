"""How soon xlm, with its defaults, reaches the validation loss of the best tuned peers."""

import dataclasses
import json
import math
import statistics
import sys
import time
from pathlib import Path

from benchmarks.command import row, spread, table
from benchmarks.speed.bench import TASKS, Bench, Flags, Run
from xlm.training.count_init import embed_counts
from xlm.training.resolve import UserOptions
from xlm.training.setup import set_up_run

Rates = tuple[float, ...]  # AdamW's learning rate, then Muon's if it trains the blocks

# Where the search for each peer's rates begins.
_FIRST_RATES = {"Llama": 3e-3, "GPT-2": 3e-3, "ModernBERT": 3e-3, "BERT": 1.5e-3}
_FIRST_WITH_MUON = {"Llama": (0.048, 0.01), "ModernBERT": (0.003, 0.01)}
_MOST_DOUBLINGS = 4
_STEP = 1.5  # between xlm's budgets
_RECORDED_TOKENS_PER_SECOND = 40_000  # a faster peer would see its masks twice


def time_to_quality(bench: Bench) -> None:
    table(
        f"Time to the best peer's validation loss after {bench.peer_seconds:g} s, `{bench.preset}`",
        "Corpus", "Task", "Best peer (its rates)", "Its loss", "xlm needs, s", "Sooner",
        "Start-up + validation, s: xlm; peer",
    )  # fmt: skip
    for corpus in bench.corpora:
        for task in bench.tasks:
            _race(bench, corpus, task)


def _race(bench: Bench, corpus: str, task: str) -> None:
    """Tune the peers with the first seed, then race the best with each optimizer at every seed."""
    tokens = int(bench.peer_seconds * _RECORDED_TOKENS_PER_SECOND)
    kept = json.loads(bench.rates.read_bytes()) if bench.rates and bench.rates.exists() else {}
    key = f"{corpus} {task}"
    peers = [(name, tuple(rates), None) for name, rates in kept.get(key, [])]
    results: dict[tuple[str, Rates], list[tuple[Run, float]]] = {}
    for seed in bench.seeds:
        flags = bench.flags(corpus, task=task, preset=bench.preset, seed=seed)
        # The peers mask each token independently, as transformers' collator does.
        batches = bench.record_batches(flags | {"spread_masks": False}, tokens=tokens)
        is_timed = not peers and bench.tuning_seconds in (0, bench.peer_seconds)
        if not peers:
            adamw = (_tuned(bench, name, batches, (_FIRST_RATES[name],)) for name in TASKS[task])
            peers.append(min(adamw, key=lambda peer: peer[2].loss))
            modern = TASKS[task][0]
            peers.append(_tuned(bench, modern, batches, _FIRST_WITH_MUON[modern]))
            if bench.rates:
                kept[key] = [peer[:2] for peer in peers]
                bench.rates.write_text(json.dumps(kept) + "\n", "utf-8")
        ours: list[Run] = []
        counting = _counting_seconds(flags)
        for name, rates, run in peers:
            run = run if is_timed else _peer(bench, name, batches, rates, bench.peer_seconds)
            _bracket(bench, flags, run.loss, ours, counting)
            results.setdefault((name, rates), []).append((run, _crossing(ours, run.loss)))
    for (name, rates), found in results.items():
        runs, seconds = zip(*found, strict=True)
        shown = ", ".join(f"{k} {lr:g}" for k, lr in zip(("AdamW", "Muon"), rates, strict=False))
        row(
            corpus, task, f"{name} ({shown})", spread([run.loss for run in runs], ".3f"),
            f"{statistics.median(seconds):.0f}",
            spread([bench.peer_seconds / each for each in seconds], ".1f"),
            "; ".join(
                f"{run.other_seconds:.1f} + {run.validation_seconds:.1f}"
                for run in (ours[-1], runs[-1])
            ),
        )  # fmt: skip


def _peer(bench: Bench, name: str, batches: Path, rates: Rates, seconds: float) -> Run:
    run = bench.peer(name, batches, rates[0], seconds=seconds, muon_lr=sum(rates[1:]))
    print(f"{name} at {rates}: {run}", file=sys.stderr, flush=True)
    return run


def _tuned(bench: Bench, name: str, batches: Path, best: Rates) -> tuple[str, Rates, Run]:
    """Double or halve each rate in turn, for as long as the loss falls."""
    runs: dict[Rates, Run] = {}

    def loss(rates: Rates) -> float:
        if rates not in runs:
            seconds = bench.tuning_seconds or bench.peer_seconds
            runs[rates] = _peer(bench, name, batches, rates, seconds)
        return runs[rates].loss if math.isfinite(runs[rates].loss) else math.inf

    for axis in reversed(range(len(best))):
        for factor in (2, 0.5):
            for _ in range(_MOST_DOUBLINGS):
                other = (*best[:axis], best[axis] * factor, *best[axis + 1 :])
                if loss(best) <= loss(other):
                    break
                best = other
    return name, best, runs[best]


def _counting_seconds(flags: Flags) -> float:
    """--count-init learns from the text, so the race charges it as training, not as start-up."""
    setup = set_up_run(UserOptions.read(flags), Path(flags["savedir"]))
    if not setup.options.count_init:
        return 0.0
    began = time.perf_counter()
    embed_counts(setup.network.transformer, setup.data)
    return time.perf_counter() - began


def _bracket(bench: Bench, flags: Flags, target: float, runs: list[Run], counting: float) -> None:
    """Add whole runs to `runs`, which are shortest first, until one misses and one hits `target`.

    The schedule spans the budget, so a point on a long run's curve would not be a short run's end.
    """
    while len(reached := {run.loss <= target for run in runs}) < 2:
        seconds = bench.peer_seconds / bench.first_lead
        if runs:
            first, last = runs[0].training_seconds, runs[-1].training_seconds
            seconds = first / _STEP if True in reached else last * _STEP
        if seconds > 2 * bench.peer_seconds:
            return
        if seconds <= counting:
            return
        run = bench.ours(flags | {"max_minutes": (seconds - counting) / 60})
        trained, other = run.training_seconds + counting, run.other_seconds - counting
        runs.append(dataclasses.replace(run, training_seconds=trained, other_seconds=other))
        print(f"xlm: {runs[-1]}", file=sys.stderr, flush=True)
        runs.sort(key=lambda run: run.training_seconds)


def _crossing(runs: list[Run], target: float) -> float:
    """Between two runs, loss is taken as linear in the logarithm of time. Never is infinite.

    A real curve sags below that line, so this errs against xlm.
    """
    reaching = [index for index, run in enumerate(runs) if run.loss <= target]
    if not reaching:
        return math.inf
    if not reaching[0]:
        return runs[0].training_seconds
    short, long = runs[reaching[0] - 1], runs[reaching[0]]
    share = (short.loss - target) / (short.loss - long.loss)
    return short.training_seconds * (long.training_seconds / short.training_seconds) ** share
