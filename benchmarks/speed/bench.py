"""Running a contender in a process of its own, on the same batches as the others."""

import dataclasses
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from benchmarks.command import as_words
from benchmarks.lab import logged_rows
from benchmarks.speed.switches import Switches
from xlm.evaluation.losses import validation_batches
from xlm.nn.device import has_bfloat16
from xlm.tasks.batch import Batch
from xlm.training.loader import Loader
from xlm.training.resolve import UserOptions
from xlm.training.setup import RunSetup, set_up_run
from xlm.training.state import Progress

CORPORA = {
    "multi30k": ("multi30k/train.en", "multi30k/val.en"),
    "wikitext-2": ("wikitext-2/train.txt", "wikitext-2/valid.txt"),
    "yoruba-news": ("yoruba-news/news.yor",),  # its last lines are for validation
}
_HELD_OUT_LINES = 1000
TASKS = {"causal": ("Llama", "GPT-2"), "masked": ("ModernBERT", "BERT")}  # and their peers

CHECKOUT = Path(__file__).parents[2]
# `xlm train` tells glibc to keep freed memory, rather than map it again. This does so for a peer.
_KEEPING_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1)}
_TRIAL_SECONDS = 3
_TRIAL_WARM_UP = 3  # updates, in which oneDNN generates its code

Flags = dict[str, Any]


@dataclass(frozen=True)
class Run:
    loss: float  # on the validation data, at the end
    tokens_per_second: float
    training_seconds: float
    validation_seconds: float
    other_seconds: float  # start-up, compiling and saving
    peak_megabytes: float
    utilisation: float = 0.0  # of a GPU whose peak rate is known


