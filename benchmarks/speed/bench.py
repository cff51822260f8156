"""Running a contender in a process of its own, on the same batches as the others."""

import dataclasses
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from xlm.config import flag
from xlm.evaluation.losses import validation_batches
from xlm.tasks.batch import Batch
from xlm.training.loader import Loader
from xlm.training.resolve import UserOptions
from xlm.training.setup import set_up_run
from xlm.training.state import Progress

CORPORA = {
    "multi30k": ("multi30k/train.en", "multi30k/val.en"),
    "wikitext-2": ("wikitext-2/train.txt", "wikitext-2/valid.txt"),
    "yoruba-news": ("yoruba-news/news.yor",),  # its last lines are for validation
}
_HELD_OUT_LINES = 1000
TASKS = {"causal": ("Llama", "GPT-2"), "masked": ("ModernBERT", "BERT")}  # and their peers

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
        (short := self.scratch / "short.txt").write_text("".join(lines[:30]), "utf-8")
        return flags | {"valid": str(short)}

    def ours(self, flags: Flags, warm_up: int = 0, processes: int = 1) -> Run:
        """Rates leave out the log's rows up to the update `warm_up`."""
        pairs = (word for name, value in flags.items() for word in (flag(name), value))
        words = [str(word) for word in pairs if word is not True]
        launcher = ["torch.distributed.run", "--standalone", f"--nproc-per-node={processes}", "-m"]
        command = ["xlm", "train", "--overwrite", *words]
        _, seconds, peak = self._run(command if processes == 1 else launcher + command)
        log = (Path(flags["savedir"]) / "metrics.jsonl").read_text("utf-8")
        rows = [json.loads(line) for line in log.splitlines()]
        ends = [row["seconds"] for row in rows]
        times = [
            (row["seconds"] - start) * (row["update"] > warm_up)
            for row, start in zip(rows, [0, *ends], strict=False)
        ]
        rate, share = (
            statistics.fmean([row.get(f"train/{name}", 0) for row in rows], times)
            for name in ("tokens_per_second", "flop_utilisation")
        )
        validating = sum(row.get("valid/seconds", 0) for row in rows)
        other = seconds - ends[-1] - validating
        return Run(rows[-1]["valid/loss"], rate, ends[-1], validating, other, peak, share)

    def peer(self, name: str, batches: Path, lr: float, **more: Any) -> Run:
        """`more` are the other arguments of `peer.train`, such as its budget."""
        settings = json.dumps({"name": name, "batches": str(batches), "lr": lr, **more})
        output, seconds, peak = self._run(["benchmarks.speed.peer", settings])
        found = json.loads(output)
        other = seconds - found["training_seconds"] - found["validation_seconds"]
        return Run(**found, other_seconds=other, peak_megabytes=peak)

    def _run(self, module: list[str]) -> tuple[str, float, float]:
        """A module's output, its seconds and its peak resident megabytes."""
        began = time.monotonic()
        finished = subprocess.run(
            [sys.executable, str(Path(__file__).with_name("peak.py")), *module],
            capture_output=True,
            encoding="utf-8",
            env=os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])},
        )
        if finished.returncode:
            sys.exit(finished.stderr)
        output, _, peak = finished.stdout.rstrip().rpartition("\n")
        return output, time.monotonic() - began, float(peak)

    def record_batches(self, flags: Flags, *, tokens: int = 0, updates: int = 0) -> Path:
        """A file with the model's size, and with the very batches that `xlm train` would make."""
        feeds = feeds_of(flags)
        task = feeds.train[0][0]
        valid = [
            batch
            for _, feed in feeds.valid
            for index in range(len(feed.batches))
            for batch in validation_batches(task.eval(), feed, index)
        ]
        task.train()
        updates = updates or tokens // task.options.tokens_per_update
        train = [batch for update in range(updates) for batch in batches_at(feeds, update)]
        recorded = {
            "config": dataclasses.asdict(task.transformer.config),
            "options": task.options.to_dict(),
            "train": list(map(_compact, train)),
            "valid": list(map(_compact, valid)),
        }
        torch.save(recorded, path := self.scratch / f"{flags['task']}.batches")
        return path


def _compact(batch: Batch) -> torch.Tensor:
    return torch.stack([batch.tokens, batch.targets]).int()


def feeds_of(flags: Flags) -> Loader:
    setup = set_up_run(UserOptions.read(flags), Path(flags["savedir"]))
    return Loader(setup.network, setup.data)


def batches_at(feeds: Loader, update: int) -> list[Batch]:
    epoch, step = divmod(update, feeds.epoch_length)
    return feeds.next_batches(Progress(update, epoch, update - step))[1]
