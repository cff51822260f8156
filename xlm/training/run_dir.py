"""The run folder: its lock, metrics.jsonl, saving checkpoints, and moving an earlier run aside."""

import json
import logging
import math
import os
import shutil
import time
import zlib
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from filelock import Timeout

from xlm.atomic import (
    PARTIAL_SUFFIX,
    locking,
    remove_leftovers,
    replacing,
    replacing_together,
    write_text,
    writing_to,
)
from xlm.checkpoint import (
    BEST,
    LAST,
    Checkpoint,
    checkpoints_in,
    is_hub_folder,
    peek,
    periodic_checkpoints,
)
from xlm.config.presets import to_toml
from xlm.data.text_files import text_files
from xlm.errors import CheckpointError, StorageError
from xlm.privacy import EVERYONE, Readers
from xlm.tasks.multitask import MultiTaskModel
from xlm.text.field import dump_field
from xlm.text.tokenizer import on_one_line

log = logging.getLogger(__name__)

FIELD = "text.field"
VOCAB = "vocab.txt"
OPTIONS = "options.toml"
METRICS = "metrics.jsonl"
SAMPLES = "samples.json"
STAGES = "stages.json"
OUTPUTS = (FIELD, VOCAB, OPTIONS, METRICS, SAMPLES)  # what a run writes beside its checkpoints
MOVING = ".moving.json"  # the journal of an earlier run's move
_LOCK = ".lock"
_ADVICE = "choose another --savedir"
# The best, a periodic and the last checkpoint. Each that waits may hold its own snapshot in memory.
_MOST_WAITING = 3

Files = dict[str, dict[str, Any]]  # checkpoints by file name, in the order of writing


class MetricsFile:
    """metrics.jsonl, kept in step with the checkpoints so that no row is torn or repeated."""

    def __init__(self, folder: Path, history: bytes) -> None:
        """`history` is what the file holds so far."""
        self._path = folder / METRICS
        self._size = len(history)
        self._checksum = zlib.crc32(history)

    @property
    def mark(self) -> list[int]:
        """The file's size and CRC. A checkpoint stores them to identify the rows before it."""
        return [self._size, self._checksum]

    @staticmethod
    def history(folder: Path, mark: list[int]) -> bytes:
        """Return the rows up to `mark`, or none if the file belongs to another run."""
        size, checksum = mark
        try:
            rows = (folder / METRICS).read_bytes()[:size]
        except OSError:
            return b""
        return rows if zlib.crc32(rows) == checksum else b""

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
        self._size += len(line)
        self._checksum = zlib.crc32(line, self._checksum)


class BackgroundWriter:
    """Writes checkpoints on a thread, one save at a time, so that a GPU does not wait for them."""

    def __init__(self, write: Callable[[Files], None]) -> None:
        self._write = write
        self._thread = ThreadPoolExecutor(1, "xlm-save")
        self._job: Future[None] | None = None
        self._writing: Files = {}
        self._waiting: Files = {}

    def add(self, files: Files) -> None:
        self._waiting = _followed_by(self._waiting, files)
        self.poll(wait=len(self._waiting) > _MOST_WAITING)

    def poll(self, wait: bool) -> None:
        """Start what waits, and raise what has failed. A failed save is tried again next time."""
        while self._job or self._waiting:
            if self._job is None:
                self._writing = self._waiting
                self._waiting = {}
                self._job = self._thread.submit(self._write, self._writing)
            if not (wait or self._job.done()):
                return
            error = self._job.exception()
            if error:
                self._waiting = _followed_by(self._writing, self._waiting)
            self._job = None
            self._writing = {}
            if error:
                raise error


def _followed_by(earlier: Files, later: Files) -> Files:
    """Queue `later` after `earlier`. A file that is in both is written once, in its later place."""
    return {name: state for name, state in earlier.items() if name not in later} | later


class RunDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._readers = EVERYONE  # from `begin` on, only those who can read the run's text
        self._lock: ExitStack | None = None
        self._writer: BackgroundWriter | None = None
        self._best_score = math.inf  # on disk; after a kill, it may be newer than the resumed run
        self._keep_last = 0
        self._last_update = 0  # of the last checkpoint on disk

    def open(self) -> None:
        """Refuse a folder that is in use or cannot be written, and change nothing in it."""
        nearest = self.path
        while not os.path.lexists(nearest):
            nearest = nearest.absolute().parent
        if not nearest.is_dir():
            raise StorageError(f"--savedir {self.path}: {nearest} is a file. Name a folder.")
        if not os.access(nearest, os.W_OK | os.X_OK):
            raise StorageError(f"{nearest} is read-only. Change that, or {_ADVICE}.")
        if is_hub_folder(self.path) and (self.path / "tokenizer.json").exists():
            raise StorageError(f"{self.path} holds a Hugging Face model: {_ADVICE}.")
        if (self.path / _LOCK).exists() or (self.path / MOVING).exists():
            self._claim()

    def _claim(self) -> None:
        if self._lock:
            return
        lock = ExitStack()
        with writing_to(self.path, _ADVICE):
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                is_locked = lock.enter_context(locking(self.path / _LOCK, wait=False))
            except Timeout:
                raise StorageError(
                    f"another run is writing to {self.path}. Wait for it, stop it, or {_ADVICE}."
                ) from None
        self._lock = lock
        if not is_locked:
            log.warning("%s cannot be locked, so keep other runs out of it yourself.", self.path)
        _finish_moving(self.path)

    def close(self) -> None:
        if not self._lock:
            return
        lock = self._lock
        self._lock = None
        with lock:
            try:
                self.poll(wait=True)
            except StorageError as error:  # the run is ending on another error, or on this one
                log.warning("The last save is not complete: %s", error)

    def reopen(self, run_id: str) -> None:
        """Take the folder back after a pause, unless another run has written to it since."""
        self._claim()
        if not _is_at(self.path / LAST, run_id, self._last_update):
            raise StorageError(f"{self.path} has changed since the pause. Make a new Trainer.")

    def begin(
        self,
        network: MultiTaskModel,
        run_id: str,
        resumed: Checkpoint | None,
        origins: Sequence[Path],
    ) -> MetricsFile:
        """Move an earlier run's files aside, and write the files that describe this one."""
        sources = text_files(network.options.to_dict())
        if resumed:
            sources.append(resumed.path)
        self._readers = Readers.of(sources, self.path)
        is_new = not self.path.exists()
        self._claim()
        if is_new:
            self._readers.restrict(self.path)

        history = b""
        if resumed:
            history = MetricsFile.history(resumed.path.parent, resumed.state["metrics"])
        _make_room(self.path, run_id, resumed, origins, network.options.overwrite)
        self._tidy()

        # A run that resumes into a new folder takes its best checkpoint along.
        if resumed and not (self.path / BEST).exists():
            earlier_best = resumed.path.parent / BEST
            if _precedes(earlier_best, run_id, resumed.state["iteration"]):
                _copy(earlier_best, self.path / BEST)
        best = summary_of(self.path / BEST)
        self._best_score = best["score"] if best.get("run") == run_id else math.inf
        self._keep_last = network.options.keep_last

        self._write_first_files(network, history)
        return MetricsFile(self.path, history)

    def _tidy(self) -> None:
        remove_leftovers(self.path)
        with writing_to(self.path, _ADVICE):
            # Where files cannot be locked, that has spared them all. No one else writes these.
            for leftover in self.path.glob(f".checkpoint_*{PARTIAL_SUFFIX}"):
                leftover.unlink()
        # The text may have been made private since the run began.
        described = [self.path / name for name in (*OUTPUTS, STAGES, "report.html")]
        for path in checkpoints_in(self.path) + described:
            if path.is_file() and not path.is_symlink():
                self._readers.restrict(path)

    def _write_first_files(self, network: MultiTaskModel, history: bytes) -> None:
        tokenizer = network.tokenizer
        counts = network.languages.counts
        assert counts is not None
        texts = {
            OPTIONS: to_toml(network.options),
            VOCAB: "".join(f"{on_one_line(token)}\n" for token in tokenizer.tokens),
        }
        with replacing_together(self.path, self._readers) as files:
            for name, text in texts.items():
                files.open(name).write(text.encode("utf-8", "backslashreplace"))
            files.open(FIELD).write(dump_field(tokenizer, counts.sum(0).tolist()))
            files.open(METRICS).write(history)

    def save(self, state: dict[str, Any], periodic: bool, in_background: bool) -> None:
        """Save `state`, which must not change any more if it is written `in_background`."""
        score = state["progress"]["score"]
        is_best = score is not None and score < self._best_score
        files: Files = {}
        if is_best:
            files[BEST] = state
        if periodic:
            files[f"checkpoint_{state['epoch']}.pt"] = state
        # The last checkpoint is written last, so that a resume redoes all of an interrupted save.
        files[LAST] = state

        if in_background:
            if self._writer is None:
                self._writer = BackgroundWriter(self._write_all)
            self._writer.add(files)
        else:
            self._write_all(files)
        if is_best:
            self._best_score = score

    def poll(self, wait: bool = False) -> None:
        """Keep saving in the background, and raise if that has failed."""
        if self._writer:
            self._writer.poll(wait)

    def _write_all(self, files: Files) -> None:
        for name, state in files.items():
            self.write(name, state)
        self._last_update = files[LAST]["iteration"]
        if self._keep_last:
            with writing_to(self.path):
                for old in periodic_checkpoints(self.path)[: -self._keep_last]:
                    old.unlink()

    def write(self, name: str, state: dict[str, Any]) -> None:
        with replacing(self.path / name, self._readers) as file:
            torch.save(state, file)

    def write_text(self, name: str, text: str) -> None:
        write_text(self.path / name, text, self._readers)