@dataclass(frozen=True)
class Bench:
    data: Path
    scratch: Path
    rounds: int
    corpora: Sequence[str] = ()
    tasks: Sequence[str] = ()
    preset: str = "tiny"
    peer_seconds: float = 120
    tuning_seconds: float = 0
    first_lead: float = 4
    seeds: Sequence[int] = (1,)
    rates: Path | None = None
    baseline: Path | None = None
    _fastest: dict[str, Switches] = field(default_factory=dict)

    def flags(self, corpus: str, **flags: Any) -> Flags:
        paths = [self.data / name for name in CORPORA[corpus]]
        if len(paths) == 1:
            lines = paths[0].read_bytes().splitlines(keepends=True)
            paths = [self.scratch / f"{split}{paths[0].suffix}" for split in ("train", "valid")]
            paths[0].write_bytes(b"".join(lines[:-_HELD_OUT_LINES]))
            paths[1].write_bytes(b"".join(lines[-_HELD_OUT_LINES:]))
        train, valid = map(str, paths)
        folders = {"savedir": str(self.scratch / "run"), "cache_dir": str(self.scratch / "cache")}
        return {"train": train, "valid": valid, "device": "cpu", **folders, **flags}

    def with_short_validation(self, flags: Flags) -> Flags:
        lines = Path(flags["valid"]).read_text("utf-8").splitlines(keepends=True)
        short = self.scratch / "short.txt"
        short.write_text("".join(lines[:30]), "utf-8")
        return flags | {"valid": str(short)}

    def ours(self, flags: Flags, warm_up: int = 0, processes: int = 1) -> Run:
        """Rates leave out the log's rows up to the update `warm_up`."""
        command = ["xlm", "train", "--overwrite", *as_words(flags)]
        if processes > 1:
            launcher = ["torch.distributed.run", "--standalone", f"--nproc-per-node={processes}"]
            command = [*launcher, "-m", *command]
        _, seconds, peak = self.run_module(command)

        rows = logged_rows(Path(flags["savedir"]))
        timed = [row for row in rows if row["update"] > warm_up]
        training_seconds = rows[-1]["seconds"]
        validation_seconds = sum(row.get("valid/seconds", 0) for row in rows)
        return Run(
            loss=rows[-1]["valid/loss"],
            tokens_per_second=_mean_over_time(timed, "train/tokens_per_second"),
            training_seconds=training_seconds,
            validation_seconds=validation_seconds,
            other_seconds=seconds - training_seconds - validation_seconds,
            peak_megabytes=peak,
            utilisation=_mean_over_time(timed, "train/flop_utilisation"),
        )

    def peer(
        self, name: str, batches: Path, lr: float, keeps_memory: bool = True, **more: Any
    ) -> Run:
        """`more` are the other arguments of `peer.train`, such as its budget."""
        malloc = _KEEPING_MEMORY if keeps_memory else {}
        settings = json.dumps({"name": name, "batches": str(batches), "lr": lr, **more})
        output, seconds, peak = self.run_module(["benchmarks.speed.peer", settings], **malloc)
        figures = json.loads(output)
        other = seconds - figures["training_seconds"] - figures["validation_seconds"]
        return Run(**figures, other_seconds=other, peak_megabytes=peak)

    def fastest_switches(self, name: str, batches: Path) -> Switches:
        """Try a peer with each kind of product and attention, and the best of those compiled."""
        recorded = torch.load(batches, weights_only=True)
        workload = json.dumps([name, recorded["config"], recorded["train"][0].shape])
        if workload not in self._fastest:
            self._fastest[workload] = self._try_switches(name, batches)
        return self._fastest[workload]

    def _try_switches(self, name: str, batches: Path) -> Switches:
        speeds: dict[Switches, float] = {}

        def try_out(switches: Switches) -> None:
            trial = {"seconds": _TRIAL_SECONDS, "warm_up": _TRIAL_WARM_UP, "validates": False}
            speeds[switches] = self.peer(
                name, batches, 1e-4, switches=switches, **trial
            ).tokens_per_second
            print(
                f"{name}, {switches}: {speeds[switches]:,.0f} tokens/s", file=sys.stderr, flush=True
            )

        products = ["float32", "oneDNN"]
        if has_bfloat16(torch.device("cpu")):
            products.append("bfloat16")
        for kind in products:
            try_out(Switches(kind, "sdpa"))
            try_out(Switches(kind, "eager"))
        try_out(max(speeds, key=speeds.get)._replace(compile=True))
        return max(speeds, key=speeds.get)

    def run_module(
        self, module: list[str], checkout: Path = CHECKOUT, **environment: str
    ) -> tuple[str, float, float]:
        """A module's output, its seconds and its peak resident megabytes."""
        paths = filter(None, [str(checkout), os.environ.get("PYTHONPATH")])
        began = time.monotonic()
        finished = subprocess.run(
            [sys.executable, str(Path(__file__).with_name("peak.py")), *module],
            capture_output=True,
            encoding="utf-8",
            cwd=self.scratch,  # `python -m` would prefer an xlm in the current folder
            env=os.environ | environment | {"PYTHONPATH": os.pathsep.join(paths)},
        )
        if finished.returncode:
            sys.exit(finished.stderr)
        output, _, peak = finished.stdout.rstrip().rpartition("\n")
        return output, time.monotonic() - began, float(peak)

    def record_batches(self, flags: Flags, *, tokens: int = 0, updates: int = 0) -> Path:
        """A file with the model's size, and with the very batches that `xlm train` would make."""
        setup = set_up(flags)
        updates = updates or tokens // setup.options.tokens_per_update
        recorded = {
            "config": dataclasses.asdict(setup.network.transformer.config),
            "options": setup.options.to_dict(),
            "train": [_compact(batch) for batch in training_batches(setup, updates)],
            "valid": [_compact(batch) for batch in _validation_batches(setup)],
        }
        path = self.scratch / f"{flags['task']}.batches"
        torch.save(recorded, path)
        return path


def _mean_over_time(rows: Sequence[dict[str, Any]], name: str) -> float:
    values = [row.get(name, 0) for row in rows]
    return statistics.fmean(values, weights=[row["duration"] for row in rows])


def _compact(batch: Batch) -> torch.Tensor:
    return torch.stack([batch.tokens, batch.targets]).int()


def set_up(flags: Flags) -> RunSetup:
    return set_up_run(UserOptions.read(flags), Path(flags["savedir"]))


def training_batches(setup: RunSetup, updates: int = 0) -> Iterator[Batch]:
    """Yield the batches of a new run's first `updates`, or else of its first epoch."""
    progress = Progress()
    loader = Loader(setup.network, setup.data, progress)
    setup.network.train()
    for _ in range(updates or loader.epoch_length):
        _, batches = loader.next_batches()
        yield from batches
        progress.record_update(seconds=0, skipped=False)
        if progress.step == loader.epoch_length:
            progress.end_epoch()


def _validation_batches(setup: RunSetup) -> Iterator[Batch]:
    loader = Loader(setup.network, setup.data, Progress())
    setup.network.eval()
    for task, feed in loader.valid:
        for index in range(len(feed.batches)):
            yield from validation_batches(task, feed, index)
