"""How soon xlm reaches the validation loss of the best tuned peers."""

import dataclasses
import json
import math
import statistics
import sys
import time
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.command import row, spread, table
from benchmarks.presets import fixed_preset
from benchmarks.speed.bench import TASKS, Bench, Flags, Run, set_up
from xlm.training.count_init import embed_counts

# Where the search for each peer's rates begins.
_FIRST_RATES = {"Llama": 3e-3, "GPT-2": 3e-3, "ModernBERT": 3e-3, "BERT": 1.5e-3}
_FIRST_WITH_MUON = {"Llama": (0.048, 0.01), "ModernBERT": (0.003, 0.01)}
_MOST_DOUBLINGS = 4
_STEP = 1.5  # between xlm's budgets
_RECORDED_TOKENS_PER_SECOND = 60_000  # a faster peer would see its masks twice


class Peer(NamedTuple):
    name: str
    rates: tuple[float, ...]  # AdamW's learning rate, then Muon's if it trains the blocks

    def __str__(self) -> str:
        if len(self.rates) == 1:
            return f"{self.name} (AdamW {self.rates[0]:g})"
        return f"{self.name} (AdamW {self.rates[0]:g}, Muon {self.rates[1]:g})"


def time_to_quality(bench: Bench) -> None:
    table(
        f"Time to the best peer's validation loss after {bench.peer_seconds:g} s, `{bench.preset}`",
        [
            "Corpus",
            "Task",
            "Best peer (its rates)",
            "Its switches",
            "Its loss",
            "xlm needs, s",
            "Sooner",
            "Start-up + validation, s: xlm; peer",
        ],
    )
    for corpus in bench.corpora:
        for task in bench.tasks:
            _race(bench, corpus, task)


def _race(bench: Bench, corpus: str, task: str) -> None:
    """Tune the peers with the first seed, then race the best with each optimizer at every seed."""
    tokens = int(bench.peer_seconds * _RECORDED_TOKENS_PER_SECOND)
    key = f"{corpus} {task}"
    peers = [Peer(name, tuple(rates)) for name, rates in _stored_peers(bench).get(key, [])]
    peer_runs: dict[Peer, list[Run]] = defaultdict(list)
    our_seconds: dict[Peer, list[float]] = defaultdict(list)
    for seed in bench.seeds:
        flags = bench.flags(corpus, task=task, seed=seed, **fixed_preset(bench.preset))
        # The peers mask each token independently, as transformers' collator does.
        batches = bench.record_batches(flags | {"spread_masks": False}, tokens=tokens)
        finished: dict[Peer, Run] = {}
        if not peers:
            tuned = _best_peers(bench, task, batches)
            peers = list(tuned)
            _store_peers(bench, key, peers)
            if bench.tuning_seconds in (0, bench.peer_seconds):  # those were runs of full length
                finished = tuned
        ours: list[Run] = []
        counting = counting_seconds(flags)
        for peer in peers:
            run = finished.get(peer) or _run_peer(bench, peer, batches, bench.peer_seconds)
            _bracket(bench, flags, run.loss, ours, counting)
            peer_runs[peer].append(run)
            our_seconds[peer].append(_crossing(ours, run.loss))

    for peer, runs in peer_runs.items():
        row(
            corpus,
            task,
            peer,
            bench.fastest_switches(peer.name, batches),
            spread([run.loss for run in runs], ".3f"),
            f"{statistics.median(our_seconds[peer]):.0f}",
            spread([bench.peer_seconds / seconds for seconds in our_seconds[peer]], ".1f"),
            f"{_overhead(ours[-1])}; {_overhead(runs[-1])}",
        )


def _overhead(run: Run) -> str:
    return f"{run.other_seconds:.1f} + {run.validation_seconds:.1f}"


def _stored_peers(bench: Bench) -> dict[str, Any]:
    if bench.rates and bench.rates.exists():
        return json.loads(bench.rates.read_bytes())
    return {}


def _store_peers(bench: Bench, key: str, peers: list[Peer]) -> None:
    if bench.rates:
        stored = _stored_peers(bench) | {key: peers}
        bench.rates.write_text(json.dumps(stored) + "\n", "utf-8")