def summary_of(path: Path) -> dict[str, Any]:
    """Return a checkpoint's run id and progress, or {} if it is missing or unreadable."""
    try:
        state = peek(path)
        return {"run": state["run"], **state["progress"]}
    except (CheckpointError, KeyError):
        return {}


def _is_at(path: Path, run_id: str, update: int) -> bool:
    summary = summary_of(path)
    return summary.get("run") == run_id and summary["update"] == update


def _precedes(path: Path, run_id: str, update: int) -> bool:
    summary = summary_of(path)
    return summary.get("run") == run_id and summary["update"] <= update


def _copy(original: Path, duplicate: Path) -> None:
    readers = Readers.of([original], duplicate.parent)
    with original.open("rb") as source, replacing(duplicate, readers) as target:
        shutil.copyfileobj(source, target)


# Moving an earlier run aside, in a way that a kill cannot lose any of it


def _make_room(
    folder: Path, run_id: str, resumed: Checkpoint | None, origins: Sequence[Path], overwrite: bool
) -> None:
    """Move aside what in `folder` is not of this run's past. `origins` are never deleted."""
    outputs = [folder / name for name in OUTPUTS if (folder / name).is_file()]
    displaced = checkpoints_in(folder)
    staying = []
    # Only checkpoints of the same folder share a history; another folder's may have diverged.
    if resumed and resumed.path.parent.samefile(folder):
        update = resumed.state["iteration"]
        if _is_at(folder / LAST, run_id, update):
            return
        displaced = [path for path in displaced if not _precedes(path, run_id, update)]
        staying = [path for path in displaced if path.name == resumed.path.name]
    if not displaced and (resumed or not outputs):
        return

    # What a resumed run needs must stay in place in case of a kill, so the archive gets a copy.
    copy = staying + outputs if resumed else []
    move = [path for path in displaced + outputs if path not in copy]
    drop = []
    if overwrite:
        spared = [path.resolve() for path in origins]
        drop = [path for path in move if path.resolve() not in spared]
        move = [path for path in move if path not in drop]
        copy = staying

    # The plan is written down first, so that a restart can finish it.
    target = _new_subfolder_name(folder)
    plan: dict[str, Any] = {"target": target}
    for step, paths in (("move", move), ("copy", copy), ("drop", drop)):
        plan[step] = [path.name for path in paths]
    write_text(folder / MOVING, json.dumps(plan))
    _finish_moving(folder)
    if move or copy:
        log.warning("Moved earlier files of %s to %s.", folder, folder / target)


def _new_subfolder_name(folder: Path) -> str:
    stamp = time.strftime("earlier-%Y-%m-%d-%H%M%S")
    name = stamp
    number = 1
    while (folder / name).exists():
        number += 1
        name = f"{stamp}-{number}"
    return name


def _finish_moving(folder: Path) -> None:
    """Carry out the written plan, if there is one. Each step can be repeated safely."""
    if not (folder / MOVING).is_file():
        return
    plan = json.loads((folder / MOVING).read_bytes())

    def still_to(step: str) -> list[Path]:
        return [path for path in folder.iterdir() if path.name in plan[step]]

    target = folder / Path(plan["target"]).name
    with writing_to(folder):
        if plan["move"] or plan["copy"]:
            target.mkdir(exist_ok=True)
        for path in still_to("copy"):
            _copy(path, target / path.name)
        for path in still_to("move"):
            path.replace(target / path.name)
        for path in still_to("drop"):
            path.unlink()
        (folder / MOVING).unlink()
