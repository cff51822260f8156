"""The run directory: locking, metrics.jsonl, and saving checkpoints."""

import json
import logging
import math
import os
import shutil
import zlib
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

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

if TYPE_CHECKING:
    from xlm.training.background import BackgroundWriter, Files

log = logging.getLogger(__name__)

METRICS = "metrics.jsonl"
_FIELD, _VOCAB, OPTIONS = "text.field", "vocab.txt", "options.toml"
SAMPLES, STAGES = "samples.json", "stages.json"
OUTPUTS = (_FIELD, _VOCAB, OPTIONS, METRICS, SAMPLES)
_ADVICE = "choose another --savedir"
MOVING = ".moving.json"  # the journal of an earlier run's move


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
        self._keep_last, self._last_update = 0, 0
        self._writer: BackgroundWriter | None = None

    def open(self) -> None:
        """Refuse a folder that is in use or cannot be written, and change nothing in it."""
        nearest = next(p for p in (self.path, *self.path.absolute().parents) if os.path.lexists(p))
        if not nearest.is_dir():
            raise StorageError(f"--savedir {self.path}: {nearest} is a file. Name a folder.")
        if not os.access(nearest, os.W_OK | os.X_OK):
            raise StorageError(f"{nearest} is read-only. Change that, or {_ADVICE}.")
        if is_hub_folder(self.path) and (self.path / "tokenizer.json").exists():
            raise StorageError(f"{self.path} holds a Hugging Face model: {_ADVICE}.")
        if (self.path / ".lock").exists() or (self.path / MOVING).exists():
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
        if (self.path / MOVING).is_file():
            from xlm.training.archive import finish_archiving

            finish_archiving(self.path)

    def close(self) -> None:
        lock, self._lock = self._lock, None
        if lock:
            with lock:
                try:
                    self.poll(wait=True)
                except StorageError as error:  # the run is ending on another error, or on this one
                    log.warning("The last save is not complete: %s", error)

    def reopen(self, run_id: str) -> None:
        """Take the folder back after a pause, unless another run has written to it since."""
        self._claim()
        last = summary_of(self.path / LAST)
        if (last.get("run"), last.get("update")) != (run_id, self._last_update):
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
        if checkpoints_in(self.path) or any((self.path / name).is_file() for name in OUTPUTS):
            from xlm.training.archive import make_room

            make_room(self.path, run_id, resumed, origins, network.options.overwrite)
        self._keep_last = network.options.keep_last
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

    def _inherit_best(self, run_id: str, resumed: Checkpoint) -> None:
        best = resumed.path.parent / BEST
        if precedes(best, run_id, resumed.state["iteration"]):
            with best.open("rb") as original, replacing(self.path / BEST) as duplicate:
                shutil.copyfileobj(original, duplicate)

    def save(self, state: dict[str, Any], periodic: bool, in_background: bool) -> None:
        """Save `state`, which must not change any more if it is written `in_background`."""
        score = state["progress"]["score"]
        is_best = score is not None and score < self._best_score
        # LAST is written last, so that a resume redoes all of an interrupted save.
        names = [BEST] * is_best + [f"checkpoint_{state['epoch']}.pt"] * periodic + [LAST]
        if in_background:
            from xlm.training.background import BackgroundWriter

            self._writer = self._writer or BackgroundWriter(self._write_all)
        (self._writer.add if self._writer else self._write_all)(dict.fromkeys(names, state))
        self._best_score = score if is_best else self._best_score

    def poll(self, wait: bool = False) -> None:
        """Keep saving in the background, and raise if that has failed."""
        if self._writer:
            self._writer.poll(wait)

    def _write_all(self, files: "Files") -> None:
        for name, state in files.items():
            self.write(name, state)
        self._last_update = files[LAST]["iteration"]
        with writing_to(self.path):
            for old in periodic_checkpoints(self.path)[: -self._keep_last or 0]:
                old.unlink()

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


def precedes(path: Path, run_id: str, update: int) -> bool:
    summary = summary_of(path)
    return summary.get("run") == run_id and summary["update"] <= update
