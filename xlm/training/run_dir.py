"""The run directory: locking, metrics.jsonl, saving checkpoints and archiving earlier runs."""

import itertools
import json
import logging
import math
import os
import shutil
import time
import zlib
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from filelock import Timeout

from xlm.atomic import PARTIAL_SUFFIX, locking, replacing, write_text, writing_to
from xlm.checkpoint import (
    BEST,
    LAST,
    Checkpoint,
    checkpoints_in,
    is_hub_folder,
    peek,
    periodic_checkpoints,
)
from xlm.config.resolve import to_toml
from xlm.errors import CheckpointError, StorageError
from xlm.tasks.multitask import MultiTaskModel
from xlm.text.field import dump_field
from xlm.text.tokenizer import on_one_line

log = logging.getLogger(__name__)

METRICS = "metrics.jsonl"
_FIELD, _VOCAB, OPTIONS = "text.field", "vocab.txt", "options.toml"
SAMPLES, STAGES = "samples.json", "stages.json"
OUTPUTS = (_FIELD, _VOCAB, OPTIONS, METRICS, SAMPLES)
_ADVICE = "choose another --savedir"
_MOVING = ".moving.json"


class MetricsFile:
    """metrics.jsonl, kept in step with the checkpoints so that no row is torn or repeated."""

    def __init__(self, folder: Path, history: bytes) -> None:
        self._path = folder / METRICS
        self._size, self._checksum = len(history), zlib.crc32(history)
        with replacing(self._path) as file:
            file.write(history)

    @property
    def mark(self) -> list[int]:
        """The file's size and CRC. A checkpoint stores them to identify the rows before it."""
        return [self._size, self._checksum]

    @staticmethod
    def history(folder: Path, mark: list[int]) -> bytes:
        """Return the rows up to `mark`, or none if the file belongs to another run."""
        try:
            rows = (folder / METRICS).read_bytes()[: mark[0]]
        except OSError:
            return b""
        return rows if zlib.crc32(rows) == mark[1] else b""

    def append(self, row: Mapping[str, float]) -> None:
        line = (json.dumps(row, allow_nan=False) + "\n").encode()
        with writing_to(self._path), self._path.open("ab", buffering=0) as file:
            try:
                written = 0
                while written < len(line):  # more than once only as the disk fills up
                    written += file.write(line[written:])
            except OSError:
                file.truncate(self._size)
                raise
        self._size, self._checksum = self._size + len(line), zlib.crc32(line, self._checksum)


class RunDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock: ExitStack | None = None
        self._best_score = math.inf  # on disk; after a kill, it may be newer than the resumed run

    def open(self) -> None:
        """Refuse a folder that is in use or cannot be written, and change nothing in it."""
        nearest = next(p for p in (self.path, *self.path.absolute().parents) if os.path.lexists(p))
        if not nearest.is_dir():
            raise StorageError(f"--savedir {self.path}: {nearest} is a file. Name a folder.")
        if not os.access(nearest, os.W_OK | os.X_OK):
            raise StorageError(f"{nearest} is read-only. Change that, or {_ADVICE}.")
        if is_hub_folder(self.path) and (self.path / "tokenizer.json").exists():
            raise StorageError(f"{self.path} holds a Hugging Face model: {_ADVICE}.")
        if (self.path / ".lock").exists() or (self.path / _MOVING).exists():
            self._claim()

    def _claim(self) -> None:
        if self._lock:
            return
        with writing_to(self.path, _ADVICE):
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                stack = ExitStack()
                is_locked = stack.enter_context(locking(self.path / ".lock", wait=False))
            except Timeout:
                raise StorageError(
                    f"another run is writing to {self.path}. Wait for it, stop it, or {_ADVICE}."
                ) from None
        self._lock = stack
        if not is_locked:
            log.warning("%s cannot be locked, so keep other runs out of it yourself.", self.path)
        _finish_archiving(self.path)

    def close(self) -> None:
        if self._lock:
            self._lock.close()
        self._lock = None

    def reopen(self, run_id: str, update: int) -> None:
        """Take the folder back after a pause, unless another run has written to it since."""
        self._claim()
        last = summary_of(self.path / LAST)
        if (last.get("run"), last.get("update")) != (run_id, update):
            raise StorageError(f"{self.path} has changed since the pause. Make a new Trainer.")

    def begin(
        self,
        network: MultiTaskModel,
        run_id: str,
        resumed: Checkpoint | None,
        origins: Sequence[Path],
    ) -> MetricsFile:
        """Archive an earlier run's files, and write the files that describe this one."""
        self._claim()
        history = b""
        if resumed:
            history = MetricsFile.history(resumed.path.parent, resumed.state["metrics"])
        self._make_room(run_id, resumed, origins, network.options.overwrite)
        with writing_to(self.path, _ADVICE):
            for leftover in self.path.glob(f".*{PARTIAL_SUFFIX}"):
                leftover.unlink()
        if resumed and not (self.path / BEST).exists():
            self._inherit_best(run_id, resumed)
        best = summary_of(self.path / BEST)
        self._best_score = best["score"] if best.get("run") == run_id else math.inf

        tokenizer, counts = network.tokenizer, network.languages.counts
        assert counts is not None
        write_text(self.path / OPTIONS, to_toml(network.options))
        write_text(self.path / _VOCAB, "".join(f"{on_one_line(t)}\n" for t in tokenizer.tokens))
        with replacing(self.path / _FIELD) as file:
            file.write(dump_field(tokenizer, counts.sum(0).tolist()))
        return MetricsFile(self.path, history)

    def _make_room(
        self, run_id: str, resumed: Checkpoint | None, origins: Sequence[Path], overwrite: bool
    ) -> None:
        outputs = [self.path / name for name in OUTPUTS if (self.path / name).is_file()]
        displaced, staying = checkpoints_in(self.path), []
        # Only checkpoints of the same folder share a history; another folder's may have diverged.
        if resumed and resumed.path.parent.samefile(self.path):
            update = resumed.state["iteration"]
            last = summary_of(self.path / LAST)
            if (last.get("run"), last.get("update")) == (run_id, update):
                return
            displaced = [path for path in displaced if not _precedes(path, run_id, update)]
            staying = [path for path in displaced if path.name == resumed.path.name]
        if not displaced and (resumed or not outputs):
            return
        # The resumed checkpoint must stay in place in case of a kill, so the archive gets a copy.
        copy = staying + outputs if resumed else []
        move = [path for path in displaced + outputs if path not in copy]
        drop = []
        if overwrite:
            spared = [path.resolve() for path in origins]
            drop = [path for path in move if path.resolve() not in spared]
            move, copy = [path for path in move if path not in drop], staying
        if target := _archive(self.path, move=move, copy=copy, drop=drop):
            log.warning("Moved earlier files of %s to %s.", self.path, target)

    def _inherit_best(self, run_id: str, resumed: Checkpoint) -> None:
        best = resumed.path.parent / BEST
        if _precedes(best, run_id, resumed.state["iteration"]):
            with best.open("rb") as original, replacing(self.path / BEST) as duplicate:
                shutil.copyfileobj(original, duplicate)

    def save(self, state: dict[str, Any], periodic: bool, keep_last: int) -> bool:
        """Save, and return whether it is the best. LAST is written last: a resume redoes it all."""
        score = state["progress"]["score"]
        is_best = bool(score is not None and score < self._best_score)
        if is_best:
            self.write(BEST, state)
            self._best_score = score
        if periodic:
            self.write(f"checkpoint_{state['epoch']}.pt", state)
        self.write(LAST, state)
        with writing_to(self.path):
            for old in periodic_checkpoints(self.path)[: -keep_last or 0]:
                old.unlink()
        return is_best

    def write(self, name: str, state: dict[str, Any]) -> None:
        with replacing(self.path / name) as file:
            torch.save(state, file)


def summary_of(path: Path) -> dict[str, Any]:
    """Return a checkpoint's run id and progress, or {} if it is missing or unreadable."""
    try:
        state = peek(path)
        return {"run": state["run"], **state["progress"]}
    except (CheckpointError, KeyError):
        return {}


def _precedes(path: Path, run_id: str, update: int) -> bool:
    summary = summary_of(path)
    return summary.get("run") == run_id and summary["update"] <= update


def _archive(
    folder: Path, *, move: Sequence[Path], copy: Sequence[Path], drop: Sequence[Path]
) -> Path | None:
    """Archive an earlier run's files. The plan is journaled first, so a restart can finish it.

    Return the dated subfolder, if anything goes into one.
    """
    stamp = time.strftime("earlier-%Y-%m-%d-%H%M%S")
    names = (stamp if n == 1 else f"{stamp}-{n}" for n in itertools.count(1))
    target = next(name for name in names if not (folder / name).exists())
    steps = {"move": move, "copy": copy, "drop": drop}
    plan = {"target": target} | {key: [path.name for path in steps[key]] for key in steps}
    write_text(folder / _MOVING, json.dumps(plan))
    _finish_archiving(folder)
    return folder / target if move or copy else None


def _finish_archiving(folder: Path) -> None:
    """Carry out the journaled plan, if there is one. Each step is idempotent."""
    if not (folder / _MOVING).is_file():
        return
    plan = json.loads((folder / _MOVING).read_bytes())

    def present(step: str) -> list[Path]:
        return [path for path in folder.iterdir() if path.name in plan[step]]

    target = folder / Path(plan["target"]).name
    with writing_to(folder):
        if plan["move"] or plan["copy"]:
            target.mkdir(exist_ok=True)
        for path in present("copy"):
            with path.open("rb") as original, replacing(target / path.name) as duplicate:
                shutil.copyfileobj(original, duplicate)
        for path in present("move"):
            path.replace(target / path.name)
        for path in present("drop"):
            path.unlink()
        (folder / _MOVING).unlink()