def _run_peer(bench: Bench, peer: Peer, batches: Path, seconds: float) -> Run:
    muon_lr = peer.rates[1] if len(peer.rates) > 1 else 0
    switches = bench.fastest_switches(peer.name, batches)
    run = bench.peer(
        peer.name, batches, peer.rates[0], seconds=seconds, muon_lr=muon_lr, switches=switches
    )
    print(f"{peer}: {run}", file=sys.stderr, flush=True)
    return run


def _best_peers(bench: Bench, task: str, batches: Path) -> dict[Peer, Run]:
    """Return the best peer on AdamW alone and the best with Muon, each with its tuning run."""
    runs: dict[Peer, Run] = {}
    on_adamw = []
    for name in TASKS[task]:
        on_adamw.append(_tuned(bench, Peer(name, (_FIRST_RATES[name],)), batches, runs))
    best = min(on_adamw, key=lambda peer: runs[peer].loss)
    modern = TASKS[task][0]
    with_muon = _tuned(bench, Peer(modern, _FIRST_WITH_MUON[modern]), batches, runs)
    return {best: runs[best], with_muon: runs[with_muon]}


def _tuned(bench: Bench, best: Peer, batches: Path, runs: dict[Peer, Run]) -> Peer:
    """Double or halve each rate in turn, for as long as the loss falls. `runs` gets every run."""

    def loss(peer: Peer) -> float:
        if peer not in runs:
            runs[peer] = _run_peer(bench, peer, batches, bench.tuning_seconds or bench.peer_seconds)
        return runs[peer].loss if math.isfinite(runs[peer].loss) else math.inf

    for axis in reversed(range(len(best.rates))):
        for factor in (2, 0.5):
            for _ in range(_MOST_DOUBLINGS):
                rates = list(best.rates)
                rates[axis] *= factor
                other = Peer(best.name, tuple(rates))
                if loss(best) <= loss(other):
                    break
                best = other
    return best


def counting_seconds(flags: Flags) -> float:
    """--count-init learns from the text, so the race charges it as training, not as start-up."""
    setup = set_up(flags)
    if not setup.options.count_init:
        return 0.0
    began = time.perf_counter()
    embed_counts(setup.network.transformer, setup.data.train, setup.options, links={})
    return time.perf_counter() - began


def _bracket(bench: Bench, flags: Flags, target: float, runs: list[Run], counting: float) -> None:
    """Add whole runs to `runs`, which are shortest first, until one misses and one hits `target`.

    The schedule spans the budget, so a point on a long run's curve would not be a short run's end.
    """
    while True:
        hits = [run for run in runs if run.loss <= target]
        if not runs:
            seconds = bench.peer_seconds / bench.first_lead
        elif not hits:
            seconds = runs[-1].training_seconds * _STEP
        elif len(hits) == len(runs):
            seconds = runs[0].training_seconds / _STEP
        else:
            return
        if not counting < seconds <= 2 * bench.peer_seconds:
            return
        run = bench.ours(flags | {"max_minutes": (seconds - counting) / 60})
        charged = dataclasses.replace(
            run,
            training_seconds=run.training_seconds + counting,
            other_seconds=run.other_seconds - counting,
        )
        runs.append(charged)
        print(f"xlm: {runs[-1]}", file=sys.stderr, flush=True)
        runs.sort(key=lambda run: run.training_seconds)


def _crossing(runs: list[Run], target: float) -> float:
    """Between two runs, loss is taken as linear in the logarithm of time. Never is infinite.

    A real curve sags below that line, so this errs against xlm.
    """
    reaching = [index for index, run in enumerate(runs) if run.loss <= target]
    if not reaching:
        return math.inf
    if reaching[0] == 0:
        return runs[0].training_seconds
    short = runs[reaching[0] - 1]
    long = runs[reaching[0]]
    share = (short.loss - target) / (short.loss - long.loss)
    return short.training_seconds * (long.training_seconds / short.training_seconds) ** share
